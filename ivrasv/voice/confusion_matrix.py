"""The speech unit confusion matrix (SUCM), and the ranked verification speech units (RVSU) derived from it.

One row of the matrix belongs to one speaker. For each unit, it holds the moments of the speaker's target
scores and of impostor scores. A unit's merit is the difference between the two means, in impostor standard
deviations.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Self

import numpy as np

from ivrasv.voice.arrays import Array, Tree
from ivrasv.voice.experts.expert import Expert, Take

FOLD_COUNT = 3
# The limit on impostors per row, which makes the cost of an enrolment independent of the number of accounts.
MAX_IMPOSTORS = 48
# A member is treated as the speaker's second account if its mean score lies beyond this fraction of the
# distance from the median impostor score to the mean target score.
_DUPLICATE_SCORE_FRACTION = 0.8
# The prior weight, in scores, of the variance pooled over all units.
_VARIANCE_PRIOR_COUNT = 30
# The floor on a unit's weight, as a fraction of the speaker's median merit.
_MIN_WEIGHT_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class ScoreMoments:
    """The sufficient statistics of a set of scores. Each array has the shape (units,)."""

    count: Array
    mean: Array
    sum_squared_deviations: Array

    @classmethod
    def from_scores(cls, units: Sequence[str], scored_units: Sequence[str], scores: Array) -> Self:
        """Return the moments of `scores`, whose units are `scored_units`. NaN scores are ignored."""
        is_finite = np.isfinite(scores)
        unit_indices = np.array([units.index(unit) for unit in scored_units], int)[is_finite]
        scores = scores[is_finite]
        count = np.bincount(unit_indices, minlength=len(units))
        mean = np.bincount(unit_indices, scores, len(units)) / np.maximum(count, 1)
        return cls(count, mean, np.bincount(unit_indices, (scores - mean[unit_indices]) ** 2, len(units)))

    @classmethod
    def create_empty(cls, units: Sequence[str]) -> Self:
        return cls.from_scores(units, [], np.zeros(0))

    @classmethod
    def pool(cls, moment_sets: Sequence[ScoreMoments]) -> Self:
        """Return the moments of the union of several sets of scores. This is the matrix's online update."""
        stacked = np.array([moments.to_tuple() for moments in moment_sets])  # (sets, 3, units)
        counts, means, squared_deviations = stacked.swapaxes(0, 1)
        count = counts.sum(axis=0)
        mean = (counts * means).sum(axis=0) / np.maximum(count, 1)
        return cls(count, mean, (squared_deviations + counts * (means - mean) ** 2).sum(axis=0))

    def to_tuple(self) -> tuple[Array, Array, Array]:
        return self.count, self.mean, self.sum_squared_deviations

    def compute_shrunk_mean(self, population_mean: Array, prior_count: float) -> Array:
        """Return each unit's mean, shrunk toward `population_mean` shifted to the speaker's overall level."""
        level_offset = self.count @ (self.mean - population_mean) / max(self.count.sum(), 1)
        prior_mean = population_mean + level_offset
        data_weight = self.count / np.maximum(self.count + prior_count, 1e-9)
        return np.asarray(prior_mean + data_weight * (self.mean - prior_mean))

    def compute_std(self) -> Array:
        """Return each unit's standard deviation, with its variance shrunk toward that of all units."""
        degrees_of_freedom = np.maximum(self.count - 1, 0)
        pooled_variance = (
            self.sum_squared_deviations.sum() / degrees_of_freedom.sum() if degrees_of_freedom.any() else 1.0
        )
        variance = (self.sum_squared_deviations + _VARIANCE_PRIOR_COUNT * pooled_variance) / (
            degrees_of_freedom + _VARIANCE_PRIOR_COUNT
        )
        return np.asarray(np.sqrt(variance) + 1e-6)


@dataclass(frozen=True, eq=False)
class UnitScoreStatistics:
    """One speaker's row of the confusion matrix."""

    target: ScoreMoments
    impostor: ScoreMoments

    @classmethod
    def create_empty(cls, units: Sequence[str]) -> Self:
        return cls(ScoreMoments.create_empty(units), ScoreMoments.create_empty(units))

    def to_array(self) -> Array:
        """Return the stored form, of shape (2, 3, units)."""
        return np.array([self.target.to_tuple(), self.impostor.to_tuple()])

    @classmethod
    def from_array(cls, array: Array) -> Self:
        return cls(ScoreMoments(*array[0]), ScoreMoments(*array[1]))

    @classmethod
    def pool(cls, rows: Sequence[UnitScoreStatistics]) -> Self:
        target = ScoreMoments.pool([row.target for row in rows])
        impostor = ScoreMoments.pool([row.impostor for row in rows])
        return cls(target, impostor)

    def __add__(self, other: UnitScoreStatistics) -> Self:
        return self.pool([self, other])

    def compute_merits(self, population: UnitScoreStatistics, shrinkage: float) -> Array:
        """Return each unit's merit. `shrinkage` is the prior weight of the population's means, in scores."""
        target_mean = self.target.compute_shrunk_mean(population.target.mean, shrinkage)
        impostor_mean = self.impostor.compute_shrunk_mean(population.impostor.mean, shrinkage)
        return np.asarray((target_mean - impostor_mean) / self.impostor.compute_std())


