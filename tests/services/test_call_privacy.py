"""What a call record keeps about its caller."""

import pytest

from ivrasv.services.schemas import Preferences
from ivrasv.services.session import CallOrigin
from ivrasv.store import calls
from ivrasv.store.calls import CallFilter, EncryptedCallData
from tests.support.services import (
    answer_passwords,
    finish_enrolment,
    format_outcome,
    make_answer,
    make_origin,
    run_verification,
    start_enrolment,
)


@pytest.fixture
def recording_service(make_service):
    """A service that keeps call audio. Account 1001 is enrolled, and account 1002 never consented."""
    service = make_service(privacy={"keep_audio_days": 7}, verification={"max_passwords": 1})
    service.accounts.add_account("1002", Preferences(), actor="test")
    return service


def load_call(service, call_id):
    """Return the call's personal data and its audio."""
    with service.store.read_transaction() as transaction:
        return calls.find_call(transaction, call_id).details, calls.load_call_audio(transaction, call_id)


def test_voice_is_stored_only_with_consent_on_record(recording_service, voices):
    for account_ids, voice_name, expected in [
        ("1001", "john", True),
        ("1001", "cori", True),
        ("1002", "cori", False),
        ("404", "cori", False),
        ("1001 1002", "cori", False),
        ("1002 1001", "john", True),
    ]:
        origin = make_origin()
        run_verification(recording_service, account_ids, voices[voice_name], origin)
        details, audio = load_call(recording_service, origin.id)
        assert (bool(details.prints), bool(audio)) == (expected, expected), (account_ids, voice_name)
        assert details.answers


@pytest.mark.parametrize(
    ("action", "is_added_again"), [("erase_account", False), ("erase_account", True), ("opt_out", False)]
)
def test_call_during_erasure_is_anonymous(recording_service, voices, action, is_added_again):
    service = recording_service
    origin = make_origin()
    session = service.start_verification(origin, ["1001"])
    answer = make_answer(session, voices["john"], session.issue_password())
    getattr(service.accounts, action)("1001", actor="test")
    if is_added_again:
        service.accounts.add_account("1001", Preferences(), actor="test")

    outcome = session.evaluate_answer(answer)

    assert (format_outcome(outcome), outcome.account) == ("not-enrolled not-enrolled", "1001")
    assert load_call(service, origin.id) == (EncryptedCallData(), None)
    assert session.build_call_event(session.close()).account_pseudonym is None
    with service.store.read_transaction() as transaction:
        assert calls.query_calls(transaction, CallFilter(account="1001"), limit=None) == []


def test_enrolment_call_during_erasure_is_anonymous(recording_service, voices):
    session = start_enrolment(recording_service, "1002")
    recording_service.accounts.erase_account("1002", actor="test")
    outcome = finish_enrolment(session, voices["cori"])
    assert format_outcome(outcome) == "error bad-ticket"
    call_id = session.build_call_event(outcome).call_id
    assert load_call(recording_service, call_id) == (EncryptedCallData(), None)


def test_call_after_opt_out_is_anonymous_and_pbx_gets_account(recording_service, voices):
    service = recording_service
    service.accounts.opt_out("1001", actor="test")
    ticket = service.tickets.create_ticket("verify", ["1001"])
    session = service.start_verification(CallOrigin(ticket.call_id, "sip", "5550100"), ["1001"])

    outcome = answer_passwords(session, voices["john"])

    assert (format_outcome(outcome), outcome.account) == ("not-enrolled opted-out", "1001")
    assert service.tickets.get_outcome(ticket.token) == (ticket.call_id, outcome)
    assert load_call(service, ticket.call_id) == (EncryptedCallData(), None)


def test_call_after_erasure_can_be_erased(recording_service, voices):
    service = recording_service
    service.accounts.erase_account("1001", actor="test")
    origin = make_origin()
    run_verification(service, "1001", voices["john"], origin)
    assert load_call(service, origin.id)[0].account == "1001"
    service.accounts.erase_account("1001", actor="test")
    assert load_call(service, origin.id) == (EncryptedCallData(), None)
