"""Language packs. A pack is a directory of unit sets, pronunciations, models and prompts.

Its `pack.toml` lists each unit set, with the words for each unit. The first word is the default:

    format = 1

    [units.digits]
    0 = ["zero", "oh"]
    1 = ["one"]
"""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ivrasv.common.files import read_toml
from ivrasv.errors import InputError
from ivrasv.speech.lexicon import Lexicon, read_lexicon
from ivrasv.speech.vocabulary import Vocabulary

BUNDLED_PACKS_DIRECTORY = Path(__file__).parent.parent / "packs"
PACK_FORMAT = 1
MANIFEST_FILENAME = "pack.toml"
LEXICON_FILENAME = "lexicon.txt"

type WordsByUnit = Mapping[str, list[str]]
type UnitSets = Mapping[str, WordsByUnit]


@dataclass(frozen=True, eq=False)
class LanguagePack:
    directory: Path
    lexicon: Lexicon
    unit_sets: UnitSets

    @classmethod
    def load(cls, name: str | Path = "en") -> Self:
        """Load the bundled pack called `name` or, if there is none, the pack in the directory `name`."""
        manifests = BUNDLED_PACKS_DIRECTORY.glob(f"*/{MANIFEST_FILENAME}")
        bundled_names = sorted(manifest.parent.name for manifest in manifests)
        directory = BUNDLED_PACKS_DIRECTORY / name if str(name) in bundled_names else Path(name)
        if not (directory / MANIFEST_FILENAME).is_file():
            raise InputError(
                f'"{name}" is not a language pack. '
                f"Use {', '.join(bundled_names)} or a directory from `ivrasv train`."
            )
        lexicon = read_lexicon(directory / LEXICON_FILENAME)
        unit_sets = _read_unit_sets(directory / MANIFEST_FILENAME)
        for units in unit_sets.values():
            if missing := [unit for unit in units if unit not in lexicon]:
                raise InputError(f'{directory / LEXICON_FILENAME}: has no pronunciation of "{missing[0]}".')
        return cls(directory, lexicon, unit_sets)

    def get_units(self, unit_set: str = "digits") -> tuple[str, ...]:
        return tuple(self._get_unit_set(unit_set))

    def get_words(self, unit_set: str = "digits") -> dict[str, str]:
        """Return the default word for each unit, which is the unit itself if the pack lists no word."""
        return {unit: words[0] if words else unit for unit, words in self._get_unit_set(unit_set).items()}

    def get_vocabulary(self, unit_set: str = "digits") -> Vocabulary:
        words_by_unit = self._get_unit_set(unit_set)
        spellings = {_normalise_word(word): unit for unit, words in words_by_unit.items() for word in words}
        return Vocabulary(tuple(words_by_unit), spellings)

    def _get_unit_set(self, name: str) -> WordsByUnit:
        if name not in self.unit_sets:
            raise InputError(f'{self.directory}: has no units "{name}". Use {" or ".join(self.unit_sets)}.')
        return self.unit_sets[name]


def _read_unit_sets(path: Path) -> UnitSets:
    manifest = read_toml(path)
    if manifest.get("format") != PACK_FORMAT:
        raise InputError(f"{path}: needs `format = {PACK_FORMAT}`. A higher format needs a later ivrasv.")
    unit_sets = manifest.get("units")
    if not isinstance(unit_sets, dict) or not unit_sets or not all(map(_is_unit_set, unit_sets.values())):
        raise InputError(f'{path}: needs a table such as [units.digits], with lines such as 1 = ["one"].')
    for words_by_unit in unit_sets.values():
        _check_unambiguous_words(path, words_by_unit)
    return unit_sets


def _check_unambiguous_words(path: Path, words_by_unit: WordsByUnit) -> None:
    unit_by_word = {unit: unit for unit in words_by_unit}
    for unit, words in words_by_unit.items():
        for word in map(_normalise_word, words):
            if unit_by_word.setdefault(word, unit) != unit:
                raise InputError(
                    f'{path}: "{word}" names both "{unit_by_word[word]}" and "{unit}". Keep one.'
                )


def _normalise_word(word: str) -> str:
    """Apply the Unicode normalisation and case folding that `split_words` applies to a text."""
    return unicodedata.normalize("NFKC", word).casefold()


def _is_unit_set(table: Any) -> bool:
    return isinstance(table, dict) and len(table) > 1 and all(map(_is_word_list, table.values()))


def _is_word_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(word, str) for word in value)
