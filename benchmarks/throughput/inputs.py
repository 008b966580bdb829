"""Generates deterministic recordings, lists and score files of any size."""

import io
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from ivrasv.common.csv_io import write_csv
from ivrasv.datasets.augmentation import ChannelSampler, join_words
from ivrasv.loadtest.speakers import load_voices
from ivrasv.softphone.voice import RecordedVoice
from ivrasv.speech.audio import RATE, Samples, resample

DIGITS = "0123456789"
SEQUENCES_PER_SPEAKER = 12  # Each consecutive pair contains every digit.
ENROLMENT_SEQUENCE_COUNT = 8
FIRST_ACCOUNT_ID = 100_000
DEFAULT_VOICES = "john", "slt", "rms"

_DISTINCT_WORD_COUNT = 100
_LONG_RECORDING_RATE = 48_000
_SECONDS_PER_DIGIT = 6
_TRIALS_PER_SPEAKER = 200


class RecordingRow(NamedTuple):
    audio: Path
    speaker: str
    text: str


def get_account_id(speaker_index: int) -> str:
    return str(FIRST_ACCOUNT_ID + speaker_index)


class InputGenerator:
    """Each simulated speaker is one of a few voices, with a speed and a channel seeded by its index."""

    def __init__(self, directory: Path, audio_directory: Path, voices_directory: Path | None) -> None:
        self.directory = directory
        self._audio_directory = audio_directory
        self._voices_directory = voices_directory
        audio_directory.mkdir(parents=True, exist_ok=True)

    @cached_property
    def _voices(self) -> list[RecordedVoice]:
        if self._voices_directory:
            return load_voices(self._voices_directory)
        return list(map(RecordedVoice.load_bundled, DEFAULT_VOICES))

    def render_text(
        self, speaker_index: int, text: Sequence[str], repetition: int, margin_seconds: float = 0.3
    ) -> Samples:
        speaker_rng = np.random.default_rng(speaker_index)
        speed = speaker_rng.uniform(0.88, 1.12)
        channel = ChannelSampler().sample_clean(speaker_rng)
        recordings = self._voices[speaker_index % len(self._voices)].recordings
        words = [recordings[unit][repetition % len(recordings[unit])] for unit in text]
        rng = np.random.default_rng([speaker_index, repetition])
        speech, _ = join_words(words, rng, margin_seconds=margin_seconds)
        return channel.apply(resample(speech, RATE * speed), rng)

    def generate_sequences(
        self, speaker_count: int, start: int = 0, stop: int = SEQUENCES_PER_SPEAKER
    ) -> list[RecordingRow]:
        """Write each speaker's five-digit sequences from index `start` up to `stop`, as 8 kHz WAV files."""
        rows = []
        for speaker_index in range(speaker_count):
            for index in range(start, stop):
                repetition, half = divmod(index, 2)
                digits = np.random.default_rng([speaker_index, repetition]).permutation(list(DIGITS)).tolist()
                text = digits[half::2]
                path = self._audio_directory / f"{speaker_index}-{index}.wav"
                if not path.exists():
                    path.write_bytes(encode_wav(self.render_text(speaker_index, text, repetition)))
                rows.append(RecordingRow(path, get_account_id(speaker_index), " ".join(text)))
        return rows

    def generate_words(self, file_count: int) -> list[RecordingRow]:
        """Write files of one digit with almost no silence, as copies of 100 distinct recordings."""
        contents = [
            encode_wav(self.render_text(index // 10, DIGITS[index % 10], 0, margin_seconds=0.02))
            for index in range(_DISTINCT_WORD_COUNT)
        ]
        rows = []
        for file_index in range(file_count):
            index = file_index % _DISTINCT_WORD_COUNT
            path = self._audio_directory / f"word-{file_index}.wav"
            if not path.exists():
                path.write_bytes(contents[index])
            rows.append(RecordingRow(path, get_account_id(index // 10), DIGITS[index % 10]))
        return rows

    def generate_long_recording(self, duration_seconds: int) -> RecordingRow:
        """Write a 48 kHz stereo FLAC file with one digit every six seconds."""
        text = (DIGITS * duration_seconds)[: duration_seconds // _SECONDS_PER_DIGIT]
        path = self._audio_directory / f"long-{duration_seconds}.flac"
        if not path.exists():
            with soundfile.SoundFile(path, "w", _LONG_RECORDING_RATE, 2) as audio_file:
                for repetition, unit in enumerate(text):
                    samples = self.render_text(0, unit, repetition, margin_seconds=_SECONDS_PER_DIGIT / 2)
                    samples = resample(
                        samples[: _SECONDS_PER_DIGIT * RATE], RATE / (_LONG_RECORDING_RATE / RATE)
                    )
                    audio_file.write(np.column_stack((samples, samples)))
        return RecordingRow(path, get_account_id(0), " ".join(text))

    def write_list(
        self, filename: str, rows: Iterable[RecordingRow], speaker_column: str = "speaker"
    ) -> Path:
        write_csv(self.directory / filename, ("audio", speaker_column, "text"), rows)
        return self.directory / filename

    def write_scores(self, trial_count: int) -> Path:
        """Write synthetic scores with 200 trials per speaker, of which a tenth are target trials."""
        rng = np.random.default_rng(0)
        speaker_count = trial_count // _TRIALS_PER_SPEAKER
        claimed_speakers = rng.integers(speaker_count, size=trial_count)
        is_target = rng.random(trial_count) < 0.1
        callers = np.where(
            is_target, claimed_speakers, speaker_count + rng.integers(speaker_count, size=trial_count)
        )
        scores = rng.normal(np.where(is_target, 8, -6), 3.5)
        rows = (
            (
                get_account_id(claimed),
                get_account_id(caller),
                "fm"[claimed % 2],
                "target" if claimed == caller else "impostor",
                f"{score:.6f}",
                "accept" if score > 4 else "reject",
            )
            for claimed, caller, score in zip(
                claimed_speakers.tolist(), callers.tolist(), scores.tolist(), strict=True
            )
        )
        path = self.directory / "synthetic-scores.csv"
        write_csv(path, ("claimed", "caller", "sex", "kind", "score", "decision"), rows)
        return path


def encode_wav(samples: Samples) -> bytes:
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, RATE, format="WAV")
    return buffer.getvalue()
