"""One-time enrolment codes. An account has at most one, and only its keyed hash is stored."""

import hmac
import secrets
from dataclasses import dataclass

from sqlalchemy import select

from ivrasv.store import changes
from ivrasv.store.accounts import Account
from ivrasv.store.enrolments import Mode
from ivrasv.store.schema import codes
from ivrasv.store.store import Transaction

CODE_DIGITS = 8
MAX_ATTEMPTS = 5
"""The number of calls that may enter a code for one account, correct or not, before it needs a new code."""


@dataclass(frozen=True, slots=True)
class EnrolmentAuthorisation:
    """The permission for a caller to enrol, granted by the actor `vouched_by`."""

    mode: Mode
    vouched_by: str
    code_digest: str | None = None
    """The hash of the enrolment code, if the authorisation came from one."""


@dataclass(frozen=True, slots=True)
class CodeRecord:
    mode: Mode
    expires_at: float
    issued_by: str
    attempts_left: int


def find_code(tx: Transaction, account: Account) -> CodeRecord | None:
    """Return the account's code, without its digits, if a caller can still use it."""
    row = tx.connection.execute(select(codes).where(codes.c.subject == account.subject)).first()
    if row is None or row.tries >= MAX_ATTEMPTS or row.expires_at <= tx.now:
        return None
    return CodeRecord(Mode(row.mode), row.expires_at, row.vouched_by, MAX_ATTEMPTS - row.tries)


def issue_code(
    tx: Transaction, account: Account, authorisation: EnrolmentAuthorisation, expires_at: float
) -> str:
    """Replace the account's code with a new random code, and return it."""
    code = f"{secrets.randbelow(10**CODE_DIGITS):0{CODE_DIGITS}}"
    revoke_code(tx, account)
    row = {
        "subject": account.subject,
        "digest": _hash_code(tx, account, code),
        "expires_at": expires_at,
        "mode": authorisation.mode,
        "vouched_by": authorisation.vouched_by,
        "tries": 0,
    }
    tx.connection.execute(codes.insert(), row)
    return code


def verify_code(tx: Transaction, account: Account, code: str) -> EnrolmentAuthorisation | None:
    """Count one attempt, and return the authorisation if `code` is valid.

    The code stays valid until `consume_code`, so the caller can retry after a dropped call.
    """
    owner_filter = codes.c.subject == account.subject
    row = tx.connection.execute(select(codes).where(owner_filter)).first()
    if row is None or row.tries >= MAX_ATTEMPTS or row.expires_at <= tx.now:
        return None
    tx.connection.execute(codes.update().where(owner_filter), {"tries": row.tries + 1})
    if not hmac.compare_digest(row.digest, _hash_code(tx, account, code)):
        return None
    return EnrolmentAuthorisation(Mode(row.mode), row.vouched_by, row.digest)


def consume_code(tx: Transaction, account: Account, code_digest: str) -> bool:
    """Delete the code. Return False if another call has consumed it, or an operator has revoked it."""
    changes.track_row(tx, codes, subject=account.subject)
    deletion = codes.delete().where(codes.c.subject == account.subject, codes.c.digest == code_digest)
    return tx.connection.execute(deletion).rowcount == 1


def revoke_code(tx: Transaction, account: Account) -> None:
    changes.track_row(tx, codes, subject=account.subject)
    tx.connection.execute(codes.delete().where(codes.c.subject == account.subject))


def _hash_code(tx: Transaction, account: Account, code: str) -> str:
    return tx.keys.digest("code", f"{account.subject} {code}")
