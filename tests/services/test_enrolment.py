from collections import Counter

import pytest

from ivrasv.outcome import Reason
from ivrasv.store.audio_blob import encode_flac
from ivrasv.store.enrolments import Mode
from ivrasv.store.errors import ConflictError
from tests.support.services import (
    CONSENT_TEXT,
    finish_enrolment,
    format_outcome,
    make_answer,
    make_origin,
    run_enrolment,
    run_verification,
    start_enrolment,
)


@pytest.fixture
def code(service):
    """The enrolment code of the new account 1002."""
    service.accounts.add_account("1002", actor="help desk")
    return service.accounts.issue_code("1002", actor="help desk").code


def enter_code(service, code, account_id="1002", caller=None):
    return service.start_enrolment_by_code(make_origin(caller), account_id, code)


def enrol_with_substitutions(service, voice, substitutions):
    """Enrol a caller who speaks some digits as others, with the text check in effect."""
    session = start_enrolment(service, "1002")
    session.record_consent(CONSENT_TEXT)
    while session.pending_texts and not session.outcome:
        text = session.pending_texts[0]
        samples = voice.render_text([substitutions.get(unit, unit) for unit in text])
        session.submit_answer(session.segmenter.segment_audio(samples, text))
    return session.commit()


def test_enrolment_by_code_stores_model_and_consent(service, code, voices):
    session = enter_code(service, code)
    assert Counter(unit for text in session.pending_texts for unit in text) == dict.fromkeys("0123456789", 3)

    assert format_outcome(finish_enrolment(session, voices["cori"])) == "enrolled ok"

    [consent] = service.accounts.get_account("1002").enrolments
    assert (consent.wording, consent.vouched_by) == (CONSENT_TEXT, "help desk")
    assert format_outcome(run_verification(service, "1002", voices["cori"])) == "accept ok"


def test_code_after_enrolment_is_invalid(service, code, voices):
    session, concurrent_session = enter_code(service, code), enter_code(service, code)
    finish_enrolment(session, voices["cori"])
    concurrent_outcome = finish_enrolment(concurrent_session, voices["rms"])
    assert format_outcome(concurrent_outcome) == "not-enrolled already-enrolled"
    assert format_outcome(enter_code(service, code).outcome) == "not-enrolled bad-code"


def test_replacement_code_after_enrolment_is_invalid(service, voices):
    code = service.accounts.issue_code("1001", Mode.REPLACE, actor="help desk").code
    session, concurrent_session = enter_code(service, code, "1001"), enter_code(service, code, "1001")
    finish_enrolment(session, voices["cori"])
    assert format_outcome(finish_enrolment(concurrent_session, voices["rms"])) == "not-enrolled bad-code"


def test_code_for_other_account_is_invalid(service, code):
    for account_id in "1001", "404":
        assert enter_code(service, code, account_id).outcome.reason == "bad-code"
    assert enter_code(service, code).outcome is None


def test_code_after_one_day_is_invalid(service, code, clock):
    clock.advance(days=1)
    assert enter_code(service, code).outcome.reason == "bad-code"


def test_code_after_five_attempts_is_invalid(service, code):
    for _ in range(5):
        enter_code(service, "wrong")
    assert enter_code(service, code).outcome.reason == "bad-code"


def test_caller_id_is_limited_to_fifty_code_attempts_per_hour(service, code):
    for number in range(50):
        enter_code(service, code, str(number), caller="5550100")
    assert enter_code(service, code, caller="5550100").outcome.reason == "too-many-tries"


def test_enrolment_without_consent_stores_nothing(service, code, voices):
    session = enter_code(service, code)
    with pytest.raises(RuntimeError, match="consent is missing"):
        session.submit_answer(make_answer(session, voices["cori"], session.pending_texts[0]))
    assert format_outcome(session.close(Reason.NO_CONSENT)) == "not-enrolled no-consent"
    assert service.accounts.get_account("1002").enrolments == []


def test_enrolment_after_six_retries_ends(service):
    session = start_enrolment(service, "1002")
    session.record_consent(CONSENT_TEXT)
    text = session.pending_texts[0]
    for _ in range(7):
        assert session.outcome is None
        assert session.submit_answer(make_answer(session, None, text)) == "no-speech"
    assert format_outcome(session.outcome) == "not-enrolled no-speech"


