"""In-band detection of DTMF tones (ITU-T Q.23)."""

import numpy as np

from ivrasv.kernels.dtmf import BLOCK_SAMPLES, DtmfFilterBank
from ivrasv.speech.audio import RATE, Samples

ROW_FREQUENCIES_HZ = (697, 770, 852, 941)
COLUMN_FREQUENCIES_HZ = (1209, 1336, 1477, 1633)
KEYPAD_LAYOUT = "123A456B789C*0#D"
"""The digits in row-major order."""

_MAX_RELATIVE_FREQUENCY_ERROR = 0.025
# The peak search is wider than the tolerance, so that an off-frequency tone is found and then rejected.
_RELATIVE_SEARCH_WIDTH = 2 * _MAX_RELATIVE_FREQUENCY_ERROR
_MIN_TONE_ENERGY_FRACTION = 0.95
_FFT_SIZE = 2048


def _build_sinusoid_basis(frequencies_hz: tuple[float, ...], sample_count: int) -> Samples:
    """Return cosines and then sines as columns of about unit norm: (sample_count, 2 * frequency count)."""
    phases = 2 * np.pi / RATE * np.outer(np.arange(sample_count), frequencies_hz)
    return np.array(np.hstack([np.cos(phases), np.sin(phases)]) * (2 / sample_count) ** 0.5, np.float32)


_FILTER_BASIS = _build_sinusoid_basis(ROW_FREQUENCIES_HZ + COLUMN_FREQUENCIES_HZ, BLOCK_SAMPLES)


class InbandDtmfDetector(DtmfFilterBank):
    """A two-stage detector.

    A cheap filter bank proposes a digit. A least-squares fit to two blocks then prevents talk-off, the
    detection of speech as a digit.
    """

    def __init__(self) -> None:
        super().__init__(_FILTER_BASIS, KEYPAD_LAYOUT, _is_tone_pair)


def _is_tone_pair(samples: Samples, digit_index: int) -> bool:
    """Return whether two steady sinusoids near the digit's frequencies explain nearly all the energy."""
    spectrum = np.abs(np.fft.rfft(samples, _FFT_SIZE))
    row, column = divmod(digit_index, len(COLUMN_FREQUENCIES_HZ))
    peak_frequencies_hz = []
    for nominal_hz in ROW_FREQUENCIES_HZ[row], COLUMN_FREQUENCIES_HZ[column]:
        first_bin = round(nominal_hz * (1 - _RELATIVE_SEARCH_WIDTH) * _FFT_SIZE / RATE)
        last_bin = round(nominal_hz * (1 + _RELATIVE_SEARCH_WIDTH) * _FFT_SIZE / RATE)
        peak_hz = (first_bin + int(spectrum[first_bin : last_bin + 1].argmax())) * RATE / _FFT_SIZE
        if abs(peak_hz / nominal_hz - 1) > _MAX_RELATIVE_FREQUENCY_ERROR:
            return False
        peak_frequencies_hz.append(peak_hz)
    basis = _build_sinusoid_basis(tuple(peak_frequencies_hz), len(samples))
    residual_energy = np.linalg.lstsq(basis, samples)[1][0]
    return bool(residual_energy < (1 - _MIN_TONE_ENERGY_FRACTION) * samples.dot(samples))
