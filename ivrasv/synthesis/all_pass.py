"""A random all-pass filter, which changes a waveform and preserves its magnitude spectrum."""

import numpy as np

from ivrasv.speech.audio import RATE, Samples

MAX_DELAY_SECONDS = 0.02
_KNOT_SPACING_HZ = 100


class AllPassFilter:
    """Applies a random, piecewise linear group delay by circular convolution over `fft_size` samples."""

    def __init__(self, fft_size: int, rng: np.random.Generator) -> None:
        bins_hz = np.fft.rfftfreq(fft_size, 1 / RATE)
        knots_hz = np.arange(0, RATE, _KNOT_SPACING_HZ)
        delays_seconds = np.interp(bins_hz, knots_hz, rng.uniform(0, MAX_DELAY_SECONDS, len(knots_hz)))
        self._fft_size = fft_size
        self._response = np.exp(-2j * np.pi * np.cumsum(delays_seconds) * bins_hz[1])

    def __call__(self, samples: Samples) -> Samples:
        filtered = np.fft.irfft(np.fft.rfft(samples, self._fft_size) * self._response, self._fft_size)
        return filtered[: len(samples)].astype(np.float32)
