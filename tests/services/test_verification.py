import json
import shutil

import pytest

from ivrasv.errors import ConfigError, InputError, StoreUnavailableError
from ivrasv.outcome import Reason
from ivrasv.services.schemas import Preferences
from ivrasv.services.verification import PendingChallenge
from ivrasv.speech.pack import LanguagePack
from ivrasv.voice.decision import Bounds, LikelihoodRatioDecider
from tests.support.services import (
    answer_passwords,
    fix_passwords,
    format_outcome,
    get_default_context,
    make_answer,
    make_origin,
    record_failed_attempts,
    run_enrolment,
    run_verification,
)


def fix_scores(monkeypatch, *scores):
    """Give the next answers these scores, with a reject threshold of -4 and an accept threshold of 5."""
    remaining_scores = iter(scores)
    monkeypatch.setattr(
        LikelihoodRatioDecider, "__call__", lambda *_: Bounds(next(remaining_scores), -4, 5, 99)
    )


def get_password_ranking(service, account_id):
    """Return the units in the order from which the account's passwords are generated."""
    verifier = get_default_context(service).verifier
    generate_password = verifier.generate_password
    rankings = []

    def record_ranking(ranking, *arguments):
        rankings.append(ranking.units)
        return generate_password(ranking, *arguments)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(verifier, "generate_password", record_ranking)
        record_failed_attempts(service, account_id)
    return rankings[0]


def test_verification_of_impostor_is_rejected(service, voices):
    assert format_outcome(run_verification(service, "1001", voices["cori"])) == "reject wrong-voice"


def test_verification_of_target_speaker_is_recorded_as_accept(service, voices):
    origin = make_origin("+442079460123")

    outcome = run_verification(service, "1001", voices["john"], origin)

    assert (format_outcome(outcome), outcome.account) == ("accept ok", "1001")
    record = service.admin.calls.get_call(origin.id)
    assert (record.caller, record.cohort_version) == ("+442079460123", 1)
    assert record.score == outcome.score > record.threshold
    assert record.model_id == service.accounts.get_account("1001").models[0].id
    assert record.verifier_version == get_default_context(service).verifier.version
    assert tuple(token.unit for token in record.answers[0].tokens) == record.answers[0].text


def test_model_source_after_redis_stops_is_sql(open_service, redis_server, voices):
    service = open_service(store={"redis_url": redis_server.url})
    run_enrolment(service, "1001", voices["john"])
    for expected_source in ("redis", "sql"):
        session = service.start_verification(make_origin(), ["1001"])
        outcome = answer_passwords(session, voices["john"])
        assert format_outcome(outcome) == "accept ok"
        assert session.build_call_event(outcome).model_source == expected_source
        redis_server.stop()


def test_silent_caller_fails_three_passwords(service):
    assert format_outcome(run_verification(service, "1001", None)) == "inconclusive no-speech"
    assert service.accounts.get_account("1001").failures == 3


def test_answer_to_other_password_raises(service, voices):
    session = service.start_verification(make_origin(), ["1001"])
    answer = make_answer(session, voices["john"], session.issue_password()[::-1])
    with pytest.raises(RuntimeError, match="not the pending password"):
        session.evaluate_answer(answer)


def test_target_speaker_with_wrong_words_is_rejected(make_service, voices):
    session = make_service(verification={"max_passwords": 1}).start_verification(make_origin(), ["1001"])
    password = session.issue_password()
    other_digits = tuple(digit for digit in "0123456789" if digit not in password)
    answer = session.segmenter.segment_audio(voices["john"].render_text(other_digits), password)
    assert format_outcome(session.evaluate_answer(answer)) == "reject wrong-words"


def test_recent_password_is_not_issued_again(service, monkeypatch):
    fix_passwords(monkeypatch, service, "12345", "12345", "12345", "54321")
    passwords = [service.start_verification(make_origin(), ["1001"]).issue_password() for _ in range(2)]
    assert passwords == [tuple("12345"), tuple("54321")]


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ("suspend_account", "reject suspended"),
        ("erase_account", "not-enrolled not-enrolled"),
        ("opt_out", "not-enrolled opted-out"),
    ],
)
def test_blocked_account_rejects_target_speaker(service, voices, action, expected):
    getattr(service.accounts, action)("1001", actor="test")
    outcome = run_verification(service, "1001", voices["john"])
    assert (format_outcome(outcome), outcome.account, outcome.score) == (expected, "1001", None)


