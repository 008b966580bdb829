"""A locked database fails each request by its deadline. Without one, these tests would time out."""

import os
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text

from ivrasv.errors import StoreUnavailableError
from ivrasv.store import deadline, health
from ivrasv.store.deadline import bind_deadline, request_deadline
from tests.support.databases import make_admin_services

RESULT_TIMEOUT_SECONDS = 20


@pytest.fixture(autouse=True)
def _shorten_request_timeouts(monkeypatch):
    monkeypatch.setattr(deadline, "REQUEST_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(deadline, "TRANSACTION_TIMEOUT_SECONDS", 3 * RESULT_TIMEOUT_SECONDS)
    monkeypatch.setattr(health, "CHECK_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr("ivrasv.store.postgresql.REPLY_GRACE_SECONDS", 1)


def test_queued_writers_on_locked_database_all_fail(store, admin, open_store, database_url):
    with ThreadPoolExecutor(8) as executor, open_store(url=database_url).write_transaction(exclusive=True):
        futures = [
            executor.submit(bind_deadline(admin.accounts.add_account), str(index), actor="me")
            for index in range(400)
        ]
        futures[-1].exception(RESULT_TIMEOUT_SECONDS)
        errors = [future.exception(RESULT_TIMEOUT_SECONDS) for future in futures]
        assert all(isinstance(error, StoreUnavailableError) for error in errors)
        assert store.health.get_error()
    assert admin.accounts.add_account("1001", actor="me").id == "1001"


def test_expired_deadline_with_unlocked_database_succeeds(admin):
    with request_deadline(-1):
        assert admin.accounts.add_account("1001", actor="me").id == "1001"


def test_nested_deadline_does_not_extend_enclosing_one():
    with request_deadline(1), request_deadline(100):
        assert deadline.get_request_deadline() <= time.monotonic() + 1
    assert deadline.get_request_deadline() is None


def test_sqlite_with_wal_reset_bug_excludes_checkpoint_during_write(open_store, monkeypatch, tmp_path):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 51, 2))
    first_store, second_store = open_store(), open_store()
    make_admin_services(first_store).accounts.add_account("1001", actor="me")
    database_content = (tmp_path / "ivrasv.db").read_bytes()

    with first_store.write_transaction(), request_deadline():
        second_store.database.purge_dead_rows()
        assert (tmp_path / "ivrasv.db").read_bytes() == database_content

    second_store.database.purge_dead_rows()
    assert (tmp_path / "ivrasv.db").read_bytes() != database_content


@pytest.mark.slow
def test_frozen_postgresql_backend_fails_request(open_store, postgresql):
    store = open_store(url=postgresql.create_database())
    with pytest.raises(StoreUnavailableError, match="did not reply"), store.write_transaction() as tx:
        backend_pid = tx.connection.scalar(text("SELECT pg_backend_pid()"))
        os.kill(backend_pid, signal.SIGSTOP)
        try:
            with request_deadline():
                tx.connection.execute(text("SELECT 1"))
        finally:
            os.kill(backend_pid, signal.SIGCONT)
    assert make_admin_services(store).accounts.add_account("1001", actor="me").id == "1001"
