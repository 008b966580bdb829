"""Bootstrap confidence intervals. Speakers are resampled, because one speaker's trials are correlated."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ivrasv.evaluation.metrics import MetricCalculator, compute_sex_balanced_mean, compute_speaker_eers
from ivrasv.evaluation.trials import Trials
from ivrasv.voice.arrays import Array

RESAMPLE_COUNT = 500
CONFIDENCE_LEVEL = 0.95

# Takes a weight for each trial, and returns metrics by name.
type MetricFunction = Callable[[Array], Mapping[str, float]]


class ConfidenceInterval(NamedTuple):
    """A point estimate and its bounds. The field names are keys of the JSON report."""

    value: float
    low: float
    high: float

    def format_percent(self, decimals: int = 2) -> str:
        value, low, high = (f"{100 * fraction:.{decimals}f}" for fraction in self)
        return f"{value} ({low} to {high})"


def compute_confidence_intervals(trials: Trials) -> dict[str, ConfidenceInterval]:
    """Return every metric of `compute_metrics` with its interval."""
    return bootstrap_by_speaker(MetricCalculator(trials).compute_metrics, trials.claimed, trials.callers)


def compute_per_speaker_eer(trials: Trials) -> ConfidenceInterval | None:
    """Return the papers' metric: the sex-balanced mean EER with a posteriori speaker-dependent thresholds.

    The result is None if no speaker has both target and impostor trials.
    """
    speaker_eers = compute_speaker_eers(trials)
    if not speaker_eers:
        return None
    speaker_sexes = dict(zip(trials.claimed.tolist(), trials.sexes.tolist(), strict=True))
    eers = np.array(list(speaker_eers.values()))
    sexes = np.array([speaker_sexes[speaker] for speaker in speaker_eers])
    intervals = bootstrap_by_speaker(
        lambda weights: {"eer": compute_sex_balanced_mean(eers, sexes, weights)}, np.array(list(speaker_eers))
    )
    return intervals["eer"]


def bootstrap_by_speaker(
    compute_metrics: MetricFunction, claimed: Array, callers: Array | None = None
) -> dict[str, ConfidenceInterval]:
    """Resample speakers with replacement, and return a percentile interval for each metric.

    `claimed` and `callers` name each trial's speakers. An impostor trial is weighted by the product of its
    two speakers' draw counts. If `compute_metrics` covers several systems' scores on the same trials, the
    intervals of their differences are paired.
    """
    callers = claimed if callers is None else np.where(callers == "", claimed, callers)
    speakers, speaker_indices = np.unique(np.r_[claimed, callers], return_inverse=True)
    speaker_count = len(speakers)
    claimed_indices, caller_indices = np.split(speaker_indices, 2)
    # A target trial has one speaker, so its caller is a dummy whose draw count is always 1.
    dummy_index = speaker_count
    caller_indices[claimed_indices == caller_indices] = dummy_index

    rng = np.random.default_rng(0)
    replicates = defaultdict(list)
    for _ in range(RESAMPLE_COUNT):
        draws = rng.integers(speaker_count, size=speaker_count)
        draw_counts = np.bincount(draws, minlength=speaker_count + 1).astype(float)
        draw_counts[dummy_index] = 1
        for name, value in compute_metrics(
            draw_counts[claimed_indices] * draw_counts[caller_indices]
        ).items():
            replicates[name].append(value)
    quantiles = (1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2
    return {
        name: ConfidenceInterval(value, *np.quantile(replicates[name] or [value], quantiles).tolist())
        for name, value in compute_metrics(np.ones(len(claimed))).items()
    }
