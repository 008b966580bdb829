import itertools

import pytest

from ivrasv.outcome import Reason, Result
from ivrasv.services.outcome_rules import Verdict, VerificationState, reason_to_verdict, resolve_outcome

ACCEPT = Verdict(Result.ACCEPT, Reason.OK)
UNSURE = Verdict(Result.INCONCLUSIVE, Reason.UNSURE)
WRONG_VOICE = Verdict(Result.REJECT, Reason.WRONG_VOICE)


@pytest.mark.parametrize(
    ("ending", "rejection_reason", "block_reason", "expected", "is_withheld_in_shadow_mode"),
    [
        # The verifier's verdict stands.
        (ACCEPT, None, None, "accept ok", True),
        (UNSURE, None, None, "inconclusive unsure", True),
        # A rejected answer overrides later answers and a block.
        (WRONG_VOICE, Reason.WRONG_VOICE, None, "reject wrong-voice", True),
        (ACCEPT, Reason.WRONG_VOICE, None, "reject wrong-voice", True),
        (ACCEPT, Reason.REPLAY, None, "reject replay", True),
        (ACCEPT, Reason.WRONG_VOICE, Reason.LOCKED, "reject wrong-voice", True),
        (UNSURE, Reason.WATCHLIST, Reason.NOT_ENROLLED, "reject watchlist", True),
        # A block overrides the verifier's verdict.
        (ACCEPT, None, Reason.LOCKED, "reject locked", False),
        (ACCEPT, None, Reason.SUSPENDED, "reject suspended", False),
        (ACCEPT, None, Reason.TOO_MANY_TRIES, "inconclusive too-many-tries", False),
        (WRONG_VOICE, None, Reason.NOT_ENROLLED, "not-enrolled not-enrolled", False),
        (ACCEPT, None, Reason.OPTED_OUT, "not-enrolled opted-out", False),
        (ACCEPT, None, Reason.EXPIRED, "not-enrolled expired", False),
        (ACCEPT, None, Reason.VOICE_SKIPPED, "inconclusive voice-skipped", False),
        # The call ends early.
        (Reason.HUNG_UP, None, None, "inconclusive hung-up", False),
        (Reason.HUNG_UP, None, Reason.LOCKED, "inconclusive hung-up", False),
        (Reason.TIMED_OUT, None, None, "inconclusive timed-out", False),
        (Reason.INTERNAL_ERROR, None, None, "error internal-error", False),
        (Reason.UNAVAILABLE, None, None, "error unavailable", False),
        (Reason.NO_MEDIA, None, None, "error no-media", False),
        (Reason.BAD_MEDIA, None, None, "error bad-media", False),
        # The call ends early after a rejected answer.
        (Reason.HUNG_UP, Reason.WRONG_VOICE, None, "reject wrong-voice", True),
        (Reason.INTERNAL_ERROR, Reason.WRONG_VOICE, None, "reject wrong-voice", True),
        (Reason.ASKED_FOR_PERSON, Reason.WRONG_VOICE, None, "inconclusive asked-for-person", False),
        (Reason.ASKED_FOR_PERSON, Reason.REPLAY, None, "reject replay", True),
        (Reason.ASKED_FOR_PERSON, Reason.WATCHLIST, None, "reject watchlist", True),
    ],
)
@pytest.mark.parametrize("shadow_mode", [False, True])
def test_resolve_outcome_matches_decision_table(
    ending, rejection_reason, block_reason, expected, is_withheld_in_shadow_mode, shadow_mode
):
    state = VerificationState(
        ending=ending, rejection_reason=rejection_reason, block_reason=block_reason, shadow_mode=shadow_mode
    )

    resolution = resolve_outcome(state)

    expected_verdict = tuple(expected.split())
    if shadow_mode and is_withheld_in_shadow_mode:
        assert (resolution.reported, resolution.withheld) == (("inconclusive", "shadow"), expected_verdict)
    else:
        assert (resolution.reported, resolution.withheld) == (expected_verdict, None)


def test_resolve_outcome_over_all_states_accepts_exactly_one():
    endings = [ACCEPT, UNSURE, WRONG_VOICE, *Reason]
    optional_reasons = [None, *Reason]
    states = (
        VerificationState(ending=ending, rejection_reason=rejection, block_reason=block, shadow_mode=shadow)
        for ending, rejection, block, shadow in itertools.product(
            endings, optional_reasons, optional_reasons, [False, True]
        )
    )

    accepted_states = [state for state in states if resolve_outcome(state).reported.result is Result.ACCEPT]

    assert accepted_states == [VerificationState(ending=ACCEPT)]


def test_reason_to_verdict_for_enrolment_is_error_or_not_enrolled():
    error_reasons = {"bad-ticket", "no-media", "bad-media", "unavailable", "internal-error"}
    for reason in Reason:
        expected_result = Result.ERROR if reason in error_reasons else Result.NOT_ENROLLED
        assert reason_to_verdict("enrol", reason) == (expected_result, reason)
