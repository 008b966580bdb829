"""Checks of the database, the master key, backups, the journal and Redis."""

import os
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from redis import RedisError
from sqlalchemy.exc import DBAPIError

from ivrasv.common.limits import SECONDS_PER_DAY, SECONDS_PER_HOUR
from ivrasv.doctor.result import CheckResult
from ivrasv.errors import ConfigError, IvrasvError, StoreUnavailableError
from ivrasv.store import backup, journal_file, key_backup, keys, timestamps
from ivrasv.store.database import REVISIONS, Database, DatabaseFailureError, format_driver_error
from ivrasv.store.health import get_free_bytes
from ivrasv.store.redis_client import FailSafeRedis
from ivrasv.store.settings import StoreSettings
from ivrasv.store.store import (
    Store,
    build_lost_store_error,
    database_may_exist,
    find_store_evidence,
    open_database,
    translate_errors,
)

LOW_DISK_BYTES = 1 << 30
MAX_BACKUP_AGE_DAYS = 7
MAX_DEAD_KEY_AGE_SECONDS = 600

_POSTGRESQL_REMEDY = "Check store.url, and that the server is running."
_SQLITE_REMEDY = "If it is damaged, stop the daemon, and run `ivrasv restore BACKUP --replace`."


def check_store(data_directory: Path, settings: StoreSettings) -> Iterator[CheckResult]:
    """Yield the results of the `database`, `key`, `backups` and `erasures` checks."""
    # An exception is reported as a failure of the check that was running.
    current_check = "database"
    try:
        if not database_may_exist(data_directory, settings):
            yield from _check_missing_store(data_directory, settings)
            return
        with (
            closing(open_database(data_directory, settings)) as database,
            translate_errors(str(data_directory)),
            _add_database_remedy(database),
        ):
            revision = database.get_revision()
            with database.read_transaction() as connection:
                if revision is None or not keys.has_keys(connection):
                    yield from _check_missing_store(data_directory, settings)
                    return
                current_check = "key"
                master_key, _ = keys.load_master_key(connection, settings.get_key_path(data_directory))
            yield CheckResult("key", "ok", f"Master key {master_key.fingerprint} opens the store.")
            current_check = "database"
            yield from _check_sqlite_file(database)
            if revision != REVISIONS[-1]:
                message = "The store is from an older release. Start the daemon to migrate it."
                yield CheckResult("database", "warn", message)
                return
            with closing(Store(data_directory, settings)) as store:
                yield _check_writable(store)
                if settings.url:
                    yield _check_connections(store)
                    yield _check_dead_keys(store)
                yield _check_key_backup(store)
                yield _check_backup_age(store)
                yield _check_journal(store)
    except IvrasvError as error:
        yield CheckResult(current_check, "fail", str(error))


def check_redis(settings: StoreSettings) -> CheckResult:
    try:
        with closing(FailSafeRedis(settings.redis_url)) as redis:
            if redis.client is None:
                return CheckResult("redis", "ok", "Redis is not configured, so models are read from SQL.")
            redis.client.set(f"ivrasv:doctor:{secrets.token_hex(4)}", "", ex=1)
    except ConfigError as error:
        return CheckResult("redis", "fail", str(error))
    except (RedisError, OSError) as error:
        remedy = "Calls continue without Redis. Start it, or correct store.redis_url."
        return CheckResult("redis", "fail", f"{str(error).rstrip('.')}. {remedy}")
    return CheckResult("redis", "ok", "Redis accepts writes.")


@contextmanager
def _add_database_remedy(database: Database) -> Iterator[None]:
    try:
        yield
    except (DBAPIError, DatabaseFailureError) as error:
        remedy = _SQLITE_REMEDY if database.sqlite_path else _POSTGRESQL_REMEDY
        raise StoreUnavailableError(
            f"{database.name} can't be opened: {format_driver_error(error)}. {remedy}"
        ) from None


def _check_missing_store(data_directory: Path, settings: StoreSettings) -> Iterator[CheckResult]:
    """Check that the daemon could create the store, and that any existing master key is usable."""
    if evidence_path := find_store_evidence(data_directory, settings):
        yield CheckResult("database", "fail", str(build_lost_store_error(str(data_directory), evidence_path)))
        return
    paths = (data_directory, *data_directory.absolute().parents)
    nearest_existing_path = next(path for path in paths if path.exists())
    if nearest_existing_path.is_dir() and os.access(nearest_existing_path, os.W_OK | os.X_OK):
        message = "There is no store yet, and the daemon will create one."
        remedy = f"If you expected one, check store.url and the data directory, {data_directory}."
        yield CheckResult("database", "warn", f"{message} {remedy}")
    else:
        message = f"{data_directory} can't be written. Run as its owner, or choose another directory."
        yield CheckResult("database", "fail", message)
    key_path = settings.get_key_path(data_directory)
    try:
        with translate_errors("The master key can't be read"):
            if key_path.exists():
                fingerprint = keys.read_master_key(key_path).fingerprint
                yield CheckResult("key", "ok", f"A new store will use master key {fingerprint}.")
    except IvrasvError as error:
        yield CheckResult("key", "fail", str(error))


