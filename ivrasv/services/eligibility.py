"""Decides whether an account may verify or enrol. The lockout rules are in `lockout`."""

from ivrasv.common.limits import SECONDS_PER_DAY
from ivrasv.outcome import Reason
from ivrasv.store.accounts import Account
from ivrasv.store.enrolments import Mode
from ivrasv.store.settings import PrivacySettings


def has_consent(account: Account | None) -> bool:
    """Return whether `account` has consent on record, which is stored and deleted with its enrolment."""
    return account is not None and account.model_id is not None


def is_same_account(initial_account: Account, current_account: Account | None) -> bool:
    """Return False if `initial_account` has since been erased, even if its id was then used again."""
    return current_account is not None and current_account.key_id == initial_account.key_id


def get_verification_block_reason(account: Account, now: float, privacy: PrivacySettings) -> Reason | None:
    """Return why no caller can be accepted as `account`, or None if one can. Locks are not considered."""
    if account.suspended:
        return Reason.SUSPENDED
    if account.expired or (account.used_at or now) < now - privacy.expire_after_days * SECONDS_PER_DAY:
        return Reason.EXPIRED
    return None if account.model_id else Reason.NOT_ENROLLED


def get_enrolment_block_reason(account: Account | None, mode: Mode) -> Reason | None:
    """Return why `account`, which is None for a new id, cannot enrol in `mode`, or None if it can."""
    is_enrolled = account is not None and account.model_id is not None
    if account and account.suspended:
        return Reason.SUSPENDED
    if mode is Mode.FIRST and is_enrolled:
        return Reason.ALREADY_ENROLLED
    if mode is Mode.SECOND_CALL and not is_enrolled:
        return Reason.NOT_ENROLLED
    return None
