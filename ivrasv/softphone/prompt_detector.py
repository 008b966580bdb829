"""Detects the daemon's prompt clips in a call's audio with a bank of matched filters."""

from dataclasses import dataclass

import numpy as np
from scipy import fft

from ivrasv.dialog.prompts import PromptSet
from ivrasv.speech.audio import RATE, Samples

# A sample above this amplitude is an onset: it may belong to the start of a clip.
_ONSET_AMPLITUDE = 0.02
# A clip may start this long before its onset, if it starts softly or its first packets are lost.
_LOOKBACK_SAMPLES = RATE // 4
_WINDOW_SAMPLES = 6144
_TEMPLATE_SAMPLES = _WINDOW_SAMPLES - _LOOKBACK_SAMPLES - RATE // 25
# The band below 2 kHz distinguishes the clips at half the cost. Its inverse FFT has half the sample rate.
_DECIMATION = 2
_BIN_COUNT = _WINDOW_SAMPLES // (2 * _DECIMATION) + 1
_LAG_COUNT = (_WINDOW_SAMPLES - _TEMPLATE_SAMPLES) // _DECIMATION
# With half of the packets lost, the normalised correlation is still about 0.7.
_CORRELATION_THRESHOLD = 0.55
# Packet loss concealment can extend a clip into the silence after it.
_CLIP_END_MARGIN_SAMPLES = RATE // 12
_MIN_ONSET_INTERVAL_SAMPLES = RATE // 10


@dataclass(frozen=True, slots=True)
class Detection:
    """A detected clip. `start` and `end` are sample indices in the call's audio."""

    name: str
    start: int
    end: int


class PromptTemplates:
    """A matched filter for the beginning of each clip. Any number of calls can share one instance."""

    def __init__(self, prompts: PromptSet) -> None:
        self.prompts = prompts
        self._clip_names = list(prompts.clips)
        # Shape (clip_count, _BIN_COUNT).
        spectra = np.stack(
            [
                fft.rfft(clip[:_TEMPLATE_SAMPLES], _WINDOW_SAMPLES)[:_BIN_COUNT]
                for clip in prompts.clips.values()
            ]
        )
        self._filters = spectra.conj() / np.linalg.norm(fft.irfft(spectra), axis=1, keepdims=True)

    def match_window(self, window: Samples, window_start: int) -> Detection | None:
        """Return the clip that starts early in `window`, or None if no filter matches.

        `window` has shape (_WINDOW_SAMPLES,) and begins at index `window_start` of the call's audio.
        """
        spectrum = fft.rfft(window)[:_BIN_COUNT]
        # Shape (clip_count, _LAG_COUNT).
        correlations = np.abs(fft.irfft(self._filters * spectrum)[:, :_LAG_COUNT])
        clip_index, lag = divmod(int(correlations.argmax()), _LAG_COUNT)
        name = self._clip_names[clip_index]
        clip_length = len(self.prompts.clips[name])
        matched_samples = fft.irfft(spectrum)[lag : lag + min(clip_length, _TEMPLATE_SAMPLES) // _DECIMATION]
        if correlations[clip_index, lag] <= _CORRELATION_THRESHOLD * np.linalg.norm(matched_samples):
            return None
        start = window_start + _DECIMATION * lag
        return Detection(name, start, start + clip_length)


class PromptDetector:
    """Detects clips in the audio stream of one call. It skips the rest of a clip that it has detected."""

    def __init__(self, templates: PromptTemplates) -> None:
        self.sample_count = 0
        self._templates = templates
        self._buffer: Samples = np.zeros(_LOOKBACK_SAMPLES, np.float32)
        self._search_start = 0
        self._onset: int | None = None

    @property
    def has_pending_onset(self) -> bool:
        """Whether a sound has started that is still too short to match."""
        return self._onset is not None

    def feed(self, samples: Samples) -> list[Detection]:
        """Append `samples` to the stream, and return the clips that they make detectable."""
        self.sample_count += len(samples)
        self._buffer = np.concatenate([self._buffer[-_WINDOW_SAMPLES:], samples])
        buffer_start = self.sample_count - len(self._buffer)
        detections = []
        while (onset := self._find_onset(buffer_start)) is not None:
            window_start = onset - _LOOKBACK_SAMPLES
            if self.sample_count < window_start + _WINDOW_SAMPLES:
                break
            window = self._buffer[window_start - buffer_start :][:_WINDOW_SAMPLES]
            self._onset = None
            self._search_start = onset + _MIN_ONSET_INTERVAL_SAMPLES
            if detection := self._templates.match_window(window, window_start):
                detections.append(detection)
                self._search_start = max(self._search_start, detection.end + _CLIP_END_MARGIN_SAMPLES)
        return detections

    def _find_onset(self, buffer_start: int) -> int | None:
        if self._onset is None and self._search_start < self.sample_count:
            unsearched = self._buffer[self._search_start - buffer_start :]
            loud_offsets = np.flatnonzero(np.abs(unsearched) > _ONSET_AMPLITUDE)
            self._onset = self._search_start + int(loud_offsets[0]) if len(loud_offsets) else None
            self._search_start = self.sample_count
        return self._onset
