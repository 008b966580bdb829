"""Telephone channel simulation: reverberation, additive noise, handset response, level and codec."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import soundfile
from numpy.typing import NDArray
from scipy import fft

from ivrasv.errors import InputError
from ivrasv.speech.audio import RATE, Samples, read_audio

# The probability of each libsndfile subtype on a degraded channel.
CODEC_PROBABILITIES = {
    "GSM610": 0.36,
    "ALAW": 0.24,
    "ULAW": 0.2,
    "IMA_ADPCM": 0.12,
    "G721_32": 0.04,
    "NMS_ADPCM_16": 0.04,
}

_CLEAN_CHANNEL_PROBABILITY = 0.25
_CLEAN_SNR_RANGE_DB = (30, 48)
_CLEAN_LEVEL_RANGE_DB = (-32, -18)
_DEGRADED_SNR_RANGE_DB = (12, 28)
_DEGRADED_LEVEL_RANGE_DB = (-34, -14)
_TRAINING_SNR_RANGE_DB = (7, 34)

_LOW_CUTOFF_RANGE_HZ = (60, 380)
_HIGH_CUTOFF_RANGE_HZ = (3150, 4000)
_RESPONSE_GRID_SIZE = 257

_IMPULSE_RESPONSE_SAMPLES = RATE // 2
# Cumulative probabilities: no reverberation, then a measured impulse response. The rest are synthetic.
_ANECHOIC_THRESHOLD = 0.15
_MEASURED_RESPONSE_THRESHOLD = 0.65
_RT60_RANGE_SECONDS = (0.05, 0.7)
_DIRECT_TO_REVERBERANT_RANGE_DB = (0, 20)
_SYNTHETIC_NOISE_PROBABILITY = 0.2
_NOISE_FLOOR_ATTENUATION_RANGE_DB = (8, 25)

_LEVEL_BLOCK_SAMPLES = RATE // 50
_ACTIVE_POWER_RATIO = 10**-2.5  # -25 dB
_FADE_SECONDS = 0.015


@dataclass(frozen=True)
class HandsetResponse:
    """A band-pass frequency response whose gain in dB is piecewise linear between the cutoffs."""

    frequencies_hz: NDArray[np.float64]
    gains_db: NDArray[np.float64]
    low_hz: float
    high_hz: float

    @classmethod
    def sample_random(cls, rng: np.random.Generator) -> Self:
        """Return a response with random spectral tilt, ripple and cutoff frequencies."""
        frequencies_hz = np.sort(np.r_[0, rng.uniform(100, 3900, rng.integers(5, 14)), RATE / 2])
        tilt_db = rng.normal(0, 2) * np.log2(np.maximum(frequencies_hz, 150) / 1000)
        ripple_db = rng.normal(0, rng.uniform(1, 4), len(frequencies_hz))
        low_hz = rng.uniform(*_LOW_CUTOFF_RANGE_HZ)
        high_hz = rng.uniform(*_HIGH_CUTOFF_RANGE_HZ)
        return cls(frequencies_hz, tilt_db + ripple_db, low_hz, high_hz)

    def compute_gain(self, frequencies_hz: NDArray[np.floating]) -> NDArray[np.float32]:
        """Return the linear gain at each of `frequencies_hz`."""
        frequencies_hz = np.maximum(frequencies_hz, 1.0)
        # These are Butterworth magnitudes: a 3rd-order high-pass and a 20th-order low-pass.
        high_pass_loss = 1 + (self.low_hz / frequencies_hz) ** 6
        low_pass_loss = 1 + (frequencies_hz / self.high_hz) ** 40
        passband_gain = 10 ** (np.interp(frequencies_hz, self.frequencies_hz, self.gains_db) / 20)
        return np.asarray(passband_gain / np.sqrt(high_pass_loss * low_pass_loss), np.float32)


@dataclass(frozen=True)
class SimulatedChannel:
    """The acoustic conditions of one call, which all of its answers share."""

    handset: HandsetResponse
    impulse_response: Samples | None
    noise: Samples
    snr_db: float
    level_db: float
    codec: str

    def apply(self, speech: Samples, rng: np.random.Generator) -> Samples:
        """Return `speech` as the far end receives it, with the same length and no delay."""
        fft_size = fft.next_fast_len(len(speech) + _IMPULSE_RESPONSE_SAMPLES, real=True)
        bins_hz = fft.rfftfreq(fft_size, 1 / RATE)
        grid_hz = np.linspace(0, RATE / 2, _RESPONSE_GRID_SIZE)
        response = np.interp(bins_hz, grid_hz, self.handset.compute_gain(grid_hz)).astype(np.float32)

        spectrum = fft.rfft(speech, fft_size) * response
        if self.impulse_response is not None:
            spectrum *= fft.rfft(self.impulse_response, fft_size)
        filtered_speech = fft.irfft(spectrum, fft_size)[: len(speech)]

        noise_offset = rng.integers(len(self.noise))
        noise = np.resize(np.roll(self.noise, -noise_offset), len(speech))
        noise = fft.irfft(fft.rfft(noise, fft_size) * response, fft_size)[: len(speech)]
        noise = noise / compute_active_level(noise) * 10 ** (-self.snr_db / 20)

        mixture = filtered_speech / compute_active_level(filtered_speech) + noise
        return transcode(mixture * 10 ** (self.level_db / 20), self.codec)


class ChannelSampler:
    """Samples channels from recorded and synthetic noises and room impulse responses."""

    def __init__(self, noises: Sequence[Samples] = (), impulse_responses: Sequence[Samples] = ()) -> None:
        self._noises = [noise for noise in noises if noise.any()]
        # Starting each response at its direct path keeps the speech aligned with its labels.
        self._impulse_responses = [
            response[np.abs(response).argmax() :][:_IMPULSE_RESPONSE_SAMPLES]
            for response in impulse_responses
        ]

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load the audio files in the subdirectories `noise` and `rooms` of `directory`."""
        noises = _read_audio_files(directory / "noise")
        impulse_responses = _read_audio_files(directory / "rooms")
        if not noises or not impulse_responses:
            raise InputError(
                f"{directory}: the subdirectories `noise` and `rooms` must both contain audio files, "
                f"got {len(noises)} and {len(impulse_responses)}."
            )
        return cls(noises, impulse_responses)

    def sample_clean(
        self, rng: np.random.Generator, handset: HandsetResponse | None = None
    ) -> SimulatedChannel:
        """Return a G.711 channel with a high SNR and no reverberation. `handset` defaults to a random one."""
        return SimulatedChannel(
            handset=handset or HandsetResponse.sample_random(rng),
            impulse_response=None,
            noise=_generate_coloured_noise(rng),
            snr_db=rng.uniform(*_CLEAN_SNR_RANGE_DB),
            level_db=rng.uniform(*_CLEAN_LEVEL_RANGE_DB),
            codec="ULAW",
        )

    def sample_degraded(
        self, rng: np.random.Generator, snr_db: tuple[float, float] = _DEGRADED_SNR_RANGE_DB
    ) -> SimulatedChannel:
        """Return a channel with a random handset, room, noise and codec, and an SNR in the range `snr_db`."""
        codec = str(rng.choice(list(CODEC_PROBABILITIES), p=list(CODEC_PROBABILITIES.values())))
        return SimulatedChannel(
            impulse_response=self._sample_impulse_response(rng),
            noise=self._sample_noise(rng),
            handset=HandsetResponse.sample_random(rng),
            snr_db=rng.uniform(*snr_db),
            level_db=rng.uniform(*_DEGRADED_LEVEL_RANGE_DB),
            codec=codec,
        )

    def sample_mixed(self, rng: np.random.Generator) -> SimulatedChannel:
        """Return a clean or degraded channel from the distribution that the models are trained on."""
        if rng.random() < _CLEAN_CHANNEL_PROBABILITY:
            return self.sample_clean(rng)
        return self.sample_degraded(rng, _TRAINING_SNR_RANGE_DB)

    def _sample_impulse_response(self, rng: np.random.Generator) -> Samples | None:
        selector = rng.random()
        if selector < _ANECHOIC_THRESHOLD:
            return None
        if self._impulse_responses and selector < _MEASURED_RESPONSE_THRESHOLD:
            # Resampling shifts a room's resonances, so a few measured responses yield many.
            response = self._impulse_responses[rng.integers(len(self._impulse_responses))]
            sample_count = min(int(len(response) * rng.uniform(0.75, 1.3)), _IMPULSE_RESPONSE_SAMPLES)
            return np.asarray(fft.irfft(fft.rfft(response), sample_count), np.float32)
        return _generate_impulse_response(rng)

    def _sample_noise(self, rng: np.random.Generator) -> Samples:
        synthetic_noise = _generate_coloured_noise(rng)
        if not self._noises or rng.random() < _SYNTHETIC_NOISE_PROBABILITY:
            return synthetic_noise
        noise = self._noises[rng.integers(len(self._noises))]
        attenuation_db = rng.uniform(*_NOISE_FLOOR_ATTENUATION_RANGE_DB)
        noise_floor = np.resize(synthetic_noise, len(noise)) * 10 ** (-attenuation_db / 20)
        return np.asarray(noise / noise.std() + noise_floor, np.float32)


