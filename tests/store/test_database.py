import threading
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import text

from ivrasv.errors import ConfigError, StoreUnavailableError
from ivrasv.store import accounts, deadline, schema
from ivrasv.store.database import MIGRATIONS_LOCATION, REVISIONS
from ivrasv.store.settings import StoreSettings
from ivrasv.store.store import Store, open_database
from tests.support.databases import make_admin_services
from tests.support.waiting import wait_until


def test_migrations_build_declared_schema(store):
    with store.read_transaction() as tx:
        assert compare_metadata(MigrationContext.configure(tx.connection), schema.metadata) == []


def test_revisions_list_every_migration():
    config = Config()
    config.set_main_option("script_location", MIGRATIONS_LOCATION)
    scripts = ScriptDirectory.from_config(config).walk_revisions()
    assert [script.revision for script in scripts] == list(reversed(REVISIONS))


def test_store_from_newer_release_is_rejected_unmodified(open_store, tmp_path):
    store = open_store()
    with store.write_transaction() as tx:
        tx.connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    store.close()
    original_content = (tmp_path / "ivrasv.db").read_bytes()
    with pytest.raises(ConfigError, match="newer ivrasv"):
        open_store()
    assert (tmp_path / "ivrasv.db").read_bytes() == original_content


def test_transaction_rolls_back_on_exception(store):
    with pytest.raises(ZeroDivisionError), store.write_transaction() as tx:
        accounts.create_account(tx, "1001")
        raise ZeroDivisionError
    with store.read_transaction() as tx:
        assert accounts.find_account(tx, "1001") is None


def test_sqlite_lock_timeout_raises_store_unavailable(open_store, monkeypatch):
    monkeypatch.setattr(deadline, "TRANSACTION_TIMEOUT_SECONDS", 0.01)
    first_store, second_store = open_store(), open_store()
    with (
        first_store.write_transaction(),
        pytest.raises(StoreUnavailableError, match=r"^The database failed: database is locked\.$"),
        second_store.write_transaction(),
    ):
        pass


@pytest.mark.slow
def test_postgresql_connection_loss_raises_store_unavailable(open_store, postgresql):
    store = open_store(url=postgresql.create_database())
    with pytest.raises(StoreUnavailableError, match="The database failed"), store.write_transaction() as tx:
        tx.connection.execute(text("SELECT pg_terminate_backend(pg_backend_pid())"))
    assert store.health.get_error() is None


def test_store_files_are_readable_only_by_owner(open_store, tmp_path, enrol_stub_account):
    enrol_stub_account(open_store(), "1001")
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == dict.fromkeys(
        [*modes, "ivrasv.db", "ivrasv.db-wal", "erasures.jsonl", "master.key"], 0o600
    )


def test_invalid_database_file_is_named_in_error(open_store, tmp_path):
    (tmp_path / "ivrasv.db").write_text("not a database " * 100)
    with pytest.raises(StoreUnavailableError, match=r"ivrasv\.db can't be opened: file is not a database"):
        open_store()


def test_missing_store_without_create_is_rejected(tmp_path):
    with pytest.raises(ConfigError, match="contains no store") as error:
        Store(tmp_path / "typo", StoreSettings(), create=False)
    assert error.value.parameter == "data"
    assert not (tmp_path / "typo").exists()


@pytest.mark.parametrize("setting", ["url", "redis_url"])
def test_invalid_url_error_omits_password(open_store, setting):
    with pytest.raises(ConfigError, match=f"store.{setting}") as error:
        open_store(**{setting: "mysql://me:hunter2@localhost/x"})
    assert "hunter2" not in str(error.value)


@pytest.mark.slow
def test_postgresql_writer_overrides_default_isolation_level(postgresql, tmp_path):
    url = postgresql.create_database()
    with postgresql.connect() as admin_connection:
        admin_connection.execute(
            "ALTER DATABASE ivrasv SET default_transaction_isolation = 'repeatable read'"
        )
    with (
        closing(open_database(tmp_path, StoreSettings(url=url))) as pool,
        pool.write_transaction() as connection,
    ):
        assert connection.exec_driver_sql("SHOW transaction_isolation").scalar() == "read committed"


@pytest.mark.slow
def test_postgresql_exclusive_transaction_blocks_other_writers(open_store, postgresql):
    store = open_store(url=postgresql.create_database())
    account_service = make_admin_services(store).accounts
    with store.write_transaction(exclusive=True) as tx:
        writer = threading.Thread(target=lambda: account_service.add_account("a", actor="me"))
        writer.start()
        wait_until(lambda: tx.connection.scalar(text("SELECT count(*) FROM pg_locks WHERE NOT granted")))
        assert account_service.list_accounts().accounts == []
    writer.join()
    assert [(account.id, account.status) for account in account_service.list_accounts().accounts] == [
        ("a", "not-enrolled")
    ]
