"""Fixtures and helpers for backups and restores."""

from contextlib import closing

import pytest
from sqlalchemy import select

from ivrasv.services.admin import users
from ivrasv.store import accounts, enrolments, key_backup, schema
from ivrasv.store.backup import create_backup
from ivrasv.store.restore import restore_backup
from ivrasv.store.settings import StoreSettings
from ivrasv.store.store import Store
from tests.support.databases import make_admin_services


@pytest.fixture
def offsite_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("offsite")


@pytest.fixture
def backup_path(store, enrol_stub_account, offsite_directory):
    enrol_stub_account(store, "ana", b"ana's voice")
    enrol_stub_account(store, "ben", b"ben's voice")
    create_backup(store, offsite_directory / "backup", "me")
    return offsite_directory / "backup"


def restore_to_new_host(backup_path, source_store, url=None, **options):
    """Restore into an empty directory, by default with the source's key and erasure list, and open it."""
    data_directory = backup_path.parent / "new-host"
    store_settings = StoreSettings(url=url)
    defaults = {"key_path": source_store.key_path, "journal_paths": [source_store.journal.path]}
    restore_backup(backup_path, data_directory, store_settings, actor="me", **defaults | options)
    return closing(Store(data_directory, store_settings))


def load_audio_by_account(store):
    with store.read_transaction() as tx:
        return {
            account.id: enrolments.load_enrolment_audio(tx, account)
            for account in accounts.query_accounts(tx, limit=10_000)
        }


def dump_tables(store):
    """Return the rows of every table that a backup or restore does not itself change."""
    with store.read_transaction() as tx:
        return {
            table.name: tx.connection.execute(select(table).order_by(*table.primary_key)).all()
            for table in schema.metadata.sorted_tables
            if table.name not in ("audit", "changes", "clocks")
        }


def rotate_saved_key(store):
    key_backup.verify_key_backup(store, store.key_path.read_bytes(), "the copy", "me")
    make_admin_services(store).system.rotate_master_key(actor="me")


@pytest.fixture
def fast_password_hashing(monkeypatch):
    monkeypatch.setattr(users, "_SCRYPT_COST", users._ScryptCost(n=2, r=1, p=1))
