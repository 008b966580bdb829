"""Records the passwords of one verification against its accounts, by the rules in `lockout`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ivrasv.common.limits import PASSWORD_HISTORY_SIZE
from ivrasv.services import lockout
from ivrasv.services.lockout import Disposition
from ivrasv.services.settings import LockoutSettings
from ivrasv.speech.vocabulary import UnitSequence
from ivrasv.store import accounts, failures
from ivrasv.store.accounts import Account
from ivrasv.store.failures import FailureState
from ivrasv.store.store import Transaction


@dataclass(slots=True, repr=False)
class PasswordAttempt:
    """A call's latest password, whose failure the call's next transaction settles."""

    call_id: str
    password: UnitSequence
    failure_state: FailureState = FailureState.PENDING
    disposition: Disposition | None = None
    """None while the password awaits its answer."""
    _evicted_passwords: dict[int, list[UnitSequence]] = field(default_factory=dict, init=False)
    """The entries that `password` displaced from each account's history, by the account's key id."""

    def add_to_history(self, transaction: Transaction, account: Account) -> None:
        history = [*accounts.get_recent_passwords(account), self.password]
        self._evicted_passwords[account.key_id] = history[:-PASSWORD_HISTORY_SIZE]
        accounts.set_recent_passwords(transaction, account, history)

    def settle(self, transaction: Transaction, subjects: Sequence[str], default: Disposition) -> None:
        """Apply the disposition, or `default` if there is none. The caller must have locked `subjects`."""
        disposition = self.disposition or default
        for subject in subjects:
            lockout.settle_failure(transaction, subject, self.call_id, disposition, self.failure_state)
            if disposition is Disposition.UNHEARD:
                self._remove_from_history(transaction, accounts.find_account_by_subject(transaction, subject))

    def _remove_from_history(self, transaction: Transaction, account: Account | None) -> None:
        # Unheard passwords are unlimited, so they could otherwise evict one that an attacker has recorded.
        if account and account.model_id and account.key_id in self._evicted_passwords:
            history = [entry for entry in accounts.get_recent_passwords(account) if entry != self.password]
            accounts.set_recent_passwords(
                transaction, account, self._evicted_passwords[account.key_id] + history
            )


def is_locked(
    transaction: Transaction,
    account: Account,
    claimed_accounts: Mapping[str, Account | None],
    joint_claim: str | None,
    settings: LockoutSettings,
    max_passwords: int,
) -> bool:
    """Return whether a new call may not claim `account`, which is one of `claimed_accounts`.

    The account's own lock also applies to its joint claims. An accept of any holder ends the run of
    consecutive failures of a joint claim.
    """
    account_failures = failures.list_failures(transaction, account.subject)
    last_accept_time = max(holder.accepted_at or 0 for holder in claimed_accounts.values() if holder)
    lock_expiry = max(
        lockout.compute_lock_expiry(account_failures, account.accepted_at, settings),
        lockout.compute_lock_expiry(account_failures, last_accept_time, settings, joint_claim),
    )
    committed_count = lockout.count_committed_failures(account_failures, transaction.now, max_passwords)
    return lock_expiry > transaction.now or committed_count >= settings.failures_in_30_days
