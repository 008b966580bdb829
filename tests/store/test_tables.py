from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ivrasv.errors import InputError
from ivrasv.store import accounts, audio_blob, calls, cohorts, failures, fingerprints, speaker_models, tickets
from ivrasv.store.audio_blob import StoredUtterance
from ivrasv.store.calls import CallRecord, CallTimings, PromptTiming
from tests.support.databases import STUB_COHORT_SIZE


def test_similar_account_ids_are_distinct_across_pages(admin):
    account_ids = ["007", "7", "+447", "447", "Ana", "ana"]
    for account_id in account_ids:
        admin.accounts.add_account(account_id, actor="me")
    first_page = admin.accounts.list_accounts(limit=4)
    second_page = admin.accounts.list_accounts(first_page.next, limit=4)
    assert [account.id for account in first_page.accounts + second_page.accounts] == account_ids
    assert second_page.next is None


@pytest.mark.parametrize("invalid_id", ["", "1001\n", "a b", "-1", "1,2", '"', "x" * 65, "é"])
def test_invalid_account_id_is_rejected(invalid_id):
    with pytest.raises(InputError, match="not an account id"):
        accounts.validate_account_id(invalid_id)


def test_password_history_keeps_last_fifty(store, enrol_stub_account):
    enrol_stub_account(store, "1001")
    passwords = [tuple(f"{index:05}") for index in range(55)]
    with store.write_transaction() as tx:
        accounts.set_recent_passwords(tx, accounts.find_account(tx, "1001"), passwords)
        assert accounts.get_recent_passwords(accounts.find_account(tx, "1001")) == passwords[5:]


@given(st.lists(st.lists(st.integers(-32768, 32767), min_size=1, max_size=50), min_size=1, max_size=4))
def test_audio_blob_round_trip_is_lossless(pcm_segments):
    utterances = [
        StoredUtterance(("1", str(index)), np.array(pcm, np.float32) / 32768)
        for index, pcm in enumerate(pcm_segments)
    ]
    decoded_utterances = audio_blob.decode_utterances(audio_blob.encode_utterances(utterances))
    assert [(utterance.text, utterance.samples.tolist()) for utterance in decoded_utterances] == [
        (utterance.text, utterance.samples.tolist()) for utterance in utterances
    ]


def test_call_timings_round_trip_omits_unmeasured_fields(store, admin):
    timings = CallTimings(call_s=1.5, prompts=[PromptTiming(10.25, ["repeat"], 5)])
    with store.write_transaction() as tx:
        calls.save_call(tx, CallRecord(id="call", started_at=tx.now, purpose="verify", channel="sip"))
        calls.set_timings(tx, "call", timings)

    call = admin.calls.get_call("call")

    assert call.timings == timings
    assert call.model_dump(mode="json")["timings"] == {"call_s": 1.5, "prompts": [[10.25, ["repeat"], 5]]}


def test_pending_failure_after_max_call_duration_is_abandoned(store, enrol_stub_account, clock):
    account = enrol_stub_account(store, "1001")
    with store.write_transaction() as tx:
        failures.record_pending_failure(tx, account, "killed")
        failures.record_pending_failure(tx, account, "hung-up")
        failures.confirm_failures(tx, account.subject, "hung-up")
    clock.advance(days=0.01)
    with store.read_transaction() as tx:
        assert failures.find_abandoned_calls(tx) == []
    clock.advance(days=0.04)
    with store.read_transaction() as tx:
        assert failures.find_abandoned_calls(tx) == [(account.subject, "killed")]


def test_cohort_version_changes_only_with_membership(store, admin, enrol_stub_account):
    def read_cohort():
        with store.read_transaction() as tx:
            return cohorts.get_cohort_version(tx, "en/digits"), set(
                cohorts.get_cohort_members(tx, "en/digits")
            )

    subjects_by_id = {}
    previous_version, previous_members = read_cohort()
    for step in range(24):
        if step < 12:
            subjects_by_id[str(step)] = enrol_stub_account(store, str(step)).subject
        else:
            account_id, _ = subjects_by_id.popitem()
            admin.accounts.erase_account(account_id, actor="me")
        version, members = read_cohort()
        assert members == set(sorted(subjects_by_id.values())[:STUB_COHORT_SIZE])
        assert version == previous_version + (members != previous_members)
        previous_version, previous_members = version, members


def test_model_history_is_bounded_for_rollback(store, admin, enrol_stub_account, clock):
    def list_generations(account_view):
        return [model.generation for model in account_view.models]

    account = enrol_stub_account(store, "1001")
    timestamps = []
    for _ in range(13):
        timestamps.append(clock())
        with store.write_transaction() as tx:
            speaker_models.add_adapted_model(tx, account, "v1", b"adapted")

    assert list_generations(admin.accounts.get_account("1001")) == [0, *range(9, 14)]
    assert list_generations(admin.accounts.roll_back_adaptations("1001", timestamps[10], actor="me")) == [
        0,
        9,
        10,
    ]
    assert list_generations(admin.accounts.roll_back_adaptations("1001", timestamps[1], actor="me")) == [0]
    with store.read_transaction() as tx:
        assert accounts.find_account(tx, "1001").model_id == account.model_id


def test_fingerprint_eviction_keeps_permanent_ones(store, enrol_stub_account):
    account = enrol_stub_account(store, "1001")
    recent_blobs = [bytes([index]) for index in range(fingerprints.MAX_RECENT_FINGERPRINTS + 3)]
    with store.write_transaction() as tx:
        fingerprints.add_fingerprints(tx, account, [b"enrolment"], permanent=True)
        fingerprints.add_fingerprints(tx, account, recent_blobs)
        assert set(fingerprints.load_fingerprints(tx, account)) == {b"enrolment", *recent_blobs[3:]}


def test_ticket_redeemed_concurrently_succeeds_once(open_store, database_url, clock):
    stores = [open_store(url=database_url) for _ in range(4)]
    ticket = tickets.Ticket(purpose="verify", accounts=("1001",), expires_at=clock() + 30)
    with stores[0].write_transaction() as tx:
        tickets.save_ticket(tx, ticket)

    def redeem_ticket(store):
        with store.write_transaction() as tx:
            return tickets.redeem_ticket(tx, ticket.token, ("verify",))

    with ThreadPoolExecutor(8) as executor:
        assert list(filter(None, executor.map(redeem_ticket, stores * 2))) == [ticket]
