"""Synthetic speakers, and their utterances as audio or as files."""

from functools import cache

import numpy as np
import soundfile

from ivrasv.common.csv_io import write_csv
from ivrasv.datasets.augmentation import ChannelSampler, HandsetResponse, join_words
from ivrasv.datasets.htk_labels import write_labels
from ivrasv.softphone.voice import RecordedVoice
from ivrasv.speech.answer import Token
from ivrasv.speech.audio import RATE, resample
from ivrasv.speech.features import HOP
from ivrasv.training.speaker.simulation import CorpusSpeaker, WordRecording

DIGITS = tuple("0123456789")
SEXES = {"john": "m", "rms": "m", "cori": "f", "slt": "f"}
# Each pair of consecutive texts contains every digit once.
ENROLMENT_TEXTS = ("40719", "28536", "91352", "07648", "63085", "14297")
HANDSET = HandsetResponse.sample_random(np.random.default_rng(0))


@cache
def make_speaker(name, speed=100):
    """Return a speaker with five recordings of each digit. Each `speed`, in percent, is a new speaker."""
    recordings = RecordedVoice.load_bundled(name).recordings
    words = [
        WordRecording(unit, resample(samples, RATE * speed // 100))
        for unit in DIGITS
        for samples in recordings[unit][:5]
    ]
    return CorpusSpeaker(f"{name}-{speed}", SEXES[name], words)


def make_speakers(*speeds):
    return [make_speaker(name, speed) for name in SEXES for speed in speeds]


def make_utterance(speaker, text, repetition):
    """Return the audio of `text` over a clean channel, and its reference tokens."""
    rng = np.random.default_rng(repetition)
    words_by_unit = speaker.group_by_unit()
    speech, spans = join_words([words_by_unit[unit][repetition].samples for unit in text], rng)
    tokens = [Token(unit, start // HOP, end // HOP) for unit, (start, end) in zip(text, spans, strict=True)]
    return ChannelSampler().sample_clean(rng, HANDSET).apply(speech, rng), tokens


def write_recording(directory, speaker, text, repetition):
    """Write an utterance and its label file, and return its row for a list of recordings."""
    path = directory / f"{speaker.name}-{text}-{repetition}.wav"
    samples, tokens = make_utterance(speaker, text, repetition)
    soundfile.write(path, samples, RATE)
    write_labels(path.with_suffix(".lab"), tokens)
    return path.name, speaker.name, speaker.sex, " ".join(text)


def write_enrolment_recordings(directory, speakers):
    """Write repetitions 0 to 2 of each speaker's digits, and return their rows."""
    return [
        write_recording(directory, speaker, text, index // 2)
        for speaker in speakers
        for index, text in enumerate(ENROLMENT_TEXTS)
    ]


def write_recording_list(path, rows):
    write_csv(path, ("audio", "speaker", "sex", "text"), rows)
    return path
