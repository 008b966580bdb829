"""Trains a speaker encoder for a fixed time, with checkpoints, optionally distilling a teacher."""

import pickle
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from ivrasv.errors import InputError
from ivrasv.training.speaker.batches import CROP_FRAME_COUNTS, AugmentedBatchSampler
from ivrasv.training.speaker.network import EMBEDDING_SIZE, EncoderSize, SpeakerEncoder

BATCH_SIZES = {"cpu": 129, "cuda": 1152}
LEARNING_RATE = 4e-3
WEIGHT_DECAY = 0.1
MARGIN = 0.25
LOGIT_SCALE = 30
# The weight of the cosine distance to the teacher's embedding, relative to the classification loss.
DISTILLATION_WEIGHT = 20
_WARM_UP_STEPS = 100
_MARGIN_RAMP_FRACTION = 0.3
_DECAY_FRACTION = 0.7
_CHECKPOINT_SECONDS = 60


class AmSoftmaxLoss(nn.Module):
    """Additive-margin softmax (Wang, Cheng, Liu and Liu, 2018)."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.centres = nn.Parameter(torch.randn(class_count, EMBEDDING_SIZE) * 0.05)

    def forward(self, embeddings: Tensor, classes: Tensor, margin: float) -> Tensor:
        cosines = (functional.normalize(embeddings) @ functional.normalize(self.centres).T).float()
        cosines = cosines.scatter_add(1, classes[:, None], cosines.new_full((len(classes), 1), -margin))
        return functional.cross_entropy(LOGIT_SCALE * cosines, classes)


class EncoderTrainer:
    """Holds an encoder, its classifier and their optimisers on the sampler's device."""

    def __init__(
        self, sampler: AugmentedBatchSampler, size: EncoderSize, teacher: SpeakerEncoder | None = None
    ) -> None:
        torch.manual_seed(0)
        self._sampler, self._teacher = sampler, teacher
        self._encoder = SpeakerEncoder(sampler.band_count, size).to(sampler.device)
        self._classifier = AmSoftmaxLoss(sampler.class_count).to(sampler.device)
        parameters = dict(nn.ModuleList([self._encoder, self._classifier]).named_parameters())
        matrices = [parameters.pop(name) for name in list(parameters) if name.endswith("matrix")]
        self._optimisers = [
            torch.optim.Muon(matrices, LEARNING_RATE, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(parameters.values(), LEARNING_RATE, weight_decay=0.02, fused=True),
        ]

    def train_encoder(
        self, duration_seconds: float, checkpoint_path: Path, report_status: Callable[[str], None]
    ) -> SpeakerEncoder:
        """Train for `duration_seconds` in total, including the time recorded in an existing checkpoint."""
        elapsed_seconds, step = self._load_checkpoint(checkpoint_path) if checkpoint_path.exists() else (0, 0)
        # Without a new seed, a resumed run would repeat the batches of the first.
        torch.manual_seed(step)
        while elapsed_seconds < duration_seconds:
            start_time, losses = time.monotonic() - elapsed_seconds, []
            next_checkpoint_seconds = min(elapsed_seconds + _CHECKPOINT_SECONDS, duration_seconds)
            while elapsed_seconds < next_checkpoint_seconds:
                step += 1
                losses.append(self._run_step(step, elapsed_seconds / duration_seconds))
                elapsed_seconds = time.monotonic() - start_time
            self._save_checkpoint(checkpoint_path, elapsed_seconds, step)
            mean_loss = torch.stack(losses).mean()
            report_status(f"minute {elapsed_seconds / 60:.0f}, step {step}, loss {mean_loss:.3f}")
        return self._encoder.eval()

    @property
    def _components(self) -> list[nn.Module | torch.optim.Optimizer]:
        return [self._encoder, self._classifier, *self._optimisers]

    def _load_checkpoint(self, path: Path) -> tuple[float, int]:
        """Restore the parameters and optimisers, and return the elapsed seconds and the step count."""
        try:
            elapsed_seconds, step, states = torch.load(path, "cpu")
            for component, state in zip(self._components, states, strict=True):
                component.load_state_dict(state)
        except EOFError, IndexError, KeyError, RuntimeError, TypeError, ValueError, pickle.UnpicklingError:
            raise InputError(
                f"{path}: is not a checkpoint of this network and these speakers. "
                "Delete it, or pass another path to --checkpoint."
            ) from None
        return elapsed_seconds, step

    def _save_checkpoint(self, path: Path, elapsed_seconds: float, step: int) -> None:
        temporary_path = path.with_name(f"{path.name}.partial")
        states = [component.state_dict() for component in self._components]
        torch.save((elapsed_seconds, step, states), temporary_path)
        temporary_path.replace(path)

    def _run_step(self, step: int, progress: float) -> Tensor:
        """Run one optimiser step and return its loss. `progress` runs from 0 to 1."""
        device = self._sampler.device
        frame_count = CROP_FRAME_COUNTS[step % len(CROP_FRAME_COUNTS)]
        frames, classes = self._sampler.sample_batch(BATCH_SIZES[device.type], frame_count)
        membership = frames.new_ones(len(frames), 1, frame_count // 2)
        has_bfloat16 = device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16):
            embeddings, _ = self._encoder(frames, membership)
            loss: Tensor = self._classifier(
                embeddings, classes, MARGIN * min(progress / _MARGIN_RAMP_FRACTION, 1)
            )
            if self._teacher:
                with torch.no_grad():
                    targets, _ = self._teacher(frames, membership)
                distances = 1 - functional.cosine_similarity(embeddings.float(), targets.float())
                loss = loss + DISTILLATION_WEIGHT * distances.mean()
        loss.backward()
        schedule = min(step / _WARM_UP_STEPS, 1, (1 - progress) / _DECAY_FRACTION + 0.005)
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = LEARNING_RATE * schedule
            optimiser.step()
            optimiser.zero_grad()
        return loss.detach()
