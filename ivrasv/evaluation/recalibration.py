"""Fits a recipe's calibration to an operator's labelled calls."""

from pathlib import Path

import numpy as np

from ivrasv.errors import InputError
from ivrasv.evaluation.trials import IMPOSTOR, TARGET, Trials
from ivrasv.outcome import Reason, Result
from ivrasv.voice.calibration import Calibration, read_calibrations, write_calibrations
from ivrasv.voice.decision import AnswerScore
from ivrasv.voice.verifier import Verifier

# Many trials from a few speakers do not generalise to new speakers.
MIN_SPEAKER_COUNT = 10
# Scores files round their scores, so a decision may disagree with the threshold by this much.
_SCORE_TOLERANCE = 1e-3
# With any other reason, the answer was never compared with the threshold.
_THRESHOLD_REASONS = ("", Reason.OK, Reason.UNSURE, Reason.WRONG_VOICE)


def recalibrate(verifier: Verifier, trials: Trials, output_path: Path) -> None:
    """Fit a calibration to `trials`, which `verifier` scored, and add it to the file at `output_path`.

    The result maps raw scores, so it replaces the verifier's calibration and is not applied after it.
    """
    current_path = verifier.recipe.decision.recalibration
    if current_path and current_path.resolve() == output_path.resolve():
        raise InputError(
            f"{output_path}: is the recipe's current recalibration, which these scores depend on. "
            "Choose a new file.",
            parameter="recalibrate",
        )
    valid_trials = trials.select(np.isfinite(trials.scores) & np.isin(trials.reasons, _THRESHOLD_REASONS))
    targets = valid_trials.select(valid_trials.kinds == TARGET)
    impostors = valid_trials.select(valid_trials.kinds == IMPOSTOR)
    _check_speaker_counts(targets, impostors)
    _check_decisions(verifier, valid_trials)
    calibration = Calibration.fit(targets.scores, impostors.scores)
    if verifier.calibration:
        calibration = verifier.calibration.compose(calibration)
    existing_calibrations = read_calibrations(output_path) if output_path.exists() else {}
    write_calibrations(output_path, existing_calibrations | {verifier.calibration_key: calibration})


def _check_speaker_counts(targets: Trials, impostors: Trials) -> None:
    speakers_by_role = {
        "target speakers": targets.claimed,
        "speakers claimed by impostors": impostors.claimed,
    }
    if (impostors.callers != "").all():
        speakers_by_role["impostors"] = impostors.callers
    for role, speakers in speakers_by_role.items():
        speaker_count = len(set(speakers.tolist()))
        if speaker_count < MIN_SPEAKER_COUNT:
            raise InputError(f"Recalibration needs {MIN_SPEAKER_COUNT} distinct {role}, got {speaker_count}.")


def _check_decisions(verifier: Verifier, trials: Trials) -> None:
    """Detect scores from another calibration, which would give a wrong threshold, by their decisions."""
    decided_trials = trials.select(trials.decisions != "")
    threshold = verifier.decide([AnswerScore(0.0, None)], is_last=True).threshold
    margins = decided_trials.scores - (np.inf if threshold is None else threshold)
    violations = np.where(decided_trials.decisions == Result.ACCEPT, -margins, margins)
    if np.any(violations > _SCORE_TOLERANCE):
        raise InputError(
            f"{verifier.recipe.path}: would not have made these decisions at a false-accept rate of "
            f"{verifier.false_accept_rate:g}. Select the recipe and the rate that produced the scores, and "
            "use passwords of full length.",
            parameter="recipe",
        )
