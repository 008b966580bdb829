"""Left-to-right GMM-HMMs with diagonal covariances, Baum-Welch training and MAP adaptation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ivrasv.kernels.gmm import DiagonalGmms
from ivrasv.kernels.trellis import Graph, Viterbi, forward_backward
from ivrasv.speech.features import Frames

type Float64Array = NDArray[np.float64]

# The keys under which model files store the fields of `Hmm`, in field order.
PARAMETER_NAMES = ("weights", "means", "variances", "stay")

_INITIAL_SELF_LOOP_PROBABILITY = 0.6
_VITERBI_TRAINING_ITERATIONS = 2
_SPLIT_OFFSET_STANDARD_DEVIATIONS = 0.2
_MIN_PROBABILITY = 1e-10
_MIN_OCCUPANCY_FRAMES = 1e-3


@dataclass(frozen=True, eq=False)
class Hmm:
    """An HMM whose paths start in the first state, visit every state in order, and exit from the last."""

    weights: Float64Array  # shape (states, components)
    means: Float64Array  # shape (states, components, dimensions)
    variances: Float64Array  # shape (states, components, dimensions)
    self_loop_probabilities: Float64Array  # shape (states,)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> Self:
        """Return the HMM whose parameters are in `arrays` under PARAMETER_NAMES."""
        return cls(*(np.asarray(arrays[name], np.float64) for name in PARAMETER_NAMES))

    def to_arrays(self) -> dict[str, Float64Array]:
        """Return the parameters, keyed by PARAMETER_NAMES."""
        parameters = (self.weights, self.means, self.variances, self.self_loop_probabilities)
        return dict(zip(PARAMETER_NAMES, parameters, strict=True))

    @property
    def state_count(self) -> int:
        return len(self.self_loop_probabilities)

    @cached_property
    def gmms(self) -> DiagonalGmms:
        return DiagonalGmms(self.weights, self.means, self.variances)

    @cached_property
    def graph(self) -> Graph:
        return _build_parallel_chains(self.self_loop_probabilities, self.state_count)

    def select_states(self, states: Sequence[int]) -> Hmm:
        """Return an HMM that has copies of `states`, in the given order."""
        return Hmm(*(parameter[list(states)] for parameter in self.to_arrays().values()))

    def score(self, frames: Frames) -> float:
        """Return the log-likelihood of the Viterbi path."""
        return float(_score_chains(self.gmms, self.graph, self.state_count, frames)[0])


class HmmBank:
    """HMMs of equal shape, such as a cohort's models of one word, which are scored in a single pass."""

    def __init__(self, hmms: Sequence[Hmm]) -> None:
        parameters = zip(*(hmm.to_arrays().values() for hmm in hmms), strict=True)
        concatenated = Hmm(*map(np.concatenate, parameters))
        self._chain_length = hmms[0].state_count
        self._gmms = concatenated.gmms
        self._graph = _build_parallel_chains(concatenated.self_loop_probabilities, self._chain_length)

    def score(self, frames: Frames) -> Float64Array:
        """Return the log-likelihood of each HMM's Viterbi path, with shape (HMMs,)."""
        return _score_chains(self._gmms, self._graph, self._chain_length, frames)


def _build_parallel_chains(self_loop_probabilities: Float64Array, chain_length: int) -> Graph:
    """Return a graph in which every `chain_length` consecutive states form an independent HMM."""
    states = np.arange(len(self_loop_probabilities))
    log_exit = np.log1p(-self_loop_probabilities)
    is_first = states % chain_length == 0
    is_last = states % chain_length == chain_length - 1
    return Graph(
        columns=states,
        self_loop_weights=np.log(self_loop_probabilities),
        step_weights=np.where(is_first, -np.inf, log_exit[states - 1]),
        initial_weights=np.where(is_first, 0, -np.inf),
        final_weights=np.where(is_last, log_exit, -np.inf),
    )


