"""Log-mel energies and mel-frequency cepstral coefficients (MFCCs), as in the segmentation paper.

Frame t covers samples 80 t to 80 t + 204. Incomplete frames are dropped.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from ivrasv.kernels.filterbank import FilterBank, Projection, append_deltas
from ivrasv.speech.audio import PCM_FULL_SCALE, RATE, Samples

# Features or scores, with shape (frames, dimensions).
type Frames = NDArray[np.float32]

HOP = 80  # samples
WINDOW_LENGTH = 204  # samples: 25.6 ms, rounded down as in HTK and Kaldi
WINDOW_OFFSET = (WINDOW_LENGTH - HOP) // 2  # samples from the start of a window to its central hop
FRAME_RATE = RATE // HOP
FFT_SIZE = 256
PRE_EMPHASIS = 0.97
MEL_BAND_COUNT = 24
LOW_CUTOFF_HZ = 300
HIGH_CUTOFF_HZ = 3400
MFCC_COUNT = 13
LIFTER = 22


def frame_to_seconds(frame: int) -> float:
    """Return the start time of the central 10 ms of a frame's window."""
    return (frame * HOP + WINDOW_OFFSET) / RATE


def seconds_to_frame(seconds: float) -> int:
    """Return the nearest non-negative frame index. This is the inverse of `frame_to_seconds`."""
    return max(round((seconds - frame_to_seconds(0)) * FRAME_RATE), 0)


def _hz_to_mel(frequency_hz: NDArray[np.float64] | float) -> NDArray[np.float64]:
    return np.asarray(1127 * np.log1p(frequency_hz / 700))


@cache
def get_filter_bank(
    band_count: int = MEL_BAND_COUNT, low_hz: float = LOW_CUTOFF_HZ, high_hz: float = HIGH_CUTOFF_HZ
) -> FilterBank:
    """Return a bank of triangular filters, equally spaced on the mel scale, with a Hamming window."""
    return FilterBank(compute_window(), HOP, PRE_EMPHASIS, compute_mel_filters(band_count, low_hz, high_hz))


def compute_mel_filters(band_count: int, low_hz: float, high_hz: float) -> NDArray[np.float64]:
    """Return the filters' gains, with shape (FFT_SIZE / 2, bands)."""
    edges, spacing = np.linspace(_hz_to_mel(low_hz), _hz_to_mel(high_hz), band_count + 2, retstep=True)
    bin_mels = _hz_to_mel(np.arange(FFT_SIZE // 2, dtype=np.float64) * RATE / FFT_SIZE)
    return np.asarray(np.maximum(0, 1 - np.abs(bin_mels[:, None] - edges[1:-1]) / spacing))


def compute_window() -> NDArray[np.float32]:
    # On the scale of 16-bit PCM, the energy floor of 1 is just below the quantisation noise.
    return (np.hamming(WINDOW_LENGTH) * PCM_FULL_SCALE).astype(np.float32)


def compute_log_mel(
    samples: Samples,
    band_count: int = MEL_BAND_COUNT,
    low_hz: float = LOW_CUTOFF_HZ,
    high_hz: float = HIGH_CUTOFF_HZ,
) -> Frames:
    """Return the natural logarithms of the band energies, with shape (frames, bands). Silence gives 0."""
    return get_filter_bank(band_count, low_hz, high_hz)(np.ascontiguousarray(samples, np.float32))


@cache
def get_dct() -> Projection:
    """Return the liftered DCT-II from MEL_BAND_COUNT log energies to MFCC_COUNT cepstra, starting at c0."""
    orders = np.arange(MFCC_COUNT)
    angles = np.pi / MEL_BAND_COUNT * np.outer(np.arange(MEL_BAND_COUNT) + 0.5, orders)
    basis = np.sqrt(2 / MEL_BAND_COUNT) * np.cos(angles)
    basis[:, 0] /= np.sqrt(2)
    lifter_weights = 1 + LIFTER / 2 * np.sin(np.pi * orders / LIFTER)
    return Projection(basis * lifter_weights, np.zeros(MFCC_COUNT))


def compute_mfcc(samples: Samples) -> Frames:
    """Return 13 MFCCs with deltas and delta-deltas, with shape (frames, 39). CMN is not applied."""
    return append_deltas(get_dct()(compute_log_mel(samples)))
