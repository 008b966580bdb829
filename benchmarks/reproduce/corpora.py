"""Loads corpora of isolated words as speakers."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy import ndimage

from ivrasv.common.csv_io import write_csv
from ivrasv.datasets.augmentation import ChannelSampler
from ivrasv.datasets.recordings import Recording, group_by_speaker, read_recordings
from ivrasv.speech.audio import Samples
from ivrasv.speech.energy import ENVELOPE_FRAME_SAMPLES, compute_rms_envelope
from ivrasv.speech.pack import LanguagePack
from ivrasv.training.acoustic.packs import train_language
from ivrasv.training.speaker.simulation import CorpusSpeaker, WordRecording

_MAX_CLOSURE_FRAMES = 25  # the near-silence of a stop consonant inside a word
_MARGIN_FRAMES = 3
_NOISE_MARGIN_DB = 9
_MIN_RANGE_DB = 20
_MAX_RANGE_DB = 35


def read_corpus(directory: Path) -> dict[str, list[Recording]]:
    return group_by_speaker(read_recordings(directory / "recordings.csv"))


def load_speakers(corpus: dict[str, list[Recording]]) -> list[CorpusSpeaker]:
    speakers = []
    for name, recordings in corpus.items():
        words = [WordRecording(recording.text[0], trim_word(recording.read())) for recording in recordings]
        speakers.append(CorpusSpeaker(name, recordings[0].sex, words))
    return speakers


def trim_word(samples: Samples) -> Samples:
    """Return the speech around the loudest frame. It is a reference that uses no segmenter."""
    levels_db = 20 * np.log10(compute_rms_envelope(samples) + 1e-5)
    threshold_db = min(np.percentile(levels_db, 10) + _NOISE_MARGIN_DB, levels_db.max() - _MIN_RANGE_DB)
    is_speech = np.pad(levels_db > max(levels_db.max() - _MAX_RANGE_DB, threshold_db), _MAX_CLOSURE_FRAMES)
    is_speech = ndimage.binary_closing(is_speech, np.ones(_MAX_CLOSURE_FRAMES))
    segment_ids = ndimage.label(is_speech)[0][_MAX_CLOSURE_FRAMES:]
    word_frames = np.flatnonzero(segment_ids == segment_ids[levels_db.argmax()])
    start = max(int(word_frames[0]) - _MARGIN_FRAMES, 0)
    end = word_frames[-1] + 1 + _MARGIN_FRAMES
    return samples[start * ENVELOPE_FRAME_SAMPLES : end * ENVELOPE_FRAME_SAMPLES]


def train_pack(
    recordings: Sequence[Recording], directory: Path, channel_sampler: ChannelSampler
) -> LanguagePack:
    rows = [
        (str(recording.audio.resolve()), recording.speaker, " ".join(recording.text))
        for recording in recordings
    ]
    write_csv(directory / "recordings.csv", ("audio", "speaker", "text"), rows)
    return train_language(directory / "recordings.csv", directory, channel_sampler=channel_sampler)
