"""Samples augmented training batches with tensor operations, so that a GPU never waits for the CPU."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

# Resampling shifts pitch and formants, so each speed of a speaker is a class of its own.
SPEEDS = (0.875, 1.0, 1.125)
CROP_FRAME_COUNTS = (112, 160, 208)
# The tempo changes the frame step alone. Fluent callers speak faster than people who read.
TEMPO_RANGE = (0.8, 1.45)
SNR_RANGE_DB = (6.0, 45.0)
LEVEL_RANGE_DB = (-34.0, -14.0)
REVERBERATION_PROBABILITY = 0.5
BABBLE_PROBABILITY = 0.1
CLIPPING_PROBABILITY = 0.1
GAIN_CONTROL_PROBABILITY = 0.3
NOISE_SUPPRESSION_PROBABILITY = 0.3
QUANTISATION_NOISE_PROBABILITY = 0.3
BAND_MASK_PROBABILITY = 0.3
_MAX_MASKED_BANDS = 8
# Every speed times a multiple of this is a whole number of samples, and a fast FFT size.
_SAMPLE_COUNT_MULTIPLE = 2048
_GAIN_CONTROL_FRAMES = 21


@dataclass(frozen=True, repr=False)
class SpeechBank:
    """All training speech, with each speaker's recordings joined end to end."""

    samples: NDArray[np.int16]  # (renditions, samples): the original, then copies through codecs
    sample_counts: NDArray[np.int64]  # (speakers,)


@dataclass(frozen=True, repr=False)
class ChannelBank:
    """Components of simulated channels, which the sampler combines at random."""

    impulse_responses: NDArray[np.float32]  # (count, samples)
    noises: NDArray[np.float32]  # (count, samples)
    frequency_responses: NDArray[
        np.float32
    ]  # (count, points): linear gains from 0 Hz to the Nyquist frequency


@dataclass(frozen=True, repr=False)
class LogMelParameters:
    """The front end that the network will run behind."""

    window: NDArray[np.float32]  # (samples,), including the full-scale factor
    hop: int
    pre_emphasis: float
    filters: NDArray[np.float32]  # (FFT size / 2, bands)


