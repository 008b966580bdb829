"""The lock formula and the waiver rules, on stored failures without calls."""

import math

import pytest

from ivrasv.common.limits import SECONDS_PER_DAY
from ivrasv.services import lockout
from ivrasv.services.lockout import Disposition
from ivrasv.services.settings import LockoutSettings
from ivrasv.store import failures
from ivrasv.store.failures import Failure

SETTINGS = LockoutSettings()


def compute_lock_expiry(failure_times, accepted_at, settings):
    return lockout.compute_lock_expiry([Failure(time) for time in failure_times], accepted_at, settings)


@pytest.mark.parametrize(
    ("failure_count", "lock_seconds"), [(4, None), (5, 30), (6, None), (10, 60), (15, 120), (20, math.inf)]
)
def test_lock_duration_doubles_until_permanent(failure_count, lock_seconds):
    failure_times = [1000.0 * number for number in range(1, failure_count + 1)]
    expected_expiry = failure_times[-1] + lock_seconds if lock_seconds else 0
    assert compute_lock_expiry(failure_times, None, SETTINGS) == expected_expiry


def test_failure_during_lock_restarts_it():
    assert compute_lock_expiry([1, 2, 3, 4, 5, 15, 25], None, SETTINGS) == 55


def test_failures_of_other_claims_count_only_toward_permanent_lock():
    joint_failures = [Failure(time, "joint") for time in range(1, 21)]
    assert lockout.compute_lock_expiry(joint_failures[:5], None, SETTINGS, "joint") == 35
    assert lockout.compute_lock_expiry(joint_failures[:5], None, SETTINGS) == 0
    assert lockout.compute_lock_expiry(joint_failures, None, SETTINGS) == math.inf


def test_accept_resets_consecutive_count_but_not_window_count():
    failure_times = [1000.0 * number for number in range(1, 21)]
    assert compute_lock_expiry(failure_times[:5], failure_times[2], SETTINGS) == 0
    assert compute_lock_expiry(failure_times, failure_times[-2], SETTINGS) == math.inf


def test_twenty_failures_over_longer_than_window_lock_temporarily():
    failure_times = [2 * SECONDS_PER_DAY * number for number in range(1, 21)]
    assert compute_lock_expiry(failure_times, None, SETTINGS) == failure_times[-1] + 240


def test_failures_beyond_waiver_limit_are_counted(store, enrol_stub_account):
    account = enrol_stub_account(store, "1001")
    with store.write_transaction() as tx:
        for call_id in map(str, range(lockout.MAX_WAIVED_FAILURES + 2)):
            failures.record_pending_failure(tx, account, call_id)
            lockout.settle_failure(tx, account.subject, call_id, Disposition.WAIVED)
        assert len(failures.get_failure_times(tx, account)) == 2


def test_failure_of_abandoned_call_is_waived_after_max_call_duration(store, admin, enrol_stub_account, clock):
    account = enrol_stub_account(store, "1001")
    with store.write_transaction() as tx:
        failures.record_pending_failure(tx, account, "killed")
        failures.record_pending_failure(tx, account, "hung-up")
        failures.confirm_failures(tx, account.subject, "hung-up")
    for elapsed_days, expected_count in ((0.01, 2), (0.04, 1)):
        clock.advance(days=elapsed_days)
        with store.write_transaction() as tx:
            lockout.waive_abandoned_failures(tx)
        assert admin.accounts.get_account("1001").failures == expected_count
