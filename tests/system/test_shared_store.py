"""Two daemons on one store. tests/services covers tickets and lockouts across daemons."""

from ivrasv.outcome import Result
from ivrasv.voice.calibration import Calibration
from tests.support.services import format_outcome, make_answer, make_origin, run_verification


def start_answered_session(service, voice):
    """Return a session on account 1001, and an answer to its password that is not yet evaluated."""
    session = service.start_verification(make_origin(), ["1001"])
    return session, make_answer(session, voice, session.issue_password())


def test_concurrent_accepts_on_two_daemons_adapt_model_once(
    service, make_service, voices, clock, monkeypatch
):
    second_service = make_service()
    monkeypatch.setattr(Calibration, "llr", lambda *_: 20)
    clock.advance(days=1)
    run_verification(service, "1001", voices["john"])

    calls = [start_answered_session(instance, voices["john"]) for instance in (service, second_service)]
    assert [session.evaluate_answer(answer).result for session, answer in calls] == [Result.ACCEPT] * 2
    for session, _ in calls:
        session.close()

    _, adapted_model = service.accounts.get_account("1001").models
    origin = make_origin()
    run_verification(second_service, "1001", voices["john"], origin)
    assert service.admin.calls.get_call(origin.id).model_id == adapted_model.id


def test_erasure_on_one_daemon_ends_call_on_another(service, make_service, voices):
    session, answer = start_answered_session(make_service(), voices["john"])
    service.accounts.erase_account("1001", actor="me")
    assert format_outcome(session.evaluate_answer(answer)) == "not-enrolled not-enrolled"
