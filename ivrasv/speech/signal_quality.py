"""Measures an answer's speech level and signal-to-noise ratio (SNR), and rejects unusable audio."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ivrasv.outcome import Reason
from ivrasv.speech.answer import Token
from ivrasv.speech.audio import Samples
from ivrasv.speech.features import HOP

MIN_LEVEL_DBFS = -55
MIN_SNR_DB = 3
# Stricter limits apply if the text check has failed, because poor audio is then the probable cause.
MISMATCH_MIN_LEVEL_DBFS = -48
MISMATCH_MIN_SNR_DB = 6
# Noise above this level and below this SNR masks speech.
MASKING_LEVEL_DBFS = -30
MASKING_SNR_DB = 6

_MIN_NOISE_FRAMES = 20
_POWER_FLOOR = 1e-10


@dataclass(frozen=True)
class SignalQuality:
    level_db: float
    snr_db: float

    @classmethod
    def measure(cls, samples: Samples, tokens: Sequence[Token]) -> Self:
        """Measure the mean power of the tokens, relative to the median power of the other frames."""
        frames = samples[: len(samples) // HOP * HOP].reshape(-1, HOP)
        if not len(frames):
            return cls(_power_to_db(0), 0.0)
        # This is each frame's variance, which excludes any DC offset.
        powers = np.einsum("ij,ij->i", frames, frames) / HOP - np.square(frames.sum(1) / HOP)
        is_speech = np.zeros(len(powers), bool)
        for token in tokens:
            is_speech[token.start : token.end] = True
        level_db = _power_to_db(powers[is_speech].mean() if is_speech.any() else powers.mean())
        noise_powers = np.sort(powers[~is_speech])
        if len(noise_powers) >= _MIN_NOISE_FRAMES:
            noise_power = noise_powers[len(noise_powers) // 2]
        else:
            # In a recording that is trimmed to its words, only the quietest frame shows the noise floor.
            noise_power = powers.min()
        return cls(level_db, level_db - _power_to_db(noise_power))

    @property
    def is_noise_dominated(self) -> bool:
        """Whether the noise is as loud as a voice, so that speech could be present but undetected."""
        return self.level_db > MASKING_LEVEL_DBFS and self.snr_db < MASKING_SNR_DB

    def get_rejection_reason(self, text_matches: bool) -> Reason | None:
        """Return too-quiet, too-noisy, or None if the audio is usable."""
        if self.level_db < (MIN_LEVEL_DBFS if text_matches else MISMATCH_MIN_LEVEL_DBFS):
            return Reason.TOO_QUIET
        if self.snr_db < (MIN_SNR_DB if text_matches else MISMATCH_MIN_SNR_DB):
            return Reason.TOO_NOISY
        return None


def _power_to_db(power: float) -> float:
    return float(10 * np.log10(max(power, _POWER_FLOOR)))
