"""Condition-dependent score scaling, which holds the false-accept rate constant across trial conditions.

Channel mismatch, noise and short speech shrink impostor scores as well as target scores. A log-linear
model predicts a high quantile of the impostor scores from a trial's conditions, and the score is divided
by that prediction.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict, RootModel

from ivrasv.voice.answer_features import AnswerFeatures
from ivrasv.voice.arrays import Array

type Conditions = Mapping[str, float]

# The quantile of the impostor scores that the model predicts.
IMPOSTOR_QUANTILE = 0.99
# Outside this range, the SNR no longer changes scores. A noise gate can report any higher value.
_SNR_RANGE_DB = (10, 35)
# A condition is clipped to these quantiles of the training trials, so the model never extrapolates.
_RANGE_QUANTILES = (0.005, 0.995)
# The width, in score units, over which the pinball loss is smoothed for the optimiser.
_LOSS_SMOOTHING = 0.03
# The L2 penalty on the standardised coefficients is this divided by the number of trials.
_RIDGE = 20


def measure_conditions(
    answers: Sequence[AnswerFeatures], member_count: int, log_spread_ratio: float, log_embedding_norm: float
) -> Conditions:
    """Return the conditions of one trial. The keys are stored in calibration files.

    Args:
        answers: The answers that are scored as one utterance. They have at least one token.
        member_count: The number of the deployment's speakers in the cohort.
        log_spread_ratio: See `Normaliser.score_with_spread`. It falls as the channels diverge.
        log_embedding_norm: See `ExpertEnsemble.compute_log_embedding_norm`.
    """
    tokens = [token for features in answers for token in features.answer.tokens]
    inverse_cohort_size = 1 / max(member_count, 1)
    snr_db = fmean(features.answer.snr_db for features in answers)
    return {
        "log_spread_ratio": log_spread_ratio,
        "log_token_frames": math.log(max(fmean(token.end - token.start for token in tokens), 1)),
        "log_token_count": math.log(len(tokens)),
        "snr_db": min(max(snr_db, _SNR_RANGE_DB[0]), _SNR_RANGE_DB[1]),
        "inverse_cohort_size": inverse_cohort_size,
        "log_embedding_norm": log_embedding_norm,
    }


class ConditionTerm(BaseModel):
    """One condition's contribution to the logarithm of the scale: coefficient * (value - mean)."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    coefficient: float
    mean: float
    minimum: float
    maximum: float


class ConditionModel(RootModel[dict[str, ConditionTerm]]):
    """The terms of the log-linear model, by condition name."""

    model_config = ConfigDict(frozen=True)

    def scale_score(self, score: float, conditions: Conditions) -> float:
        """Return the score that has the same false-accept rate under average conditions."""
        log_scale = sum(
            term.coefficient * (min(max(conditions[name], term.minimum), term.maximum) - term.mean)
            for name, term in self.root.items()
        )
        return score * math.exp(-log_scale)

    @classmethod
    def fit(cls, impostor_scores: Array, conditions: Sequence[Conditions]) -> Self:
        """Fit the model to impostor trials by quantile regression."""
        # Only training needs the optimiser, which is slow to import.
        from scipy import optimize, special

        names = list(conditions[0])
        values = np.array([[trial[name] for name in names] for trial in conditions])  # (trials, conditions)
        minima, maxima = np.quantile(values, _RANGE_QUANTILES, axis=0)
        values = values.clip(minima, maxima)
        means, stds = values.mean(axis=0), values.std(axis=0) + 1e-6
        design_matrix = np.c_[np.ones(len(values)), (values - means) / stds]
        penalties = np.r_[0, np.full(len(names), _RIDGE / len(values))]

        def compute_loss(weights: Array) -> tuple[float, Array]:
            quantiles = np.exp(design_matrix @ weights)
            residuals = (impostor_scores - quantiles) / _LOSS_SMOOTHING
            losses = _LOSS_SMOOTHING * (IMPOSTOR_QUANTILE * residuals + np.logaddexp(0, -residuals))
            slopes = quantiles * (special.expit(-residuals) - IMPOSTOR_QUANTILE)
            gradient = slopes @ design_matrix / len(values) + penalties * weights
            return float(losses.mean() + penalties @ weights**2 / 2), gradient

        weights = optimize.minimize(compute_loss, np.zeros(len(names) + 1), jac=True, tol=1e-10).x
        terms = zip(names, weights[1:] / stds, means, minima, maxima, strict=True)
        return cls(
            {
                name: ConditionTerm(coefficient=coefficient, mean=mean, minimum=minimum, maximum=maximum)
                for name, coefficient, mean, minimum, maximum in terms
            }
        )
