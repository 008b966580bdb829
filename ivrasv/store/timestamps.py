"""Named timestamps that all daemons share."""

from sqlalchemy import bindparam, select

from ivrasv.store.database import acquire_advisory_lock
from ivrasv.store.prepared import CompiledStatement
from ivrasv.store.schema import clocks
from ivrasv.store.store import Transaction

_MIN_INCREMENT_SECONDS = 0.001
_MAX_CLOCK_RATE = 2
"""The most seconds that a rate-limited timestamp moves per second of real time."""

_SELECT_TIMESTAMP = CompiledStatement(select(clocks.c.at).where(clocks.c.name == bindparam("name")))


def get_timestamp(tx: Transaction, name: str) -> float | None:
    timestamp: float | None = _SELECT_TIMESTAMP.fetch_scalar(tx.connection, name=name)
    return timestamp


def set_to_now(tx: Transaction, name: str) -> None:
    """Set the timestamp to the current time. It increases even if the system clock has moved back."""
    acquire_advisory_lock(tx.connection, name)
    previous_timestamp = get_timestamp(tx, name) or 0
    _set_timestamp(tx, name, max(tx.now, previous_timestamp + _MIN_INCREMENT_SECONDS))


def advance_rate_limited(tx: Transaction, name: str, elapsed_seconds: float, initial_value: float) -> float:
    """Move the timestamp toward the current time, at most twice as fast as real time, and return it.

    `elapsed_seconds` is the monotonic time since this daemon's previous call. Only the part since any
    daemon's previous call counts, because otherwise n daemons would move the timestamp n times as fast.
    """
    acquire_advisory_lock(tx.connection, name)
    update_time_name = f"{name} followed"
    updated_at = get_timestamp(tx, update_time_name)
    if updated_at is not None:
        elapsed_seconds = min(elapsed_seconds, abs(tx.now - updated_at))
    max_step_seconds = _MAX_CLOCK_RATE * elapsed_seconds
    previous_timestamp = get_timestamp(tx, name) or initial_value
    timestamp = max(previous_timestamp - max_step_seconds, min(tx.now, previous_timestamp + max_step_seconds))
    _set_timestamp(tx, name, timestamp)
    _set_timestamp(tx, update_time_name, tx.now)
    return timestamp


def _set_timestamp(tx: Transaction, name: str, timestamp: float) -> None:
    update_result = tx.connection.execute(clocks.update().where(clocks.c.name == name), {"at": timestamp})
    if not update_result.rowcount:
        tx.connection.execute(clocks.insert(), {"name": name, "at": timestamp})
