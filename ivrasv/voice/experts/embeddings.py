"""The back end for speaker embeddings: per-unit mean subtraction, WCCN and cosine scoring."""

from collections.abc import Sequence

import numpy as np

from ivrasv.voice.arrays import Array, Tree
from ivrasv.voice.experts.expert import CohortIndex, CosineScores, MemberSelector, Take, group_by_unit
from ivrasv.voice.experts.vectors import VectorExpert, l2_normalise

# The prior weight, in takes, of the speaker's mean over all units in each unit's template.
SPEAKER_MEAN_PRIOR_COUNT = 2
# The minimum shrinkage of the within-speaker covariance toward a multiple of the identity.
COVARIANCE_SHRINKAGE = 0.15
# The within-speaker covariance is estimated from means of this many consecutive takes: about one answer.
_TAKES_PER_GROUP = 5
# A speaker's parameters for one unit are [take count, summed weight, weighted sum of embeddings...].
_HEADER_LENGTH = 2


class EmbeddingExpert(VectorExpert):
    """The base class of experts whose observation is [the token's pooling weight, its embedding...]."""

    supports_voiceprints = True

    def learn(self, voices: Sequence[Sequence[Take]]) -> Tree:
        """Return each unit's mean embedding, and the within-class covariance normalisation (WCCN) matrix."""
        observations_by_unit = group_by_unit(take for takes in voices for take in takes)
        means = {
            unit: np.mean(observations, axis=0)[1:] for unit, observations in observations_by_unit.items()
        }
        speaker_residuals = []
        for takes in voices:
            embeddings = np.array([observation[1:] - means[unit] for unit, observation in takes])
            # An answer's tokens share a channel, whose effect dominates once a few are averaged.
            groups = np.array_split(embeddings, max(len(embeddings) // _TAKES_PER_GROUP, 1))
            group_means = np.array([group.mean(axis=0) for group in groups])
            speaker_residuals.append(group_means - group_means.mean(axis=0))
        residuals = np.concatenate(speaker_residuals)
        variances, eigenvectors = np.linalg.eigh(residuals.T @ residuals / len(residuals))
        shrinkage = max(COVARIANCE_SHRINKAGE, len(variances) / (len(variances) + len(residuals)))
        variances = (1 - shrinkage) * variances + shrinkage * variances.mean() + 1e-9
        return {"means": means, "whitening": (eigenvectors / np.sqrt(variances)).astype(np.float32)}

    def whiten_takes(self, takes: Sequence[Take]) -> tuple[Array, Array]:
        """Return the pooling weights (takes,), and the centred, whitened embeddings (takes, dimensions)."""
        observations = np.array([take.observation for take in takes], np.float32)
        centred = observations[:, 1:] - np.array([self.world["means"][take.unit] for take in takes])
        return observations[:, 0], centred @ self.world["whitening"]

    def enrol(self, takes: Sequence[Take]) -> Tree:
        return self.adapt({}, takes)

    def adapt(self, parameters: Tree, takes: Sequence[Take]) -> Tree:
        """Add `takes` to each unit's take count, summed weight and weighted sum of embeddings."""
        unit_sums = dict(parameters)
        for take, weight, embedding in zip(takes, *self.whiten_takes(takes), strict=True):
            increment = np.concatenate([np.array([1, weight], np.float32), weight * embedding])
            unit_sums[take.unit] = unit_sums.get(take.unit, 0) + increment
        return unit_sums

    def compute_templates(self, parameters: Tree, units: Sequence[str]) -> Array:
        return np.asarray(self.compute_template_batch([parameters], units)[0])

    def compute_template_batch(self, speakers: Sequence[Tree], units: Sequence[str]) -> Array:
        """Return templates of shape (speakers, units, dimensions), shrunk toward each speaker's mean."""
        width = _HEADER_LENGTH + len(self.world["whitening"])
        empty_sums = np.zeros(width, np.float32)
        unit_sums = np.array(
            [[speaker.get(unit, empty_sums) for unit in units] for speaker in speakers], np.float32
        ).reshape(-1, len(units), width)
        totals = np.array([_sum_over_units(speaker) for speaker in speakers], np.float32).reshape(
            -1, 1, width
        )
        take_counts = totals[..., :1]
        smoothed_sums = unit_sums + SPEAKER_MEAN_PRIOR_COUNT * totals / take_counts
        summed_weights = smoothed_sums[..., 1:_HEADER_LENGTH]
        return np.asarray(smoothed_sums[..., _HEADER_LENGTH:] / summed_weights)

    def compute_voiceprint(self, parameters: Tree) -> Array:
        return l2_normalise(_sum_over_units(parameters)[_HEADER_LENGTH:])

    def compute_embedding_norm(self, parameters: Tree) -> float:
        totals = _sum_over_units(parameters)
        return float(np.linalg.norm(totals[_HEADER_LENGTH:]) / totals[1])

    def project_takes(self, takes: Sequence[Take]) -> Array:
        _, embeddings = self.whiten_takes(takes)
        return l2_normalise(embeddings)

    def build_cohort_index(self, members: Sequence[Tree], units: Sequence[str]) -> CohortIndex:
        return _EmbeddingCohortIndex(self, members, units)


class _EmbeddingCohortIndex:
    max_population_std = 0.28
    answer_std = 0.02

    def __init__(self, expert: EmbeddingExpert, members: Sequence[Tree], units: Sequence[str]) -> None:
        self._expert = expert
        self._units = units
        voiceprints = np.array([expert.compute_voiceprint(member) for member in members], np.float32)
        self._voiceprints = voiceprints.reshape(-1, len(expert.world["whitening"]))
        self._templates = expert.compute_template_batch(members, units)

    def compute_similarity_matrix(self) -> Array:
        return self._voiceprints @ self._voiceprints.T

    def compute_cosines(
        self, claimed_parameters: Tree, select_members: MemberSelector, takes: Sequence[Take], weights: Array
    ) -> CosineScores:
        """An answer's embedding is the weighted mean of its tokens', and likewise for the templates."""
        expert = self._expert
        text = [take.unit for take in takes]
        pooling_weights, embeddings = expert.whiten_takes(takes)
        token_weights = weights * pooling_weights / (weights @ pooling_weights)
        unit_weights = np.bincount(
            [self._units.index(unit) for unit in text], token_weights, len(self._units)
        )

        member_indices = select_members(self._voiceprints @ expert.compute_voiceprint(claimed_parameters))
        member_vectors = unit_weights.astype(np.float32) @ self._templates[member_indices]
        claimed_vector = token_weights @ expert.compute_templates(claimed_parameters, text)
        speaker_vectors = l2_normalise(np.concatenate([[claimed_vector], member_vectors]))
        token_cosines = speaker_vectors @ embeddings.T / np.linalg.norm(token_weights @ embeddings)
        return CosineScores(
            speakers=speaker_vectors @ speaker_vectors.T,
            tokens=token_cosines,
            token_weights=token_weights,
            is_enrolled=np.ones(token_cosines.shape, bool),
        )


def _sum_over_units(parameters: Tree) -> Array:
    return np.asarray(np.array(list(parameters.values())).sum(axis=0))
