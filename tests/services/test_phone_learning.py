"""Retention of a call's features, and learning a new phone from them."""

import json
from dataclasses import replace

import numpy as np
import pytest
from fastapi.testclient import TestClient
from sqlalchemy import select
from typer.testing import CliRunner

from ivrasv.cli.main import app
from ivrasv.datasets.augmentation import ChannelSampler
from ivrasv.services.adaptation import RetainedAnswers
from ivrasv.services.admin.tokens import Role
from ivrasv.softphone.voice import RecordedVoice
from ivrasv.store import accounts, call_features, erasure, retention, schema, speaker_models
from ivrasv.store.calls import Label
from ivrasv.store.enrolments import Mode
from ivrasv.store.errors import ConflictError, NotFoundError
from ivrasv.voice.verifier import Verifier
from ivrasv.web.app import create_app
from tests.support.services import (
    fix_passwords,
    format_outcome,
    get_default_context,
    make_answer,
    make_origin,
    record_failed_attempts,
    run_enrolment,
    run_verification,
)


class OtherPhoneVoice:
    """`voice` through one simulated handset, room and codec."""

    def __init__(self, voice):
        self._voice = voice
        self._rng = np.random.default_rng(3)
        self._channel = replace(ChannelSampler().sample_degraded(self._rng), snr_db=25, level_db=-22)

    def render_text(self, text):
        return self._channel.apply(self._voice.render_text(text), self._rng)


def make_replay_voice(recording_index):
    recordings = RecordedVoice.load_bundled("john").recordings
    return RecordedVoice({digit: [recordings[digit][recording_index]] for digit in "0123456789"})


def place_call(service, voice, account_id="1001"):
    origin = make_origin()
    run_verification(service, account_id, voice, origin)
    return origin.id


def list_stored_call_ids(service):
    with service.store.read_transaction() as tx:
        return list(tx.connection.scalars(select(schema.call_features.c.call_id)))


def list_learned_call_ids(service):
    return [model.call_id for model in service.accounts.get_account("1001").models[1:]]


def list_audit_entries(service):
    entries = service.admin.system.export_audit_log("1001", 0, 100, actor="test")
    return [(entry.actor, entry.action, entry.detail) for entry in entries if "learn" in entry.action]


def load_model(service):
    return service.load_candidate("1001", get_default_context(service)).speaker_model


def compute_llr(service, model, voice, text="40719"):
    context = get_default_context(service)
    answer = make_answer(context.verifier, voice, tuple(text))
    return context.verifier.score(answer, model, context.get_cohort_snapshot().cohort).llr


def apply_retention(service):
    retention.apply_retention(service.store, service.settings.privacy, 0)


@pytest.fixture
def learning(service):
    return service.phone_learning


@pytest.fixture
def call_id(service, voices, clock):
    """The id of John's call to his account, a minute after his enrolment."""
    clock.advance(seconds=60)
    return place_call(service, voices["john"])


def test_learned_phone_scores_higher_until_it_is_unlearned(service, learning, voices, monkeypatch):
    fix_passwords(monkeypatch, service, "40719", "91704", "71940")
    call_id = place_call(service, OtherPhoneVoice(voices["john"]))
    original_model = load_model(service)

    status = learning.learn_call(call_id, actor="agent")

    assert (status.can_learn, status.learned_by, status.expires_at) == (False, "agent", None)
    assert (list_learned_call_ids(service), list_stored_call_ids(service)) == ([call_id], [])
    original_llr, learned_llr = (
        compute_llr(service, model, OtherPhoneVoice(make_replay_voice(9)))
        for model in (original_model, load_model(service))
    )
    assert learned_llr > original_llr
    with pytest.raises(ConflictError, match="already been learned"):
        learning.learn_call(call_id, actor="agent")

    assert learning.unlearn_call(call_id, actor="supervisor").learned_at is None

    assert load_model(service).to_bytes() == original_model.to_bytes()
    assert list_audit_entries(service) == [
        ("agent", "learn", f"call={call_id}"),
        ("supervisor", "unlearn", f"call={call_id} adaptations=1"),
    ]
    with pytest.raises(ConflictError, match="not part of any speaker model"):
        learning.unlearn_call(call_id, actor="supervisor")


