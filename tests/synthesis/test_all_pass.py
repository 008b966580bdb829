import numpy as np

from ivrasv.speech.audio import RATE
from ivrasv.synthesis.all_pass import AllPassFilter


def test_all_pass_filter_on_noise_changes_only_phase():
    rng = np.random.default_rng(0)
    noise = rng.standard_normal(RATE, np.float32)

    filtered = AllPassFilter(RATE, rng)(noise)

    # The DC and Nyquist bins of a real signal cannot take an arbitrary phase.
    filtered_magnitudes = np.abs(np.fft.rfft(filtered))[1:-1]
    np.testing.assert_allclose(filtered_magnitudes, np.abs(np.fft.rfft(noise))[1:-1], atol=1e-3)
    assert abs(np.corrcoef(filtered, noise)[0, 1]) < 0.2
