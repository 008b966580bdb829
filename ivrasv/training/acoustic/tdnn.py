"""Trains the TDNN acoustic model on simulated answers, and exports it for inference without torch."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ivrasv.common.progress import ProgressTracker
from ivrasv.speech.acoustic.base import save_arrays
from ivrasv.speech.acoustic.tdnn import (
    BAND_COUNT,
    DELAY_STEPS,
    FIRST_UNIT_COLUMN,
    MODEL_FILENAME,
    STATES_PER_PRONUNCIATION,
    STRIDE,
    create_tdnn_normaliser,
    get_tdnn_filter_bank,
)
from ivrasv.speech.features import Frames
from ivrasv.speech.grammar import FILLER, SILENCE
from ivrasv.speech.hmm import Float64Array
from ivrasv.speech.lexicon import Pronunciation
from ivrasv.training.acoustic.alignment import compute_mean_spectrum
from ivrasv.training.acoustic.dataset import AcousticDataset, Labels

HIDDEN_SIZE = 128
TAP_COUNT = 3
DILATIONS = (1, 1, 2, 4, 1, 2, 4, 6)

BATCH_SIZE = 16
FRAMES_PER_EXAMPLE = 320
TEMPO_RANGE = (0.8, 1.45)  # Callers read a sequence faster than the corpora's isolated words.
NEW_EXAMPLES_PER_STEP = 2  # Simulating an example costs more than training on it.
POOL_SIZE = 8000
MEAN_SPECTRUM_EXAMPLE_COUNT = 100
FREQUENCY_MASK_COUNT = 2
TIME_MASK_COUNT = 4

LEARNING_RATE = 4e-3
WARM_UP_STEPS = 50
DECAY_FRACTION = 0.8  # The learning rate falls linearly over this last fraction of the steps.
PHONEME_LOSS_WEIGHT = 0.3
WORD_LOSS_WEIGHT = 0.7
SECONDARY_UNIT_SET_WEIGHT = 0.3
LABEL_SMOOTHING = 0.02
FILLER_LOSS_WEIGHT = 0.15  # At full weight, a unit in an unfamiliar accent is classified as a filler.


class TrainableTdnnLayer(nn.Module):
    """A causal, dilated TDNN layer with separate batch normalisation, which export folds into the weights."""

    def __init__(self, input_size: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.linear = nn.Linear(TAP_COUNT * input_size, HIDDEN_SIZE, bias=False)
        self.norm = nn.BatchNorm1d(HIDDEN_SIZE)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (batch, steps, input_size) to (batch, steps, HIDDEN_SIZE)."""
        step_count = inputs.shape[1]
        padded = functional.pad(inputs, (0, 0, (TAP_COUNT - 1) * self.dilation, 0))
        taps = torch.cat([padded[:, tap * self.dilation :][:, :step_count] for tap in range(TAP_COUNT)], 2)
        outputs: Tensor = self.norm(self.linear(taps).flatten(0, 1)).relu().unflatten(0, inputs.shape[:2])
        return inputs + outputs if inputs.shape == outputs.shape else outputs

    def fold_batch_norm(self) -> tuple[Tensor, Tensor]:
        """Return the equivalent weights (TAP_COUNT * input_size, HIDDEN_SIZE) and bias (HIDDEN_SIZE,)."""
        norm = self.norm
        assert norm.running_var is not None and norm.running_mean is not None
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        return self.linear.weight.T * scale, norm.bias - norm.running_mean * scale


class TrainableTdnn(nn.Module):
    """A multi-task TDNN with one output layer for phoneme states, followed by one per unit set.

    The phoneme output is an auxiliary task that lets the hidden layers learn from any speech. It is not
    exported.
    """

    def __init__(self, class_counts: Sequence[int]) -> None:
        super().__init__()
        self.layers = [
            TrainableTdnnLayer(HIDDEN_SIZE if index else STRIDE * BAND_COUNT, dilation)
            for index, dilation in enumerate(DILATIONS)
        ]
        self.output_layers = [nn.Linear(HIDDEN_SIZE, class_count) for class_count in class_counts]
        self.body = nn.Sequential(*self.layers)
        self.heads = nn.ModuleList(self.output_layers)

    def forward(self, frames: Tensor) -> list[Tensor]:
        """Map (batch, frames, BAND_COUNT) to each output layer's logits, (batch * steps, classes)."""
        stacked_frames = frames.reshape(len(frames), -1, STRIDE * BAND_COUNT)
        hidden = self.body(stacked_frames)[:, DELAY_STEPS:].flatten(0, 1)
        return [output_layer(hidden) for output_layer in self.output_layers]

    def export_arrays(self, unit_sets: Sequence[str]) -> dict[str, Any]:
        """Return the float16 parameters under the keys of the model file."""
        parameters = {f"layer{index}": layer.fold_batch_norm() for index, layer in enumerate(self.layers)}
        for unit_set, output_layer in zip(unit_sets, self.output_layers[1:], strict=True):
            parameters[unit_set] = (output_layer.weight.T, output_layer.bias)
        arrays: dict[str, Any] = {"dilations": DILATIONS}
        for name, (weights, bias) in parameters.items():
            arrays[f"{name}.weights"] = weights.detach().half().numpy()
            arrays[f"{name}.bias"] = bias.detach().half().numpy()
        return arrays