@pytest.mark.parametrize(
    ("action", "expected"),
    [("suspend_account", "reject suspended"), ("erase_account", "not-enrolled not-enrolled")],
)
def test_account_blocked_during_call_rejects_target_speaker(service, voices, action, expected):
    session = service.start_verification(make_origin(), ["1001"])
    answer = make_answer(session, voices["john"], session.issue_password())
    getattr(service.accounts, action)("1001", actor="test")
    assert format_outcome(session.evaluate_answer(answer)) == expected


def test_unused_account_without_maintenance_run_is_expired(service, voices, clock):
    clock.advance(days=1096)
    assert format_outcome(run_verification(service, "1001", voices["john"])) == "not-enrolled expired"


@pytest.mark.parametrize(
    ("store_unavailable", "expected"), [(False, "error internal-error"), (True, "error unavailable")]
)
def test_accept_that_cannot_be_stored_is_error(service, voices, monkeypatch, store_unavailable, expected):
    session = service.start_verification(make_origin(), ["1001"])
    answer = make_answer(session, voices["john"], session.issue_password())

    def raise_disk_full(*_):
        raise StoreUnavailableError("disk full")

    monkeypatch.setattr("ivrasv.store.calls.save_call", raise_disk_full)
    with pytest.raises(StoreUnavailableError):
        session.evaluate_answer(answer)
    assert format_outcome(session.close(Reason.HUNG_UP, store_unavailable=store_unavailable)) == expected


def test_internal_error_after_store_failure_is_stored_as_unavailable(open_service):
    service = open_service()
    origin = make_origin()
    outcome = service.create_empty_session(origin).close(Reason.INTERNAL_ERROR, store_unavailable=True)
    assert format_outcome(outcome) == format_outcome(service.admin.calls.get_call(origin.id))
    assert format_outcome(outcome) == "error unavailable"


def test_password_ranking_of_locked_account_is_unchanged(service):
    ranking_before_lock = get_password_ranking(service, "1001")
    record_failed_attempts(service, "1001", count=4)
    assert service.accounts.get_account("1001").status == "locked"
    assert get_password_ranking(service, "1001") == ranking_before_lock


def test_password_ranking_of_unknown_account_is_stable_per_id(service, make_service):
    unknown_ids = [str(number) for number in range(2001, 2006)]
    rankings = [get_password_ranking(service, account_id) for account_id in unknown_ids]
    restarted_service = make_service()
    assert [get_password_ranking(restarted_service, account_id) for account_id in unknown_ids] == rankings
    assert len(set(rankings)) > 1


def test_locked_account_records_no_scores(service, voices):
    run_enrolment(service, "1002", voices["slt"])
    record_failed_attempts(service, "1001", count=5)
    origin = make_origin()
    assert format_outcome(run_verification(service, "1001", voices["john"], origin)) == "reject locked"
    assert {answer.score for answer in service.admin.calls.get_call(origin.id).answers} == {None}


def test_unknown_account_uses_preferences_of_decoy(service):
    def is_slow(account_id):
        return service.start_verification(make_origin(), [account_id]).slow

    service.accounts.set_preferences("1001", Preferences(slow=True), actor="test")
    assert is_slow("1001")
    assert is_slow("404")
    for number in range(2000, 2020):
        service.accounts.add_account(str(number), Preferences(slow=bool(number % 2)), actor="test")
    assert {is_slow(str(number)) for number in range(60)} == {True, False}


def test_invalid_account_id_is_omitted_from_outcome(service, voices):
    session = service.start_verification(make_origin(), ['1001"\nEXEC System'])
    outcome = answer_passwords(session, voices["john"])
    assert (format_outcome(outcome), outcome.account) == ("not-enrolled not-enrolled", None)


def test_account_that_skips_voice_ends_at_start(service):
    service.accounts.set_preferences("1001", Preferences(skip_voice=True), actor="test")
    session = service.start_verification(make_origin(), ["1001"])
    assert format_outcome(session.outcome) == "inconclusive voice-skipped"


def test_account_with_pack_preference_requires_that_pack(make_service, voices, tmp_path):
    pack_directory = shutil.copytree(
        LanguagePack.load("en").directory, tmp_path / "scots", ignore=shutil.ignore_patterns("prompts")
    )
    service = make_service(verification={"packs": {"scots": pack_directory}})
    service.accounts.add_account("1002", Preferences(pack="scots"), actor="test")
    run_enrolment(service, "1002", voices["cori"])

    session = service.start_verification(make_origin(), ["1002"])

    assert session.pack.directory == pack_directory
    assert service.start_verification(make_origin(), ["1001"]).pack.directory != pack_directory
    assert format_outcome(answer_passwords(session, voices["cori"])) == "accept ok"
    with pytest.raises(ConfigError, match='Accounts use the pack "scots"'):
        make_service()