class AugmentedBatchSampler:
    """Crops speech at random and passes each crop through a new simulated channel."""

    def __init__(
        self, speech: SpeechBank, channels: ChannelBank, front_end: LogMelParameters, device: torch.device
    ) -> None:
        self.device, self._front_end = device, front_end
        self.class_count = len(speech.sample_counts) * len(SPEEDS)
        self.band_count = front_end.filters.shape[1]
        self._samples = self._to_device(speech.samples)
        self._sample_counts = self._to_device(speech.sample_counts)
        self._offsets = self._sample_counts.cumsum(0) - self._sample_counts
        self._speaker_weights = self._sample_counts.float() ** 0.75
        self._impulse_responses = self._to_device(channels.impulse_responses)
        self._noises = self._to_device(channels.noises)
        self._frequency_responses = self._to_device(channels.frequency_responses)
        self._window = self._to_device(front_end.window)
        self._filters = self._to_device(front_end.filters)

    def sample_batch(self, batch_size: int, frame_count: int) -> tuple[Tensor, Tensor]:
        """Return log-mel frames (batch, frame_count, bands) and classes (batch,).

        `batch_size` is rounded down to a multiple of the number of speeds.
        """
        min_sample_count = frame_count * self._front_end.hop * TEMPO_RANGE[1] + len(self._window)
        sample_count = int(np.ceil(min_sample_count / _SAMPLE_COUNT_MULTIPLE)) * _SAMPLE_COUNT_MULTIPLE
        spectra, classes = self._sample_speech(batch_size // len(SPEEDS), sample_count)
        samples, noise = self._apply_channel(spectra, sample_count)
        tempos = self._draw_uniform(len(samples), TEMPO_RANGE)
        starts = (torch.arange(frame_count, device=self.device) * self._front_end.hop * tempos).long()
        power = self.compute_power_spectra(samples, starts)
        noise_power = self.compute_power_spectra(noise, starts[:, ::8]).mean(1, keepdim=True)
        power = self._apply_gain_control(self._suppress_noise(power, noise_power))
        noise_scale = self._draw_uniform(len(power), (0, 0.8)) * self._draw_flags(
            len(power), QUANTISATION_NOISE_PROBABILITY
        )
        power = power * (torch.randn_like(power) * noise_scale[..., None]).exp()
        return self._mask_bands(self.compute_log_mel(power)), classes

    def compute_power_spectra(self, samples: Tensor, starts: Tensor) -> Tensor:
        """Return (batch, frames, bins) for `samples` (batch, samples) and frame `starts` (batch, frames)."""
        rows = torch.arange(len(samples), device=self.device)[:, None]
        frames = samples.unfold(1, len(self._window), 1)[rows, starts]
        frames = frames - frames.mean(2, keepdim=True)
        frames = frames - self._front_end.pre_emphasis * torch.cat([frames[..., :1], frames[..., :-1]], 2)
        spectra: Tensor = torch.fft.rfft(frames * self._window, 2 * len(self._filters))[..., :-1]
        return spectra.real.square() + spectra.imag.square()

    def compute_log_mel(self, power: Tensor) -> Tensor:
        return (power @ self._filters).clamp_min(1).log()

    def _sample_speech(self, crops_per_speed: int, sample_count: int) -> tuple[Tensor, Tensor]:
        """Return the crops' spectra, resampled by truncation or zero padding, and their classes."""
        spectra, classes = [], []
        for speed_index, speed in enumerate(SPEEDS):
            speakers = torch.multinomial(self._speaker_weights, crops_per_speed, replacement=True)
            lengths = self._sample_counts[speakers, None]
            starts = (self._draw_uniform(crops_per_speed, (0, 1)) * lengths).long()
            indices = (starts + torch.arange(round(sample_count * speed), device=self.device)) % lengths
            renditions = torch.randint(len(self._samples), (crops_per_speed, 1), device=self.device)
            spectrum = torch.fft.rfft(
                self._samples[renditions, self._offsets[speakers, None] + indices].float()
            )
            spectra.append(functional.pad(spectrum, (0, sample_count // 2 + 1 - spectrum.shape[1])))
            classes.append(speakers * len(SPEEDS) + speed_index)
        return torch.cat(spectra), torch.cat(classes)

    def _apply_channel(self, spectra: Tensor, sample_count: int) -> tuple[Tensor, Tensor]:
        """Apply reverberation, a handset, noise, a level and clipping. Return the mixture and its noise."""
        count = len(spectra)
        reverberation = torch.fft.rfft(self._draw_rows(self._impulse_responses, count), sample_count)
        spectra = torch.where(
            self._draw_flags(count, REVERBERATION_PROBABILITY), spectra * reverberation, spectra
        )
        responses = self._draw_rows(self._frequency_responses, count)[:, None]
        gains = functional.interpolate(responses, spectra.shape[1], mode="linear", align_corners=True)[:, 0]
        speech = _normalise_rms(torch.fft.irfft(spectra * gains))

        noise_length = self._noises.shape[1]
        starts = torch.randint(noise_length, (count, 1), device=self.device)
        indices = (starts + torch.arange(sample_count, device=self.device)) % noise_length
        noise = self._draw_rows(self._noises, count).gather(1, indices)
        noise = torch.fft.irfft(torch.fft.rfft(noise) * gains)
        babble = speech.roll(1, 0) + speech.roll(2, 0) + speech.roll(3, 0)
        noise = _normalise_rms(torch.where(self._draw_flags(count, BABBLE_PROBABILITY), babble, noise))
        noise = noise * 10 ** (-self._draw_uniform(count, SNR_RANGE_DB) / 20)

        mixture = speech + noise
        limits = self._draw_uniform(count, (1.5, 4))
        clipped = (mixture / limits).tanh() * limits
        mixture = torch.where(self._draw_flags(count, CLIPPING_PROBABILITY), clipped, mixture)
        level = 10 ** (self._draw_uniform(count, LEVEL_RANGE_DB) / 20)
        return mixture * level, noise * level

    def _suppress_noise(self, power: Tensor, noise_power: Tensor) -> Tensor:
        """Apply spectral subtraction with a random over-subtraction factor and gain floor."""
        count = len(power)
        factors = self._draw_uniform(count, (1, 5)) * self._draw_flags(count, NOISE_SUPPRESSION_PROBABILITY)
        floors = 10 ** (-self._draw_uniform(count, (8, 25)) / 10)
        smoothed = (power + power.roll(1, 1) + power.roll(1, 2) + power.roll(-1, 2)) / 4
        gains = (1 - factors[..., None] * noise_power / (smoothed + 1e-6)).clamp_min(0).square()
        return power * torch.maximum(gains, floors[..., None])

    def _apply_gain_control(self, power: Tensor) -> Tensor:
        """Compress the dynamic range, as automatic gain control does."""
        count = len(power)
        envelope = functional.avg_pool1d(
            power.sum(2)[:, None], _GAIN_CONTROL_FRAMES, 1, _GAIN_CONTROL_FRAMES // 2, count_include_pad=False
        )[:, 0]
        relative = (envelope / (envelope.mean(1, keepdim=True) + 1e-6)).clamp_min(0.01)
        exponents = self._draw_uniform(count, (0, 0.7)) * self._draw_flags(count, GAIN_CONTROL_PROBABILITY)
        return power * (relative**-exponents)[..., None]

    def _mask_bands(self, frames: Tensor) -> Tensor:
        """Replace a run of bands with the crop's mean (SpecAugment)."""
        count = len(frames)
        first_bands = self._draw_uniform(count, (0, self.band_count))
        widths = self._draw_uniform(count, (1, _MAX_MASKED_BANDS)) * self._draw_flags(
            count, BAND_MASK_PROBABILITY
        )
        bands = torch.arange(self.band_count, device=self.device)
        is_masked = (first_bands <= bands) & (bands < first_bands + widths)
        return torch.where(is_masked[:, None], frames.mean((1, 2), keepdim=True), frames)

    def _draw_uniform(self, count: int, bounds: tuple[float, float]) -> Tensor:
        return torch.empty(count, 1, device=self.device).uniform_(*bounds)

    def _draw_flags(self, count: int, probability: float) -> Tensor:
        return self._draw_uniform(count, (0, 1)) < probability

    def _draw_rows(self, table: Tensor, count: int) -> Tensor:
        return table[torch.randint(len(table), (count,), device=self.device)]

    def _to_device(self, array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(self.device)


def _normalise_rms(samples: Tensor) -> Tensor:
    return samples / (samples.square().mean(1, keepdim=True).sqrt() + 1e-9)
