"""Reads the causes of an account's state from its audit entries, which outlive its call records."""

from collections.abc import Sequence

from ivrasv.services.schemas import Suspension
from ivrasv.store import watchlist
from ivrasv.store.audit import AuditRecord
from ivrasv.store.store import Transaction
from ivrasv.store.watchlist import WatchlistRecord

# No account is suspended immediately after one of these actions.
_UNSUSPENDED_ACTIONS = frozenset({"add", "enrol", "unlock", "erase", "opt-out"})


def list_suspensions(audit_records: Sequence[AuditRecord]) -> list[Suspension]:
    """Return the actions that keep an account suspended, given all its `audit_records`, oldest first."""
    # An operator's suspension has the key None.
    records_by_call_id: dict[str | None, AuditRecord] = {}
    for record in audit_records:
        if record.action in _UNSUSPENDED_ACTIONS:
            records_by_call_id.clear()
        elif record.action in ("suspend", "fraud"):
            records_by_call_id.setdefault(get_call_id(record), record)
        elif record.action == "unmark-fraud":
            records_by_call_id.pop(get_call_id(record), None)
    return [
        Suspension.model_validate(
            {
                "cause": "fraud" if call_id else "operator",
                "at": record.at,
                "by": record.actor,
                "call_id": call_id,
            }
        )
        for call_id, record in records_by_call_id.items()
    ]


def list_marked_entries(tx: Transaction, audit_records: Sequence[AuditRecord]) -> list[WatchlistRecord]:
    """Return the watchlist entries that the fraud marks among `audit_records` added."""
    call_ids = set(
        filter(None, (get_call_id(record) for record in audit_records if record.action == "fraud"))
    )
    return watchlist.list_entries(tx, call_ids=call_ids) if call_ids else []


def get_call_id(record: AuditRecord) -> str | None:
    """Return the value of `call=` in the entry's detail."""
    fields = record.detail.split()
    return next((field.removeprefix("call=") for field in fields if field.startswith("call=")), None)