def test_text_answered_by_other_speaker_is_pending_again(service, voices):
    session = start_enrolment(service, "1002")
    session.record_consent(CONSENT_TEXT)
    texts = list(session.pending_texts)

    reasons = [
        session.submit_answer(make_answer(session, voices["rms" if index == 2 else "cori"], text))
        for index, text in enumerate(texts)
    ]

    assert reasons == [None] * 5 + ["mixed-voices"]
    assert session.pending_texts == [texts[2]]
    assert format_outcome(finish_enrolment(session, voices["cori"])) == "enrolled ok"


def test_first_enrolment_of_enrolled_account_is_rejected(service):
    assert start_enrolment(service, "1001").outcome.reason == "already-enrolled"
    with pytest.raises(ConflictError, match="already enrolled"):
        service.accounts.issue_code("1001", actor="help desk")


def test_old_model_is_used_until_replacement_is_stored(service, voices):
    dropped_session = start_enrolment(service, "1001", Mode.REPLACE)
    dropped_session.record_consent(CONSENT_TEXT)
    first_text = dropped_session.pending_texts[0]
    dropped_session.submit_answer(make_answer(dropped_session, voices["cori"], first_text))
    dropped_session.close()
    assert format_outcome(run_verification(service, "1001", voices["john"])) == "accept ok"
    verification = service.start_verification(make_origin(), ["1001"])
    answer = make_answer(verification, voices["john"], verification.issue_password())

    run_enrolment(service, "1001", voices["cori"], Mode.REPLACE)

    assert format_outcome(verification.evaluate_answer(answer)) == "not-enrolled not-enrolled"
    assert format_outcome(run_verification(service, "1001", voices["cori"])) == "accept ok"
    assert format_outcome(run_verification(service, "1001", voices["john"])) == "reject wrong-voice"


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("suspend_account", "not-enrolled suspended"),
        ("erase_account", "error bad-ticket"),
        ("opt_out", "not-enrolled opted-out"),
    ],
)
def test_account_blocked_during_enrolment_is_not_enrolled(service, voices, action, expected):
    session = start_enrolment(service, "1001", Mode.REPLACE)
    getattr(service.accounts, action)("1001", actor="test")
    assert format_outcome(finish_enrolment(session, voices["cori"])) == expected


def test_second_call_is_added_only_for_same_speaker(service, voices):
    def enrol_second_call(account_id, name):
        return format_outcome(run_enrolment(service, account_id, voices[name], Mode.SECOND_CALL))

    assert enrol_second_call("1001", "cori") == "not-enrolled mixed-voices"
    assert enrol_second_call("404", "cori") == "not-enrolled not-enrolled"
    assert enrol_second_call("1001", "john") == "enrolled ok"
    recordings = service.accounts.export_personal_data("1001", actor="test").recordings
    assert list(Counter(recording.call_id for recording in recordings).values()) == [6, 6]
    assert format_outcome(run_verification(service, "1001", voices["john"])) == "accept ok"


def test_export_after_enrolment_contains_submitted_audio(service, voices):
    session = start_enrolment(service, "1002")
    session.record_consent(CONSENT_TEXT)
    answers = [make_answer(session, voices["cori"], text) for text in session.pending_texts]
    for answer in answers:
        session.submit_answer(answer)
    session.commit()

    personal_data = service.accounts.export_personal_data("1002", actor="test")

    assert [(recording.text, recording.flac) for recording in personal_data.recordings] == [
        (answer.text, encode_flac(answer.samples)) for answer in answers
    ]
    assert [entry.action for entry in personal_data.audit] == ["enrol", "export"]


def test_unrecognised_digit_is_omitted_from_passwords(open_service, voices):
    service = open_service(lockout={"failures": 100, "failures_in_30_days": 100})
    assert format_outcome(enrol_with_substitutions(service, voices["cori"], {"6": "1"})) == "enrolled ok"
    assert format_outcome(run_verification(service, "1002", voices["cori"])) == "accept ok"
    passwords = [service.start_verification(make_origin("555"), ["1002"]).issue_password() for _ in range(30)]
    issued_units = {unit for password in passwords for unit in password}
    assert len(issued_units) >= 8
    assert "6" not in issued_units


def test_enrolment_with_three_unrecognised_digits_fails(open_service, voices):
    outcome = enrol_with_substitutions(open_service(), voices["cori"], {"6": "1", "8": "1", "4": "7"})
    assert format_outcome(outcome) == "not-enrolled wrong-words"
