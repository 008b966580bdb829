"""Word HMM supervectors: the offsets of the world model's means after MAP adaptation to one token.

A client's log-likelihood ratio is approximately the inner product of the client's and the token's
supervectors. In this form, nuisance attribute projection (NAP) can attenuate the directions in which the
channel moves the means.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated

import numpy as np
from pydantic import Field

from ivrasv.speech.hmm import HmmEstimator, compute_statistics, map_adapt_means
from ivrasv.voice.arrays import Array, Tree
from ivrasv.voice.experts.expert import CohortIndex, CosineScores, MemberSelector, Place, Take, group_by_unit
from ivrasv.voice.experts.vectors import VectorExpert, l2_normalise
from ivrasv.voice.experts.word_hmm import WorldHmmExpert

# The rank of the nuisance subspace is limited by all three of these.
MAX_NUISANCE_RANK = 100
_TAKES_PER_NUISANCE_DIRECTION = 4
_DIMENSIONS_PER_NUISANCE_DIRECTION = 3


class _SupervectorTake(Take):
    """A take that carries its supervector, which an enrolment uses four times and each claim once.

    It is computed on first use, because training extracts takes before the world model exists.
    """

    expert: SupervectorExpert

    @cached_property
    def supervector(self) -> Array:
        return self.expert.compute_supervector(self.unit, self.observation)

    def __reduce__(self) -> tuple[type[Take], tuple[str, Array]]:
        """Pickle as a plain take, because the expert holds compiled kernels."""
        return Take, (self.unit, self.observation)


class SupervectorExpert(WorldHmmExpert, VectorExpert):
    """Scores a token by the cosine of its supervector with the speaker's mean supervector for that unit.

    For each unit, the world model holds the HMM and three more arrays, under these stored keys:
        scale: (dimensions,), the square root of each Gaussian's mean occupation count.
        centre: (dimensions,), the mean supervector.
        lines: (rank, dimensions), the nuisance projection.
    """

    def __init__(
        self,
        place: Place,
        *,
        features: str = "mean-subtracted",
        states_a_phoneme: Annotated[int, Field(ge=1, le=5)] = 2,
        gaussians: Annotated[int, Field(ge=1, le=8)] = 2,
        relevance: Annotated[float, Field(gt=0)] = 2.0,
    ) -> None:
        super().__init__(place, features, states_a_phoneme, gaussians, HmmEstimator())
        self.signature += f" vectors {relevance}"
        self._relevance = relevance
        self._max_dimension_count = 0

    def learn(self, voices: Sequence[Sequence[Take]]) -> Tree:
        """Train each unit's HMM, and then its nuisance projection from the within-speaker variation."""
        world = super().learn(voices)
        super().load(world)
        speakers_by_unit = defaultdict(list)
        for takes in voices:
            for unit, observations in group_by_unit(takes).items():
                adaptations = [self._compute_mean_offsets(unit, frames) for frames in observations]
                speakers_by_unit[unit].append(adaptations)
        for unit, speakers in speakers_by_unit.items():
            mean_counts = np.mean([counts for speaker in speakers for counts, _ in speaker], axis=0)
            feature_count = world[unit]["means"].shape[2]
            scale = np.sqrt(mean_counts)[..., None].repeat(feature_count, axis=2).ravel()
            speaker_vectors = [scale * np.array([offsets for _, offsets in speaker]) for speaker in speakers]
            residuals = np.concatenate([vectors - vectors.mean(axis=0) for vectors in speaker_vectors])
            world[unit] |= {
                "scale": scale.astype(np.float32),
                "centre": np.concatenate(speaker_vectors).mean(axis=0).astype(np.float32),
                "lines": _compute_nuisance_projection(residuals),
            }
        return world

    def load(self, world: Tree) -> None:
        super().load(world)
        self.world = {
            unit: arrays | {"lines": arrays["lines"].astype(np.float32)} for unit, arrays in world.items()
        }
        self._max_dimension_count = max(len(arrays["centre"]) for arrays in world.values())

    def create_take(self, unit: str, observation: Array) -> Take:
        take = _SupervectorTake(unit, observation)
        take.expert = self
        return take

    def enrol(self, takes: Sequence[Take]) -> Tree:
        return self.adapt({}, takes)

    def adapt(self, parameters: Tree, takes: Sequence[Take]) -> Tree:
        """Update each unit's take count and running mean supervector."""
        adapted_parameters = dict(parameters)
        supervectors_by_unit = group_by_unit(Take(take.unit, self.get_supervector(take)) for take in takes)
        for unit, supervectors in supervectors_by_unit.items():
            previous = parameters.get(unit, {"count": np.array(0), "mean": np.zeros(1)})
            total = previous["count"] * previous["mean"].astype(float) + sum(supervectors)
            count = np.array(previous["count"] + len(supervectors))
            adapted_parameters[unit] = {"count": count, "mean": (total / count).astype(np.float16)}
        return adapted_parameters

    def has_unit(self, parameters: Tree, unit: str) -> bool:
        return unit in parameters

    def compute_templates(self, parameters: Tree, units: Sequence[str]) -> Array:
        return self._stack_padded([parameters[unit]["mean"] if unit in parameters else () for unit in units])

    def project_takes(self, takes: Sequence[Take]) -> Array:
        return l2_normalise(self._stack_padded([self.get_supervector(take) for take in takes]))

    def build_cohort_index(self, members: Sequence[Tree], units: Sequence[str]) -> CohortIndex:
        return _SupervectorCohortIndex(self, members, units)

    def get_supervector(self, take: Take) -> Array:
        """Return the supervector that `take` carries if this expert created the take, or else compute it."""
        if isinstance(take, _SupervectorTake) and take.expert is self:
            return take.supervector
        return self.compute_supervector(take.unit, take.observation)

    def compute_supervector(self, unit: str, frames: Array) -> Array:
        """Return a token's scaled and centred supervector, after the nuisance projection."""
        world = self.world[unit]
        _, offsets = self._compute_mean_offsets(unit, frames)
        vector = (world["scale"] * offsets - world["centre"]).astype(np.float32)
        projection = world["lines"]
        return np.asarray(vector - projection @ vector @ projection)

    def _compute_mean_offsets(self, unit: str, frames: Array) -> tuple[Array, Array]:
        """Return the occupation counts, and the flattened MAP offsets of the means in standard deviations."""
        world_hmm = self._world_hmms[unit]
        statistics = compute_statistics(world_hmm, [frames])
        offsets = map_adapt_means(world_hmm, statistics, self._relevance).means - world_hmm.means
        return statistics.counts, (offsets / np.sqrt(world_hmm.variances)).ravel()

    def _stack_padded(self, vectors: Sequence[Array | tuple[()]]) -> Array:
        """Stack `vectors`, whose length depends on the unit, with zero padding to the longest unit's."""
        stacked = np.zeros((len(vectors), self._max_dimension_count), np.float32)
        for row, vector in zip(stacked, vectors, strict=True):
            row[: len(vector)] = vector
        return stacked


