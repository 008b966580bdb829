"""Selects the speaker network's training speech, and the speakers who are held out from it."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from ivrasv.common.progress import ProgressTracker
from ivrasv.datasets.recordings import Recording
from ivrasv.speech.audio import RATE, Samples
from ivrasv.speech.pack import LanguagePack

MIN_SECONDS_PER_SPEAKER = 1.2
MAX_SECONDS_PER_SPEAKER = 120
_MIN_SEGMENT_SAMPLES = RATE // 7
_MIN_HELD_OUT_DIGIT_COUNT = 8

_VAD_BLOCK_SAMPLES = RATE // 50
_VAD_NOISE_PERCENTILE = 5
_VAD_NOISE_MARGIN_DB = 8
_VAD_MIN_RANGE_DB = 15
_VAD_MAX_RANGE_DB = 30
_VAD_HANGOVER_BLOCKS = 3


def select_held_out_speakers(recordings: Sequence[Recording]) -> set[str]:
    """Return a fixed quarter of the speakers who say enough digits.

    They are reserved for calibration, because scores on training speakers are optimistically biased.
    """
    digits = LanguagePack.load().unit_sets["digits"]
    digit_names = {name for unit, spellings in digits.items() for name in (unit, *spellings)}
    digit_counts: Counter[str] = Counter()
    for recording in recordings:
        digit_count = sum(word in digit_names for word in recording.text)
        if 3 * digit_count >= len(recording.text):
            digit_counts[recording.speaker] += digit_count
    return {
        speaker
        for speaker, digit_count in digit_counts.items()
        if digit_count >= _MIN_HELD_OUT_DIGIT_COUNT and zlib.crc32(speaker.encode()) % 4 == 0
    }


def load_training_speech(
    recordings: Sequence[Recording], track_progress: ProgressTracker, channel: int | None = None
) -> dict[str, list[Samples]]:
    """Return the recordings of each speaker who is not held out, with silence removed."""
    held_out_speakers = select_held_out_speakers(recordings)
    training_recordings = [
        recording for recording in recordings if recording.speaker not in held_out_speakers
    ]
    segments_by_speaker: dict[str, list[Samples]] = defaultdict(list)
    for recording in track_progress(training_recordings, "Reading speech"):
        segments = segments_by_speaker[recording.speaker]
        if sum(map(len, segments)) < MAX_SECONDS_PER_SPEAKER * RATE:
            segment = remove_silence(recording.read(channel))
            if len(segment) > _MIN_SEGMENT_SAMPLES:
                segments.append(segment)
    return {
        speaker: segments
        for speaker, segments in segments_by_speaker.items()
        if sum(map(len, segments)) >= int(MIN_SECONDS_PER_SPEAKER * RATE)
    }


def remove_silence(samples: Samples) -> Samples:
    """Return the 20 ms blocks that energy-based voice activity detection (VAD) classifies as speech."""
    blocks = np.resize(samples, (max(len(samples) // _VAD_BLOCK_SAMPLES, 1), _VAD_BLOCK_SAMPLES))
    levels_db = 10 * np.log10(np.square(blocks).mean(axis=1) + 1e-10)
    noise_db = np.percentile(levels_db, _VAD_NOISE_PERCENTILE)
    threshold_db = min(noise_db + _VAD_NOISE_MARGIN_DB, levels_db.max() - _VAD_MIN_RANGE_DB)
    threshold_db = max(levels_db.max() - _VAD_MAX_RANGE_DB, threshold_db)
    is_speech = ndimage.binary_opening(levels_db > threshold_db)
    return np.asarray(blocks[ndimage.binary_dilation(is_speech, iterations=_VAD_HANGOVER_BLOCKS)].ravel())
