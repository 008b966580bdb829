"""A caller's voice, which renders any text by concatenating recordings of isolated words."""

import itertools
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from ivrasv.common.csv_io import read_csv
from ivrasv.datasets.recordings import read_recordings
from ivrasv.errors import InputError
from ivrasv.speech.audio import RATE, Samples, read_audio
from ivrasv.speech.energy import make_silence, normalise_level, trim_silence
from ivrasv.speech.vocabulary import UnitSequence, Vocabulary

BUNDLED_VOICES_DIRECTORY = Path(__file__).parent / "voices"
ENROLMENT_RECORDING_COUNT = 4
"""An enrolment uses three recordings of each unit, and a fourth if it repeats a text."""
TRAILING_SILENCE_SECONDS = 0.1
"""The silence after each word."""

_TRAILING_SILENCE = make_silence(TRAILING_SILENCE_SECONDS)
_NON_AUDIO_SUFFIXES = {".csv", ".lab", ".md", ".txt"}


class _WordSource(NamedTuple):
    unit: str
    read_channel: Callable[[int | None], Samples]
    location: str


class RecordedVoice:
    """Cycles through each unit's recordings, because the daemon rejects a reused recording as a replay."""

    def __init__(self, recordings: Mapping[str, Sequence[Samples]], name: str = "the voice") -> None:
        self.recordings = recordings
        self.name = name
        self._recording_cycles = {
            unit: itertools.cycle(repetitions) for unit, repetitions in recordings.items() if repetitions
        }

    @classmethod
    def load_bundled(cls, name: str) -> Self:
        """Return the bundled synthesized voice `name`, positioned at its first recordings."""
        return cls(_read_bundled_recordings(name), name)

    @classmethod
    def load(
        cls, directory: Path, vocabulary: Vocabulary, speaker: str | None = None, channel: int | None = None
    ) -> Self:
        """Load the isolated words in `directory`.

        They are the rows of its `recordings.csv` or, without that file, the files named like `7_b.wav`.
        """
        if not directory.is_dir():
            raise InputError(
                f"{directory}: no such directory. The bundled voices are {', '.join(list_bundled_voices())}."
            )
        csv_path = directory / "recordings.csv"
        if csv_path.exists():
            sources = _iter_listed_words(csv_path, vocabulary, speaker)
        else:
            sources = _iter_word_files(directory, vocabulary)
        recordings = defaultdict(list)
        for source in sources:
            word = trim_silence(source.read_channel(channel))
            if not len(word):
                raise InputError(f"{source.location}: the recording is silent.")
            recordings[source.unit].append(normalise_level(word))
        return cls(dict(recordings), str(directory))

    def require_units(self, units: Sequence[str]) -> None:
        """Raise InputError unless the voice has a recording of every unit in `units`."""
        if missing_units := [unit for unit in units if unit not in self._recording_cycles]:
            raise InputError(f'{self.name}: has no recording of "{missing_units[0]}".')

    def skip_enrolment_recordings(self) -> Self:
        """Return a voice with only the recordings that an enrolment leaves unused.

        They are shuffled, so that separate runs seldom use the same recording.
        """
        recordings = {}
        for unit, repetitions in self.recordings.items():
            unused = list(repetitions[ENROLMENT_RECORDING_COUNT:] or repetitions[-1:])
            recordings[unit] = random.sample(unused, len(unused))
        return type(self)(recordings, self.name)

    def render_text(self, text: UnitSequence) -> Samples:
        """Return the next recording of each unit of `text`, concatenated with silence after each."""
        self.require_units(text)
        segments: list[Samples] = []
        for unit in text:
            segments += [next(self._recording_cycles[unit]), _TRAILING_SILENCE]
        return np.concatenate(segments)


def list_bundled_voices() -> list[str]:
    return sorted(path.name for path in BUNDLED_VOICES_DIRECTORY.iterdir() if path.is_dir())


@cache
def _read_bundled_recordings(name: str) -> dict[str, list[Samples]]:
    read_cached_audio = cache(read_audio)
    recordings = defaultdict(list)
    for row in read_csv(BUNDLED_VOICES_DIRECTORY / name / "tokens.csv", ["audio", "token", "start", "end"]):
        start = round(float(row["start"]) * RATE)
        end = round(float(row["end"]) * RATE)
        recordings[row["token"]].append(read_cached_audio(row.get_path())[start:end])
    return dict(recordings)


def _iter_listed_words(csv_path: Path, vocabulary: Vocabulary, speaker: str | None) -> Iterator[_WordSource]:
    recordings = read_recordings(csv_path, speaker_column="speaker" if speaker else None)
    speakers = sorted({recording.speaker for recording in recordings})
    identifies_one_speaker = speaker in speakers if speaker else len(speakers) <= 1
    if not identifies_one_speaker:
        raise InputError(
            f'{csv_path}: select one of its speakers, such as "{speakers[0]}".', parameter="speaker"
        )
    for recording in recordings:
        if speaker in (None, recording.speaker) and (unit := _parse_unit(recording.row["text"], vocabulary)):
            yield _WordSource(unit, recording.read, recording.location)


def _iter_word_files(directory: Path, vocabulary: Vocabulary) -> Iterator[_WordSource]:
    for path in sorted(directory.iterdir()):
        first_word = re.split(r"[-_ .]", path.name)[0]
        unit = _parse_unit(first_word, vocabulary)
        if unit and path.is_file() and path.suffix.lower() not in _NON_AUDIO_SUFFIXES:
            yield _WordSource(unit, partial(read_audio, path), str(path))


def _parse_unit(word: str, vocabulary: Vocabulary) -> str | None:
    """Return the unit that `word` names, or None if it is not exactly one unit of `vocabulary`.

    A directory may contain other words, so this is not an error. `require_units` reports a missing unit.
    """
    try:
        text = vocabulary.parse(word)
    except InputError:
        return None
    return text[0] if len(text) == 1 else None
