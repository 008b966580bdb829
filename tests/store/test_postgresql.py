from contextlib import ExitStack
from pathlib import Path

import pytest
from sqlalchemy import select

from ivrasv.doctor.storage import check_store
from ivrasv.errors import ConfigError, StoreUnavailableError
from ivrasv.store import audit, schema
from ivrasv.store.deadline import request_deadline
from ivrasv.store.journal_file import read_journal
from ivrasv.store.postgresql import parse_url
from ivrasv.store.settings import StoreSettings
from tests.support.backups import rotate_saved_key
from tests.support.databases import make_admin_services


@pytest.fixture
def database_url(postgresql):
    return postgresql.create_database()


def list_wrapped_keys(store):
    with store.read_transaction() as tx:
        return list(tx.connection.scalars(select(schema.keys.c.wrapped).order_by(schema.keys.c.id)))


def read_database_files(postgresql):
    """Return the bytes of all of the store's tables, indexes and catalogues, after a checkpoint."""
    with postgresql.connect("ivrasv") as connection:
        connection.execute("CHECKPOINT")
        [keys_path] = connection.execute("SELECT pg_relation_filepath('keys')").fetchone()
    return b"".join(
        path.read_bytes() for path in Path(postgresql.directory, "data", keys_path).parent.iterdir()
    )


@pytest.mark.parametrize(
    ("url_text", "hosts", "ports"),
    [
        ("postgresql://me:p%40ss@a:5433,b/ivrasv?sslmode=require", "a,b", "5433,5432"),
        ("postgres://me:p%40ss@[::1]:1,[2001:db8::1]:2/ivrasv", "::1,2001:db8::1", "1,2"),
        ("postgresql://me:p%40ss@/ivrasv?host=a,b&port=1,2", "a,b", "1,2"),
    ],
)
def test_parse_url_with_several_hosts_keeps_all(url_text, hosts, ports):
    url = parse_url(url_text)
    assert (url.query["host"], url.query["port"]) == (hosts, ports)
    assert (url.username, url.password, url.database) == ("me", "p@ss", "ivrasv")


def test_parse_url_with_comma_in_password_has_one_host():
    url = parse_url("postgresql://me:a,b/c@db/ivrasv")
    assert (url.password, url.host) == ("a,b/c", "db")


def test_parse_url_with_empty_host_is_rejected():
    with pytest.raises(ConfigError, match=r"store\.url"):
        parse_url("postgresql://me@a,/ivrasv")


@pytest.mark.slow
def test_erasure_and_rotation_remove_old_keys_from_files(store, admin, postgresql, enrol_stub_account):
    for account_id in ("ana", "ben"):
        enrol_stub_account(store, account_id)
    global_key, erased_key, kept_key = list_wrapped_keys(store)
    with postgresql.connect("ivrasv") as connection:
        connection.execute("ANALYZE")

    admin.accounts.erase_account("ana", actor="me")
    content = read_database_files(postgresql)
    assert (erased_key in content, kept_key in content) == (False, True)

    rotate_saved_key(store)
    content = read_database_files(postgresql)
    assert (global_key in content, kept_key in content) == (False, False)


@pytest.mark.slow
def test_key_held_by_old_snapshot_is_removed_by_later_purge(
    store, admin, postgresql, enrol_stub_account, database_url
):
    enrol_stub_account(store, "ana")
    erased_key = list_wrapped_keys(store)[1]
    with postgresql.connect("ivrasv") as connection:
        connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        admin.accounts.erase_account("ana", actor="me")
        results = check_store(store.data_directory, StoreSettings(url=database_url))
        assert [result.status for result in results if "dead rows" in result.message] == ["warn"]
        connection.execute("ROLLBACK")

    store.database.purge_dead_rows()

    assert erased_key not in read_database_files(postgresql)


@pytest.mark.slow
def test_audit_ids_follow_commit_order(store):
    with store.write_transaction() as slow_tx:
        audit.record_action(slow_tx, "me", "slow")
        with store.write_transaction() as fast_tx:
            audit.record_action(fast_tx, "me", "fast")
    entries = sorted(read_journal(store.journal.path, store.keys).history.entries.values())
    assert [entry.action for entry in entries] == ["fast", "slow"]


@pytest.mark.slow
def test_exhausted_pool_fails_request(open_store, database_url):
    store = open_store(url=database_url, pool_size=2)
    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(store.read_transaction())
        with pytest.raises(StoreUnavailableError, match="every pooled connection"), request_deadline(0):
            make_admin_services(store).tokens.list_tokens()


@pytest.mark.slow
@pytest.mark.parametrize(("pool_size", "expected_status"), [(5, "ok"), (50, "fail")])
def test_doctor_compares_all_pools_with_server_limit(
    open_store, database_url, tmp_path, pool_size, expected_status
):
    for _ in range(2):
        open_store(url=database_url, pool_size=pool_size)
    results = check_store(tmp_path, StoreSettings(url=database_url))
    assert [result.status for result in results if result.check == "pool"] == [expected_status]
