"""Adaptive score normalisation against the local members that are nearest to the claimed speaker.

Callers who share an accent, a language or a network have similar vectors, so a fixed threshold accepts too
many of them. The normaliser corrects for this in two steps:

1. The score is the partial correlation of the answer and the speaker, given the neighbours. This removes
   what the speaker has in common with the population.
2. The score is divided by the RMS partial correlation between members, because an impostor is drawn from
   the same population.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from itertools import compress

import numpy as np

from ivrasv.errors import InputError
from ivrasv.voice.arrays import Array
from ivrasv.voice.experts.expert import Expert, Take
from ivrasv.voice.experts.vectors import l2_normalise
from ivrasv.voice.model import ExpertModel
from ivrasv.voice.normalisers import MemberModels, Normaliser

MAX_NEIGHBOURS = 63
# The assumed noise variance of a member's unit vector. A larger value removes less of what members share.
RIDGE = 1.5
# Two members with a higher cosine are one person with two accounts. The ridge softens borderline cases.
DUPLICATE_COSINE_THRESHOLD = 0.9
# The weight of the penalty for the answer's mean correlation with the best-matching quarter of neighbours.
COMPETITOR_WEIGHT = 0.4
# The prior weight, in pairs of members, of the expert's `max_population_std`.
PRIOR_PAIR_COUNT = 6
# The limit on a pair's correlation, in multiples of that prior. The pair may be one person on two phones.
_MAX_PAIR_STDS = 2
# The limit on the answer's correlation, which keeps the Fisher transform finite.
_MAX_CORRELATION = 0.999
# An answer is shorter than an enrolment, so its squared correlations are this fraction of a member's.
_MATCHED_ANSWER_VARIANCE_RATIO = 0.6
# The prior weight, in neighbours, of a matched answer's spread.
_PRIOR_NEIGHBOUR_COUNT = 2


class NeighbourNormaliser(Normaliser):
    """Ignores the bundled members, which come from another population. The prior substitutes for them."""

    measures_spread = True

    def __init__(
        self, expert: Expert, local_members: MemberModels, bundled_members: MemberModels, units: Sequence[str]
    ) -> None:
        super().__init__(expert, local_members, bundled_members, units)
        index = expert.build_cohort_index([model.parameters for model in local_members.values()], units)
        if index is None:
            raise InputError(
                'The normaliser "neighbours" needs an expert that produces vectors, such as "network" or '
                f'"word-vector", got {type(expert).__name__}.'
            )
        self._index = index
        self._member_ids = np.array(list(local_members), str)
        # Of the accounts of one person, only the first can be a neighbour.
        is_duplicate_pair = index.compute_similarity_matrix() > DUPLICATE_COSINE_THRESHOLD
        self._is_first_account = ~np.tril(is_duplicate_pair, -1).any(axis=1)

    def scores(self, claimed_id: str, model: ExpertModel, takes: Sequence[Take], weights: Array) -> Array:
        return self.score_with_spread(claimed_id, model, takes, weights)[0]

    def score_with_spread(
        self, claimed_id: str, model: ExpertModel, takes: Sequence[Take], weights: Array
    ) -> tuple[Array, float]:
        scores, log_spread_ratio = np.full(len(takes), np.nan), 0.0
        is_enrolled = np.array([self.expert.has_unit(model.parameters, take.unit) for take in takes])
        if is_enrolled.any():
            enrolled_takes = list(compress(takes, is_enrolled))
            enrolled_weights = weights[is_enrolled] / weights[is_enrolled].sum()
            scores[is_enrolled], log_spread_ratio = self._score_takes(
                claimed_id, model, enrolled_takes, enrolled_weights
            )
        return scores, log_spread_ratio

    def _score_takes(
        self, claimed_id: str, model: ExpertModel, takes: Sequence[Take], weights: Array
    ) -> tuple[Array, float]:
        select_neighbours = partial(self._select_neighbours, claimed_id)
        cosines = self._index.compute_cosines(model.parameters, select_neighbours, takes, weights)
        # The diagonal is 0 for a member who enrolled none of these units.
        np.fill_diagonal(cosines.speakers, 1)
        precision = np.linalg.inv(cosines.speakers + RIDGE * np.eye(len(cosines.speakers)))

        # Index 0 is the claimed speaker, and the neighbours follow.
        token_correlations = _compute_partial_correlations(cosines.tokens, precision, cosines.token_weights)
        answer_correlations = token_correlations @ cosines.token_weights
        competitor_count = max(len(answer_correlations) // 4, 1)
        competitors = np.sort(answer_correlations[1:])[::-1][:competitor_count]
        competitor_penalty = COMPETITOR_WEIGHT * (competitors.mean() if len(competitors) else 0)
        claimed_correlation = answer_correlations[0].clip(-_MAX_CORRELATION, _MAX_CORRELATION)
        answer_score = np.arctanh(claimed_correlation) - competitor_penalty
        population_std = self._estimate_population_std(precision, cosines.is_enrolled)
        scale = self._index.answer_std + population_std
        log_spread_ratio = math.log(self._estimate_answer_std(answer_correlations[1:]) / population_std)

        # The offsets have a weighted mean of 0, so the weighted mean of the results is the answer's score.
        token_offsets = cosines.token_weights / weights * (token_correlations[0] - answer_correlations[0])
        return np.asarray((answer_score + token_offsets) / scale), log_spread_ratio

    def _estimate_answer_std(self, correlations: Array) -> float:
        """Return the RMS of the answer's `correlations` with the neighbours, on the members' scale."""
        prior_sum = _PRIOR_NEIGHBOUR_COUNT * self._index.max_population_std**2
        squared_sum = correlations @ correlations / _MATCHED_ANSWER_VARIANCE_RATIO
        return math.sqrt((prior_sum + squared_sum) / (_PRIOR_NEIGHBOUR_COUNT + len(correlations)))

    def _select_neighbours(self, claimed_id: str, similarities: Array) -> Array:
        """Return the indices of the members most similar to the claimed speaker, without duplicates."""
        is_other_person = (self._member_ids != claimed_id) & (similarities <= DUPLICATE_COSINE_THRESHOLD)
        candidates = np.flatnonzero(self._is_first_account & is_other_person)
        return np.asarray(candidates[np.argsort(-similarities[candidates])[:MAX_NEIGHBOURS]])

    def _estimate_population_std(self, precision: Array, is_enrolled: Array) -> float:
        """Return the RMS Fisher-transformed partial correlation of two speakers, given the others.

        A pair is weighted by the overlap of the answer's units that both speakers have enrolled.
        """
        prior_std = self._index.max_population_std
        rows, columns = _get_pair_indices(len(precision))
        row_precisions, column_precisions = precision.diagonal()[rows], precision.diagonal()[columns]
        cross_precisions = precision[rows, columns]
        # The inverse of a pair's 2x2 block is its covariance given the other speakers, plus the ridge.
        scaled_ridge = RIDGE * (row_precisions * column_precisions - cross_precisions**2)
        correlations = -cross_precisions / np.sqrt(
            (row_precisions - scaled_ridge) * (column_precisions - scaled_ridge)
        )
        max_correlation = _MAX_PAIR_STDS * prior_std
        z_values = np.arctanh(correlations.clip(-max_correlation, max_correlation))

        coverage = l2_normalise(is_enrolled.astype(float))  # (speakers, tokens)
        pair_count = (np.square(coverage.sum(axis=0)).sum() - np.square(coverage).sum()) / 2
        variance = (PRIOR_PAIR_COUNT * prior_std**2 + z_values @ z_values) / (PRIOR_PAIR_COUNT + pair_count)
        return float(np.sqrt(variance))


@cache
def _get_pair_indices(speaker_count: int) -> tuple[Array, ...]:
    return np.triu_indices(speaker_count, 1)


def _compute_partial_correlations(token_cosines: Array, precision: Array, token_weights: Array) -> Array:
    """Return the partial correlation of each speaker with each token, given the other speakers.

    `token_cosines` and the result have the shape (speakers, tokens), and `precision` (speakers, speakers).
    """
    token_coefficients = precision @ token_cosines
    answer_coefficients = token_coefficients @ token_weights
    diagonal = precision.diagonal()
    residual_variances = (
        1 - token_cosines @ token_weights @ answer_coefficients + answer_coefficients**2 / diagonal
    )
    scales = diagonal * np.sqrt((1 / diagonal - RIDGE) * residual_variances)
    return np.asarray(token_coefficients / scales[:, None])
