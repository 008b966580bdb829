"""Derives any number of simulated speakers from a few voices, by speed perturbation."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ivrasv.datasets.recordings import read_recordings
from ivrasv.errors import InputError
from ivrasv.softphone.voice import RecordedVoice, list_bundled_voices
from ivrasv.speech.audio import RATE, Samples, resample
from ivrasv.speech.pack import LanguagePack
from ivrasv.speech.vocabulary import UnitSequence

MAX_VOICES = 30

_FIRST_ACCOUNT_NUMBER = 100_000
_SPEED_FACTOR_RANGE = (0.88, 1.12)


def load_voices(directory: Path | None) -> list[RecordedVoice]:
    """Return the speakers in `directory`/recordings.csv who have every digit, or the bundled voices."""
    if directory is None:
        return [RecordedVoice.load_bundled(name) for name in list_bundled_voices()]
    vocabulary = LanguagePack.load().get_vocabulary("digits")
    csv_path = directory / "recordings.csv"
    speakers = sorted({recording.speaker for recording in read_recordings(csv_path)})[:MAX_VOICES]
    voices = (RecordedVoice.load(directory, vocabulary, speaker) for speaker in speakers)
    if complete_voices := [voice for voice in voices if set(voice.recordings) == set(vocabulary.units)]:
        return complete_voices
    raise InputError(
        f"{csv_path}: none of the first {MAX_VOICES} speakers has all ten digits as single-word recordings."
    )


class SimulatedSpeaker:
    """One of `voices`, resampled by a factor that depends on `index`.

    It reuses its recordings when they run out, and the daemon then rejects its calls as replays.
    """

    def __init__(self, voices: Sequence[RecordedVoice], index: int) -> None:
        self.account = self.get_account_id(index)
        self._voice = RecordedVoice(voices[index % len(voices)].recordings)
        self._speed_factor = np.random.default_rng(index).uniform(*_SPEED_FACTOR_RANGE)

    @staticmethod
    def get_account_id(index: int) -> str:
        return str(_FIRST_ACCOUNT_NUMBER + index)

    def render_text(self, text: UnitSequence) -> Samples:
        return resample(self._voice.render_text(text), RATE * self._speed_factor)


def create_speakers(
    voices: Sequence[RecordedVoice], count: int
) -> tuple[list[SimulatedSpeaker], Iterator[SimulatedSpeaker]]:
    """Return `count` speakers, and an infinite iterator of further ones."""
    speakers = (SimulatedSpeaker(voices, index) for index in itertools.count())
    return list(itertools.islice(speakers, count)), speakers
