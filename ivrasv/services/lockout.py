"""The lockout rules: which passwords count as failures, and when the failures lock an account.

A failure is recorded before each password is played, and settled when the password's `Disposition` is
known. An accept deletes the failures of its call. The lock is computed from those records alone, so deleting
a failure also removes the lock that it caused.
"""

import math
from collections import Counter
from collections.abc import Sequence
from enum import Enum, auto

from ivrasv.outcome import Reason, Result
from ivrasv.services.outcome_rules import reason_to_verdict
from ivrasv.services.settings import LockoutSettings
from ivrasv.store import failures
from ivrasv.store.failures import FAILURE_WINDOW_SECONDS, Failure, FailureState
from ivrasv.store.store import Transaction

MAX_WAIVED_FAILURES = 30
"""Per account and failure window. A caller can provoke a fault after hearing a password. Without a limit,
they would get unlimited passwords, and could wait for one that they have a recording of."""

_MAX_BACKOFF_EXPONENT = 32
# An answer with one of these reasons cannot be accepted, and is no evidence against its speaker.
_UNJUDGED_ANSWER_REASONS = {Reason.TOO_QUIET, Reason.TOO_NOISY, Reason.UNCLEAR_WORDS}


class Disposition(Enum):
    """What becomes of the failure that was recorded for one password."""

    COUNTED = auto()
    """The caller heard the password, and answered it or chose not to."""
    WAIVED = auto()
    """The caller heard the password, and a fault or a hold prevented a usable answer."""
    UNHEARD = auto()
    """No unit of the password was played, so the caller learned nothing."""


def get_answer_disposition(rejection_reason: Reason | None) -> Disposition:
    """Return the disposition of a password whose answer has `rejection_reason`."""
    return Disposition.WAIVED if rejection_reason in _UNJUDGED_ANSWER_REASONS else Disposition.COUNTED


def get_abort_disposition(reason: Reason) -> Disposition:
    """Return the disposition of a password that was heard, if the call ends for `reason` before an answer."""
    is_fault = reason_to_verdict("verify", reason).result is Result.ERROR
    return Disposition.WAIVED if is_fault else Disposition.COUNTED


def settle_failure(
    transaction: Transaction,
    subject: str,
    call_id: str,
    disposition: Disposition,
    state: FailureState = FailureState.PENDING,
) -> None:
    """Apply `disposition` to the failure of the call's latest password, which is in `state`."""
    if disposition is Disposition.UNHEARD:
        failures.delete_pending_failures(transaction, subject, call_id)
        return
    is_waived = (
        disposition is Disposition.WAIVED
        and failures.count_waived_failures(transaction, subject) < MAX_WAIVED_FAILURES
    )
    new_state = FailureState.WAIVED if is_waived else FailureState.FAILED
    failures.change_failure_state(transaction, subject, call_id, state, new_state)


def waive_abandoned_failures(transaction: Transaction) -> None:
    """Waive the latest password of each call that has no outcome because its daemon crashed."""
    for subject, call_id in failures.find_abandoned_calls(transaction):
        settle_failure(transaction, subject, call_id, Disposition.WAIVED)


def hash_joint_claim(transaction: Transaction, subjects: Sequence[str]) -> str | None:
    """Return the digest that identifies a claim of `subjects` in any order, or None if there is only one."""
    return transaction.keys.digest("claim", " ".join(sorted(subjects))) if len(subjects) > 1 else None


def compute_lock_expiry(
    account_failures: Sequence[Failure],
    accepted_at: float | None,
    settings: LockoutSettings,
    claim: str | None = None,
) -> float:
    """Return the timestamp at which the lock on `claim` expires. None is the account's own claim.

    `account_failures` is in ascending order of time, and `accepted_at` is the time of the last accept. The
    result is 0 if there is no lock, and infinity if only an operator can unlock the account. Failures of
    every claim count toward that permanent lock, so joint claims give an impostor no additional guesses.
    """
    # No call is admitted while an account is locked, so this condition stays true once it is true.
    window_limit = settings.failures_in_30_days
    if (
        len(account_failures) >= window_limit
        and account_failures[-1].at - account_failures[-window_limit].at <= FAILURE_WINDOW_SECONDS
    ):
        return math.inf
    consecutive_times = [
        failure.at
        for failure in account_failures
        if failure.claim == claim and failure.at > (accepted_at or 0)
    ]
    lock_count = len(consecutive_times) // settings.failures
    if not lock_count:
        return 0.0
    lock_seconds = _compute_lock_seconds(lock_count, settings)
    lock_start, *later_times = consecutive_times[lock_count * settings.failures - 1 :]
    for failure_time in later_times:
        if failure_time >= lock_start + lock_seconds:
            return 0.0
        # A failure during a lock belongs to a call that was admitted before it, and restarts the lock.
        lock_start = failure_time
    return lock_start + lock_seconds


def compute_max_lock_seconds(settings: LockoutSettings) -> float:
    """Return the longest lock that fewer than `failures_in_30_days` failures can cause."""
    lock_count = (settings.failures_in_30_days - 1) // settings.failures
    return _compute_lock_seconds(lock_count, settings) if lock_count else 0.0


def count_committed_failures(account_failures: Sequence[Failure], now: float, max_passwords: int) -> int:
    """Return the failures in the window, plus the passwords that calls in progress may still be issued.

    A call that was admitted is never interrupted by a lock, so concurrent calls could otherwise exceed
    `failures_in_30_days` several times over.
    """
    recent_failures = [failure for failure in account_failures if failure.at > now - FAILURE_WINDOW_SECONDS]
    counts_by_call = Counter(failure.call_id for failure in recent_failures)
    open_call_ids = {failure.call_id for failure in recent_failures if failure.state == FailureState.PENDING}
    reserved_count = sum(max(max_passwords - counts_by_call[call_id], 0) for call_id in open_call_ids)
    return len(recent_failures) + reserved_count


def _compute_lock_seconds(lock_count: int, settings: LockoutSettings) -> float:
    return settings.seconds * 2.0 ** min(lock_count - 1, _MAX_BACKOFF_EXPONENT)
