import shutil
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ivrasv.errors import InputError, StoreUnavailableError
from ivrasv.store import accounts, cohorts, key_backup
from ivrasv.store.backup import create_backup
from ivrasv.store.errors import ConflictError
from ivrasv.store.restore import restore_backup
from ivrasv.store.settings import StoreSettings
from ivrasv.store.store import Store
from tests.support.backups import dump_tables, load_audio_by_account, restore_to_new_host, rotate_saved_key
from tests.support.databases import FakeClock, make_admin_services, read_store_files


@pytest.mark.parametrize("target", ["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def test_restore_to_either_database_gives_usable_copy(
    store, backup_path, enrol_stub_account, target, request
):
    url = request.getfixturevalue("postgresql").create_database("other") if target == "postgresql" else None
    with restore_to_new_host(backup_path, store, url) as restored_store:
        assert dump_tables(restored_store) == dump_tables(store)
        enrol_stub_account(restored_store, "cy")
        make_admin_services(restored_store).accounts.erase_account("ben", actor="me")
        assert load_audio_by_account(restored_store) == {"ana": [b"ana's voice"], "cy": [b"voice"]}


def test_backup_is_one_private_file(backup_path):
    modes = {path.name: path.stat().st_mode & 0o777 for path in backup_path.parent.iterdir()}
    assert modes == {"backup": 0o600}


def test_backup_contains_no_master_key_or_plaintext(store, backup_path):
    key_hex = store.key_path.read_text().strip()
    secrets = (key_hex.encode(), bytes.fromhex(key_hex), b"ana's")
    assert [secret for secret in secrets if secret in backup_path.read_bytes()] == []


def test_backup_to_existing_file_is_rejected(store, backup_path):
    with pytest.raises(InputError, match="never overwrites"):
        create_backup(store, backup_path, "me")


def test_backup_during_enrolments_contains_only_complete_ones(store, enrol_stub_account, offsite_directory):
    writer_started = threading.Event()
    backup_finished = threading.Event()

    def enrol_accounts():
        for index in range(2000):
            enrol_stub_account(store, str(index))
            writer_started.set()
            if backup_finished.is_set():
                return

    writer = threading.Thread(target=enrol_accounts)
    writer.start()
    writer_started.wait()
    try:
        summary = create_backup(store, offsite_directory / "backup", "me")
    finally:
        backup_finished.set()
        writer.join()

    assert summary.accounts > 0
    with restore_to_new_host(offsite_directory / "backup", store) as restored_store:
        expected_audio = {str(index): [b"voice"] for index in range(summary.accounts)}
        assert load_audio_by_account(restored_store) == expected_audio


def test_restore_after_erasure_leaves_no_erased_key_on_disk(store, admin, backup_path):
    wrapped_key = dump_tables(store)["keys"][1].wrapped
    admin.accounts.erase_account("ana", actor="me")
    admin.accounts.opt_out("cy", actor="me")
    assert b'"ana"' not in store.journal.path.read_bytes()

    with restore_to_new_host(backup_path, store) as restored_store, restored_store.read_transaction() as tx:
        assert list(load_audio_by_account(restored_store)) == ["ben"]
        assert accounts.has_opted_out(tx, "cy")
        assert wrapped_key in backup_path.read_bytes()
        assert wrapped_key not in read_store_files(restored_store.data_directory)


# Each step is an AccountService method, an account id, and a clock jump in days.
ACCOUNT_STEPS = st.lists(
    st.tuples(
        st.sampled_from(["add_account", "erase_account", "opt_out", "opt_in"]),
        st.sampled_from("ab"),
        st.integers(-9, 9),
    ),
    max_size=8,
)


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(steps_before=ACCOUNT_STEPS, steps_after=ACCOUNT_STEPS)
def test_restore_after_clock_jumps_reapplies_every_erasure(tmp_path_factory, steps_before, steps_after):
    directory = tmp_path_factory.mktemp("history")
    clock = FakeClock()

    def run_steps(steps):
        """Return the ids that the steps erased."""
        erased_ids = set()
        for method_name, account_id, jump_days in steps:
            clock.advance(days=jump_days)
            try:
                getattr(make_admin_services(store).accounts, method_name)(account_id, actor="me")
            except InputError:
                continue
            if method_name in ("erase_account", "opt_out"):
                erased_ids.add(account_id)
        return erased_ids

    def list_opt_outs(store):
        return [row.subject for row in dump_tables(store)["opt_outs"]]

    with closing(Store(directory / "data", StoreSettings(), clock=clock)) as store:
        run_steps(steps_before)
        create_backup(store, directory / "backup", "me")
        backed_up_ids = set(load_audio_by_account(store))
        erased_ids = run_steps(steps_after)
        with restore_to_new_host(directory / "backup", store) as restored_store:
            assert set(load_audio_by_account(restored_store)) == backed_up_ids - erased_ids
            assert list_opt_outs(restored_store) == list_opt_outs(store)


def test_restore_with_replace_updates_open_store(store, admin, backup_path, enrol_stub_account, database_url):
    enrol_stub_account(store, "cy")
    admin.accounts.erase_account("ana", actor="me")
    old_key_path = Path(shutil.copy(store.key_path, backup_path.parent))
    rotate_saved_key(store)
    store.journal.path.unlink()
    with store.read_transaction() as tx:
        previous_version = cohorts.get_cohort_version(tx, "en/digits")
    arguments = (backup_path, store.data_directory, StoreSettings(url=database_url))
    with pytest.raises(InputError, match="not empty") as error:
        restore_backup(*arguments, actor="me", key_path=old_key_path)
    assert error.value.parameter == "replace"

    summary = restore_backup(*arguments, actor="me", key_path=old_key_path, may_replace=True)

    assert summary.reapplied == 2
    with store.read_transaction() as tx:
        assert cohorts.get_cohort_version(tx, "en/digits") > previous_version
    enrol_stub_account(store, "di")
    assert load_audio_by_account(store) == {"ben": [b"ben's voice"], "di": [b"voice"]}


@pytest.mark.slow
def test_failed_restore_leaves_postgresql_usable(
    open_store, postgresql, enrol_stub_account, offsite_directory
):
    url = postgresql.create_database()
    store = open_store(url=url)
    enrol_stub_account(store, "ana")
    backup_path = offsite_directory / "backup"
    create_backup(store, backup_path, "me")
    with postgresql.connect("ivrasv") as connection:
        connection.execute("ALTER TABLE models ADD CHECK (false) NOT VALID")

    with pytest.raises(StoreUnavailableError, match="check constraint"):
        restore_backup(
            backup_path, store.data_directory, StoreSettings(url=url), actor="me", may_replace=True
        )

    make_admin_services(store).accounts.erase_account("ana", actor="me")
    assert load_audio_by_account(store) == {}


def test_restore_from_database_file_includes_wal(open_store, enrol_stub_account, offsite_directory):
    store = open_store()
    store.database.purge_deleted_data()
    enrol_stub_account(store, "ana")
    for filename in ("ivrasv.db", "ivrasv.db-wal"):
        shutil.copy(store.data_directory / filename, offsite_directory)

    with restore_to_new_host(offsite_directory / "ivrasv.db", store, journal_paths=[]) as restored_store:
        assert load_audio_by_account(restored_store) == {"ana": [b"voice"]}


def test_restore_with_files_of_other_store_is_rejected(store, backup_path, offsite_directory):
    with closing(Store(offsite_directory / "other", StoreSettings())) as other_store:
        with pytest.raises(InputError, match="not this store's journal"):
            restore_to_new_host(backup_path, store, journal_paths=[other_store.journal.path])
        with pytest.raises(InputError, match=r"other/master\.key is not this store's master key"):
            restore_to_new_host(backup_path, store, key_path=other_store.key_path)
        arguments = (backup_path, other_store.data_directory, StoreSettings())
        with pytest.raises(InputError, match="of another store"):
            restore_backup(*arguments, actor="me", key_path=store.key_path, may_replace=True)
    assert list((offsite_directory / "new-host").iterdir()) == []


def test_restore_without_journal_requires_explicit_option(store, backup_path):
    with pytest.raises(InputError, match="journal is missing") as error:
        restore_to_new_host(backup_path, store, journal_paths=None)
    assert error.value.parameter == "erasures"
    with restore_to_new_host(backup_path, store, journal_paths=[]) as restored_store:
        assert list(load_audio_by_account(restored_store)) == ["ana", "ben"]


@pytest.mark.parametrize(
    "corrupt_content",
    [lambda content: content[: len(content) // 2], lambda content: b"", lambda content: b"x" * 999],
    ids=["truncated", "empty", "not-sqlite"],
)
def test_restore_of_damaged_backup_is_rejected(store, backup_path, corrupt_content):
    backup_path.write_bytes(corrupt_content(backup_path.read_bytes()))
    with pytest.raises(InputError, match="damaged, or is not a backup"):
        restore_to_new_host(backup_path, store)


def test_restore_of_backup_from_newer_release_is_rejected(store, backup_path):
    with closing(sqlite3.connect(backup_path)) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(InputError, match="backup was written by a newer ivrasv"):
        restore_to_new_host(backup_path, store)


def test_key_backup_in_data_directory_or_of_other_key_is_rejected(store):
    with pytest.raises(InputError, match="outside that directory"):
        key_backup.save_key_backup(store, store.data_directory / "copy", "me")
    with pytest.raises(InputError, match="another key"):
        key_backup.verify_key_backup(store, b"ab" * 32, "the copy", "me")
    assert not key_backup.has_key_backup(store)


def test_key_backup_after_rotation_is_stale_but_not_overwritten(store, admin, offsite_directory):
    key_path = offsite_directory / "key"
    key_backup.save_key_backup(store, key_path, "me")
    assert key_backup.has_key_backup(store)
    old_key_text = key_path.read_text()

    admin.system.rotate_master_key(actor="me")

    assert not key_backup.has_key_backup(store)
    with pytest.raises(InputError, match="Older backups may need it"):
        key_backup.save_key_backup(store, key_path, "me")
    assert key_path.read_text() == old_key_text


def test_rotation_of_unsaved_key_is_rejected(store, admin):
    key_text = store.key_path.read_text()
    with pytest.raises(ConflictError, match="ivrasv save-key"):
        admin.system.rotate_master_key(actor="me")
    assert store.key_path.read_text() == key_text

    rotate_saved_key(store)

    with pytest.raises(ConflictError, match="ivrasv save-key"):
        admin.system.rotate_master_key(actor="me")
