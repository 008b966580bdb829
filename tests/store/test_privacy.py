import pytest
from sqlalchemy import func, select

from ivrasv.common.limits import SECONDS_PER_DAY
from ivrasv.store import accounts, calls, retention, schema
from ivrasv.store.calls import CallFilter, CallRecord, EncryptedCallData
from ivrasv.store.errors import ConflictError, NotFoundError
from ivrasv.store.settings import PrivacySettings
from tests.support.databases import make_admin_services, read_store_files


def record_call(store, call_id, account_id, audio=None):
    details = EncryptedCallData(account=account_id, caller="+442079460123")
    with store.write_transaction() as tx:
        record = CallRecord(id=call_id, started_at=tx.now, purpose="verify", channel="sip", details=details)
        calls.save_call(tx, record, audio)


def list_nonempty_tables(store):
    with store.read_transaction() as tx:
        return {
            name
            for name, table in schema.metadata.tables.items()
            if tx.connection.scalar(select(func.count()).select_from(table))
        }


def simulate_uptime(store, clock, days, **privacy_settings):
    """Apply retention as a daemon would at its start, and again after running for `days`."""
    privacy = PrivacySettings(**privacy_settings)
    retention.apply_retention(store, privacy, 0)
    clock.advance(days=days)
    retention.apply_retention(store, privacy, days * SECONDS_PER_DAY)


def test_erasure_removes_only_erased_keys_from_disk(open_store, tmp_path):
    store = open_store()
    with store.write_transaction() as tx:
        created_accounts = [accounts.create_account(tx, str(index)) for index in range(200)]
        wrapped_keys = dict(tx.connection.execute(select(schema.keys)).all())
    assert all(wrapped_key in read_store_files(tmp_path) for wrapped_key in wrapped_keys.values())
    erased_ids = [account.id for account in created_accounts[::10]]

    for account_id in erased_ids:
        make_admin_services(store).accounts.erase_account(account_id, actor="me")

    content = read_store_files(tmp_path)
    ids_without_key = [
        account.id for account in created_accounts if wrapped_keys[account.key_id] not in content
    ]
    assert ids_without_key == erased_ids


def dump_changes(store):
    with store.read_transaction() as tx:
        return tx.connection.execute(schema.changes.select()).all()


def test_erasure_leaves_only_anonymous_calls_and_audit_log(store, admin, enrol_stub_account):
    record_call(store, "before-the-account", "1001", b"audio")
    enrol_stub_account(store, "1001")
    record_call(store, "after", "1001", b"audio")
    admin.accounts.issue_code("1001", "replace", actor="me")

    admin.accounts.erase_account("1001", actor="me")

    assert list_nonempty_tables(store) == {"keys", "changes", "cohorts", "calls", "tallies", "audit"}
    assert {change.value for change in dump_changes(store)} == {"null"}
    assert [(call.account, call.caller) for call in admin.calls.list_calls(CallFilter())] == [(None, "")] * 2
    assert admin.calls.list_calls(CallFilter(account="1001")) == []
    assert {entry.account for entry in admin.system.export_audit_log(actor="me")} == {None}
    assert [entry.action for entry in admin.system.export_audit_log("1001", actor="me")] == ["code", "erase"]
    with pytest.raises(NotFoundError):
        admin.accounts.erase_account("1001", actor="me")


def test_opt_out_blocks_account_until_opt_in(store, admin, enrol_stub_account):
    enrol_stub_account(store, "1001")
    admin.accounts.opt_out("1001", actor="me")
    assert "enrolments" not in list_nonempty_tables(store)
    with pytest.raises(ConflictError, match="opted out"):
        admin.accounts.add_account("1001", actor="me")
    admin.accounts.opt_in("1001", actor="me")
    assert admin.accounts.add_account("1001", actor="me").status == "not-enrolled"


def test_voice_unused_for_three_years_is_erased(store, admin, enrol_stub_account, clock):
    old_account = enrol_stub_account(store, "old")
    simulate_uptime(store, clock, 1094)
    enrol_stub_account(store, "new")
    assert admin.accounts.get_account("old").status == "enrolled"

    simulate_uptime(store, clock, 2)

    view = admin.accounts.get_account("old")
    assert (view.status, view.models, view.enrolments) == ("expired", [], [])
    assert admin.accounts.get_account("new").status == "enrolled"
    with store.read_transaction() as tx:
        query = select(schema.keys.c.wrapped).where(schema.keys.c.id == old_account.key_id)
        assert not any(tx.connection.scalar(query))


def test_retention_after_forward_clock_jump_erases_nothing(store, admin, enrol_stub_account, clock):
    enrol_stub_account(store, "1001")
    record_call(store, "call", "1001")
    simulate_uptime(store, clock, 0)
    clock.advance(days=4000)
    retention.apply_retention(store, PrivacySettings(), 60)
    clock.advance(days=-4000)
    assert admin.accounts.get_account("1001").status == "enrolled"
    assert len(admin.calls.list_calls(CallFilter())) == 1


def test_retention_clock_with_many_daemons_runs_no_faster(store, admin, enrol_stub_account, clock):
    enrol_stub_account(store, "1001")
    clock.advance(days=4000)
    for _ in range(10):
        clock.advance(days=10)
        for _daemon_index in range(10):
            retention.apply_retention(store, PrivacySettings(), 10 * SECONDS_PER_DAY)
    clock.advance(days=-4000)
    assert admin.accounts.get_account("1001").status == "enrolled"


def test_retention_after_backward_clock_jump_expires_only_calls(store, admin, enrol_stub_account, clock):
    account = enrol_stub_account(store, "1001")
    record_call(store, "call", "1001")
    simulate_uptime(store, clock, 0)
    clock.advance(days=-4000)
    retention.apply_retention(store, PrivacySettings(), 60)
    with store.write_transaction() as tx:
        accounts.update_account(tx, account, used_at=retention.get_usage_time(tx))
    clock.advance(days=4000)

    simulate_uptime(store, clock, 91)

    assert admin.accounts.get_account("1001").status == "enrolled"
    assert admin.calls.list_calls(CallFilter()) == []


def test_call_audio_expires_before_call_record(store, clock):
    call_tables = {"calls", "call_audio"}
    record_call(store, "call", "1001", b"audio")
    simulate_uptime(store, clock, 6, keep_audio_days=7)
    assert call_tables & list_nonempty_tables(store) == call_tables
    simulate_uptime(store, clock, 2, keep_audio_days=7)
    assert call_tables & list_nonempty_tables(store) == {"calls"}
    simulate_uptime(store, clock, 83, keep_audio_days=7)
    assert call_tables & list_nonempty_tables(store) == set()