def test_other_speaker_is_refused_and_audited(service, learning, voices):
    call_id = place_call(service, voices["cori"])

    with pytest.raises(ConflictError, match="too different"):
        learning.learn_call(call_id, actor="agent")

    assert list_learned_call_ids(service) == []
    assert list_audit_entries(service) == [("agent", "learn-refused", f"call={call_id}")]


def test_retained_features_are_encrypted_and_contain_no_audio(service, call_id):
    with service.store.read_transaction() as tx:
        content = call_features.load_features(tx, accounts.find_account(tx, "1001"), call_id)
        sealed = tx.connection.scalar(select(schema.call_features.c.sealed))

    assert b"takes" in content
    assert b"takes" not in sealed
    answers = get_default_context(service).verifier.load_features(
        RetainedAnswers.from_bytes(content).features
    )
    assert {features.answer.samples.size for features in answers} == {0}


@pytest.mark.parametrize("final_step_seconds", [1, -86_400])
def test_features_expire_after_30_minutes_or_when_clock_is_set_back(
    service, learning, call_id, clock, final_step_seconds
):
    clock.advance(seconds=30 * 60 - 1)
    apply_retention(service)
    assert learning.get_status(call_id).can_learn

    clock.advance(seconds=final_step_seconds)

    with pytest.raises(ConflictError, match="kept for 30 minutes"):
        learning.learn_call(call_id, actor="agent")
    apply_retention(service)
    assert list_stored_call_ids(service) == []


WITHDRAWALS = {
    "erasure": lambda service, _: service.accounts.erase_account("1001", actor="test"),
    "opt-out": lambda service, _: service.accounts.opt_out("1001", actor="test"),
    "new-enrolment": lambda service, voices: run_enrolment(service, "1001", voices["cori"], Mode.REPLACE),
}


@pytest.mark.parametrize("withdraw_consent", WITHDRAWALS.values(), ids=WITHDRAWALS)
def test_withdrawn_consent_deletes_features_of_past_and_open_calls(
    service, learning, call_id, voices, withdraw_consent
):
    session = service.start_verification(make_origin(), ["1001"])
    session.evaluate_answer(make_answer(session, voices["john"], session.issue_password()))

    withdraw_consent(service, voices)
    session.close()

    assert list_stored_call_ids(service) == []
    assert not learning.get_status(call_id).can_learn


def test_expired_account_has_no_features(service, call_id):
    with service.store.write_transaction() as tx:
        erasure.expire_account(tx, accounts.lock_account(tx, "1001"))

    assert list_stored_call_ids(service) == []


def test_call_without_consent_or_valid_answer_retains_nothing(service, voices):
    service.accounts.add_account("1002", actor="test")

    place_call(service, voices["john"], "404")
    place_call(service, voices["john"], "1002")
    place_call(service, None)

    assert list_stored_call_ids(service) == []


@pytest.mark.parametrize("failure_count", [0, 5], ids=["unlocked", "locked"])
def test_replay_retains_nothing(service, failure_count):
    record_failed_attempts(service, "1001", failure_count)

    place_call(service, make_replay_voice(1))

    assert list_stored_call_ids(service) == []


def test_watchlist_match_is_neither_retained_nor_learned(service, learning, call_id, voices, monkeypatch):
    monkeypatch.setattr(service.watchlist, "find_match", lambda *_: "entry")

    place_call(service, voices["john"])

    assert list_stored_call_ids(service) == [call_id]
    with pytest.raises(ConflictError, match="matches the watchlist"):
        learning.learn_call(call_id, actor="agent")


def test_locked_call_can_be_learned_and_its_recording_is_then_a_replay(service, learning, monkeypatch):
    record_failed_attempts(service, "1001", 5)
    fix_passwords(monkeypatch, service, "40719", "91704", "71940", "19047", "47190", "90417")
    call_id = place_call(service, make_replay_voice(9))
    assert service.admin.calls.get_call(call_id).reason == "locked"

    learning.learn_call(call_id, actor="agent")

    service.accounts.unlock_account("1001", actor="test")
    assert format_outcome(run_verification(service, "1001", make_replay_voice(9))) == "reject replay"


