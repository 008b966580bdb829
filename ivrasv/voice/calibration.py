"""Maps scores to log-likelihood ratios (LLRs), and a false-accept rate to a threshold."""

import math
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from ivrasv.common.files import read_text, write_text
from ivrasv.errors import InputError
from ivrasv.voice.arrays import Array
from ivrasv.voice.conditions import ConditionModel
from ivrasv.voice.registry import format_validation_error

# The fraction of impostor scores in the modelled tail. A few hundred trials can estimate this quantile.
TAIL_FRACTION = 0.02
MIN_TARGET_TRIALS = 20
MIN_IMPOSTOR_TRIALS = 300
# The mean excess of a normal distribution over its top 2%, in standard deviations.
_NORMAL_MEAN_EXCESS = 0.36
_NEWTON_ITERATIONS = 50


class Calibration(BaseModel):
    """The affine map llr = slope * score + offset, and the distribution of impostor LLRs.

    The field names are the keys of calibration files.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    format: int = Field(default=1, ge=1, le=1)
    slope: float = Field(gt=0)
    offset: float
    impostor_mean: float
    tail_start: float  # The LLR that TAIL_FRACTION of impostors exceed.
    tail_scale: float = Field(gt=0)  # The mean excess over tail_start.
    # If present, it scales a score before the affine map, and a call's answers are scored as one utterance.
    conditions: ConditionModel | None = None

    def llr(self, score: float) -> float:
        return self.slope * score + self.offset

    def threshold(self, false_accept_rate: float) -> float:
        """Return the LLR that `false_accept_rate` of impostors exceed.

        The tail is modelled as exponential, which is conservative if it is in fact normal.
        """
        return self.tail_start + self.tail_scale * math.log(TAIL_FRACTION / false_accept_rate)

    def add_margin(self, rate_factor: float) -> Calibration:
        """Return a calibration for impostors who pass `rate_factor` times as often as the fitted ones."""
        return self.model_copy(
            update={"tail_start": self.tail_start + self.tail_scale * math.log(rate_factor)}
        )

    def compose(self, second: Calibration) -> Calibration:
        """Return one calibration that applies this one and then `second`, which was fitted on its LLRs."""
        return second.model_copy(
            update={
                "slope": second.slope * self.slope,
                "offset": second.llr(self.offset),
                "conditions": self.conditions,
            }
        )

    @classmethod
    def fit(cls, target_scores: Array, impostor_scores: Array) -> Self:
        """Fit the affine map by logistic regression, and then the tail of the impostor LLRs."""
        if len(target_scores) < MIN_TARGET_TRIALS or len(impostor_scores) < MIN_IMPOSTOR_TRIALS:
            raise InputError(
                f"Calibration needs {MIN_TARGET_TRIALS} target and {MIN_IMPOSTOR_TRIALS} impostor trials, "
                f"got {len(target_scores)} and {len(impostor_scores)}. Add speakers or recordings."
            )
        slope, offset = _fit_logistic_regression(target_scores, impostor_scores)
        if slope <= 0:
            raise InputError("Impostors score as high as target speakers. Check the speaker labels.")
        llrs = slope * impostor_scores + offset
        tail_start = float(np.quantile(llrs, 1 - TAIL_FRACTION))
        mean_excess = float(np.mean(llrs[llrs >= tail_start] - tail_start))
        # The mean excess of a few trials is noisy, so that of a normal distribution is its floor.
        tail_scale = max(mean_excess, _NORMAL_MEAN_EXCESS * llrs.std(), 1e-6)
        return cls(
            slope=slope,
            offset=offset,
            impostor_mean=llrs.mean(),
            tail_start=tail_start,
            tail_scale=tail_scale,
        )


_CALIBRATION_FILE_ADAPTER = TypeAdapter(dict[str, Calibration])


def read_calibrations(path: Path) -> dict[str, Calibration]:
    """Return a file's calibrations, by `Verifier.calibration_key`."""
    try:
        return _CALIBRATION_FILE_ADAPTER.validate_json(read_text(path))
    except ValidationError as error:
        raise InputError(f"{path}: is not a calibration file: {format_validation_error(error)}") from None


def write_calibrations(path: Path, calibrations: dict[str, Calibration]) -> None:
    write_text(
        path, _CALIBRATION_FILE_ADAPTER.dump_json(calibrations, indent=1, exclude_none=True).decode() + "\n"
    )


def _fit_logistic_regression(target_scores: Array, impostor_scores: Array) -> tuple[float, float]:
    """Return the slope and offset, fitted by Newton's method with equal weight on both classes."""
    scores = np.r_[target_scores, impostor_scores]
    mean, std = scores.mean(), scores.std() + 1e-9
    design_matrix = np.c_[(scores - mean) / std, np.ones(len(scores))]  # (trials, 2)
    class_sizes = [len(target_scores), len(impostor_scores)]
    # Label smoothing keeps the slope finite when the classes are separable.
    smoothing = 1 / (len(scores) + 2)
    labels = np.repeat([1 - smoothing, smoothing], class_sizes)
    trial_weights = np.repeat(1 / np.array(class_sizes), class_sizes)
    coefficients = np.zeros(2)
    for _ in range(_NEWTON_ITERATIONS):
        probabilities = (1 + np.tanh(design_matrix @ coefficients / 2)) / 2  # The logistic function.
        curvatures = trial_weights * probabilities * (1 - probabilities)
        hessian = design_matrix.T * curvatures @ design_matrix + 1e-9 * np.eye(2)
        gradient = design_matrix.T @ (trial_weights * (labels - probabilities))
        coefficients += np.linalg.solve(hessian, gradient)
    return float(coefficients[0] / std), float(coefficients[1] - coefficients[0] * mean / std)
