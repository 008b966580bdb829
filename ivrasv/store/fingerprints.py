"""Audio fingerprints of enrolment answers and of recently accepted answers, for replay detection."""

from collections.abc import Sequence

from sqlalchemy import bindparam, select

from ivrasv.store.accounts import Account
from ivrasv.store.prepared import CompiledStatement
from ivrasv.store.schema import fingerprints
from ivrasv.store.store import Transaction

MAX_RECENT_FINGERPRINTS = 30

_OWNER_FILTER = fingerprints.c.subject == bindparam("subject")
_SELECT_FINGERPRINTS = CompiledStatement(select(fingerprints.c.sealed).where(_OWNER_FILTER))
_INSERT_FINGERPRINT = CompiledStatement(fingerprints.insert().inline())
_EXCESS_IDS = (
    select(fingerprints.c.id)
    .where(_OWNER_FILTER, ~fingerprints.c.permanent)
    .order_by(fingerprints.c.id.desc())
    .offset(MAX_RECENT_FINGERPRINTS)
)
_DELETE_EXCESS_FINGERPRINTS = CompiledStatement(
    fingerprints.delete().where(fingerprints.c.id.in_(_EXCESS_IDS))
)


def load_fingerprints(tx: Transaction, account: Account) -> list[bytes]:
    sealed_blobs = _SELECT_FINGERPRINTS.fetch_column(tx.connection, subject=account.subject)
    return [account.key.open(sealed_blob, "fingerprint") for sealed_blob in sealed_blobs]


def add_fingerprints(
    tx: Transaction, account: Account, blobs: Sequence[bytes], *, permanent: bool = False
) -> None:
    """Store `blobs`, and keep only the last MAX_RECENT_FINGERPRINTS that are not permanent."""
    for blob in blobs:
        sealed = account.key.seal(blob, "fingerprint")
        _INSERT_FINGERPRINT.execute(
            tx.connection, subject=account.subject, permanent=permanent, sealed=sealed
        )
    _DELETE_EXCESS_FINGERPRINTS.execute(tx.connection, subject=account.subject)


def retire_fingerprints(tx: Transaction, account: Account) -> None:
    """Clear the permanent flag, so that newer fingerprints evict those of a replaced enrolment."""
    update = fingerprints.update().where(fingerprints.c.subject == account.subject)
    tx.connection.execute(update, {"permanent": False})


def delete_fingerprints(tx: Transaction, account: Account) -> None:
    tx.connection.execute(fingerprints.delete().where(fingerprints.c.subject == account.subject))