def test_disputed_call_and_suspended_or_other_account_are_refused(service, learning, call_id):
    with pytest.raises(ConflictError, match="account is 1001, not 1002"):
        learning.learn_call(call_id, actor="agent", account_id="1002")
    with pytest.raises(NotFoundError):
        learning.learn_call("missing", actor="agent")
    service.accounts.suspend_account("1001", actor="test")
    with pytest.raises(ConflictError, match='status is "suspended"'):
        learning.learn_call(call_id, actor="agent")
    service.admin.calls.label_call(call_id, Label.IMPOSTOR, actor="test")
    with pytest.raises(ConflictError, match='label "impostor"'):
        learning.learn_call(call_id, actor="agent")


def test_fraud_mark_withdraws_learned_call_until_it_is_undone(service, learning, call_id):
    learning.learn_call(call_id, actor="agent")

    service.admin.fraud.mark_fraud(call_id, actor="desk")
    assert list_learned_call_ids(service) == []

    service.admin.fraud.unmark_fraud(call_id, actor="desk")
    assert learning.get_status(call_id).learned_by == "agent"


def test_concurrently_learned_calls_are_both_in_the_model(service, learning, call_id, voices, monkeypatch):
    pending_call_ids = [other_call_id := place_call(service, voices["john"])]
    add_channel = Verifier.add_channel

    def add_channel_after_other_call(*arguments):
        if pending_call_ids:
            learning.learn_call(pending_call_ids.pop(), actor="agent")
        return add_channel(*arguments)

    monkeypatch.setattr(Verifier, "add_channel", add_channel_after_other_call)

    learning.learn_call(call_id, actor="agent")

    assert list_learned_call_ids(service) == [other_call_id, call_id]
    assert len(load_model(service).added_channels) == 2


def test_later_adaptations_do_not_evict_learned_generation(service, learning, call_id, clock):
    learning.learn_call(call_id, actor="agent")
    with service.store.write_transaction() as tx:
        for _ in range(7):
            speaker_models.add_adapted_model(tx, accounts.lock_account(tx, "1001"), "version", b"")

    assert list_learned_call_ids(service) == [call_id] + [None] * 5
    learning.unlearn_call(call_id, actor="agent")
    assert list_learned_call_ids(service) == []


def test_second_call_adds_channel_that_survives_rebuild(service, voices):
    context = get_default_context(service)
    first_llr = compute_llr(service, load_model(service), make_replay_voice(9))

    outcome = run_enrolment(service, "1001", OtherPhoneVoice(voices["john"]), Mode.SECOND_CALL)
    enrolled_model = load_model(service)
    with service.store.read_transaction() as tx:
        account = accounts.find_account(tx, "1001")
    context.rebuild_model(account, context.get_cohort_snapshot().cohort)

    assert format_outcome(outcome) == "enrolled ok"
    for model in enrolled_model, load_model(service):
        assert len(model.added_channels) == 1
        # The first call's audio is stored with 16-bit precision, which changes its scores slightly.
        assert compute_llr(service, model, make_replay_voice(9)) > first_llr - 0.1


def test_api_learns_and_unlearns_only_with_manage_permission(service, call_id):
    client = TestClient(create_app(service, is_ready=lambda: True), "http://127.0.0.1/v1")
    tokens = {role: service.admin.tokens.create_token(role, role, actor="test") for role in Role}

    def send_request(method, role=Role.ADMIN, query=""):
        headers = {"Authorization": f"Bearer {tokens[role]}"}
        return client.request(method, f"/calls/{call_id}/learn{query}", headers=headers)

    assert send_request("GET").json()["can_learn"]
    assert [send_request(method, Role.READ).status_code for method in ("POST", "DELETE")] == [403, 403]
    assert send_request("POST", query="?account=1002").status_code == 409
    assert send_request("POST", query="?account=1001").json()["learned_by"] == "token:admin"
    assert send_request("DELETE").json()["learned_by"] is None
    assert send_request("DELETE").status_code == 409


def test_commands_learn_and_unlearn_call(open_service, voices, monkeypatch):
    monkeypatch.setattr("structlog.configure", lambda **_options: None)
    service = open_service()
    run_enrolment(service, "1001", voices["john"])
    call_id = place_call(service, voices["john"])

    def run_command(name):
        arguments = ["calls", name, call_id, "--json", "--data", str(service.settings.data)]
        return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)

    assert run_command("learn")["learned_by"].startswith("user:")
    assert list_learned_call_ids(service) == [call_id]
    assert run_command("unlearn")["learned_by"] is None
