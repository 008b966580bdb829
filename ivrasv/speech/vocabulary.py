"""Parses a written text into a sequence of units."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass

from ivrasv.errors import InputError

type UnitSequence = tuple[str, ...]

MAX_TEXT_LENGTH = 100  # units
MAX_QUOTED_CHARACTERS = 40  # of a text, in an error message

_SEPARATORS = re.compile(r"[\s,;.!?/\"“”()\-–—،]+")
# Digits that a spreadsheet has converted to a float, such as 4719.0 or 4.7e+11.
_FLOAT_NOTATION = re.compile(r"\d+(\.\d{2,}|\.0|[.,]?\d*e\+?\d+)")


def split_words(text: str) -> tuple[str, ...]:
    """Return the case-folded words of `text`, without punctuation and with digits converted to ASCII."""
    normalised = unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
    if _FLOAT_NOTATION.fullmatch(normalised):
        raise InputError(f'"{text}" was saved as a number. Put spaces between the digits.')
    normalised = re.sub(r"\d", lambda digit: str(int(digit[0])), normalised)
    words = (field.strip("'") for field in _SEPARATORS.split(normalised))
    return tuple(word for word in words if word)


@dataclass(frozen=True)
class Vocabulary:
    """A set of units. `spellings` maps other words to units, such as "oh" to "0"."""

    units: tuple[str, ...]
    spellings: Mapping[str, str]

    def parse(self, text: str) -> UnitSequence:
        """Return the units of `text`. "40719", "4 0 7 1 9" and "four oh seven one nine" are equivalent."""
        units = tuple(unit for word in split_words(text) for unit in self._parse_word(word))
        if not 0 < len(units) <= MAX_TEXT_LENGTH:
            raise InputError(f"the text has {len(units)} units. Use 1 to {MAX_TEXT_LENGTH}.")
        return units

    def _parse_word(self, word: str) -> UnitSequence:
        if word in self.units:
            return (word,)
        if word in self.spellings:
            return (self.spellings[word],)
        if all(character in self.units for character in word):
            return tuple(word)
        raise InputError(
            f'"{word[:MAX_QUOTED_CHARACTERS]}" is an unknown word. The units are: {" ".join(self.units)}.'
        )