def _upsample_if_short(frames: Frames, min_frame_count: int) -> Frames:
    """Repeat frames up to `min_frame_count`, because no path exists with fewer frames than states."""
    if not len(frames):
        raise ValueError("frames must contain at least one frame")
    if len(frames) < min_frame_count:
        frames = frames[np.arange(min_frame_count) * len(frames) // min_frame_count]
    return np.ascontiguousarray(frames, np.float32)


def _score_chains(gmms: DiagonalGmms, graph: Graph, chain_length: int, frames: Frames) -> Float64Array:
    """Return each chain's Viterbi score, scaled back to the original length if `frames` was upsampled."""
    search = Viterbi(graph, trace=False)
    search.feed(gmms.compute_log_likelihoods(_upsample_if_short(frames, chain_length)))
    return search.get_final_scores()[chain_length - 1 :: chain_length] * (len(frames) / search.frame_count)


@dataclass(eq=False)
class SufficientStatistics:
    """Baum-Welch statistics. They can be added and subtracted, which makes leave-one-out estimates cheap."""

    moments: Float64Array  # shape (states, components, 1 + 2 * dimensions): expected sums of 1, x and x^2
    self_loop_counts: Float64Array  # shape (states,)
    log_likelihood: float = 0.0

    @classmethod
    def create_empty(cls, hmm: Hmm) -> Self:
        state_count, component_count, dimension_count = hmm.means.shape
        return cls(np.zeros((state_count, component_count, 1 + 2 * dimension_count)), np.zeros(state_count))

    @property
    def counts(self) -> Float64Array:
        """The zeroth-order statistics, with shape (states, components)."""
        return self.moments[..., 0]

    def accumulate(self, hmm: Hmm, frames: Frames, graph: Graph) -> None:
        """Add the statistics of `frames`, aligned to the states of `hmm` by `graph`, if a path exists."""
        log_likelihood, occupancy, self_loop_counts = forward_backward(
            graph, hmm.gmms.compute_log_likelihoods(frames)
        )
        if np.isfinite(log_likelihood):
            hmm.gmms.accumulate(frames, occupancy, self.moments)
            self.self_loop_counts += self_loop_counts
            self.log_likelihood += log_likelihood

    def __add__(self, other: SufficientStatistics) -> SufficientStatistics:
        return SufficientStatistics(
            self.moments + other.moments,
            self.self_loop_counts + other.self_loop_counts,
            self.log_likelihood + other.log_likelihood,
        )

    def __sub__(self, other: SufficientStatistics) -> SufficientStatistics:
        return self + SufficientStatistics(-other.moments, -other.self_loop_counts, -other.log_likelihood)


def compute_statistics(hmm: Hmm, sequences: Sequence[Frames]) -> SufficientStatistics:
    """Return the statistics of `sequences` under `hmm`: the E step of Baum-Welch."""
    statistics = SufficientStatistics.create_empty(hmm)
    for frames in sequences:
        statistics.accumulate(hmm, _upsample_if_short(frames, hmm.state_count), hmm.graph)
    return statistics


@dataclass(frozen=True)
class HmmEstimator:
    """Maximum-likelihood estimation. The default floors are those of the confusion-matrix paper.

    Attributes:
        variance_floor: A scalar, or one value per dimension.
        probability_floor: The fraction of each frame that every Gaussian of its state receives, and the
            minimum transition probability.
        momentum: The fraction of a mean's previous update that is applied again. It prevents a Gaussian
            from collapsing onto a single frame.
        iteration_count: The number of Baum-Welch iterations.
    """

    variance_floor: float | Float64Array = 0.005
    probability_floor: float = 1e-4
    momentum: float = 0.0
    iteration_count: int = 4

    def update_parameters(
        self, hmm: Hmm, statistics: SufficientStatistics, mean_offsets: Float64Array | float = 0.0
    ) -> Hmm:
        """Return the result of one M step. A state with no occupancy keeps its parameters."""
        floor = max(self.probability_floor, _MIN_PROBABILITY)
        moments = statistics.moments + floor * statistics.moments.sum(1, keepdims=True)
        occupancy = statistics.counts.sum(1)
        is_occupied = occupancy > _MIN_OCCUPANCY_FRAMES
        counts = np.where(is_occupied[:, None], moments[..., 0], hmm.weights)
        means, mean_squares = np.split(moments[..., 1:] / counts[..., None], 2, axis=2)
        variances = np.maximum(mean_squares - means**2 + mean_offsets**2, self.variance_floor)
        self_loop_rates = statistics.self_loop_counts / np.maximum(occupancy, _MIN_OCCUPANCY_FRAMES)
        return Hmm(
            counts / counts.sum(1, keepdims=True),
            np.where(is_occupied[:, None, None], means + mean_offsets, hmm.means),
            np.where(is_occupied[:, None, None], variances, hmm.variances),
            np.where(is_occupied, np.clip(self_loop_rates, floor, 1 - floor), hmm.self_loop_probabilities),
        )

    def run_baum_welch(self, hmm: Hmm, e_step: Callable[[Hmm], SufficientStatistics]) -> Hmm:
        """Return `hmm` after `iteration_count` iterations of `e_step` and the M step."""
        previous_means = hmm.means
        for _ in range(self.iteration_count):
            mean_offsets = self.momentum * (hmm.means - previous_means)
            previous_means = hmm.means
            hmm = self.update_parameters(hmm, e_step(hmm), mean_offsets)
        return hmm

    def train(self, sequences: Sequence[Frames], state_count: int, component_count: int = 2) -> Hmm:
        """Train an HMM as in the segmentation paper.

        Viterbi training from a uniform segmentation gives one Gaussian per state. Baum-Welch then
        alternates with mixture splitting.
        """
        sequences = [_upsample_if_short(frames, state_count) for frames in sequences]
        hmm = create_flat_start_hmm(np.concatenate(sequences), state_count, self.variance_floor)
        alignments = [
            np.arange(len(frames), dtype=np.int32) * state_count // len(frames) for frames in sequences
        ]
        for _ in range(_VITERBI_TRAINING_ITERATIONS):
            hmm = self.update_parameters(hmm, _compute_aligned_statistics(hmm, sequences, alignments))
            alignments = [_align_frames(hmm, frames) for frames in sequences]
        hmm = self.update_parameters(hmm, _compute_aligned_statistics(hmm, sequences, alignments))
        for count in range(1, component_count + 1):
            hmm = self.run_baum_welch(
                split_components(hmm, count), lambda model: compute_statistics(model, sequences)
            )
        return hmm


def create_flat_start_hmm(frames: Frames, state_count: int, variance_floor: float | Float64Array) -> Hmm:
    """Return an HMM in which every state has one Gaussian, with the global mean and variance of `frames`."""
    mean = frames.mean(0, np.float64)
    variance = np.maximum(frames.var(0, np.float64), variance_floor)
    return Hmm(
        weights=np.ones((state_count, 1)),
        means=np.tile(mean, (state_count, 1, 1)),
        variances=np.tile(variance, (state_count, 1, 1)),
        self_loop_probabilities=np.full(state_count, _INITIAL_SELF_LOOP_PROBABILITY),
    )


def _align_frames(hmm: Hmm, frames: Frames) -> NDArray[np.int32]:
    search = Viterbi(hmm.graph)
    search.feed(hmm.gmms.compute_log_likelihoods(frames))
    return search.trace_path(hmm.state_count - 1)


def _compute_aligned_statistics(
    hmm: Hmm, sequences: Sequence[Frames], alignments: Sequence[NDArray[np.int32]]
) -> SufficientStatistics:
    statistics = SufficientStatistics.create_empty(hmm)
    occupancy = np.eye(hmm.state_count, dtype=np.float32)[np.concatenate(alignments)]
    hmm.gmms.accumulate(np.concatenate(sequences), occupancy, statistics.moments)
    statistics.self_loop_counts += occupancy.sum(0) - len(sequences)
    return statistics


def split_components(hmm: Hmm, component_count: int) -> Hmm:
    """Split each state's highest-weighted Gaussian in two, until the state has `component_count`."""
    weights = hmm.weights.copy()
    means = hmm.means.copy()
    variances = hmm.variances
    while weights.shape[1] < component_count:
        selected = np.arange(hmm.state_count), weights.argmax(1)
        offsets = _SPLIT_OFFSET_STANDARD_DEVIATIONS * np.sqrt(variances[selected])
        weights[selected] /= 2
        means[selected] -= offsets
        weights = np.hstack((weights, weights[selected][:, None]))
        means = np.hstack((means, (means[selected] + 2 * offsets)[:, None]))
        variances = np.hstack((variances, variances[selected][:, None]))
    return Hmm(weights, means, variances, hmm.self_loop_probabilities)


def map_adapt_means(prior: Hmm, statistics: SufficientStatistics, relevance: float) -> Hmm:
    """Return `prior` with MAP-adapted means. `relevance` is the weight of each prior mean, in frames."""
    first_order = statistics.moments[..., 1 : 1 + prior.means.shape[2]]
    means = (first_order + relevance * prior.means) / (statistics.counts[..., None] + relevance)
    return replace(prior, means=means)
