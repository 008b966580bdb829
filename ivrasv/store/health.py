"""The readiness check: whether the store could record a call now."""

import math
import shutil
import threading
import time
from pathlib import Path

from sqlalchemy.exc import DBAPIError

from ivrasv.errors import ConfigError
from ivrasv.store.database import Database, DatabaseFailureError, acquire_advisory_lock, format_driver_error
from ivrasv.store.deadline import request_deadline
from ivrasv.store.keys import Keyring
from ivrasv.store.schema import clocks

CACHE_TTL_SECONDS = 1.0
CHECK_TIMEOUT_SECONDS = 2.0
MIN_FREE_BYTES = 1 << 20
"""Enough for one enrolment. The check's small write may fit in SQLite's log when a call's write would not."""


class HealthChecker:
    """Checks the database with a test write.

    Unauthenticated requests trigger the check, so its result is cached, and one thread runs it at a time.
    """

    def __init__(self, database: Database, keyring: Keyring) -> None:
        self._database = database
        self._keyring = keyring
        self._lock = threading.Lock()
        self._checked_at = -math.inf
        self._error: str | None = None

    def get_error(self) -> str | None:
        """Return the reason why the store can't be written, or None if it is healthy."""
        if not self._lock.acquire(timeout=CHECK_TIMEOUT_SECONDS):
            return "the database does not respond"
        try:
            if time.monotonic() - self._checked_at >= CACHE_TTL_SECONDS:
                self._error = self._try_write()
                self._checked_at = time.monotonic()
            return self._error
        finally:
            self._lock.release()

    def _try_write(self) -> str | None:
        sqlite_path = self._database.sqlite_path
        try:
            if sqlite_path and get_free_bytes(sqlite_path.parent) < MIN_FREE_BYTES:
                return "the disk is full"
            with request_deadline(CHECK_TIMEOUT_SECONDS), self._database.write_transaction() as connection:
                # This fails after a rotation on another host, until this host has the new master key.
                self._keyring.get_master_key(connection)
                acquire_advisory_lock(connection, "health")
                connection.execute(clocks.delete().where(clocks.c.name == "health"))
                connection.execute(clocks.insert(), {"name": "health", "at": time.time()})
        except (DBAPIError, DatabaseFailureError) as error:
            return format_driver_error(error)
        except ConfigError as error:
            return str(error).rstrip(".")
        except OSError as error:
            return error.strerror
        return None


def get_free_bytes(directory: Path) -> int:
    return shutil.disk_usage(directory).free
