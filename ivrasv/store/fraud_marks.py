"""Fraud marks. A mark keeps what it withdrew from the account, so that it can be undone.

`calls.purge_calls` deletes a mark after the retention period of call records, and `calls.anonymise_calls`
deletes the withdrawn data at an erasure or expiry.
"""

from dataclasses import dataclass

from sqlalchemy import select

from ivrasv.store import accounts, calls, changes, enrolment_codes, speaker_models, watchlist
from ivrasv.store.accounts import Account
from ivrasv.store.calls import Label
from ivrasv.store.schema import fraud_marks
from ivrasv.store.store import Transaction
from ivrasv.store.withdrawal import Withdrawal, reinstate_voice_data, withdraw_voice_data


@dataclass(frozen=True, slots=True)
class FraudMark:
    call_id: str
    subject: str | None
    marked_at: float
    marked_by: str
    previous_label: str | None


@dataclass(frozen=True, slots=True)
class MarkEffects:
    """The changes to an account's voice data that a mark, or its undoing, made."""

    adaptation_count: int = 0
    has_enrolment: bool = False


def find_mark(tx: Transaction, call_id: str) -> FraudMark | None:
    query = select(*fraud_marks.c["call_id", "subject", "marked_at", "marked_by", "previous_label"])
    row = tx.connection.execute(query.where(fraud_marks.c.call_id == call_id)).first()
    return FraudMark(*row) if row else None


def apply_mark(
    tx: Transaction,
    call_id: str,
    subject: str | None,
    call_started_at: float,
    marked_at: float,
    marked_by: str,
) -> MarkEffects:
    """Label the call, suspend the account of `subject`, and withdraw the voice data that the call affected.

    It is idempotent, and neither the call nor the account needs to exist, so a restore can replay it.
    """
    if find_mark(tx, call_id):
        return MarkEffects()
    changes.track_fraud_mark(tx, call_id, subject, call_started_at)
    label = calls.get_label(tx, call_id)
    calls.set_label(tx, call_id, Label.FRAUD)
    row = {
        "call_id": call_id,
        "subject": subject,
        "marked_at": marked_at,
        "marked_by": marked_by,
        "previous_label": None if label is Label.FRAUD else label,
    }
    tx.connection.execute(fraud_marks.insert(), row)
    account = accounts.lock_account_by_subject(tx, subject) if subject else None
    if account is None:
        return MarkEffects()
    apply_suspension(tx, account)
    withdrawal = withdraw_voice_data(tx, account.subject, call_id, call_started_at)
    _save_withdrawal(tx, account, withdrawal)
    return MarkEffects(withdrawal.adaptation_count, withdrawal.has_enrolment)


def undo_mark(tx: Transaction, call_id: str, subject: str | None, *, unsuspend: bool) -> MarkEffects:
    """Restore the call's label and the withdrawn voice data, and remove the call's watchlist entries.

    It is idempotent. A label that has no mark row, as release 0.1 stored it, is cleared too.
    """
    changes.track_fraud_mark(tx, call_id, subject, 0.0)
    mark = find_mark(tx, call_id)
    if calls.get_label(tx, call_id) is Label.FRAUD:
        calls.set_label(tx, call_id, Label(mark.previous_label) if mark and mark.previous_label else None)
    for entry in watchlist.list_entries(tx, call_ids=[call_id]):
        watchlist.remove_entry(tx, entry.id)
    effects = MarkEffects()
    if account := accounts.lock_account_by_subject(tx, subject) if subject else None:
        effects = _reinstate_withdrawal(tx, account, call_id)
        if unsuspend:
            accounts.update_account(tx, account, suspended=False)
    tx.connection.execute(fraud_marks.delete().where(fraud_marks.c.call_id == call_id))
    return effects


def apply_suspension(tx: Transaction, account: Account) -> None:
    """Suspend `account` and revoke its enrolment code."""
    accounts.update_account(tx, account, suspended=True)
    enrolment_codes.revoke_code(tx, account)


def list_withdrawals(tx: Transaction, account: Account) -> list[Withdrawal]:
    """Return what each of the account's marks withdrew, oldest first."""
    query = select(*fraud_marks.c["call_id", "sealed"]).where(
        fraud_marks.c.subject == account.subject, fraud_marks.c.sealed.is_not(None)
    )
    return [
        Withdrawal.model_validate_json(account.key.open(row.sealed, f"withdrawal {row.call_id}"))
        for row in tx.connection.execute(query.order_by(fraud_marks.c.id))
    ]


def record_rollback(tx: Transaction, account: Account, since: float) -> None:
    """Extend a rollback to the withdrawn models, so that undoing a mark does not reverse the rollback."""
    for withdrawal in list_withdrawals(tx, account):
        if withdrawal.rolled_back_since is None or since < withdrawal.rolled_back_since:
            withdrawal.rolled_back_since = since
            _save_withdrawal(tx, account, withdrawal)


def _reinstate_withdrawal(tx: Transaction, account: Account, call_id: str) -> MarkEffects:
    """Reinstate what the mark of `call_id` withdrew, except what another mark withdraws too.

    The later marks are reversed first, newest first, and are then applied again. Nothing is reinstated
    over a model that has changed in any other way, such as by a new enrolment.
    """
    reversible_withdrawals = []
    model_id = account.model_id
    for withdrawal in reversed(list_withdrawals(tx, account)):
        if withdrawal.remaining_model_id != model_id:
            return MarkEffects()
        reversible_withdrawals.append(withdrawal)
        model_id = withdrawal.previous_model_id
        if withdrawal.call_id == call_id:
            break
    else:
        return MarkEffects()

    original_adaptation_count = _count_adaptations(tx, account)
    for withdrawal in reversible_withdrawals:
        reinstate_voice_data(tx, account.subject, withdrawal)
    for withdrawal in reversed(reversible_withdrawals[:-1]):
        repeated = withdraw_voice_data(tx, account.subject, withdrawal.call_id, withdrawal.call_started_at)
        _save_withdrawal(tx, account, repeated)
    return MarkEffects(
        max(_count_adaptations(tx, account) - original_adaptation_count, 0),
        account.model_id is None and bool(speaker_models.list_model_versions(tx, account)),
    )


def _count_adaptations(tx: Transaction, account: Account) -> int:
    return sum(version.generation > 0 for version in speaker_models.list_model_versions(tx, account))


def _save_withdrawal(tx: Transaction, account: Account, withdrawal: Withdrawal) -> None:
    sealed = account.key.seal(withdrawal.model_dump_json().encode(), f"withdrawal {withdrawal.call_id}")
    tx.connection.execute(
        fraud_marks.update().where(fraud_marks.c.call_id == withdrawal.call_id), {"sealed": sealed}
    )