class BatchSampler:
    """Samples batches from a pool of recent examples, with new feature augmentation on each use."""

    def __init__(self, dataset: AcousticDataset, rng: np.random.Generator) -> None:
        self._dataset = dataset
        self._rng = rng
        self._source_frame_count = int(FRAMES_PER_EXAMPLE * TEMPO_RANGE[1]) + 2
        log_mels = [
            get_tdnn_filter_bank()(dataset.sample_example(self._source_frame_count, rng)[0])
            for _ in range(MEAN_SPECTRUM_EXAMPLE_COUNT)
        ]
        self.mean_spectrum = compute_mean_spectrum(log_mels)
        self._pool = [self._generate_example() for _ in range(4 * BATCH_SIZE)]

    def sample_batch(self) -> tuple[Frames, Labels]:
        """Return features (BATCH_SIZE, FRAMES_PER_EXAMPLE, BAND_COUNT) and labels (BATCH_SIZE, steps, 2)."""
        self._pool += [self._generate_example() for _ in range(NEW_EXAMPLES_PER_STEP)]
        del self._pool[:-POOL_SIZE]
        indices = self._rng.integers(len(self._pool), size=BATCH_SIZE)
        frames, labels = zip(*(self._augment_features(*self._pool[index]) for index in indices), strict=True)
        return np.stack(frames), np.stack(labels)[:, : -STRIDE * DELAY_STEPS : STRIDE]

    def _generate_example(self) -> tuple[Frames, Labels]:
        samples, labels = self._dataset.sample_example(self._source_frame_count, self._rng)
        return create_tdnn_normaliser(self.mean_spectrum).feed(get_tdnn_filter_bank()(samples)), labels

    def _sample_band_offsets(self, knot_count: int, standard_deviation: float) -> Float64Array:
        """Return a random piecewise linear function of the band index, shape (BAND_COUNT,)."""
        knot_values = self._rng.normal(0, standard_deviation, knot_count)
        return np.interp(np.arange(BAND_COUNT), np.linspace(0, BAND_COUNT - 1, knot_count), knot_values)

    def _augment_features(self, frames: Frames, labels: Labels) -> tuple[Frames, Labels]:
        """Apply time warping, frequency warping, a random frequency response and SpecAugment masks."""
        rng = self._rng
        knot_frames = np.linspace(0, FRAMES_PER_EXAMPLE, 9)
        tempo_variation = np.interp(np.arange(FRAMES_PER_EXAMPLE), knot_frames, rng.normal(0, 0.15, 9))
        positions = np.cumsum(np.clip(rng.uniform(*TEMPO_RANGE) + tempo_variation, 0.6, TEMPO_RANGE[1] + 0.2))
        # Half of the examples start at a random offset.
        positions += rng.integers(2) * rng.random() * max(self._source_frame_count - positions[-1], 0)
        frame_indices = np.minimum(positions, self._source_frame_count - 1).astype(int)

        # Frequency warping shifts the formants relative to each other, as accents do.
        bands = np.arange(BAND_COUNT)
        warped_bands = np.clip(bands + self._sample_band_offsets(5, 0.5), 0, BAND_COUNT - 1)
        interpolation_matrix = np.maximum(1 - np.abs(bands[:, None] - warped_bands), 0)
        frames = frames[frame_indices] @ (interpolation_matrix * rng.uniform(0.85, 1.15)).astype(np.float32)
        frames += self._sample_band_offsets(int(rng.integers(3, 9)), rng.uniform(0.2, 0.9))

        for first_band in rng.integers(BAND_COUNT, size=FREQUENCY_MASK_COUNT):
            masked_bands = frames[:, first_band : first_band + rng.integers(5)]
            masked_bands[:] = frames.mean(1, keepdims=True)
        for first_frame in rng.integers(1, FRAMES_PER_EXAMPLE, size=TIME_MASK_COUNT):
            frames[first_frame : first_frame + rng.integers(7)] = frames[first_frame - 1]
        return frames, labels[frame_indices]


