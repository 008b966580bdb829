"""An example expert, which scores a token by the log-likelihood ratio of its pitch: speaker against world."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.stats import t as student_t

from ivrasv.speech.answer import Answer
from ivrasv.speech.audio import RATE, Samples
from ivrasv.speech.features import HOP
from ivrasv.voice.arrays import Array, Tree
from ivrasv.voice.experts.expert import Expert, Place, Scorer, Take

FRAME_SAMPLES = 512
# The candidate pitch periods, in samples: 320 Hz down to 70 Hz.
PERIODS = np.arange(RATE // 320, RATE // 70)
# Only the frames above this quantile of level are analysed.
LEVEL_QUANTILE = 0.6
# Student's t has heavy tails, which tolerate octave errors in the pitch estimate.
DEGREES_OF_FREEDOM = 3


class Pitch(Expert):
    # The recipe's `options` arrive as keyword arguments, validated against these annotations.
    def __init__(self, place: Place, *, semitones: Annotated[float, Field(gt=0)] = 2.0) -> None:
        super().__init__(place)
        self._speaker_scale = semitones  # The variation of one speaker's pitch.

    def observe(self, answer: Answer) -> list[Array]:
        return [
            estimate_pitch(answer.samples[token.start * HOP : token.end * HOP]) for token in answer.tokens
        ]

    def learn(self, voices: Sequence[Sequence[Take]]) -> Tree:
        pitches = np.array([take.observation for takes in voices for take in takes])
        return {"centre": pitches.mean(axis=0), "spread": pitches.std(axis=0)}

    def enrol(self, takes: Sequence[Take]) -> Tree:
        return {"centre": np.median([take.observation for take in takes], axis=0)}

    def scorer(self, speakers: Sequence[Tree]) -> Scorer:
        centres = np.array([speaker["centre"] for speaker in speakers])  # (speakers, 1)

        def score_takes(takes: Sequence[Take]) -> Array:
            pitches = np.concatenate([take.observation for take in takes])  # (takes,)
            speaker_scores = student_t.logpdf(pitches, DEGREES_OF_FREEDOM, centres, self._speaker_scale)
            world_scores = student_t.logpdf(
                pitches, DEGREES_OF_FREEDOM, self.world["centre"], self.world["spread"]
            )
            return np.asarray(speaker_scores - world_scores)

        return score_takes


def estimate_pitch(samples: Samples) -> Array:
    """Return the median cepstral pitch of the loudest frames, in semitones above 1 Hz, with shape (1,)."""
    padded = np.pad(samples, FRAME_SAMPLES // 2)
    frames = np.lib.stride_tricks.sliding_window_view(padded, FRAME_SAMPLES)[::HOP]
    levels = frames.std(axis=1)
    loud_frames = frames[levels >= np.quantile(levels, LEVEL_QUANTILE)]
    spectra = np.fft.rfft(loud_frames * np.hanning(FRAME_SAMPLES))
    cepstra = np.fft.irfft(np.log(np.abs(spectra) + 1e-6))
    period = np.median(PERIODS[cepstra[:, PERIODS].argmax(axis=1)])
    return np.array([12 * np.log2(RATE / period)])
