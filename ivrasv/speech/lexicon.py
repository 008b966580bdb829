"""Pronunciation lexicons in CMUdict format, in which each line has a word and its phonemes.

0 Z IH R OW
0 OW        # a second pronunciation, which may also be written 0(2)
"""

import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from ivrasv.common.files import read_text, write_text
from ivrasv.errors import InputError

type Pronunciation = tuple[str, ...]
type Lexicon = Mapping[str, tuple[Pronunciation, ...]]

_VARIANT_SUFFIX = re.compile(r"\(\d+\)$")
_STRESSED_VOWEL = re.compile(r"\b([A-Z]{2})[012]\b")


def read_lexicon(path: Path) -> Lexicon:
    """Return each word's pronunciations in file order, the default first, without CMUdict stress marks."""
    lexicon: dict[str, tuple[Pronunciation, ...]] = {}
    for line_number, line in enumerate(unicodedata.normalize("NFKC", read_text(path)).split("\n"), 1):
        fields = line.partition("#")[0].split()
        if not fields or line.startswith(";;;"):
            continue
        if len(fields) == 1:
            raise InputError(f'{path}, line {line_number}: "{fields[0]}" has no phonemes after it.')
        word = _VARIANT_SUFFIX.sub("", fields[0]).casefold()
        pronunciation = tuple(_STRESSED_VOWEL.sub(r"\1", phoneme) for phoneme in fields[1:])
        pronunciations = lexicon.get(word, ())
        if pronunciation not in pronunciations:
            lexicon[word] = (*pronunciations, pronunciation)
    return lexicon


def write_lexicon(path: Path, lexicon: Lexicon) -> None:
    lines = (
        " ".join((word, *pronunciation))
        for word, pronunciations in lexicon.items()
        for pronunciation in pronunciations
    )
    write_text(path, "\n".join(lines) + "\n")
