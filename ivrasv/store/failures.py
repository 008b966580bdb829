"""Failed password attempts. `ivrasv.services.lockout` computes an account's lock from these rows."""

import math
from collections import defaultdict
from enum import StrEnum
from typing import NamedTuple

from sqlalchemy import bindparam, func, select, union

from ivrasv.common.limits import MAX_CALL_SECONDS, SECONDS_PER_DAY
from ivrasv.store.accounts import Account
from ivrasv.store.prepared import CompiledStatement
from ivrasv.store.schema import accounts, failures
from ivrasv.store.store import Transaction

FAILURE_WINDOW_SECONDS = 30 * SECONDS_PER_DAY


class FailureState(StrEnum):
    PENDING = "pending"
    """The password has been issued, and is the latest of a call in progress. It counts as a failure."""
    FAILED = "failed"
    WAIVED = "pardoned"
    """The password was not judged, through no fault of the caller. It does not count as a failure."""


class Failure(NamedTuple):
    """A failed password that is not waived."""

    at: float
    claim: str | None = None
    """The digest of a joint claim's accounts, or None if the call claimed this account alone."""
    call_id: str = ""
    state: str = FailureState.FAILED


class FailureHistory(NamedTuple):
    key_id: int
    """The account's key id, which orders the pages of accounts."""
    accepted_at: float | None
    failures: list[Failure]
    """In ascending order of time."""


_OWNER_FILTER = failures.c.subject == bindparam("where_subject")
_CALL_FILTER = failures.c.call_id == bindparam("where_call_id")
_IS_NOT_WAIVED = failures.c.state != FailureState.WAIVED
_STATE_FILTER = failures.c.state == bindparam("where_state")
_FAILURE_COLUMNS = [failures.c[name] for name in Failure._fields]
_SELECT_FAILURES = CompiledStatement(
    select(*_FAILURE_COLUMNS).where(_OWNER_FILTER, _IS_NOT_WAIVED).order_by(failures.c.at)
)
_INSERT_FAILURE = CompiledStatement(failures.insert().inline())
_UPDATE_CALL_FAILURES = CompiledStatement(failures.update().where(_OWNER_FILTER, _CALL_FILTER, _STATE_FILTER))
_DELETE_PENDING_FAILURES = CompiledStatement(
    failures.delete().where(_OWNER_FILTER, _CALL_FILTER, failures.c.state == FailureState.PENDING)
)
_DELETE_CALL_FAILURES = CompiledStatement(failures.delete().where(_OWNER_FILTER, _CALL_FILTER))
_DELETE_EXPIRED_FAILURES = CompiledStatement(
    failures.delete().where(_OWNER_FILTER, failures.c.at < bindparam("before"))
)


def list_failures(tx: Transaction, subject: str) -> list[Failure]:
    """Return the account's failures that are not waived, in ascending order of time."""
    return [Failure(*row) for row in _SELECT_FAILURES.fetch_all(tx.connection, where_subject=subject)]


def get_failure_times(tx: Transaction, account: Account) -> list[float]:
    return [failure.at for failure in list_failures(tx, account.subject)]


def record_pending_failure(tx: Transaction, account: Account, call_id: str, claim: str | None = None) -> None:
    # The failure must sort after the last accept, even if the clock of the host that accepted runs ahead.
    timestamp = max(tx.now, math.nextafter(account.accepted_at or 0, math.inf))
    _INSERT_FAILURE.execute(
        tx.connection,
        subject=account.subject,
        call_id=call_id,
        claim=claim,
        at=timestamp,
        state=FailureState.PENDING,
    )


def change_failure_state(
    tx: Transaction, subject: str, call_id: str, old_state: FailureState, new_state: FailureState
) -> None:
    _UPDATE_CALL_FAILURES.execute(
        tx.connection, where_subject=subject, where_call_id=call_id, where_state=old_state, state=new_state
    )


def confirm_failures(tx: Transaction, subject: str, call_id: str) -> None:
    change_failure_state(tx, subject, call_id, FailureState.PENDING, FailureState.FAILED)


def count_waived_failures(tx: Transaction, subject: str) -> int:
    """Return the number of waived failures in the last FAILURE_WINDOW_SECONDS."""
    query = select(func.count()).where(
        failures.c.subject == subject,
        failures.c.state == FailureState.WAIVED,
        failures.c.at > tx.now - FAILURE_WINDOW_SECONDS,
    )
    return tx.connection.execute(query).scalar_one()


def find_abandoned_calls(tx: Transaction) -> list[tuple[str, str]]:
    """Return (subject, call id) for each call whose failures have been pending for over MAX_CALL_SECONDS."""
    query = select(failures.c.subject, failures.c.call_id).where(
        failures.c.state == FailureState.PENDING, failures.c.at < tx.now - MAX_CALL_SECONDS
    )
    return [(row.subject, row.call_id) for row in tx.connection.execute(query.distinct())]


def query_failure_histories(tx: Transaction, failed_after: float, min_row_count: int) -> list[FailureHistory]:
    """Return the history of each account with a failure after `failed_after`, or `min_row_count` rows."""
    is_counted = failures.c.state.in_((FailureState.PENDING, FailureState.FAILED))
    subjects = union(
        select(failures.c.subject).where(is_counted, failures.c.at > failed_after),
        select(failures.c.subject).group_by(failures.c.subject).having(func.count() >= min_row_count),
    )
    query = (
        select(accounts.c.key_id, accounts.c.accepted_at, *_FAILURE_COLUMNS)
        .join(failures)
        .where(accounts.c.subject.in_(subjects), _IS_NOT_WAIVED)
        .order_by(failures.c.at)
    )
    failures_by_account: dict[tuple[int, float | None], list[Failure]] = defaultdict(list)
    for key_id, accepted_at, *columns in tx.connection.execute(query).all():
        failures_by_account[key_id, accepted_at].append(Failure(*columns))
    return [
        FailureHistory(key_id, accepted_at, account_failures)
        for (key_id, accepted_at), account_failures in failures_by_account.items()
    ]


def delete_pending_failures(tx: Transaction, subject: str, call_id: str) -> None:
    _DELETE_PENDING_FAILURES.execute(tx.connection, where_subject=subject, where_call_id=call_id)


def delete_call_failures(tx: Transaction, subject: str, call_id: str) -> None:
    _DELETE_CALL_FAILURES.execute(tx.connection, where_subject=subject, where_call_id=call_id)


def delete_expired_failures(tx: Transaction, account: Account) -> None:
    """Delete the failures older than FAILURE_WINDOW_SECONDS, which affect no lock after an accept."""
    before = tx.now - FAILURE_WINDOW_SECONDS
    _DELETE_EXPIRED_FAILURES.execute(tx.connection, where_subject=account.subject, before=before)


def delete_all_failures(tx: Transaction, account: Account) -> None:
    tx.connection.execute(failures.delete().where(failures.c.subject == account.subject))