def compute_active_level(samples: Samples) -> float:
    """Return the RMS of the 20 ms blocks whose power is within 25 dB of the maximum."""
    block_count = max(len(samples) // _LEVEL_BLOCK_SAMPLES, 1)
    power = np.square(np.resize(samples, (block_count, _LEVEL_BLOCK_SAMPLES))).mean(axis=1)
    return float(np.sqrt(power[power >= power.max() * _ACTIVE_POWER_RATIO].mean())) + 1e-9


def transcode(samples: Samples, codec: str) -> Samples:
    """Encode `samples` with the libsndfile subtype `codec`, and return the decoded audio."""
    buffer = io.BytesIO()
    soundfile.write(buffer, np.clip(samples, -0.999, 0.999), RATE, codec, format="WAV")
    buffer.seek(0)
    return np.asarray(soundfile.read(buffer, dtype="float32")[0][: len(samples)])


def join_words(
    words: Sequence[Samples],
    rng: np.random.Generator,
    max_pause_seconds: float = 0.12,
    margin_seconds: float = 0.3,
) -> tuple[Samples, list[tuple[int, int]]]:
    """Concatenate `words` with random pauses, and return the utterance and each word's sample range.

    The utterance starts and ends with `margin_seconds` of silence.
    """
    margin_samples = int(margin_seconds * RATE)
    spans = []
    offset = margin_samples
    for word in words:
        spans.append((offset, offset + len(word)))
        offset += len(word) + int(rng.uniform(0, max_pause_seconds) * RATE)
    speech = np.zeros(spans[-1][1] + margin_samples, np.float32)
    for word, (start, end) in zip(words, spans, strict=True):
        fade_in = np.minimum(np.arange(len(word), dtype=np.float32) / (_FADE_SECONDS * RATE), 1)
        speech[start:end] = word * fade_in * fade_in[::-1]
    return speech, spans


def _read_audio_files(directory: Path) -> list[Samples]:
    return [read_audio(path, 1) for path in sorted(directory.glob("*")) if path.suffix not in ("", ".md")]


def _generate_impulse_response(rng: np.random.Generator) -> Samples:
    """Return a unit impulse followed by exponentially decaying Gaussian noise."""
    times_seconds = np.arange(_IMPULSE_RESPONSE_SAMPLES) / RATE
    noise = rng.normal(size=len(times_seconds))
    response = noise * 10 ** (-3 * times_seconds / rng.uniform(*_RT60_RANGE_SECONDS))
    response *= 10 ** (-rng.uniform(*_DIRECT_TO_REVERBERANT_RANGE_DB) / 20) / np.linalg.norm(response)
    response[0] = 1
    return response.astype(np.float32)


def _generate_coloured_noise(rng: np.random.Generator) -> Samples:
    """Return two seconds of unit-variance noise, with a spectral slope between white and brown."""
    bin_count = RATE + 1
    spectrum = rng.standard_normal(2 * bin_count, np.float32).view(np.complex64)
    # The offset flattens the slope below 100 Hz, which would otherwise hold most of the power.
    offset_bins = np.arange(200, bin_count + 200, dtype=np.float32)
    noise = fft.irfft(spectrum * offset_bins ** -rng.uniform(0, 1))
    return np.asarray(noise / noise.std(), np.float32)
