"""Builds the arrays that `AugmentedBatchSampler` copies to the training device."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ivrasv.common.progress import ProgressTracker
from ivrasv.datasets.augmentation import ChannelSampler, HandsetResponse, compute_active_level, join_words
from ivrasv.speech.audio import PCM_FULL_SCALE, RATE, Samples
from ivrasv.speech.features import HOP, PRE_EMPHASIS, compute_mel_filters, compute_window
from ivrasv.training.speaker.batches import ChannelBank, LogMelParameters, SpeechBank
from ivrasv.training.speaker.transcoding import Pcm, transcode_randomly
from ivrasv.voice.experts.bundled import NETWORK_BAND_COUNT, NETWORK_HIGH_HZ, NETWORK_LOW_HZ

_SPEECH_LEVEL_DB = -24
_MAX_PAUSE_SECONDS = 0.03
_IMPULSE_RESPONSE_COUNT = 600
_IMPULSE_RESPONSE_SAMPLES = RATE // 2
_NOISE_COUNT = 250
_NOISE_SAMPLES = 3 * RATE
_HANDSET_COUNT = 8000
_HANDSET_POINT_COUNT = 129


def build_speech_bank(
    segments_by_speaker: Mapping[str, Sequence[Samples]],
    rng: np.random.Generator,
    track_progress: ProgressTracker,
) -> SpeechBank:
    """Return each speaker's joined segments in two renditions: the original, and one through codecs."""
    speech = [_join_segments(segments, rng) for segments in segments_by_speaker.values()]
    # SoX and libsndfile run without the GIL.
    with ThreadPoolExecutor(os.process_cpu_count()) as executor:
        futures = [executor.submit(transcode_randomly, pcm, RATE, rng.spawn(1)[0]) for pcm in speech]
        try:
            transcoded = [future.result() for future in track_progress(futures, "Applying codecs")]
        finally:
            executor.shutdown(cancel_futures=True)
    samples = np.concatenate([*speech, *transcoded]).reshape(2, -1)
    return SpeechBank(samples, np.array([len(pcm) for pcm in speech], np.int64))


def build_channel_bank(channel_sampler: ChannelSampler, rng: np.random.Generator) -> ChannelBank:
    """Return impulse responses, noises and handset responses drawn from `channel_sampler`."""
    impulse_responses: list[Samples] = []
    noises: list[Samples] = []
    while len(impulse_responses) < _IMPULSE_RESPONSE_COUNT:
        channel = channel_sampler.sample_degraded(rng)
        if (response := channel.impulse_response) is not None:
            impulse_responses.append(np.pad(response, (0, _IMPULSE_RESPONSE_SAMPLES - len(response))))
        if len(noises) < _NOISE_COUNT:
            rotated_noise = np.roll(channel.noise, -rng.integers(len(channel.noise)))
            noises.append(np.resize(rotated_noise, _NOISE_SAMPLES))
    grid_hz = np.linspace(0, RATE / 2, _HANDSET_POINT_COUNT)
    gains = [HandsetResponse.sample_random(rng).compute_gain(grid_hz) for _ in range(_HANDSET_COUNT)]
    return ChannelBank(np.stack(impulse_responses), np.stack(noises), np.stack(gains))


def build_log_mel_parameters() -> LogMelParameters:
    """Return the parameters of `compute_network_features`."""
    filters = compute_mel_filters(NETWORK_BAND_COUNT, NETWORK_LOW_HZ, NETWORK_HIGH_HZ)
    return LogMelParameters(compute_window(), HOP, PRE_EMPHASIS, filters.astype(np.float32))


def _join_segments(segments: Sequence[Samples], rng: np.random.Generator) -> Pcm:
    """Concatenate `segments` at one active level, because a crop may span several of them."""
    levelled = [segment / np.float32(compute_active_level(segment)) for segment in segments]
    speech, _ = join_words(levelled, rng, _MAX_PAUSE_SECONDS, margin_seconds=0)
    speech *= PCM_FULL_SCALE * 10 ** (_SPEECH_LEVEL_DB / 20)
    return np.clip(speech, -PCM_FULL_SCALE, PCM_FULL_SCALE - 1).round().astype(np.int16)