@dataclass(frozen=True)
class UnitRanking:
    """A speaker's enrolled units and their merits, in descending order of merit."""

    units: tuple[str, ...]
    merits: tuple[float, ...]

    @classmethod
    def from_merits(cls, merits: Mapping[str, float]) -> Self:
        units = sorted(merits, key=lambda unit: -merits[unit])
        return cls(tuple(units), tuple(float(merits[unit]) for unit in units))

    def to_merits(self) -> dict[str, float]:
        return dict(zip(self.units, self.merits, strict=True))

    def compute_weights(self, text: Sequence[str]) -> Array:
        """Return a weight for each unit of `text`, in proportion to merit. Unenrolled units get the floor."""
        min_weight = _MIN_WEIGHT_FRACTION * max(median(self.merits), 1.0)
        merits = self.to_merits()
        return np.array([max(merits.get(unit, 0.0), min_weight) for unit in text])


@dataclass(frozen=True, eq=False, repr=False)
class Impostor:
    """A cohort member's impostor samples for one expert."""

    model_id: str
    takes: Sequence[Take]
    expert: Expert

    @cached_property
    def projections(self) -> Array:
        """The result of `Expert.project_takes`, which every ranking against this cohort reuses."""
        return self.expert.project_takes(self.takes)


def cross_validate_targets(
    expert: Expert, takes: Sequence[Take], units: Sequence[str]
) -> UnitScoreStatistics:
    """Return the target statistics of an enrolment. Each take is scored by a model enrolled without it."""
    statistics = UnitScoreStatistics.create_empty(units)
    if not expert.ranks_units:
        return statistics
    take_counts: Counter[str] = Counter()
    folds = []
    for take in takes:
        folds.append(take_counts[take.unit] % FOLD_COUNT)
        take_counts[take.unit] += 1
    for test_fold in sorted(set(folds)):
        training_takes = [take for take, fold in zip(takes, folds, strict=True) if fold != test_fold]
        test_takes = [
            take
            for take, fold in zip(takes, folds, strict=True)
            if fold == test_fold and take_counts[take.unit] > 1
        ]
        if test_takes:
            statistics += score_held_out(expert, expert.enrol(training_takes), test_takes, units)
    return statistics


def score_held_out(
    expert: Expert, parameters: Tree, takes: Sequence[Take], units: Sequence[str]
) -> UnitScoreStatistics:
    """Return the target statistics of a speaker's `takes`, which `parameters` were not trained on."""
    scores = expert.scorer([parameters])(takes)[0]
    target = ScoreMoments.from_scores(units, [take.unit for take in takes], scores)
    return UnitScoreStatistics(target, ScoreMoments.create_empty(units))


def score_impostors(
    expert: Expert,
    parameters: Tree,
    target: ScoreMoments,
    impostors: Sequence[Impostor],
    units: Sequence[str],
) -> ScoreMoments:
    """Return the moments of the first `MAX_IMPOSTORS` impostors' scores against `parameters`.

    An impostor whose scores approach the `target` scores is the speaker's second account, and is excluded.
    """
    impostors = [impostor for impostor in impostors[:MAX_IMPOSTORS] if impostor.takes]
    if not impostors:
        return ScoreMoments.create_empty(units)
    takes = [take for impostor in impostors for take in impostor.takes]
    projections = np.concatenate([impostor.projections for impostor in impostors])
    scores = expert.score_projections(parameters, takes, projections)
    if np.isfinite(scores).any() and target.count.any():
        impostor_indices = np.repeat(
            np.arange(len(impostors)), [len(impostor.takes) for impostor in impostors]
        )
        scores = _mask_duplicate_accounts(scores, impostor_indices, target)
    return ScoreMoments.from_scores(units, [take.unit for take in takes], scores)


def _mask_duplicate_accounts(scores: Array, impostor_indices: Array, target: ScoreMoments) -> Array:
    """Return `scores` with NaN for every impostor whose mean score is close to the target mean."""
    is_finite = np.isfinite(scores)
    score_sums = np.bincount(impostor_indices, np.where(is_finite, scores, 0))
    mean_scores = score_sums / np.maximum(np.bincount(impostor_indices, is_finite), 1)
    median_score = np.median(scores[is_finite])
    target_mean = np.average(target.mean, weights=target.count)
    threshold = median_score + _DUPLICATE_SCORE_FRACTION * (target_mean - median_score)
    return np.where((mean_scores[impostor_indices] > threshold) & (threshold > median_score), np.nan, scores)
