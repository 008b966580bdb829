"""Detection metrics: EER, FRR at a fixed FAR, minDCF and Cllr.

Rates are fractions from 0 to 1. A trial is accepted if its score is at or above the threshold.
"""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Self

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.special import xlogy

from ivrasv.evaluation.trials import IMPOSTOR, OTHER_SEX, TARGET, Trials
from ivrasv.outcome import Result
from ivrasv.voice.arrays import Array

# The false-accept rate of each operating point, by its key in the JSON report.
OPERATING_POINTS = {"frr_at_far_1": 0.01, "frr_at_far_0.1": 0.001}
# The prior of the detection cost function, in which both errors have equal cost.
TARGET_PRIOR = 0.01

# A trial is a target trial, an impostor trial or neither.
_CLASS_COUNT = 3


@dataclass(frozen=True, eq=False)
class DetCurve:
    """A detection error trade-off curve: the trial weight of each class at each score, in ascending order."""

    target_weights: Array
    impostor_weights: Array

    @classmethod
    def from_trials(cls, trials: Trials) -> Self:
        return cls.from_scores(trials.scores[trials.kinds == TARGET], trials.scores[trials.kinds == IMPOSTOR])

    @classmethod
    def from_scores(
        cls, target_scores: Array, impostor_scores: Array, impostor_weights: Array | None = None
    ) -> Self:
        unique_scores, ranks = np.unique(np.r_[target_scores, impostor_scores], return_inverse=True)
        return cls(
            np.bincount(ranks[: len(target_scores)], None, len(unique_scores)),
            np.bincount(ranks[len(target_scores) :], impostor_weights, len(unique_scores)),
        )

    @cached_property
    def false_reject_rates(self) -> Array:
        """The FRR with the threshold at each score, and then above all scores."""
        return _compute_fraction_below(self.target_weights)

    @cached_property
    def false_accept_rates(self) -> Array:
        """The FAR at the same thresholds."""
        return 1 - _compute_fraction_below(self.impostor_weights)

    def compute_eer(self) -> float:
        """Return the equal error rate: the minimum over thresholds of max(FAR, FRR), not interpolated."""
        return float(np.maximum(self.false_accept_rates, self.false_reject_rates).min())

    def compute_frr_at_far(self, max_false_accept_rate: float) -> float:
        return float(self.false_reject_rates[self.false_accept_rates <= max_false_accept_rate].min())

    def compute_min_dcf(self) -> float:
        """Return the minimum detection cost, normalised so that rejecting every trial costs 1."""
        return float((self.false_reject_rates + (1 / TARGET_PRIOR - 1) * self.false_accept_rates).min())

    def compute_min_cllr(self) -> float:
        """Return the Cllr after the optimal monotonic calibration (pool adjacent violators), in bits."""
        targets = self.target_weights / self.target_weights.sum()
        impostors = self.impostor_weights / self.impostor_weights.sum()
        has_weight = targets + impostors > 0
        targets, impostors = targets[has_weight], impostors[has_weight]
        totals = targets + impostors
        posteriors = isotonic_regression(targets / totals, weights=totals).x.clip(1e-300, 1 - 1e-16)
        log_likelihood = (xlogy(targets, posteriors) + xlogy(impostors, 1 - posteriors)).sum()
        return float(abs(log_likelihood) / np.log(4))


