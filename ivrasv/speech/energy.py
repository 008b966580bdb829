"""Short-time energy, silence trimming and level normalisation."""

import numpy as np

from ivrasv.speech.audio import RATE, Samples

ENVELOPE_FRAME_SAMPLES = RATE // 100

_TARGET_LEVEL_DBFS = -22  # a typical speech level on a telephone channel
_MAX_PEAK = 0.9


def compute_rms_envelope(samples: Samples) -> Samples:
    """Return the root mean square of each complete 10 ms frame, with shape (frames,)."""
    frame_count = len(samples) // ENVELOPE_FRAME_SAMPLES
    frames = samples[: frame_count * ENVELOPE_FRAME_SAMPLES].reshape(-1, ENVELOPE_FRAME_SAMPLES)
    return np.asarray(
        np.sqrt(np.einsum("ij,ij->i", frames, frames) / ENVELOPE_FRAME_SAMPLES), dtype=np.float32
    )


def trim_silence(samples: Samples, below_db: float = 40) -> Samples:
    """Remove the leading and trailing frames that are at least `below_db` below the loudest frame.

    The result is empty if all samples are zero.
    """
    envelope = compute_rms_envelope(samples)
    active_frames = np.flatnonzero(envelope > envelope.max(initial=0) * 10 ** (-below_db / 20))
    if not len(active_frames):
        return samples[:0]
    return samples[
        active_frames[0] * ENVELOPE_FRAME_SAMPLES : (active_frames[-1] + 1) * ENVELOPE_FRAME_SAMPLES
    ]


def normalise_level(samples: Samples) -> Samples:
    """Scale `samples` to the target level, or to a lower level if the peak would exceed its limit."""
    level_gain = 10 ** (_TARGET_LEVEL_DBFS / 20) / float(samples.std())
    peak_gain = _MAX_PEAK / float(np.abs(samples).max())
    return samples * np.float32(min(level_gain, peak_gain))


def make_silence(seconds: float) -> Samples:
    return np.zeros(round(seconds * RATE), np.float32)
