import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from ivrasv.common.limits import MAX_CALL_SECONDS, PASSWORD_HISTORY_SIZE
from ivrasv.outcome import Reason
from ivrasv.services.lockout import MAX_WAIVED_FAILURES
from ivrasv.store import accounts
from tests.support.services import (
    answer_passwords,
    format_outcome,
    make_answer,
    make_origin,
    record_failed_attempts,
    run_enrolment,
    run_verification,
)


@pytest.fixture
def verify_john(service, voices):
    """Return a function that verifies John as account 1001, and returns the formatted outcome."""

    def verify(caller=None, service=service):
        return format_outcome(run_verification(service, "1001", voices["john"], make_origin(caller)))

    return verify


def get_failure_count(service):
    return service.accounts.get_account("1001").failures


def test_password_before_answer_counts_as_failure(service):
    service.start_verification(make_origin(), ["1001"]).issue_password()
    assert get_failure_count(service) == 1


def test_lock_duration_doubles_after_five_more_failures(service, clock, verify_john):
    for lock_seconds in (30, 60):
        record_failed_attempts(service, "1001", count=5)
        clock.advance(lock_seconds - 1)
        assert verify_john() == "reject locked"
        clock.advance(1)
    assert verify_john() == "accept ok"
    assert get_failure_count(service) == 10


def test_twenty_failures_disable_voice_until_unlock(service, clock, verify_john):
    for _ in range(4):
        record_failed_attempts(service, "1001", count=5)
        clock.advance(days=1)
    clock.advance(days=100)
    assert service.accounts.get_account("1001").status == "voice-off"
    assert verify_john() == "reject locked"
    service.accounts.unlock_account("1001", actor="test")
    assert verify_john() == "accept ok"


def test_verification_succeeds_after_four_failed_attempts(service, verify_john):
    record_failed_attempts(service, "1001", count=4)
    assert verify_john() == "accept ok"
    assert service.accounts.get_account("1001").status == "enrolled"


def test_password_issued_during_lock_is_rejected_after_expiry(service, voices, clock):
    record_failed_attempts(service, "1001", count=5)
    origin = make_origin()
    session = service.start_verification(origin, ["1001"])
    answer = make_answer(session, voices["john"], session.issue_password())
    clock.advance(31)

    assert session.evaluate_answer(answer) is None

    assert format_outcome(session.close()) == "inconclusive hung-up"
    [answer_record] = service.admin.calls.get_call(origin.id).answers
    assert format_outcome(answer_record) == "reject locked"


def test_concurrent_calls_on_three_services_get_five_usable_passwords(service, make_service):
    services = [service, make_service(), make_service()] * 5
    sessions = [instance.start_verification(make_origin(), ["1001"]) for instance in services]

    def issue_challenge(instance, session):
        with instance.store.write_transaction() as transaction:
            return session.issue_challenge(transaction)

    with ThreadPoolExecutor(len(sessions)) as executor:
        challenges = list(executor.map(issue_challenge, services, sessions))
    assert sum(challenge.block_reasons == [None] for challenge in challenges) == 5
    assert get_failure_count(service) == 5


def start_call(service, account_ids="1001"):
    """Return a new session and its first password."""
    session = service.start_verification(make_origin(), account_ids.split())
    return session, session.issue_password()


@pytest.mark.parametrize(
    ("reason", "options", "expected_outcome", "expected_count"),
    [
        (Reason.HUNG_UP, {}, "inconclusive hung-up", 1),
        (Reason.ASKED_FOR_PERSON, {}, "inconclusive asked-for-person", 1),
        (Reason.TIMED_OUT, {}, "inconclusive timed-out", 1),
        (Reason.HUNG_UP, {"password_heard": False}, "inconclusive hung-up", 0),
        (Reason.ASKED_FOR_PERSON, {"password_heard": False}, "inconclusive asked-for-person", 0),
        (Reason.TIMED_OUT, {"line_failed": True}, "inconclusive timed-out", 0),
        (Reason.NO_MEDIA, {}, "error no-media", 0),
        (Reason.BAD_MEDIA, {}, "error bad-media", 0),
        (Reason.INTERNAL_ERROR, {}, "error internal-error", 0),
        (Reason.UNAVAILABLE, {}, "error unavailable", 0),
    ],
)
def test_unanswered_password_counts_only_if_heard_without_fault(
    service, reason, options, expected_outcome, expected_count
):
    session, _ = start_call(service)
    assert format_outcome(session.close(reason, **options)) == expected_outcome
    assert get_failure_count(service) == expected_count