def train_tdnn(
    dataset: AcousticDataset,
    unit_sets: Mapping[str, Sequence[Pronunciation]],
    phoneme_state_count: int,
    step_count: int,
    output_directory: Path,
    track_progress: ProgressTracker,
) -> None:
    """Train for `step_count` steps, and write the model file to `output_directory`."""
    torch.manual_seed(0)
    batch_sampler = BatchSampler(dataset, np.random.default_rng(1))
    class_maps = [_build_class_map(dataset.pronunciations, unit_set) for unit_set in unit_sets.values()]
    network = TrainableTdnn([phoneme_state_count, *(int(class_map.max()) + 1 for class_map in class_maps)])
    # A dictionary tests membership by identity, whereas a list would compare tensors elementwise.
    hidden_weights = dict.fromkeys(layer.linear.weight for layer in network.layers)
    other_parameters = [parameter for parameter in network.parameters() if parameter not in hidden_weights]
    optimisers = [
        torch.optim.Muon(
            list(hidden_weights), LEARNING_RATE, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(other_parameters, LEARNING_RATE, fused=True),
    ]
    for step in track_progress(range(step_count), "Training the acoustic network"):
        _compute_loss(network, class_maps, *batch_sampler.sample_batch()).backward()
        schedule = min((step + 1) / WARM_UP_STEPS, (1 - step / step_count) / DECAY_FRACTION, 1)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * schedule
            optimiser.step()
            optimiser.zero_grad()
    pronunciations = {
        f"{name}.pronunciations": [" ".join(pronunciation) for pronunciation in unit_set]
        for name, unit_set in unit_sets.items()
    }
    save_arrays(
        output_directory / MODEL_FILENAME,
        {"usual": batch_sampler.mean_spectrum, **pronunciations, **network.export_arrays(list(unit_sets))},
    )


def _build_class_map(pronunciations: Sequence[Pronunciation], unit_set: Sequence[Pronunciation]) -> Tensor:
    """Return the output class of each of the dataset's unit states. Units outside `unit_set` are fillers."""
    classes = [SILENCE, FILLER]
    for pronunciation in pronunciations:
        if pronunciation in unit_set:
            first_class = FIRST_UNIT_COLUMN + STATES_PER_PRONUNCIATION * unit_set.index(pronunciation)
            classes += range(first_class, first_class + STATES_PER_PRONUNCIATION)
        else:
            classes += [FILLER] * STATES_PER_PRONUNCIATION
    return torch.tensor(classes)


def _compute_loss(
    network: TrainableTdnn, class_maps: Sequence[Tensor], frames: Frames, labels: Labels
) -> Tensor:
    phoneme_states, unit_states = torch.from_numpy(labels).flatten(0, 1).long().T
    with torch.autocast("cpu", torch.bfloat16, enabled=torch.cpu._is_avx512_bf16_supported()):
        phoneme_logits, *unit_set_logits = network(torch.from_numpy(frames))
    loss = PHONEME_LOSS_WEIGHT * functional.cross_entropy(phoneme_logits.float(), phoneme_states)
    for index, (output, class_map) in enumerate(zip(unit_set_logits, class_maps, strict=True)):
        logits = output.float()
        classes = class_map[unit_states]
        weight = SECONDARY_UNIT_SET_WEIGHT if index else 1.0
        loss = loss + weight * (_compute_frame_loss(logits, classes) + _compute_word_loss(logits, classes))
    return loss


def _compute_frame_loss(logits: Tensor, classes: Tensor) -> Tensor:
    losses = functional.cross_entropy(logits, classes, label_smoothing=LABEL_SMOOTHING, reduction="none")
    return (losses * torch.where(classes == FILLER, FILLER_LOSS_WEIGHT, 1.0)).mean()


def _compute_word_loss(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the token-level cross-entropy for `logits` (steps, classes) and `classes` (steps,).

    As in decoding, a word's score is its mean logit along the token's state sequence.
    """
    is_unit = classes >= FIRST_UNIT_COLUMN
    if not is_unit.any():
        return torch.zeros(())
    unit_classes = classes[is_unit] - FIRST_UNIT_COLUMN
    words = unit_classes // STATES_PER_PRONUNCIATION
    states = unit_classes % STATES_PER_PRONUNCIATION
    is_token_start = (words != words.roll(1)) | (states < states.roll(1))
    is_token_start[0] = True
    token_indices = is_token_start.cumsum(0) - 1
    state_logits = logits[is_unit, FIRST_UNIT_COLUMN:].unflatten(1, (-1, STATES_PER_PRONUNCIATION))
    word_logits = state_logits[torch.arange(len(states)), :, states]  # (steps, words)
    token_lengths = token_indices.bincount()[:, None]
    token_sums = torch.zeros(len(token_lengths), word_logits.shape[1]).index_add(
        0, token_indices, word_logits
    )
    losses = functional.cross_entropy(token_sums / token_lengths, words[is_token_start], reduction="none")
    # A token that is truncated at the edge of an example cannot be classified.
    return WORD_LOSS_WEIGHT * (losses * (token_lengths[:, 0] >= STATES_PER_PRONUNCIATION)).mean()
