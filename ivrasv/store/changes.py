"""Tracks the security-relevant changes of a transaction, so that a restore can't undo them.

A change has a target, which is a JSON array that starts with its kind, and a JSON value. The `changes` table
keeps each target's latest value, with the id of the audit entry that caused it. A transaction without an
audit entry saves no changes. `replay` applies each kind. Targets and values are part of the stored format.
"""

import json
from base64 import b64encode
from collections.abc import Callable
from typing import Any, Literal

from sqlalchemy import Table, select

from ivrasv.store import schema
from ivrasv.store.store import Transaction

_OMITTED_COLUMNS = ("sealed_audio",)
"""Recordings would make the journal too large to copy at each change."""


def track_row(tx: Transaction, table: Table, /, *column_names: str, **primary_key: Any) -> None:
    """Track a row's state at the commit, or its absence. `column_names` limits this to updating those."""
    columns = [table.c[name] for name in column_names or table.c.keys() if name not in _OMITTED_COLUMNS]

    def read_row() -> dict[str, Any] | None:
        row = tx.connection.execute(select(*columns).filter_by(**primary_key)).first()
        return row._asdict() if row else None

    kind = "columns" if column_names else "row"
    _track_change(tx, [kind, table.name, primary_key, *column_names], read_row)


def track_erasure(tx: Transaction, subject: str, kind: Literal["erase", "expire"] = "erase") -> None:
    """Track an erasure. It raises, and so rolls the erasure back, if the journal can't be written."""
    if kind == "erase":
        tx.journal.check_writable()
    _track_change(tx, [kind, subject], lambda: None)


def track_enrolment(tx: Transaction, subject: str) -> None:
    """Track which call, if any, is the account's first enrolment. A restore deletes any other enrolment."""
    query = select(schema.enrolments.c.call_id).filter_by(subject=subject, part=1)
    _track_change(tx, ["enrolment", subject], lambda: tx.connection.scalar(query))


def track_rollback(tx: Transaction, subject: str, since: float) -> None:
    """Track the removal of the adaptations that were made at or after the timestamp `since`."""
    _track_change(tx, ["rollback", subject, float(since)], lambda: None)


def track_fraud_mark(tx: Transaction, call_id: str, subject: str | None, call_started_at: float) -> None:
    """Track whether a call is marked as fraud at the commit."""
    query = select(*schema.fraud_marks.c["marked_at", "marked_by"]).filter_by(call_id=call_id)

    def read_mark() -> dict[str, Any]:
        row = tx.connection.execute(query).first()
        mark = row._asdict() | {"call_started_at": call_started_at} if row else None
        return {"subject": subject, "mark": mark}

    _track_change(tx, ["fraud", call_id], read_mark)
    if subject:
        track_enrolment(tx, subject)


def save_tracked_changes(tx: Transaction, audit_id: int) -> None:
    """Write the changes that `tx` has tracked so far, as those of the audit entry `audit_id`."""
    while tx.tracked_changes:
        target, read_value = tx.tracked_changes.popitem()
        value = json.dumps(read_value(), default=lambda content: b64encode(content).decode())
        tx.connection.execute(schema.changes.delete().filter_by(target=target))
        tx.connection.execute(
            schema.changes.insert(), {"target": target, "audit_id": audit_id, "value": value}
        )


def _track_change(tx: Transaction, target: list[Any], read_value: Callable[[], Any]) -> None:
    tx.tracked_changes[json.dumps(target, sort_keys=True)] = read_value
