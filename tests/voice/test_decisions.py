import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ivrasv.errors import InputError
from ivrasv.outcome import Reason, Result
from ivrasv.voice.calibration import Calibration, read_calibrations, write_calibrations
from ivrasv.voice.decision import AnswerScore, LikelihoodRatioDecider
from ivrasv.voice.verifier import Verifier

RNG = np.random.default_rng(0)
# For unit-variance normal distributions with means 4 and 0, the true log-likelihood ratio is 4x - 8.
CALIBRATION = Calibration.fit(RNG.normal(4, 1, 20_000), RNG.normal(0, 1, 100_000))
REJECTION_REASONS = [
    Reason.WRONG_WORDS,
    Reason.NO_SPEECH,
    Reason.TOO_NOISY,
    Reason.TOO_QUIET,
    Reason.NOT_ENROLLED,
]


@pytest.fixture(scope="module")
def verifier():
    verifier = Verifier.load("paper")
    verifier.calibration = CALIBRATION
    return verifier


def make_valid_scores(*llrs):
    return [AnswerScore(llr, None) for llr in llrs]


def test_calibration_recovers_true_llr():
    assert (CALIBRATION.slope, CALIBRATION.offset) == pytest.approx((4, -8), rel=0.05)


@pytest.mark.parametrize("rate", [0.01, 0.001, 0.0001])
def test_threshold_gives_requested_false_accept_rate_or_lower(rate):
    impostor_llrs = CALIBRATION.llr(np.random.default_rng(1).normal(0, 1, 2_000_000))
    assert rate / 5 < np.mean(impostor_llrs >= CALIBRATION.threshold(rate)) < rate * 1.1


def test_separable_scores_give_finite_threshold_between_classes():
    calibration = Calibration.fit(RNG.normal(30, 1, 50), RNG.normal(0, 1, 500))
    assert calibration.llr(2) < max(calibration.threshold(0.001), 0) < calibration.llr(27)


@pytest.mark.parametrize(
    ("target_scores", "impostor_scores", "message"),
    [(np.ones(5), np.zeros(500), "needs 20"), (-np.ones(50), np.zeros(500), "labels")],
)
def test_calibration_rejects_unusable_trials(target_scores, impostor_scores, message):
    with pytest.raises(InputError, match=message):
        Calibration.fit(target_scores, impostor_scores)


def test_calibration_file_round_trips(tmp_path):
    write_calibrations(tmp_path / "a.json", {"key": CALIBRATION})
    assert read_calibrations(tmp_path / "a.json") == {"key": CALIBRATION}


def test_invalid_calibration_file_error_names_path(tmp_path):
    (tmp_path / "a.json").write_text('{"key": {"slope": -1}}')
    with pytest.raises(InputError, match=r"a\.json: is not a calibration file"):
        read_calibrations(tmp_path / "a.json")


@pytest.mark.parametrize("correlation", [0.3, 0.8, 1.0])
def test_three_passwords_at_most_double_false_accept_rate(correlation):
    rng, call_count = np.random.default_rng(2), 500_000
    call_effects, answer_effects = rng.normal(size=(call_count, 1)), rng.normal(size=(call_count, 3))
    llrs = CALIBRATION.llr(np.sqrt(correlation) * call_effects + np.sqrt(1 - correlation) * answer_effects)
    is_accepted = np.zeros(call_count, bool)
    for answer_count in 1, 2, 3:
        bounds = LikelihoodRatioDecider()([1.0] * answer_count, CALIBRATION, 0.001)
        is_accepted |= bounds.score * llrs[:, :answer_count].mean(axis=1) >= bounds.accept
    assert 0 < is_accepted.mean() <= 0.002


def test_second_answer_is_discounted_for_correlation():
    assert 3 < LikelihoodRatioDecider()([3.0, 3.0], CALIBRATION, 0.001).score < 4


@pytest.mark.parametrize(
    ("llrs", "is_last", "expected"),
    [
        ([1.0, 1.0, 1.0], False, (Result.INCONCLUSIVE, Reason.UNSURE)),
        ([1.0, 1.0, 1.0], True, (Result.INCONCLUSIVE, Reason.UNSURE)),
        ([1.0, 12.0], False, (Result.ACCEPT, Reason.OK)),
        ([-9.0], False, (Result.REJECT, Reason.WRONG_VOICE)),
    ],
)
def test_decision_follows_combined_llr(verifier, llrs, is_last, expected):
    decision = verifier.decide(make_valid_scores(*llrs), is_last)
    assert (decision.result, decision.reason) == expected


@given(
    st.lists(st.floats(-50, 500), min_size=1, max_size=3), st.sampled_from(REJECTION_REASONS), st.booleans()
)
def test_invalid_latest_answer_determines_outcome(verifier, llrs, reason, is_last):
    decision = verifier.decide([*make_valid_scores(*llrs), AnswerScore(500.0, reason)], is_last)
    expected_result = Result.REJECT if is_last and reason is Reason.WRONG_WORDS else Result.INCONCLUSIVE
    assert (decision.result, decision.reason) == (expected_result, reason)


@given(
    st.lists(st.floats(-50, 500), min_size=1, max_size=3), st.sampled_from(REJECTION_REASONS), st.booleans()
)
def test_invalid_earlier_answer_is_ignored(verifier, llrs, reason, is_last):
    valid_scores = make_valid_scores(*llrs)
    decision = verifier.decide([AnswerScore(500.0, reason), *valid_scores], is_last)
    assert decision == verifier.decide(valid_scores, is_last)


@given(st.lists(st.sampled_from([None, float("nan")]), min_size=1, max_size=3))
def test_missing_or_nan_score_is_inconclusive(verifier, llrs):
    decision = verifier.decide(make_valid_scores(*llrs), is_last=True)
    assert (decision.result, decision.reason) == (Result.INCONCLUSIVE, Reason.UNSURE)


def test_marginal_accept_is_not_confident(verifier):
    decision = verifier.decide(make_valid_scores(CALIBRATION.threshold(0.001) + 0.1), is_last=True)
    assert (decision.result, decision.reason, decision.confident) == (Result.ACCEPT, Reason.OK, False)


def test_marginal_score_on_joint_claim_is_inconclusive(verifier):
    decision = verifier.decide(
        make_valid_scores(CALIBRATION.threshold(0.001) + 0.1), is_last=True, claim_count=2
    )
    assert (decision.result, decision.reason) == (Result.INCONCLUSIVE, Reason.UNSURE)


@pytest.mark.parametrize("rate", [0, 0.5, float("nan")])
def test_out_of_range_false_accept_rate_is_rejected(rate):
    with pytest.raises(InputError, match=f"false-accept rate must be from 1e-06 to 0.02, got {rate}"):
        Verifier.load("paper", false_accept_rate=rate)