def test_unheard_passwords_never_count_or_change_history(service, verify_john):
    history = [tuple(f"{index:05}") for index in range(PASSWORD_HISTORY_SIZE)]
    with service.store.write_transaction() as transaction:
        accounts.set_recent_passwords(transaction, accounts.find_account(transaction, "1001"), history)

    for index in range(MAX_WAIVED_FAILURES + 5):
        session, _ = start_call(service)
        if index % 2:
            session.withdraw_password(heard=False)
            session.issue_password()
        session.close(Reason.ASKED_FOR_PERSON, password_heard=False)

    with service.store.read_transaction() as transaction:
        assert accounts.get_recent_passwords(accounts.find_account(transaction, "1001")) == history
    assert get_failure_count(service) == 0
    assert verify_john() == "accept ok"


def test_answered_password_counts_however_call_ends(service):
    for expected_count, options in enumerate(({}, {"password_heard": False}, {"line_failed": True}), 1):
        session, password = start_call(service)
        session.evaluate_answer(make_answer(session, None, password))
        session.issue_password()
        session.close(Reason.NO_MEDIA, **options)
        assert get_failure_count(service) == expected_count


@pytest.mark.parametrize("reason", [Reason.UNCLEAR_WORDS, Reason.TOO_NOISY, Reason.TOO_QUIET])
def test_unusable_answer_is_asked_again_and_not_counted(service, voices, reason):
    session = service.start_verification(make_origin(), ["1001"])
    for _ in range(3):
        answer = make_answer(session, voices["john"], session.issue_password())
        outcome = session.evaluate_answer(replace(answer, rejection_reason=reason))
    assert format_outcome(outcome) == f"inconclusive {reason}"
    assert get_failure_count(service) == 0


def test_withdrawn_password_is_replaced_at_most_twice(service, voices):
    session, _ = start_call(service)
    for _ in range(2):
        session.withdraw_password(heard=True)
        password = session.issue_password()
        assert (get_failure_count(service), session.remaining_password_count) == (1, 2)
    with pytest.raises(RuntimeError, match="at most 2"):
        session.withdraw_password(heard=True)
    assert (
        format_outcome(session.evaluate_answer(make_answer(session, voices["john"], password))) == "accept ok"
    )


def test_answer_to_withdrawn_password_raises(service, voices):
    session, password = start_call(service)
    session.withdraw_password(heard=True)
    with pytest.raises(RuntimeError, match="not the pending password"):
        session.evaluate_answer(make_answer(session, voices["john"], password))


def test_call_that_reaches_fifth_failure_can_still_be_accepted(service, voices):
    assert format_outcome(run_verification(service, "1001", voices["cori"])) == "reject wrong-voice"
    session = service.start_verification(make_origin(), ["1001"])
    for _ in range(2):
        session.evaluate_answer(make_answer(session, None, session.issue_password()))
    assert format_outcome(answer_passwords(session, voices["john"])) == "accept ok"
    assert service.accounts.get_account("1001").status == "enrolled"


def test_call_that_passes_fifth_failure_has_true_reason_and_then_locks(service, verify_john):
    for _ in range(2):
        assert format_outcome(run_verification(service, "1001", None)) == "inconclusive no-speech"
    assert verify_john() == "reject locked"


