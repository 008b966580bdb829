"""Replay detection, the watchlist, shadow mode and model adaptation, through the service."""

import pytest

from ivrasv.softphone.voice import RecordedVoice
from ivrasv.store.calls import Label
from ivrasv.store.enrolments import Mode
from ivrasv.store.errors import ConflictError
from ivrasv.voice.calibration import Calibration
from tests.support.services import (
    finish_enrolment,
    fix_passwords,
    format_outcome,
    get_default_context,
    make_answer,
    make_origin,
    record_failed_attempts,
    run_enrolment,
    run_verification,
)


def get_generations(service):
    return [model.generation for model in service.accounts.get_account("1001").models]


def make_replay_voice(recording_index):
    """Return a voice that always plays the same recording of each of John's digits."""
    recordings_by_unit = RecordedVoice.load_bundled("john").recordings
    return RecordedVoice(
        {
            unit: [recordings[recording_index]]
            for unit, recordings in recordings_by_unit.items()
            if unit.isdigit()
        }
    )


@pytest.fixture
def verify_with_llr(service, voices, monkeypatch):
    """Return a function that verifies John with a fixed LLR. An accept is confident from about 10."""

    def verify(llr, origin=None, service=service):
        with monkeypatch.context() as patch:
            patch.setattr(Calibration, "llr", lambda *_: llr)
            return run_verification(service, "1001", voices["john"], origin)

    return verify


def test_replay_of_enrolment_is_rejected_without_voiceprint(service):
    origin = make_origin()
    assert format_outcome(run_verification(service, "1001", make_replay_voice(1), origin)) == "reject replay"
    # The voice in a replay is the victim's.
    assert service.admin.fraud.mark_fraud(origin.id, actor="test").watchlist_entries == []


def test_replay_against_locked_account_stores_no_voiceprint(service):
    record_failed_attempts(service, "1001", count=5)
    origin = make_origin()
    assert format_outcome(run_verification(service, "1001", make_replay_voice(1), origin)) == "reject locked"
    assert service.admin.fraud.mark_fraud(origin.id, actor="test").watchlist_entries == []


def test_replay_of_accepted_call_is_rejected(service, monkeypatch):
    fix_passwords(monkeypatch, service, "40719", "91704", "71940", "19047")
    outcomes = [run_verification(service, "1001", make_replay_voice(9)) for _ in range(2)]
    assert list(map(format_outcome, outcomes)) == ["accept ok", "reject replay"]


def test_mark_fraud_revokes_effects_of_call(
    service, make_service, voices, monkeypatch, clock, verify_with_llr
):
    other_service = make_service()
    assert get_default_context(other_service).verifier is get_default_context(service).verifier
    # A single answer does not always match its watchlist entry, so the passwords are fixed.
    passwords = "30581 74091 25368 40719 86352 91704 63825 71940 19047 52836 38256 04197"
    fix_passwords(monkeypatch, service, *passwords.split())
    fraud_origin = make_origin()
    verify_with_llr(20, service=other_service)
    verify_with_llr(20)
    for origin in make_origin(), fraud_origin, make_origin():
        clock.advance(days=1)
        verify_with_llr(20, origin)
    assert get_generations(service) == [0, 1, 2, 3]

    report = service.admin.fraud.mark_fraud(fraud_origin.id, list_voice=True, actor="test")

    assert (report.suspended, report.adaptations_undone, get_generations(service)) == ("1001", 2, [0, 1])
    assert service.accounts.get_account("1001").status == "suspended"
    with pytest.raises(ConflictError):
        service.admin.fraud.mark_fraud(fraud_origin.id, actor="test")
    service.accounts.unlock_account("1001", actor="test")
    assert format_outcome(run_verification(other_service, "1001", voices["john"])) == "reject watchlist"
    for entry_id in report.watchlist_entries:
        service.admin.system.remove_watchlist_entry(entry_id, actor="test")
    assert format_outcome(run_verification(other_service, "1001", voices["john"])) == "accept ok"


def test_enrolment_of_watchlisted_voice_consumes_code(service, voices):
    fraud_origin = make_origin()
    run_verification(service, "1001", voices["cori"], fraud_origin)
    assert len(service.admin.calls.get_call(fraud_origin.id).answers) == 3
    assert len(service.admin.fraud.mark_fraud(fraud_origin.id, actor="test").watchlist_entries) == 1
    service.accounts.unlock_account("1001", actor="test")
    service.accounts.add_account("1002", actor="test")
    code = service.accounts.issue_code("1002", actor="test").code

    outcome = finish_enrolment(service.start_enrolment_by_code(make_origin(), "1002", code), voices["cori"])

    assert format_outcome(outcome) == "not-enrolled watchlist"
    assert service.start_enrolment_by_code(make_origin(), "1002", code).outcome.reason == "bad-code"
    assert format_outcome(run_verification(service, "1001", voices["john"])) == "accept ok"


def test_mark_fraud_on_enrolment_call_removes_enrolment(service, voices):
    run_enrolment(service, "1001", voices["cori"], Mode.REPLACE)
    call_id = service.accounts.get_account("1001").enrolments[0].call_id
    report = service.admin.fraud.mark_fraud(call_id, actor="test")
    assert (report.enrolment_removed, len(report.watchlist_entries)) == (True, 1)
    assert get_generations(service) == []


def test_call_to_opted_out_account_stores_no_voice(make_service, voices):
    service = make_service(privacy={"keep_audio_days": 7})
    service.accounts.opt_out("1001", actor="test")
    origin = make_origin()
    run_verification(service, "1001", voices["john"], origin)
    assert service.admin.fraud.mark_fraud(origin.id, actor="test").watchlist_entries == []