def test_joint_claim_accept_names_matching_account(service, voices):
    run_enrolment(service, "1002", voices["cori"])
    assert run_verification(service, "404 1001 1002", voices["cori"]).account == "1002"
    assert run_verification(service, "1002 1001", voices["john"]).account == "1001"
    assert [service.accounts.get_account(account_id).failures for account_id in ("1001", "1002")] == [0, 0]


def test_joint_claim_failure_counts_against_every_account(service, voices):
    run_enrolment(service, "1002", voices["cori"])
    assert format_outcome(run_verification(service, "1001 1002", None)) == "inconclusive no-speech"
    assert [service.accounts.get_account(account_id).failures for account_id in ("1001", "1002")] == [3, 3]


def test_joint_claim_with_locked_account_rejects_its_speaker(service, voices):
    run_enrolment(service, "1002", voices["cori"])
    record_failed_attempts(service, "1001", count=5)
    outcome = run_verification(service, "1002 1001", voices["john"])
    assert (format_outcome(outcome), outcome.account) == ("reject wrong-voice", "1002")


def test_joint_claim_has_higher_threshold(service, voices):
    run_enrolment(service, "1002", voices["cori"])
    single_origin, joint_origin = make_origin(), make_origin()
    run_verification(service, "1001", voices["john"], single_origin)
    run_verification(service, "1001 1002", voices["john"], joint_origin)
    get_call = service.admin.calls.get_call
    assert get_call(joint_origin.id).threshold > get_call(single_origin.id).threshold


def test_password_length_below_twelve_bits_fails_at_start(open_service):
    with pytest.raises(InputError, match="12 bits"):
        open_service(verification={"password_length": 4})


@pytest.mark.parametrize(("account_id", "reason"), [("1001", "wrong-voice"), ("404", "not-enrolled")])
def test_rejected_call_issues_all_three_passwords(service, voices, monkeypatch, account_id, reason):
    fix_scores(monkeypatch, -20, 20, 20)
    origin = make_origin()
    assert run_verification(service, account_id, voices["john"], origin).reason == reason
    assert len(service.admin.calls.get_call(origin.id).answers) == 3


def test_later_answer_is_scored_with_earlier_scores(service, voices, monkeypatch):
    verifier = get_default_context(service).verifier
    score_answer = verifier.score
    earlier_counts = []

    def record_earlier_count(features, model, cohort, earlier_scores):
        earlier_counts.append(len(earlier_scores))
        return score_answer(features, model, cohort, earlier_scores)

    monkeypatch.setattr(verifier, "score", record_earlier_count)
    run_verification(service, "1001", voices["cori"])
    assert earlier_counts == [0, 1, 2]


def test_inconclusive_answer_followed_by_high_score_is_accepted(service, voices, monkeypatch):
    fix_scores(monkeypatch, 0, 20)
    assert format_outcome(run_verification(service, "1001", voices["john"])) == "accept ok"
    assert service.accounts.get_account("1001").failures == 0


@pytest.mark.parametrize(
    ("reason", "expected"),
    [(Reason.HUNG_UP, "reject wrong-voice"), (Reason.ASKED_FOR_PERSON, "inconclusive asked-for-person")],
)
def test_close_after_rejected_answer_rejects_unless_agent_requested(
    service, voices, monkeypatch, reason, expected
):
    fix_scores(monkeypatch, -20)
    session = service.start_verification(make_origin(), ["1001"])
    assert session.evaluate_answer(make_answer(session, voices["cori"], session.issue_password())) is None
    assert format_outcome(session.close(reason)) == expected


def test_pending_challenge_round_trips_stored_keys():
    stored_state = {"password": ["1", "2"], "bars": [None, "locked"]}
    challenge = PendingChallenge.model_validate_json(json.dumps(stored_state))
    assert challenge.block_reasons == [None, Reason.LOCKED]
    assert json.loads(challenge.model_dump_json()) == stored_state


def test_decoy_of_unknown_account_has_text_templates_of_real_account(service):
    context = service.verifiers.get_enrolment_context(None)
    enrolled, unknown = (service.load_candidate(account_id, context) for account_id in ("1001", "404"))
    assert unknown.speaker_model is None
    assert unknown.scoring_model.templates == enrolled.scoring_model.templates != b""
