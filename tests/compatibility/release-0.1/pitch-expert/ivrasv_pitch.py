"""An expert that asks whether a token's pitch is likelier from the claimed speaker than from anybody."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.stats import t as student

from ivrasv.speech.answer import Answer
from ivrasv.speech.audio import RATE, Samples
from ivrasv.speech.features import HOP
from ivrasv.voice.arrays import Array, Tree
from ivrasv.voice.experts.expert import Expert, Place, Scorer, Take

FRAME = 512
PERIODS = np.arange(RATE // 320, RATE // 70)
# A pitch is sometimes found an octave off, and heavy tails forgive that.
FREEDOM = 3


class Pitch(Expert):
    # The recipe's `options` arrive as keywords, already checked against these annotations.
    def __init__(self, place: Place, *, semitones: Annotated[float, Field(gt=0)] = 2.0) -> None:
        super().__init__(place)
        self._spread = semitones  # of one speaker's pitch

    def observe(self, answer: Answer) -> list[Array]:
        return [pitch(answer.samples[token.start * HOP : token.end * HOP]) for token in answer.tokens]

    def learn(self, voices: Sequence[Sequence[Take]]) -> Tree:
        pitches = np.array([take.observation for voice in voices for take in voice])
        return {"centre": pitches.mean(axis=0), "spread": pitches.std(axis=0)}

    def enrol(self, takes: Sequence[Take]) -> Tree:
        return {"centre": np.median([take.observation for take in takes], axis=0)}

    def scorer(self, speakers: Sequence[Tree]) -> Scorer:
        centres = np.array([speaker["centre"] for speaker in speakers])

        def score(takes: Sequence[Take]) -> Array:
            pitches = np.concatenate([take.observation for take in takes])
            anybody = student.logpdf(pitches, FREEDOM, self.world["centre"], self.world["spread"])
            return np.asarray(student.logpdf(pitches, FREEDOM, centres, self._spread) - anybody)

        return score


def pitch(samples: Samples) -> Array:
    """In semitones above 1 Hz. A frame's period is the peak of its cepstrum, and the loud frames vote."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, FRAME // 2), FRAME)[::HOP]
    loud = frames[frames.std(axis=1) >= np.quantile(frames.std(axis=1), 0.6)]
    cepstra = np.fft.irfft(np.log(np.abs(np.fft.rfft(loud * np.hanning(FRAME))) + 1e-6))
    return np.array([12 * np.log2(RATE / np.median(PERIODS[cepstra[:, PERIODS].argmax(axis=1)]))])