def test_verification_audio_is_stored_only_with_keep_audio_days(service, make_service, voices):
    default_origin, recorded_origin = make_origin(), make_origin()
    run_verification(service, "1001", voices["john"], default_origin)
    run_verification(make_service(privacy={"keep_audio_days": 7}), "1001", voices["john"], recorded_origin)
    recordings = service.accounts.export_personal_data("1001", actor="test").recordings
    recorded_call_ids = {recording.call_id for recording in recordings}
    assert recorded_call_ids & {default_origin.id, recorded_origin.id} == {recorded_origin.id}


def test_shadow_mode_records_verdicts_without_effects(make_service, voices, clock):
    clock.advance(days=1)
    service = make_service(verification={"shadow": True})
    target_origin, impostor_origin = make_origin(), make_origin()
    record_failed_attempts(service, "1001", count=6)

    target_outcome = run_verification(service, "1001", voices["john"], target_origin)
    impostor_outcome = run_verification(service, "1001", voices["cori"], impostor_origin)

    assert format_outcome(target_outcome) == format_outcome(impostor_outcome) == "inconclusive shadow"
    assert service.admin.calls.get_call(target_origin.id).shadow == ("accept", "ok")
    assert (service.accounts.get_account("1001").failures, get_generations(service)) == (0, [0])
    service.admin.calls.label_call(target_origin.id, Label.GENUINE, actor="test")
    service.admin.calls.label_call(impostor_origin.id, Label.IMPOSTOR, actor="test")
    # Each row has the result of the call's first scored answer.
    rows = list(service.admin.calls.export_labelled_scores(actor="test"))
    assert [(row[0], row[4], row[6]) for row in rows] == [
        (target_origin.id, "accept", "target"),
        (impostor_origin.id, "reject", "impostor"),
    ]


@pytest.mark.parametrize(
    ("llrs", "expected_generations"),
    [
        ([15, 20], [0]),
        ([16, 15, 20], [0, 1]),
        ([15, 20, 18], [0]),
        ([20, 15, 16], [0]),
        ([5, 15, 20], [0]),
        ([5, 5, 6], [0]),
        ([15, 16, -20, 20], [0]),
        ([20, 15, 15, 16], [0, 1]),
    ],
)
def test_adaptation_requires_three_confident_accepts_ending_with_highest(
    service, clock, verify_with_llr, llrs, expected_generations
):
    clock.advance(days=1)
    outcomes = [format_outcome(verify_with_llr(llr)) for llr in llrs]
    assert outcomes == ["accept ok" if llr > 0 else "reject wrong-voice" for llr in llrs]
    assert get_generations(service) == expected_generations


def test_adaptation_happens_at_most_once_per_day(service, clock, verify_with_llr):
    latest_generations = []
    for hours in 0, 0, 23, 2, 23, 2:
        clock.advance(3600 * hours)
        verify_with_llr(20)
        latest_generations.append(get_generations(service)[-1])
    assert latest_generations == [0, 0, 0, 1, 1, 2]


def test_adaptation_when_disabled_keeps_model(service, make_service, clock, verify_with_llr):
    clock.advance(days=1)
    verify_with_llr(20)
    verify_with_llr(20)
    verify_with_llr(20, service=make_service(verification={"adapt": False}))
    assert get_generations(service) == [0]


def test_adaptation_after_call_labelled_impostor_keeps_model(service, clock, verify_with_llr):
    clock.advance(days=1)
    origin = make_origin()
    verify_with_llr(20, origin)
    service.admin.calls.label_call(origin.id, Label.IMPOSTOR, actor="test")
    verify_with_llr(20)
    verify_with_llr(20)
    assert get_generations(service) == [0]


@pytest.mark.parametrize(("is_suspended", "expected_generations"), [(False, [0, 1]), (True, [0])])
def test_adaptation_after_suspension_during_call_keeps_model(
    service, voices, clock, verify_with_llr, is_suspended, expected_generations
):
    clock.advance(days=1)
    verify_with_llr(15)
    verify_with_llr(15)
    session = service.start_verification(make_origin(), ["1001"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Calibration, "llr", lambda *_: 20)
        outcome = session.evaluate_answer(make_answer(session, voices["john"], session.issue_password()))
    assert format_outcome(outcome) == "accept ok"
    if is_suspended:
        service.accounts.suspend_account("1001", actor="test")
    session.close()
    assert get_generations(service) == expected_generations


def test_erasure_removes_member_from_cohort_of_other_service(service, make_service, voices):
    run_enrolment(service, "1002", voices["cori"])
    context = get_default_context(make_service())
    old_snapshot = context.get_cohort_snapshot()

    service.accounts.erase_account("1002", actor="test")

    new_snapshot = context.get_cohort_snapshot()
    assert (len(old_snapshot.members), len(new_snapshot.members)) == (2, 1)
    assert new_snapshot.version == old_snapshot.version + 1
    assert len(new_snapshot.cohort.members) == len(old_snapshot.cohort.members) - 1


@pytest.mark.slow
def test_thousand_impostor_calls_leave_model_unchanged(open_service, voices, clock):
    service = open_service(
        lockout={"failures": 10_000, "failures_in_30_days": 10_000}, verification={"max_passwords": 1}
    )
    run_enrolment(service, "1001", voices["john"])
    clock.advance(days=1)
    enrolled_models = service.accounts.get_account("1001").models
    impostors = [voices[name] for name in ("cori", "rms", "slt")]

    scores = [run_verification(service, "1001", impostors[index % 3]).score for index in range(1000)]

    assert None not in scores
    assert service.accounts.get_account("1001").models == enrolled_models
