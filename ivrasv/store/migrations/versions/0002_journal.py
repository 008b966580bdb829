"""Adds the journal's changes, fraud marks, joint claims and learned calls. `consent_purge` runs first."""

import json
from base64 import b64encode
from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_SERIAL_TYPE = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_TABLES_BY_ACTION = {
    "add-token": "tokens",
    "revoke-token": "tokens",
    "add-login": "logins",
    "reset-login": "logins",
    "remove-login": "logins",
}


def upgrade() -> None:
    changes = op.create_table(
        "changes",
        sa.Column("target", sa.String(), primary_key=True),
        sa.Column("audit_id", sa.BigInteger(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
    )
    op.create_index("ix_changes_audit_id", "changes", ["audit_id"])
    op.create_table(
        "fraud_marks",
        sa.Column("id", _SERIAL_TYPE, primary_key=True),
        sa.Column("call_id", sa.String(), nullable=False, unique=True),
        sa.Column("subject", sa.String()),
        sa.Column("marked_at", sa.Double(), nullable=False),
        sa.Column("marked_by", sa.Text(), nullable=False),
        sa.Column("previous_label", sa.String()),
        sa.Column("sealed", sa.LargeBinary()),
    )
    op.create_index("ix_fraud_marks_subject", "fraud_marks", ["subject"])
    op.add_column("failures", sa.Column("claim", sa.String()))
    op.add_column("models", sa.Column("call_id", sa.String()))
    op.add_column("models", sa.Column("confirmed_by", sa.Text()))
    op.create_table(
        "call_features",
        sa.Column("call_id", sa.String(), sa.ForeignKey("calls.id", ondelete="CASCADE"), primary_key=True),
        sa.Column(
            "subject", sa.String(), sa.ForeignKey("accounts.subject", ondelete="CASCADE"), nullable=False
        ),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.Column("verifier_version", sa.String(), nullable=False),
        sa.Column("sealed", sa.LargeBinary(), nullable=False),
    )
    op.create_index("ix_call_features_subject", "call_features", ["subject"])
    op.create_index("ix_call_features_expires_at", "call_features", ["expires_at"])

    if op.get_bind().dialect.name == "postgresql":
        # ANALYZE would copy wrapped keys into pg_statistic. Setting the type discards those already there.
        op.execute("ALTER TABLE keys ALTER wrapped SET STATISTICS 0, ALTER wrapped TYPE bytea")
        op.execute("INSERT INTO clocks SELECT 'dead keys', extract(epoch FROM now()) FROM keys WHERE id = 1")
    op.bulk_insert(changes, _derive_changes())


def _derive_changes() -> list[dict[str, Any]]:
    """Return the changes of the existing audit entries, so that restoring an older backup replays them."""
    changes = {}
    for entry in op.get_bind().execute(sa.text("SELECT * FROM audit ORDER BY id")).all():
        for target, value in _derive_entry_changes(entry):
            target_json = json.dumps(target, sort_keys=True)
            value_json = json.dumps(value, default=lambda content: b64encode(content).decode())
            changes[target_json] = {"target": target_json, "audit_id": entry.id, "value": value_json}
    return list(changes.values())


def _derive_entry_changes(entry: Any) -> Iterator[tuple[list[Any], Any]]:
    action = entry.action
    detail = dict(field.partition("=")[::2] for field in entry.detail.split())
    if action in _TABLES_BY_ACTION:
        yield _read_row_change(_TABLES_BY_ACTION[action], {"name": detail.get("name")})
    if action in ("list-voice", "unlist"):
        yield _read_row_change("watchlist", {"id": detail.get("entry")})
    if action in ("label", "fraud"):
        yield _read_row_change("calls", {"id": detail.get("call")}, "label")
    if action == "fraud":
        for row in _select_rows("watchlist", "id", call_id=detail.get("call")):
            yield _read_row_change("watchlist", row)
    if entry.subject:
        yield from _derive_account_changes(action, entry.subject, detail)


def _derive_account_changes(
    action: str, subject: str, detail: dict[str, str]
) -> Iterator[tuple[list[Any], Any]]:
    if action in ("erase", "opt-out", "expire"):
        yield ["expire" if action == "expire" else "erase", subject], None
    if action in ("opt-out", "opt-in"):
        yield _read_row_change("opt_outs", {"subject": subject})
    if action in ("suspend", "unlock", "fraud"):
        yield _read_row_change("accounts", {"subject": subject}, "suspended")
    if action == "set" and "skip_voice" in detail:
        yield _read_row_change("accounts", {"subject": subject}, "skip_voice")
    if action in ("code", "enrol", "suspend", "fraud"):
        yield _read_row_change("codes", {"subject": subject})
    if action in ("enrol", "fraud"):
        rows = _select_rows("enrolments", "call_id", subject=subject, part=1)
        yield ["enrolment", subject], rows[0]["call_id"] if rows else None
    if action in ("rollback", "fraud"):
        # The entry lacks the rollback's start time, so a restore discards all earlier adaptations.
        yield ["rollback", subject, 0.0], None


def _read_row_change(table_name: str, primary_key: dict[str, Any], *columns: str) -> tuple[list[Any], Any]:
    rows = _select_rows(table_name, ", ".join(columns) or "*", **primary_key)
    for row in rows:
        row.pop("sealed_audio", None)
    return ["columns" if columns else "row", table_name, primary_key, *columns], rows[0] if rows else None


def _select_rows(table_name: str, column_list: str, **values: Any) -> list[dict[str, Any]]:
    condition = " AND ".join(f"{name} = :{name}" for name in values)
    query = sa.text(f"SELECT {column_list} FROM {table_name} WHERE {condition}")
    return [row._asdict() for row in op.get_bind().execute(query, values)]
