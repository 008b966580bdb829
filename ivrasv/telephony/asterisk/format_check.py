"""Detects AudioSocket audio that is labelled as 16-bit linear at 8 kHz, but is not.

Without `c(slin)` in its dial string, Asterisk sends the caller's codec unchanged.
"""

import numpy as np

from ivrasv.speech.audio import RATE, decode_pcm16

BYTES_PER_SAMPLE = 2

_WINDOW_SECONDS = 1.0
_MIN_WINDOW_MESSAGES = 10
_MAX_RETAINED_MESSAGES = 50
# The ratios are of the received byte rate to the expected one. G.711 has 0.5, and 16 kHz audio has 2.
_MIN_RATE_RATIO = 0.75
_MAX_RATE_RATIO = 1.5
# One window may be fast because of a backlog.
_MAX_FAST_WINDOW_COUNT = 3
# Compressed audio is nearly full-scale noise when it is read as linear samples, and speech is not.
_MAX_LINEAR_RMS = 0.3
_ULAW_SILENCE = b"\xff"


class AudioFormatChecker:
    """Measures the byte rate in consecutive windows."""

    def __init__(self) -> None:
        self._window_start_time = 0.0
        self._byte_count = 0
        self._payloads: list[bytes] = []
        self._fast_window_count = 0

    def check_payload(self, payload: bytes, now: float) -> str | None:
        """Return how the stream differs from the protocol's format, or None if it is not known to."""
        if not self._payloads:
            self._window_start_time = now
        elapsed_seconds = now - self._window_start_time
        if elapsed_seconds >= _WINDOW_SECONDS:
            return self._finish_window(self._byte_count / (elapsed_seconds * RATE * BYTES_PER_SAMPLE))
        self._byte_count += len(payload)
        if len(self._payloads) < _MAX_RETAINED_MESSAGES:
            self._payloads.append(payload)
        return None

    def _finish_window(self, rate_ratio: float) -> str | None:
        payloads, self._payloads = self._payloads, []
        self._byte_count = 0
        self._fast_window_count = self._fast_window_count + 1 if rate_ratio > _MAX_RATE_RATIO else 0
        if self._fast_window_count >= _MAX_FAST_WINDOW_COUNT:
            return f"the audio has {rate_ratio:.1f} times the byte rate of 16-bit linear at 8 kHz"
        # Silence suppression and packet loss also lower the rate, so the content must confirm it.
        if (
            rate_ratio < _MIN_RATE_RATIO
            and len(payloads) >= _MIN_WINDOW_MESSAGES
            and _is_compressed(payloads)
        ):
            return f"the audio is compressed, in {len(payloads[0])}-byte frames, and is not 16-bit linear"
        return None


def _is_compressed(payloads: list[bytes]) -> bool:
    audio = b"".join(payloads)
    samples = decode_pcm16(audio[: len(audio) - len(audio) % BYTES_PER_SAMPLE])
    if not len(samples):
        return False
    return not audio.strip(_ULAW_SILENCE) or float(np.mean(np.square(samples))) > _MAX_LINEAR_RMS**2
