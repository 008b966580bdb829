"""The metrics that docs/papers.md reports for an experiment's trials."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import numpy as np

from ivrasv.evaluation.bootstrap import ConfidenceInterval, bootstrap_by_speaker
from ivrasv.evaluation.metrics import DetCurve, compute_sex_balanced_mean, compute_speaker_eers
from ivrasv.evaluation.trials import IMPOSTOR, TARGET, Trial, Trials
from ivrasv.voice.arrays import Array
from ivrasv.voice.confusion_matrix import UnitRanking

SIMILAR_IMPOSTOR_COUNT = 2


@dataclass(frozen=True, eq=False)
class SystemResults:
    """One system's trials, with the EER and the sex of each claimed speaker."""

    trials: Trials
    speaker_eers: dict[str, float]
    speaker_sexes: dict[str, str]

    @classmethod
    def from_trials(cls, trial_list: Sequence[Trial]) -> Self:
        trials = Trials.from_trials(trial_list)
        return cls(trials, compute_speaker_eers(trials), {trial.claimed: trial.sex for trial in trial_list})

    @classmethod
    def average_results(cls, systems: Sequence[Self]) -> Self:
        """Average each speaker's EER over several experiments on the same speakers."""
        eers = {
            name: fmean(system.speaker_eers[name] for system in systems) for name in systems[0].speaker_eers
        }
        return cls(Trials.concatenate([system.trials for system in systems]), eers, systems[0].speaker_sexes)

    def compute_mean_eer(self, speakers: Sequence[str] = (), weights: Array | float = 1.0) -> float:
        """Return the papers' metric: the sex-balanced mean of the per-speaker EERs."""
        speakers = speakers or list(self.speaker_eers)
        eers = np.array([self.speaker_eers[speaker] for speaker in speakers])
        sexes = np.array([self.speaker_sexes[speaker] for speaker in speakers])
        return compute_sex_balanced_mean(eers, sexes, weights)

    def compute_pooled_eer(self) -> float:
        return DetCurve.from_trials(self.trials).compute_eer()

    def compute_eer_reduction(self, baseline: Self) -> ConfidenceInterval | None:
        """Return the relative EER reduction from `baseline`, or None if the baseline's EER is zero."""
        speakers = sorted(self.speaker_eers.keys() & baseline.speaker_eers.keys())

        def compute_reduction(weights: Array) -> dict[str, float]:
            baseline_eer = baseline.compute_mean_eer(speakers, weights)
            if not baseline_eer:
                return {}
            return {"reduction": 1 - self.compute_mean_eer(speakers, weights) / baseline_eer}

        return bootstrap_by_speaker(compute_reduction, np.array(speakers)).get("reduction")

    def compute_similar_impostor_margin(self, rankings: Mapping[str, UnitRanking]) -> ConfidenceInterval:
        """Return how far the similarly ranked impostors score above the rest, in standard deviations."""
        margins = {}
        for speaker, trials in self.trials.group_by_speaker().items():
            impostor_trials = trials.select(trials.kinds == IMPOSTOR)
            is_similar = np.isin(
                impostor_trials.callers, _find_similar_impostors(speaker, impostor_trials, rankings)
            )
            scores = impostor_trials.scores
            margins[speaker] = (scores[is_similar].mean() - scores[~is_similar].mean()) / scores.std()
        values = np.array(list(margins.values()))
        intervals = bootstrap_by_speaker(
            lambda weights: {"margin": np.average(values, weights=weights)}, np.array(list(margins))
        )
        return intervals["margin"]

    def compute_similar_impostor_eer(self, rankings: Mapping[str, UnitRanking]) -> float:
        selected_trials = []
        for speaker, trials in self.trials.group_by_speaker().items():
            is_similar = np.isin(trials.callers, _find_similar_impostors(speaker, trials, rankings))
            selected_trials.append(trials.select((trials.kinds == TARGET) | is_similar))
        return float(np.mean(list(compute_speaker_eers(Trials.concatenate(selected_trials)).values())))


def compute_merit_correlation(first: UnitRanking, second: UnitRanking) -> float:
    second_merits = dict(zip(second.units, second.merits, strict=True))
    return float(np.corrcoef(first.merits, [second_merits[unit] for unit in first.units])[0, 1])


def _find_similar_impostors(speaker: str, trials: Trials, rankings: Mapping[str, UnitRanking]) -> list[str]:
    """Return the callers in `trials` whose merits correlate best with those of `speaker`."""
    impostors = sorted(set(trials.callers.tolist()) - {speaker})
    impostors.sort(key=lambda impostor: compute_merit_correlation(rankings[speaker], rankings[impostor]))
    return impostors[-SIMILAR_IMPOSTOR_COUNT:]