class MetricCalculator:
    """Sorts trials once, and then computes metrics under any trial weights, as the bootstrap requires."""

    def __init__(self, trials: Trials) -> None:
        is_target, is_impostor = trials.kinds == TARGET, trials.kinds == IMPOSTOR
        run_indices = _rank_score_runs(trials.scores, is_target, is_impostor)
        run_count = int(run_indices.max(initial=0)) + 1
        self._kinds, kind_indices = np.unique(trials.kinds, return_inverse=True)
        self._has_decisions = (trials.decisions != "").any()

        # A bin is a pair of a class and a run. An outcome is a pair of a kind and whether it was accepted.
        # Trials with the same bin and outcome form a cell, whose weight is summed once.
        self._bin_count = _CLASS_COUNT * run_count
        bins = run_indices + run_count * np.select([is_target, is_impostor], [0, 1], 2)
        outcomes = 2 * kind_indices + (trials.decisions == Result.ACCEPT)
        cells, self._trial_cells = np.unique(bins + self._bin_count * outcomes, return_inverse=True)
        self._cell_outcomes, self._cell_bins = np.divmod(cells, self._bin_count)

        # A missing score is no evidence, which is a log-likelihood ratio of 0.
        llrs = np.where(np.isfinite(trials.scores), trials.scores, 0)
        # The cross-entropy of each trial as a target and as an impostor, with shape (2, trials).
        self._losses = np.array([is_target * np.logaddexp(0, -llrs), is_impostor * np.logaddexp(0, llrs)])

    def compute_metrics(self, weights: Array | float = 1.0) -> dict[str, float]:
        """Return the metrics by report key, or nothing if either class has no weight.

        If the trials have decisions, the result includes `accepted_KIND` for each kind.
        """
        weights = np.broadcast_to(weights, self._trial_cells.shape)
        cell_weights = np.bincount(self._trial_cells, weights)
        bin_weights = np.bincount(self._cell_bins, cell_weights, self._bin_count)
        class_weights = bin_weights.reshape(_CLASS_COUNT, -1)[:2]  # (2, runs): targets and impostors.
        if not class_weights.any(axis=1).all():
            return {}
        curve = DetCurve(*class_weights)
        mean_losses = np.einsum("ct,t->c", self._losses, weights) / class_weights.sum(axis=1)
        return {
            "eer": curve.compute_eer(),
            **{name: curve.compute_frr_at_far(rate) for name, rate in OPERATING_POINTS.items()},
            "min_dcf": curve.compute_min_dcf(),
            "cllr": float(mean_losses.sum() / np.log(4)),
            "min_cllr": curve.compute_min_cllr(),
            **(self._compute_accept_rates(cell_weights) if self._has_decisions else {}),
        }

    def _compute_accept_rates(self, cell_weights: Array) -> dict[str, float]:
        outcome_weights = np.bincount(self._cell_outcomes, cell_weights, 2 * len(self._kinds)).reshape(-1, 2)
        return {
            f"accepted_{kind}": accepted / (accepted + not_accepted)
            for kind, (not_accepted, accepted) in zip(self._kinds, outcome_weights.tolist(), strict=True)
            if accepted + not_accepted
        }


def compute_metrics(trials: Trials) -> dict[str, float]:
    return MetricCalculator(trials).compute_metrics()


def compute_speaker_eers(trials: Trials) -> dict[str, float]:
    """Return each speaker's EER at their own optimal threshold. Impostors of each sex have equal weight."""
    eers = {}
    for speaker, speaker_trials in trials.group_by_speaker().items():
        scores, kinds = speaker_trials.scores, speaker_trials.kinds
        impostor_groups = [scores[kinds == kind] for kind in (IMPOSTOR, OTHER_SEX) if kind in kinds]
        if impostor_groups and TARGET in kinds:
            weights = np.concatenate([np.full(len(group), 1 / len(group)) for group in impostor_groups])
            curve = DetCurve.from_scores(scores[kinds == TARGET], np.concatenate(impostor_groups), weights)
            eers[speaker] = curve.compute_eer()
    return eers


def compute_sex_balanced_mean(rates: Array, sexes: Array, weights: Array | float = 1.0) -> float:
    """Return the mean of the women's and the men's mean rates, or the overall mean if either is missing."""
    weights = np.broadcast_to(weights, rates.shape)
    group_weights = [(sexes == sex) * weights for sex in ("f", "m")]
    if not all(group.any() for group in group_weights):
        group_weights = [weights]
    return fmean(np.average(rates, weights=group) for group in group_weights)


def _rank_score_runs(scores: Array, is_target: Array, is_impostor: Array) -> Array:
    """Return each trial's rank, with one rank for each run of consecutive scores of one class.

    A threshold inside such a run is never better than one at its edge, so no metric needs finer ranks.
    """
    unique_scores, ranks = np.unique(scores, return_inverse=True)
    has_target = np.bincount(ranks, is_target, len(unique_scores)) > 0
    has_impostor = np.bincount(ranks, is_impostor, len(unique_scores)) > 0
    class_masks = has_target + 2 * has_impostor
    occupied = np.flatnonzero(class_masks)
    starts_run = np.zeros(len(unique_scores), int)
    # A score that both classes share is a run by itself.
    starts_run[occupied] = (np.diff(class_masks[occupied], prepend=0) != 0) | (has_target & has_impostor)[
        occupied
    ]
    return np.asarray(np.cumsum(starts_run)[ranks])


def _compute_fraction_below(weights: Array) -> Array:
    cumulative_weights = np.concatenate(([0], np.cumsum(weights)))
    return np.asarray(cumulative_weights / cumulative_weights[-1])
