"""The detection of AudioSocket audio that is not 16-bit linear at 8 kHz."""

import numpy as np
import pytest

from ivrasv.telephony.asterisk.format_check import AudioFormatChecker
from ivrasv.telephony.clip import ENCODERS, Codec
from tests.support.legs import make_tone

QUIET_NOISE = np.random.default_rng(0).normal(0, 3e-4, 480).astype(np.float32)
LOUD_TONE = make_tone(400, 0.06, level=0.9)
SPEECH_LEVEL_TONE = make_tone(400, 0.06)


def find_mismatch(payload, interval_seconds):
    checker = AudioFormatChecker()
    times = np.arange(0, 5, interval_seconds)
    return next(filter(None, (checker.check_payload(payload, time) for time in times)), None)


@pytest.mark.parametrize("codec", [Codec.PCMU, Codec.PCMA])
@pytest.mark.parametrize("samples", [np.zeros(480, np.float32), QUIET_NOISE, SPEECH_LEVEL_TONE])
@pytest.mark.parametrize("frame_samples", [160, 320])
def test_g711_is_detected(codec, samples, frame_samples):
    assert "compressed" in find_mismatch(ENCODERS[codec](samples[:frame_samples]), frame_samples / 8000)


def test_16_khz_linear_is_detected():
    assert "2.0 times" in find_mismatch(ENCODERS[Codec.SLIN](QUIET_NOISE[:320]), 0.02)


@pytest.mark.parametrize(
    ("samples", "interval_seconds"),
    [(LOUD_TONE[:80], 0.01), (LOUD_TONE, 0.06), (SPEECH_LEVEL_TONE[:160], 0.04), (QUIET_NOISE[:80], 0.02)],
    ids=["10-ms", "60-ms", "half-lost", "short-and-half-lost"],
)
def test_linear_audio_passes(samples, interval_seconds):
    assert find_mismatch(ENCODERS[Codec.SLIN](samples), interval_seconds) is None
