"""These tests need PyTorch, which is in the `train` extra, so each imports it only when it runs."""

import re

import numpy as np
import pytest
from typer.testing import CliRunner

from ivrasv.cli.main import app
from ivrasv.common.progress import no_progress
from ivrasv.datasets.augmentation import ChannelSampler
from ivrasv.errors import InputError
from ivrasv.speech.features import HOP
from ivrasv.voice.experts.bundled import NETWORK_BAND_COUNT, compute_network_features
from ivrasv.voice.experts.speaker_network import SpeakerNetwork
from tests.support.speakers import (
    make_speaker,
    make_speakers,
    make_utterance,
    write_enrolment_recordings,
    write_recording_list,
)

pytestmark = pytest.mark.slow

ONE_STEP_SECONDS = 1e-3


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("ivrasv.training.speaker.trainer.BATCH_SIZES", {"cpu": 6, "cuda": 6})


@pytest.fixture(scope="module")
def sampler():
    import torch

    from ivrasv.training.speaker import banks
    from ivrasv.training.speaker.batches import AugmentedBatchSampler

    rng = np.random.default_rng(0)
    segments = {name: [make_utterance(make_speaker(name), "52907", 0)[0]] for name in ("john", "cori")}
    return AugmentedBatchSampler(
        banks.build_speech_bank(segments, rng, no_progress),
        banks.build_channel_bank(ChannelSampler(), rng),
        banks.build_log_mel_parameters(),
        torch.device("cpu"),
    )


def create_small_trainer(sampler, pooled_channels=16):
    from ivrasv.training.speaker.network import EncoderSize
    from ivrasv.training.speaker.trainer import EncoderTrainer

    return EncoderTrainer(sampler, EncoderSize(4, 4, 1, 4, 1, 8, pooled_channels))


def test_training_front_end_matches_network_features(sampler):
    import torch

    samples, _ = make_utterance(make_speaker("john"), "52", 0)
    expected = compute_network_features(samples)

    starts = torch.arange(len(expected))[None] * HOP
    actual = sampler.compute_log_mel(sampler.compute_power_spectra(torch.from_numpy(samples)[None], starts))

    np.testing.assert_allclose(actual[0], expected, atol=0.01)


def test_batch_has_finite_frames_and_one_class_per_speaker_and_speed(sampler):
    frames, classes = sampler.sample_batch(90, 112)

    assert frames.shape == (90, 112, NETWORK_BAND_COUNT)
    assert frames.isfinite().all()
    assert set(classes.tolist()) == set(range(6))


def test_trainer_resumes_from_checkpoint(sampler, tmp_path):
    import torch

    def train_encoder(duration_seconds):
        statuses = []
        trainer = create_small_trainer(sampler)
        encoder = trainer.train_encoder(duration_seconds, tmp_path / "state.pt", statuses.append)
        return statuses, encoder.projection.weight

    first_statuses, first_weights = train_encoder(ONE_STEP_SECONDS)
    repeated_statuses, repeated_weights = train_encoder(ONE_STEP_SECONDS)
    elapsed_seconds, *_ = torch.load(tmp_path / "state.pt")
    resumed_statuses, resumed_weights = train_encoder(elapsed_seconds + ONE_STEP_SECONDS)

    assert "step 1," in first_statuses[0]
    assert not repeated_statuses
    assert "step 2," in resumed_statuses[0]
    assert first_weights.equal(repeated_weights)
    assert not first_weights.equal(resumed_weights)


def test_checkpoint_of_other_network_is_rejected(sampler, tmp_path):
    create_small_trainer(sampler, 8).train_encoder(ONE_STEP_SECONDS, tmp_path / "state.pt", print)

    with pytest.raises(InputError, match=r"state\.pt: is not a checkpoint of this network"):
        create_small_trainer(sampler).train_encoder(ONE_STEP_SECONDS, tmp_path / "state.pt", print)


def test_train_network_command_with_teacher_exports_the_trained_student(tmp_path, monkeypatch):
    import torch

    from ivrasv.training.speaker.network import EncoderSize, SpeakerEncoder

    monkeypatch.setattr("ivrasv.training.speaker.pipeline.TEACHER_SIZE", EncoderSize(4, 4, 1, 4, 1, 8, 16))
    rows = write_enrolment_recordings(tmp_path, make_speakers(90, 100, 110))
    network_path, checkpoint_path = tmp_path / "speaker.onnx", tmp_path / "state.pt"
    command = ["train", "network", str(write_recording_list(tmp_path / "recordings.csv", rows))]
    command += ["--out", str(network_path), "--checkpoint", str(checkpoint_path)]
    command += ["--minutes", "0.0001", "--teacher-minutes", "0.0001"]

    output = CliRunner().invoke(app, command, catch_exceptions=False).output

    assert re.search(r"^teacher: minute \d+, step 1, .*\nminute \d+, step 1, ", output, re.MULTILINE)
    assert (tmp_path / "state.pt.teacher").is_file()
    content = network_path.read_bytes()
    assert b"network.py" not in content
    encoder = SpeakerEncoder(NETWORK_BAND_COUNT).eval()
    encoder.load_state_dict(torch.load(checkpoint_path, "cpu")[2][0])
    network = SpeakerNetwork(content)
    for frame_count in (1, 7, 230, 231):
        frames = torch.randn(1, frame_count, NETWORK_BAND_COUNT) * 3
        membership = torch.ones(1, 5, (frame_count + 1) // 2).triu()
        with torch.no_grad():
            expected_outputs = encoder(frames, membership)
        actual_outputs = network(frames[0].numpy(), membership[0].numpy())
        for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
            assert np.linalg.norm(actual - expected.numpy()) <= 2e-3 * np.linalg.norm(expected.numpy())
