"""Builds the content of the JSON report. docs/evaluation.md documents its keys."""

from collections import Counter
from typing import Any

from ivrasv.evaluation.bootstrap import (
    CONFIDENCE_LEVEL,
    compute_confidence_intervals,
    compute_per_speaker_eer,
)
from ivrasv.evaluation.corpus import EnrolmentResults
from ivrasv.evaluation.metrics import compute_metrics
from ivrasv.evaluation.trials import TARGET, Trials
from ivrasv.outcome import Reason

REPORT_FORMAT = 1
_GROUP_NAMES_BY_SEX = {"f": "women", "m": "men"}

type ReportSummary = dict[str, Any]


def split_report_groups(trials: Trials) -> dict[str, Trials]:
    """Return all trials, and those of each sex that has both target and impostor trials."""
    sex_groups = {name: trials.select(trials.sexes == sex) for sex, name in _GROUP_NAMES_BY_SEX.items()}
    return {"all": trials} | {name: group for name, group in sex_groups.items() if group.has_both_kinds}


def summarise_trials(trials: Trials, enrolment_results: EnrolmentResults | None) -> ReportSummary:
    per_speaker_eer = compute_per_speaker_eer(trials)
    is_false_reject = (trials.kinds == TARGET) & (trials.reasons != "") & (trials.reasons != Reason.OK)
    return {
        "format": REPORT_FORMAT,
        "confidence": CONFIDENCE_LEVEL,
        "groups": {name: _summarise_group(group) for name, group in split_report_groups(trials).items()},
        "eer_with_speaker_thresholds_set_afterwards": per_speaker_eer and per_speaker_eer._asdict(),
        "true_speakers_refused": dict(Counter(trials.reasons[is_false_reject].tolist()).most_common()),
        "speakers": {
            speaker: _summarise_speaker(group) for speaker, group in trials.group_by_speaker().items()
        },
        "enrolment": enrolment_results and _summarise_enrolment(enrolment_results),
    }


def _summarise_group(trials: Trials) -> dict[str, Any]:
    intervals = compute_confidence_intervals(trials)
    return {
        "speakers": len(set(trials.claimed.tolist())),
        "trials": _count_kinds(trials),
        "figures": {name: interval._asdict() for name, interval in intervals.items()},
    }


def _summarise_speaker(trials: Trials) -> dict[str, Any]:
    return {"sex": str(trials.sexes[0]), "trials": _count_kinds(trials), "figures": compute_metrics(trials)}


def _summarise_enrolment(results: EnrolmentResults) -> dict[str, Any]:
    return {
        "enrolled": len(results.rankings),
        "failures": results.failures,
        "too_little_speech": results.too_little_speech,
        "merits": {speaker: ranking.to_merits() for speaker, ranking in sorted(results.rankings.items())},
    }


def _count_kinds(trials: Trials) -> dict[str, int]:
    return dict(sorted(Counter(trials.kinds.tolist()).items()))
