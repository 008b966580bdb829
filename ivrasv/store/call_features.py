"""The features of recent calls' answers, which are retained so that an operator can confirm a new phone."""

from dataclasses import dataclass

from sqlalchemy import select

from ivrasv.store.accounts import Account
from ivrasv.store.prepared import CompiledStatement
from ivrasv.store.schema import call_features
from ivrasv.store.store import Transaction

RETENTION_SECONDS = 30 * 60
_MAX_CLOCK_SKEW_SECONDS = 60

_INSERT_FEATURES = CompiledStatement(call_features.insert())


@dataclass(frozen=True, slots=True)
class RetainedFeatures:
    call_id: str
    expires_at: float
    verifier_version: str


def save_features(
    tx: Transaction, account: Account, call_id: str, verifier_version: str, content: bytes
) -> None:
    """Retain `content` for RETENTION_SECONDS. The call's record must already be stored."""
    _INSERT_FEATURES.execute(
        tx.connection,
        call_id=call_id,
        subject=account.subject,
        expires_at=tx.now + RETENTION_SECONDS,
        verifier_version=verifier_version,
        sealed=account.key.seal(content, f"features {call_id}"),
    )


def list_retained(tx: Transaction, account: Account) -> list[RetainedFeatures]:
    """Return the account's features that have not expired, oldest first."""
    query = (
        select(*call_features.c["call_id", "expires_at", "verifier_version"])
        .where(call_features.c.subject == account.subject, call_features.c.expires_at > tx.now)
        .where(call_features.c.expires_at <= _get_max_expiry(tx))
        .order_by(call_features.c.expires_at)
    )
    return [RetainedFeatures(*row) for row in tx.connection.execute(query)]


def load_features(tx: Transaction, account: Account, call_id: str) -> bytes | None:
    query = select(call_features.c.sealed).where(
        call_features.c.call_id == call_id, call_features.c.subject == account.subject
    )
    sealed = tx.connection.scalar(query)
    return None if sealed is None else account.key.open(sealed, f"features {call_id}")


def delete_features(tx: Transaction, account: Account, call_id: str | None = None) -> None:
    """Delete the features of the call `call_id` or, by default, of all of the account's calls."""
    deletion = call_features.delete().where(call_features.c.subject == account.subject)
    tx.connection.execute(deletion if call_id is None else deletion.where(call_features.c.call_id == call_id))


def purge_expired(tx: Transaction) -> None:
    expires_at = call_features.c.expires_at
    tx.connection.execute(
        call_features.delete().where((expires_at <= tx.now) | (expires_at > _get_max_expiry(tx)))
    )


def _get_max_expiry(tx: Transaction) -> float:
    """Return the latest valid expiry. A row beyond it was written before the clock was set back."""
    return tx.now + RETENTION_SECONDS + _MAX_CLOCK_SKEW_SECONDS
