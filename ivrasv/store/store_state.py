"""Tells an empty store from an intact one and from a damaged one, without modifying it."""

import sqlite3
from contextlib import closing
from enum import Enum, auto
from pathlib import Path

from sqlalchemy import Connection, inspect
from sqlalchemy.exc import DBAPIError

from ivrasv.errors import StoreUnavailableError
from ivrasv.store import keys
from ivrasv.store.database import REVISIONS
from ivrasv.store.schema import metadata
from ivrasv.store.settings import StoreSettings
from ivrasv.store.store import database_may_exist, open_database, translate_errors

_DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class StoreState(Enum):
    EMPTY = auto()
    INTACT = auto()
    DAMAGED = auto()


def inspect_store(data_directory: Path, settings: StoreSettings) -> StoreState:
    """Return the store's state. A database that is only locked or unreachable raises instead."""
    if not database_may_exist(data_directory, settings):
        return StoreState.EMPTY
    with (
        closing(open_database(data_directory, settings)) as database,
        translate_errors(f"{database.name} can't be opened", StoreUnavailableError),
    ):
        try:
            revision = database.get_revision()
            if revision is None:
                return StoreState.EMPTY
            with database.read_transaction() as connection:
                if database.sqlite_path and not _is_intact(connection, revision):
                    return StoreState.DAMAGED
                return StoreState.INTACT if keys.has_keys(connection) else StoreState.EMPTY
        except DBAPIError as error:
            # The low byte of an extended result code is its primary code.
            if getattr(error.orig, "sqlite_errorcode", 0) & 0xFF in _DAMAGE_CODES:
                return StoreState.DAMAGED
            raise


def _is_intact(connection: Connection, revision: str) -> bool:
    if connection.exec_driver_sql("PRAGMA integrity_check(1)").scalar() != "ok":
        return False
    return revision != REVISIONS[-1] or metadata.tables.keys() <= set(inspect(connection).get_table_names())