def _check_sqlite_file(database: Database) -> Iterator[CheckResult]:
    if database.sqlite_path is None:
        return
    with database.read_transaction() as connection:
        integrity_status = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar()
    if integrity_status != "ok":
        raise StoreUnavailableError(f"{database.name} fails SQLite's integrity check. {_SQLITE_REMEDY}")
    free_bytes = get_free_bytes(database.sqlite_path.parent)
    if free_bytes < LOW_DISK_BYTES:
        message = f"The database's disk has {free_bytes >> 20} MiB left. Free some space."
        yield CheckResult("database", "warn", message)


def _check_writable(store: Store) -> CheckResult:
    if error := store.health.get_error():
        remedy = "Calls end in an error until the database has free space and this user can write to it."
        return CheckResult("database", "fail", f"{store.database.name} rejects writes: {error}. {remedy}")
    return CheckResult("database", "ok", f"{store.database.name} accepts writes.")


def _check_connections(store: Store) -> CheckResult:
    from ivrasv.store.postgresql import PostgresqlDatabase

    assert isinstance(store.database, PostgresqlDatabase)
    limit, demand = store.database.get_connection_budget()
    message = f"The connected clients may open {demand} connections, and PostgreSQL allows {limit}."
    if demand > limit:
        return CheckResult("pool", "fail", f"{message} Lower store.pool_size, or raise max_connections.")
    return CheckResult("pool", "ok", message)


def _check_dead_keys(store: Store) -> CheckResult:
    store.database.purge_dead_rows()
    with store.read_transaction() as tx:
        marked_at = timestamps.get_timestamp(tx, keys.DEAD_KEYS_TIMESTAMP_NAME)
    if marked_at is None:
        return CheckResult("erasures", "ok", "PostgreSQL's tables contain no destroyed key.")
    return CheckResult(
        "erasures",
        "fail" if tx.now - marked_at > MAX_DEAD_KEY_AGE_SECONDS else "warn",
        "Destroyed keys remain in dead rows, because `VACUUM FULL keys` can't remove them. Make the store's "
        "user the owner of its tables, and end any long transaction.",
    )


def _check_key_backup(store: Store) -> CheckResult:
    if key_backup.has_key_backup(store):
        return CheckResult("key", "ok", "The master key has a backup.")
    return CheckResult("key", "fail", f"The master key has no known backup. {key_backup.KEY_BACKUP_REMEDY}")


def _check_backup_age(store: Store) -> CheckResult:
    with store.read_transaction() as tx:
        backup_time = backup.get_last_backup_time(tx)
    if backup_time is None or tx.now - backup_time > MAX_BACKUP_AGE_DAYS * SECONDS_PER_DAY:
        message = f"No backup was made in the last {MAX_BACKUP_AGE_DAYS} days. Run `ivrasv backup FILE`."
        return CheckResult("backups", "warn", message)
    age_hours = (tx.now - backup_time) / SECONDS_PER_HOUR
    return CheckResult("backups", "ok", f"The last backup was made {age_hours:.0f} hours ago.")


def _check_journal(store: Store) -> CheckResult:
    path = store.journal.path
    sqlite_path = store.database.sqlite_path
    try:
        with translate_errors(str(path)):
            if not os.access(path if path.exists() else path.parent, os.W_OK):
                message = f"{path} can't be written, so erasures will fail. Correct store.erasure_list."
                return CheckResult("erasures", "fail", message)
            if path.exists():
                journal_file.read_journal(path, store.keys)
            if sqlite_path and path.parent.stat().st_dev == sqlite_path.stat().st_dev:
                message = f"{path} would be lost with the database's disk."
                remedy = "Check `systemctl status ivrasv-journal`, or set store.erasure_list to another disk."
                return CheckResult("erasures", "warn", f"{message} {remedy}")
    except IvrasvError as error:
        return CheckResult("erasures", "fail", str(error))
    return CheckResult("erasures", "ok", f"Erasures and revocations are journaled in {path}.")
