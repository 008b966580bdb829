"""Decides a claim from the scores of its answers: accept, reject, or request another password."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated, NamedTuple, Protocol, runtime_checkable

from pydantic import Field

from ivrasv.common.limits import MAX_PASSWORDS
from ivrasv.outcome import Reason, Result
from ivrasv.voice.answer_features import AnswerFeatures
from ivrasv.voice.calibration import Calibration

# An accept is confident, and may adapt the model, if it would pass at this fraction of the false-accept rate.
CONFIDENT_RATE_FRACTION = 0.01


class WeightedTokenScore(NamedTuple):
    unit: str
    score: float
    weight: float


@dataclass(frozen=True, slots=True, repr=False)
class AnswerScore:
    """The score of one answer against one speaker. It has no repr, because the tokens reveal the password."""

    llr: float | None  # The log-likelihood ratio, or None if no token could be scored.
    rejection_reason: Reason | None  # Set if the answer cannot count toward an accept.
    tokens: tuple[WeightedTokenScore, ...] = ()
    voiceprint: bytes = b""
    features: AnswerFeatures | None = None
    # The LLR of the call's valid answers so far, scored as one utterance. None if they were not pooled.
    pooled_llr: float | None = None

    @property
    def is_valid(self) -> bool:
        """Whether the answer counts as evidence."""
        return self.llr is not None and not self.rejection_reason


@dataclass(frozen=True, slots=True)
class Decision:
    result: Result
    reason: Reason
    llr: float | None = None
    threshold: float | None = None
    confident: bool = False


class Bounds(NamedTuple):
    """The combined score of a claim's answers, and the three thresholds that it is compared with."""

    score: float
    reject: float  # A lower score is rejected.
    accept: float  # A score at or above this is accepted.
    confident: float  # A score at or above this may adapt the speaker model.


class Decider(Protocol):
    """Combines the log-likelihood ratios of a claim's valid answers, and sets the thresholds."""

    def __call__(
        self, scores: Sequence[float], calibration: Calibration, false_accept_rate: float, /
    ) -> Bounds: ...


@runtime_checkable
class PoolingDecider(Protocol):
    """A decider that can test the LLR of a claim's valid answers, scored as one utterance."""

    def compute_pooled_bounds(
        self, llr: float, answer_count: int, calibration: Calibration, false_accept_rate: float
    ) -> Bounds: ...


class LikelihoodRatioDecider:
    """A sequential likelihood-ratio test.

    Answers that are scored separately, not pooled, count as n / (1 + (n - 1) * correlation).

    Args:
        correlation: The correlation between one impostor's scores in one call. It is high because a
            score depends more on the voice and the channel than on the text.
        hopeless: The log-likelihood ratio below which the claim is rejected without another password.
    """

    def __init__(
        self,
        *,
        correlation: Annotated[float, Field(ge=0, le=1)] = 0.8,
        hopeless: Annotated[float, Field(le=0)] = -4.0,
    ) -> None:
        self._correlation = correlation
        self._reject_threshold = hopeless

    def __call__(self, scores: Sequence[float], calibration: Calibration, false_accept_rate: float) -> Bounds:
        effective_count = len(scores) / (1 + (len(scores) - 1) * self._correlation)
        test_rate = _compute_test_rate(len(scores), false_accept_rate)
        return self._compute_bounds(fmean(scores), effective_count, calibration, test_rate)

    def compute_pooled_bounds(
        self, llr: float, answer_count: int, calibration: Calibration, false_accept_rate: float
    ) -> Bounds:
        return self._compute_bounds(llr, 1, calibration, _compute_test_rate(answer_count, false_accept_rate))

    def _compute_bounds(
        self, mean_llr: float, effective_count: float, calibration: Calibration, test_rate: float
    ) -> Bounds:
        impostor_mean = calibration.impostor_mean

        def compute_threshold(rate: float) -> float:
            margin = max(calibration.threshold(rate), 0) - impostor_mean
            return effective_count * impostor_mean + math.sqrt(effective_count) * margin

        return Bounds(
            score=effective_count * mean_llr,
            reject=self._reject_threshold,
            accept=max(compute_threshold(test_rate), 0),
            confident=compute_threshold(CONFIDENT_RATE_FRACTION * test_rate),
        )


class FixedThresholdDecider:
    """The papers' decision rule: the mean score against one threshold, with no inconclusive range."""

    def __init__(self, *, threshold: float) -> None:
        self._threshold = threshold

    def __call__(self, scores: Sequence[float], calibration: Calibration, false_accept_rate: float) -> Bounds:
        return Bounds(fmean(scores), self._threshold, self._threshold, math.inf)


def _compute_test_rate(answer_count: int, false_accept_rate: float) -> float:
    """The later tests share one more budget, so a whole call has at most twice the false-accept rate."""
    return false_accept_rate if answer_count == 1 else false_accept_rate / (MAX_PASSWORDS - 1)


def make_decision(answer_scores: Sequence[AnswerScore], is_last: bool, bounds: Bounds | None) -> Decision:
    """Return the decision after the latest answer, which must be valid for the claim to be accepted.

    `bounds` covers the valid answers, and is None if there are none.
    """
    rejection_reason = answer_scores[-1].rejection_reason
    if rejection_reason or bounds is None:
        result = Result.REJECT if is_last and rejection_reason is Reason.WRONG_WORDS else Result.INCONCLUSIVE
        llr = bounds.score if bounds else answer_scores[-1].llr
        return Decision(result, rejection_reason or Reason.UNSURE, llr)
    if bounds.score >= bounds.accept:
        is_confident = bounds.score >= bounds.confident
        return Decision(Result.ACCEPT, Reason.OK, bounds.score, bounds.accept, is_confident)
    if bounds.score < bounds.reject:
        return Decision(Result.REJECT, Reason.WRONG_VOICE, bounds.score, bounds.accept)
    return Decision(Result.INCONCLUSIVE, Reason.UNSURE, bounds.score, bounds.accept)