class _SupervectorCohortIndex:
    """Treats a speaker's vector as the concatenation of their units' supervectors.

    The inner product of two speakers is then a sum over units, so one Gram matrix per unit is precomputed.
    """

    max_population_std = 0.2
    answer_std = 0.01

    def __init__(self, expert: SupervectorExpert, members: Sequence[Tree], units: Sequence[str]) -> None:
        self._expert = expert
        self._units = [unit for unit in units if unit in expert.world]
        self._member_means = self._stack_means(members)
        # (units, members, members)
        self._gram_matrices = np.array([means @ means.T for means in self._member_means])
        self._member_norms = np.sqrt(np.einsum("umm->m", self._gram_matrices)) + 1e-9

    def compute_similarity_matrix(self) -> Array:
        return np.asarray(self._gram_matrices.sum(axis=0) / np.outer(self._member_norms, self._member_norms))

    def compute_cosines(
        self, claimed_parameters: Tree, select_members: MemberSelector, takes: Sequence[Take], weights: Array
    ) -> CosineScores:
        claimed_means = [means[0] for means in self._stack_means([claimed_parameters])]
        claimed_squares = np.array([mean @ mean for mean in claimed_means])  # (units,)
        cross_products = np.array(  # (units, members)
            [means @ mean for means, mean in zip(self._member_means, claimed_means, strict=True)]
        )
        claimed_norm = np.sqrt(claimed_squares.sum())
        member_indices = select_members(
            cross_products.sum(axis=0) / (self._member_norms * claimed_norm + 1e-9)
        )
        unit_indices = [self._units.index(take.unit) for take in takes]
        supervectors = [self._expert.get_supervector(take) for take in takes]

        # For each token, the Gram matrix of the speakers' means and their inner products with the token.
        speaker_count = len(member_indices) + 1
        token_grams = np.empty((len(takes), speaker_count, speaker_count), np.float32)
        token_products = np.empty((speaker_count, len(takes)))
        token_grams[:, 0, 0] = claimed_squares[unit_indices]
        token_grams[:, 0, 1:] = token_grams[:, 1:, 0] = cross_products[unit_indices][:, member_indices]
        for token_index, (unit_index, supervector) in enumerate(zip(unit_indices, supervectors, strict=True)):
            unit_gram = self._gram_matrices[unit_index]
            token_grams[token_index, 1:, 1:] = unit_gram.take(member_indices, 0).take(member_indices, 1)
            token_products[0, token_index] = claimed_means[unit_index] @ supervector
            token_products[1:, token_index] = (
                self._member_means[unit_index].take(member_indices, 0) @ supervector
            )

        gram = (weights @ token_grams.reshape(len(takes), -1)).reshape(speaker_count, speaker_count)
        speaker_norms = np.sqrt(gram.diagonal())[:, None] + 1e-9
        answer_norm = np.sqrt(weights @ [supervector @ supervector for supervector in supervectors]) + 1e-9
        return CosineScores(
            speakers=gram / (speaker_norms * speaker_norms.T),
            tokens=token_products / (speaker_norms * answer_norm),
            token_weights=weights,
            is_enrolled=token_grams.diagonal(axis1=1, axis2=2).T > 0,
        )

    def _stack_means(self, speakers: Sequence[Tree]) -> list[Array]:
        """Return an array of shape (speakers, dimensions) for each unit. Unenrolled units are zero."""
        unit_means = []
        for unit in self._units:
            means = np.zeros((len(speakers), len(self._expert.world[unit]["centre"])), np.float32)
            for index, speaker in enumerate(speakers):
                if unit in speaker:
                    means[index] = speaker[unit]["mean"]
            unit_means.append(means)
        return unit_means


def _compute_nuisance_projection(residuals: Array) -> Array:
    """Return the soft NAP matrix D (rank, dimensions) for `residuals` (takes, dimensions).

    In x - D'Dx, the variance along each of the top `rank` eigenvectors is reduced to the next eigenvalue.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(residuals.T @ residuals)
    rank = min(
        MAX_NUISANCE_RANK,
        len(residuals) // _TAKES_PER_NUISANCE_DIRECTION,
        len(eigenvalues) // _DIMENSIONS_PER_NUISANCE_DIRECTION,
    )
    top_eigenvalues = np.maximum(eigenvalues[::-1][: rank + 1], 1e-9)
    top_eigenvectors = eigenvectors.T[::-1][:rank]
    attenuations = 1 - np.sqrt(top_eigenvalues[rank] / top_eigenvalues[:rank])
    return np.asarray(np.sqrt(attenuations)[:, None] * top_eigenvectors, np.float16)
