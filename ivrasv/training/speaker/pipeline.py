"""Trains the bundled speaker network from lists of recordings."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from ivrasv.common.files import check_writable
from ivrasv.common.progress import ProgressTracker
from ivrasv.datasets.augmentation import ChannelSampler
from ivrasv.datasets.recordings import Recording
from ivrasv.errors import InputError
from ivrasv.training.speaker.banks import build_channel_bank, build_log_mel_parameters, build_speech_bank
from ivrasv.training.speaker.batches import AugmentedBatchSampler
from ivrasv.training.speaker.data_selection import MIN_SECONDS_PER_SPEAKER, load_training_speech
from ivrasv.training.speaker.export import export_onnx
from ivrasv.training.speaker.network import STUDENT_SIZE, TEACHER_SIZE
from ivrasv.training.speaker.trainer import EncoderTrainer
from ivrasv.training.speaker.transcoding import check_amr_support


def train_speaker_network(
    recordings: Sequence[Recording],
    channel_sampler: ChannelSampler,
    output_path: Path,
    duration_minutes: float,
    checkpoint_path: Path,
    track_progress: ProgressTracker,
    report_status: Callable[[str], None],
    channel: int | None = None,
    teacher_minutes: float = 0,
) -> None:
    """Train for `duration_minutes` in total, resuming from `checkpoint_path`, and write an ONNX file.

    With `teacher_minutes`, a larger network is trained first, and then distilled. Its checkpoint is
    `checkpoint_path` with the suffix `.teacher` appended.
    """
    check_writable(output_path)
    check_writable(checkpoint_path)
    check_amr_support()
    sampler = _build_sampler(recordings, channel_sampler, track_progress, report_status, channel)
    teacher = None
    if teacher_minutes:
        teacher = EncoderTrainer(sampler, TEACHER_SIZE).train_encoder(
            60 * teacher_minutes,
            checkpoint_path.with_name(f"{checkpoint_path.name}.teacher"),
            lambda status: report_status(f"teacher: {status}"),
        )
    trainer = EncoderTrainer(sampler, STUDENT_SIZE, teacher)
    export_onnx(trainer.train_encoder(60 * duration_minutes, checkpoint_path, report_status), output_path)


def _build_sampler(
    recordings: Sequence[Recording],
    channel_sampler: ChannelSampler,
    track_progress: ProgressTracker,
    report_status: Callable[[str], None],
    channel: int | None,
) -> AugmentedBatchSampler:
    segments_by_speaker = load_training_speech(recordings, track_progress, channel)
    if len(segments_by_speaker) < 2:
        raise InputError(
            f"The network needs at least 2 speakers with {MIN_SECONDS_PER_SPEAKER} s of speech each, "
            f"excluding pauses, got {len(segments_by_speaker)}."
        )
    device = _select_device()
    report_status(f"{len(segments_by_speaker)} speakers, device {device}")
    rng = np.random.default_rng()
    speech_bank = build_speech_bank(segments_by_speaker, rng, track_progress)
    channel_bank = build_channel_bank(channel_sampler, rng)
    return AugmentedBatchSampler(speech_bank, channel_bank, build_log_mel_parameters(), device)


def _select_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    # Batches have only three shapes, so cuDNN's search for the fastest algorithm pays off.
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    return torch.device("cuda")