def test_lock_by_other_calls_does_not_interrupt_call_in_progress(service, voices):
    session, password = start_call(service)
    session.evaluate_answer(make_answer(session, None, password))
    record_failed_attempts(service, "1001", count=4)
    assert service.accounts.get_account("1001").status == "locked"
    assert format_outcome(answer_passwords(session, voices["john"])) == "accept ok"


def fail_joint_claim(service, account_ids, count):
    for _ in range(count):
        start_call(service, account_ids)[0].close()


def test_failures_on_joint_claim_lock_only_that_claim(service, voices, clock, verify_john):
    run_enrolment(service, "1002", voices["cori"])
    fail_joint_claim(service, "1001 1002", count=5)

    assert [service.accounts.get_account(name).status for name in ("1001", "1002")] == ["enrolled"] * 2
    assert format_outcome(run_verification(service, "1002 1001", voices["john"])) == "reject locked"
    assert verify_john() == "accept ok"
    # The accept of one holder ends the joint claim's lock for both.
    outcome = run_verification(service, "1001 1002", voices["cori"])
    assert (format_outcome(outcome), outcome.account) == ("accept ok", "1002")


@pytest.mark.parametrize("seed", range(3))
def test_random_concurrent_claims_get_at_most_22_guesses(service, clock, seed):
    generator = random.Random(seed)
    sessions = []
    for _ in range(120):
        clock.advance(generator.choice([0, 1, 200]))
        if not sessions or generator.random() < 0.5:
            sessions.append(start_call(service, generator.choice(["1001", "1001 7", "8 1001"]))[0])
        elif (session := generator.choice(sessions)).remaining_password_count:
            session.issue_password()
    for session in sessions:
        while session.remaining_password_count:
            session.issue_password()
        session.close()
    assert 20 <= get_failure_count(service) <= 22
    assert service.accounts.get_account("1001").status == "voice-off"


def test_failure_beyond_waiver_limit_is_counted(service):
    for _ in range(MAX_WAIVED_FAILURES + 1):
        assert get_failure_count(service) == 0
        session = service.start_verification(make_origin(), ["1001"])
        session.issue_password()
        session.close(Reason.INTERNAL_ERROR)
    assert get_failure_count(service) == 1


def test_failure_of_abandoned_call_is_waived_after_max_call_duration(service, clock):
    service.start_verification(make_origin(), ["1001"]).issue_password()
    service.maintenance.run_maintenance()
    assert get_failure_count(service) == 1
    clock.advance(MAX_CALL_SECONDS)
    service.maintenance.run_maintenance()
    assert get_failure_count(service) == 0


def test_caller_id_is_limited_to_fifty_accounts_per_hour(service, clock, verify_john):
    for number in range(49):
        record_failed_attempts(service, str(number), caller="5550100")
    assert verify_john("5550100") == "accept ok"
    record_failed_attempts(service, "49", caller="5550100")
    assert verify_john("5550100") == "inconclusive too-many-tries"
    assert get_failure_count(service) == 0
    assert verify_john("5550199") == "accept ok"
    clock.advance(3600)
    assert verify_john("5550100") == "accept ok"


def test_line_fault_does_not_clear_attempt_from_rate_limit(make_service, verify_john):
    service = make_service(lockout={"accounts_per_source": 1})
    session = service.start_verification(make_origin("5550100"), ["404"])
    session.issue_password()
    session.close(Reason.NO_MEDIA)
    assert verify_john("5550100", service) == "inconclusive too-many-tries"


def test_anonymous_callers_share_rate_limit_of_their_peer(make_service, verify_john):
    service = make_service(lockout={"accounts_per_source": 1, "anonymous_accounts_per_peer": 10})
    for number in range(9):
        record_failed_attempts(service, str(number), caller=("", "anonymous", "+266696687")[number % 3])
    assert verify_john("+266696687", service) == "accept ok"
    record_failed_attempts(service, "9", caller="")
    assert verify_john("unknown", service) == "inconclusive too-many-tries"
