"""What a restore replays, and which journals it trusts."""

import shutil
import time
from contextlib import closing

import pytest
from sqlalchemy import Connection, event

from ivrasv.errors import ConfigError, InputError, StoreUnavailableError
from ivrasv.store import accounts, audit, enrolments, failures, journal, speaker_models, watchlist
from ivrasv.store.backup import create_backup
from ivrasv.store.calls import VoicePrint
from ivrasv.store.enrolments import Consent, Mode
from ivrasv.store.errors import ConflictError
from ivrasv.store.journal_file import read_journal
from ivrasv.store.restore import restore_backup
from ivrasv.store.settings import StoreSettings
from ivrasv.store.store import Store
from tests.support.backups import dump_tables, load_audio_by_account, restore_to_new_host
from tests.support.databases import make_admin_services

PASSWORD = "a password of a test"


@pytest.fixture(params=["in-place", "new-host"])
def restore_store(request, store, database_url):
    """A function that restores a backup of `store`, and returns a context manager for the result."""

    def restore_in_place(backup_path):
        settings = StoreSettings(url=database_url)
        restore_backup(backup_path, store.data_directory, settings, actor="me", may_replace=True)
        return closing(Store(store.data_directory, settings))

    if request.param == "in-place":
        return restore_in_place
    return lambda backup_path: restore_to_new_host(backup_path, store)


def list_audit_entries(store):
    with store.read_transaction() as tx:
        return audit.query_audit_log(tx, None)


def add_watchlist_entry(store, blob):
    with store.write_transaction() as tx:
        voiceprint = VoicePrint(vocabulary="en/digits", version="v1", blob=blob)
        entry_id = watchlist.add_entry(tx, voiceprint, None, "me", "", None)
        audit.record_action(tx, "me", "list-voice", detail=f"entry={entry_id}")
    return entry_id


def test_restore_keeps_later_access_changes_and_audit_entries(
    store, admin, restore_store, enrol_stub_account, offsite_directory, fast_password_hashing
):
    for account_id in ("suspended", "unlocked"):
        enrol_stub_account(store, account_id)
    admin.accounts.suspend_account("unlocked", actor="me")
    admin.accounts.issue_code("suspended", Mode.REPLACE, actor="me")
    admin.tokens.create_token("leaked", "admin", actor="me")
    for name in ("former", "reset"):
        admin.users.add_user(name, "admin", PASSWORD, actor="me")
    session_token = admin.users.sign_in("reset", PASSWORD, "127.0.0.1")
    removed_entry_id = add_watchlist_entry(store, b"mistake")
    create_backup(store, offsite_directory / "backup", "me")

    admin.accounts.suspend_account("suspended", actor="me")
    admin.accounts.unlock_account("unlocked", actor="me")
    admin.tokens.revoke_token("leaked", actor="me")
    admin.tokens.create_token("leaked", "read", actor="me")
    admin.users.remove_user("former", actor="me")
    admin.users.set_password("reset", PASSWORD * 2, actor="me")
    admin.system.remove_watchlist_entry(removed_entry_id, actor="me")
    add_watchlist_entry(store, b"fraudster")
    expected_tables, expected_entries = dump_tables(store), list_audit_entries(store)

    with restore_store(offsite_directory / "backup") as restored_store:
        tables = dump_tables(restored_store)
        for table_name in ("accounts", "codes", "tokens", "logins", "watchlist"):
            assert tables[table_name] == expected_tables[table_name]
        assert make_admin_services(restored_store).users.get_session_user(session_token) is None
        *entries, restore_entry = list_audit_entries(restored_store)
        assert entries == expected_entries
        assert restore_entry.action == "restore"


def test_restore_does_not_revive_replaced_enrolment(store, restore_store, backup_path):
    with store.write_transaction() as tx:
        consent = Consent("second call", 0, "notice", "me")
        enrolments.save_enrolment(tx, accounts.find_account(tx, "ana"), Mode.REPLACE, consent, b"new voice")
        audit.record_action(tx, "me", "enrol", "ana")
    with restore_store(backup_path) as restored_store:
        assert load_audio_by_account(restored_store) == {"ana": [], "ben": [b"ben's voice"]}


def test_restore_does_not_revive_rolled_back_adaptation(
    store, admin, restore_store, enrol_stub_account, offsite_directory
):
    account = enrol_stub_account(store, "ana")
    with store.write_transaction() as tx:
        speaker_models.add_adapted_model(tx, account, "v1", b"poisoned")
    create_backup(store, offsite_directory / "backup", "me")
    admin.accounts.roll_back_adaptations("ana", actor="me")
    with restore_store(offsite_directory / "backup") as restored_store:
        assert [row.id for row in dump_tables(restored_store)["models"]] == [account.model_id]


def test_restore_over_live_store_keeps_failures(store, backup_path, database_url):
    with store.write_transaction() as tx:
        failures.record_pending_failure(tx, accounts.find_account(tx, "ana"), "call")
    settings = StoreSettings(url=database_url)
    restore_backup(backup_path, store.data_directory, settings, actor="me", may_replace=True)
    assert [row.call_id for row in dump_tables(store)["failures"]] == ["call"]


def test_restore_without_journal_reuses_no_audit_id(store, admin, backup_path):
    for account_id in "abc":
        admin.accounts.add_account(account_id, actor="me")
    with restore_to_new_host(backup_path, store, journal_paths=[]) as restored_store:
        assert list_audit_entries(restored_store)[-1].id > list_audit_entries(store)[-1].id


def test_erasure_that_fails_to_commit_is_not_replayed(store, admin, restore_store, backup_path):
    def fail_commit(_connection):
        raise StoreUnavailableError("database or disk is full")

    event.listen(Connection, "commit", fail_commit)
    try:
        with pytest.raises(StoreUnavailableError):
            admin.accounts.erase_account("ana", actor="me")
    finally:
        event.remove(Connection, "commit", fail_commit)
    # The failed commit leaves the driver's transaction open.
    store.database.close()

    with restore_store(backup_path) as restored_store:
        assert list(load_audio_by_account(restored_store)) == ["ana", "ben"]


def test_unwritable_journal_rolls_back_erasure_and_reports_revocation(
    open_store, database_url, enrol_stub_account, offsite_directory
):
    store = open_store(url=database_url, erasure_list=offsite_directory / "unmounted" / "journal")
    admin = make_admin_services(store)
    enrol_stub_account(store, "ana")
    admin.tokens.create_token("leaked", "admin", actor="me")

    with pytest.raises(ConflictError, match="journal can't be written"):
        admin.accounts.erase_account("ana", actor="me")
    with pytest.raises(StoreUnavailableError, match="'revoke-token' has taken effect"):
        admin.tokens.revoke_token("leaked", actor="me")

    assert list(load_audio_by_account(store)) == ["ana"]
    assert admin.tokens.list_tokens() == []


def test_torn_last_line_does_not_corrupt_next_entry(store, admin, backup_path):
    store.journal.path.write_bytes(store.journal.path.read_bytes() + b'{"store":')
    admin.accounts.erase_account("ana", actor="me")
    with restore_to_new_host(backup_path, store) as restored_store:
        assert list(load_audio_by_account(restored_store)) == ["ben"]


def test_altered_line_is_rejected(store, admin, backup_path):
    admin.accounts.erase_account("ana", actor="me")
    store.journal.path.write_bytes(store.journal.path.read_bytes().replace(b'"erase"', b'"label"'))
    with pytest.raises(InputError, match="line 3: this is not a journal entry"):
        restore_to_new_host(backup_path, store)


def test_sync_copies_entries_of_other_host(store, admin, open_store, database_url, offsite_directory):
    other_journal = open_store(url=database_url, erasure_list=offsite_directory / "journal").journal
    for account_id in "ab":
        admin.accounts.opt_out(account_id, actor="me")
        other_journal.sync()
    history = read_journal(other_journal.path, store.keys).history
    assert history == read_journal(store.journal.path, store.keys).history
    assert len(history.entries) == 2


def test_removed_watchlist_voice_leaves_journal(store, admin):
    entry_id = add_watchlist_entry(store, bytes(10_000))
    assert store.journal.path.stat().st_size > 10_000
    admin.system.remove_watchlist_entry(entry_id, actor="me")
    assert store.journal.path.stat().st_size < 2000


def test_journal_copied_with_backup_is_stale(store, admin, backup_path, offsite_directory):
    copy_path = offsite_directory / "journal"
    shutil.copy2(store.journal.path, copy_path)
    admin.accounts.erase_account("ana", actor="me")

    with pytest.raises(InputError, match=r"is complete up to 20.* UTC, and was copied no later") as error:
        restore_to_new_host(backup_path, store, journal_paths=[copy_path])

    assert error.value.parameter == "accept_stale"
    with restore_to_new_host(backup_path, store, journal_paths=[copy_path], accept_stale=True) as restored:
        assert list(load_audio_by_account(restored)) == ["ana", "ben"]


def test_copy_with_heartbeat_is_current_for_one_hour(store, backup_path, offsite_directory):
    store.journal.sync(heartbeat=True)
    copy_path = offsite_directory / "journal"
    shutil.copy2(store.journal.path, copy_path)
    with pytest.raises(InputError, match="more than an hour ago"):
        restore_to_new_host(backup_path, store, journal_paths=[copy_path], clock=lambda: time.time() + 3700)
    with restore_to_new_host(backup_path, store, journal_paths=[copy_path]) as restored_store:
        assert list(load_audio_by_account(restored_store)) == ["ana", "ben"]


def test_copy_without_last_line_is_stale(store, admin, backup_path, offsite_directory):
    admin.accounts.suspend_account("ben", actor="me")
    admin.accounts.erase_account("ana", actor="me")
    copy_path = offsite_directory / "journal"
    copy_path.write_bytes(b"".join(store.journal.path.read_bytes().splitlines(keepends=True)[:-1]))
    with pytest.raises(InputError, match="shorter than its header"):
        restore_to_new_host(backup_path, store, journal_paths=[copy_path])


def test_erasure_with_full_journal_disk_rolls_back(store, admin, backup_path, monkeypatch):
    monkeypatch.setattr(journal, "get_free_bytes", lambda _directory: 0)
    with pytest.raises(ConflictError, match="the disk is full"):
        admin.accounts.opt_out("ana", actor="me")
    assert list(load_audio_by_account(store)) == ["ana", "ben"]


def test_backup_copied_over_database_is_refused_until_restored(open_store, offsite_directory, tmp_path):
    store = open_store()
    make_admin_services(store).tokens.create_token("leaked", "admin", actor="me")
    create_backup(store, offsite_directory / "backup", "me")
    make_admin_services(store).tokens.revoke_token("leaked", actor="me")
    store.close()
    shutil.copy(offsite_directory / "backup", tmp_path / "ivrasv.db")

    with pytest.raises(ConfigError, match="older than its journal"):
        open_store()

    restore_backup(tmp_path / "ivrasv.db", tmp_path, StoreSettings(), actor="me", may_replace=True)
    assert make_admin_services(open_store()).tokens.list_tokens() == []
