"""Compares the counters and indexed queries with straightforward reference implementations."""

import itertools
import math
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ivrasv.errors import InputError
from ivrasv.outcome import Reason, Result
from ivrasv.services.admin import AdminServices
from ivrasv.services.admin import calls as call_service
from ivrasv.services.admin.account_groups import AccountGroup
from ivrasv.services.admin.statistics import CallStatistics, ReportPeriod
from ivrasv.services.settings import CurrentSettings, ServiceSettings
from ivrasv.store import accounts, calls, failures
from ivrasv.store.call_counters import LATENCY_BOUNDS_MS, BucketSize, get_latency_key
from ivrasv.store.calls import CallFilter, CallRecord, CallTimings, EncryptedCallData, Label
from ivrasv.web.dashboard.charts import Chart, Column

VERDICTS = [(Result.ACCEPT, Reason.OK), (Result.REJECT, Reason.LOCKED), (Result.REJECT, Reason.WRONG_VOICE)]
THRESHOLD = 2.5


@pytest.fixture
def records(store, clock):
    """120 stored call records with random fields, newest first."""
    rng = random.Random(1)
    records = []
    with store.write_transaction() as transaction:
        for number in range(120):
            result, reason = rng.choice(VERDICTS)
            record = CallRecord(
                id=str(number),
                started_at=clock.now - 10 ** rng.uniform(0, 7),
                purpose="verify",
                channel="sip",
                result=result,
                reason=reason,
                score=rng.uniform(-20, 20),
                threshold=THRESHOLD,
                label=rng.choice([None, Label.GENUINE]),
                details=EncryptedCallData(account=rng.choice("12")),
            )
            calls.save_call(transaction, record)
            records.append(record)
    return sorted(records, key=lambda record: -record.started_at)


def test_statistics_for_every_period_match_records(admin, records):
    for period in ReportPeriod:
        statistics = admin.statistics.get_statistics(period)
        for start_time, counts in statistics.outcomes.items():
            end_time = start_time + statistics.bucket_size
            bucket_records = [record for record in records if start_time <= record.started_at < end_time]
            assert counts == Counter((record.result, record.reason) for record in bucket_records)
        period_records = [record for record in records if record.started_at >= min(statistics.outcomes)]
        assert period_records
        assert statistics.margins == Counter(
            math.floor(record.score - THRESHOLD) for record in period_records
        )


def test_latency_set_twice_is_counted_once(admin, store, records):
    with store.write_transaction() as transaction:
        for _ in range(2):
            calls.set_timings(transaction, "0", CallTimings(verdict_ms=42))
    assert +Counter(admin.statistics.get_statistics(ReportPeriod.DAY).latencies) == {50: 1}


def test_counters_are_purged_with_records(admin, store, records, clock):
    with store.write_transaction() as transaction:
        calls.purge_calls(transaction, clock.now + 86_400, 0, 1000)
    assert not admin.statistics.get_statistics(ReportPeriod.QUARTER).totals


def test_list_calls_with_every_filter_combination_matches_reference(admin, records, clock):
    def matches(record, filter_values):
        values = record.details.account, record.result, record.reason, record.label
        return all(expected in (None, value) for expected, value in zip(filter_values, values, strict=True))

    choices = [None, "1"], [None, Result.REJECT], [None, Reason.LOCKED], [None, Label.GENUINE]
    for *filter_values, since in itertools.product(*choices, [None, clock.now - 1000]):
        expected_ids = [
            record.id
            for record in records
            if record.started_at >= (since or 0) and matches(record, filter_values)
        ]
        listed_calls = admin.calls.list_calls(CallFilter(*filter_values, since), 1000)
        assert [call.call_id for call in listed_calls] == expected_ids


def test_export_calls_in_batches_returns_every_call(admin, records, monkeypatch):
    monkeypatch.setattr(call_service, "_EXPORT_BATCH_SIZE", 7)
    batches = admin.calls.export_calls(CallFilter(), actor="test")
    assert [call.call_id for batch in batches for call in batch] == [record.id for record in records]


def test_export_calls_over_limit_is_rejected(admin, records, monkeypatch):
    monkeypatch.setattr(call_service, "MAX_EXPORT_CALLS", len(records) - 1)
    with pytest.raises(InputError, match="Narrow the date"):
        admin.calls.export_calls(CallFilter(), actor="test")


@pytest.mark.parametrize("lockout_settings", [{}, {"failures": 2, "failures_in_30_days": 9}])
def test_account_group_contains_accounts_with_its_status(store, lockout_settings):
    admin = AdminServices(store, CurrentSettings(ServiceSettings(lockout=lockout_settings)))
    rng = random.Random(1)
    for number in range(60):
        with store.write_transaction() as transaction:
            account = accounts.create_account(transaction, str(number))
            accounts.update_account(transaction, account, model_id="model", vocabulary="en/digits")
            transaction.now -= rng.choice([0, 45, 100, 1000])
            for _ in range(rng.choice([0, 4, 5, 8, 10, 15, 20])):
                failures.record_pending_failure(transaction, account, "call")
    statuses = {account.id: account.status for account in admin.accounts.list_accounts().accounts}
    for group in AccountGroup.LOCKED, AccountGroup.VOICE_OFF:
        first_page = admin.account_groups.list_group_accounts(group, 0, 2)
        second_page = admin.account_groups.list_group_accounts(group, first_page.next, 100)
        member_ids = [account.id for account in first_page.accounts + second_page.accounts]
        assert member_ids == [account_id for account_id, status in statuses.items() if status == group]
        assert admin.account_groups.count_by_group()[group] == len(member_ids) > 2


@given(st.lists(st.floats(0, 5000), min_size=1), st.sampled_from([0.5, 0.95]))
def test_latency_quantile_is_smallest_sufficient_bound(latencies, quantile):
    counts = Counter(LATENCY_BOUNDS_MS[int(get_latency_key(latency))] for latency in latencies)
    histogram = {bound: counts[bound] for bound in LATENCY_BOUNDS_MS}
    statistics = CallStatistics(BucketSize.HOUR, {}, Counter(), histogram)
    sufficient_bounds = [
        bound
        for bound in LATENCY_BOUNDS_MS
        if sum(latency <= bound for latency in latencies) >= quantile * len(latencies)
    ]
    assert statistics.get_latency_quantile(quantile) == sufficient_bounds[0]


@given(st.integers(0, 10**9))
def test_chart_axis_covers_tallest_column(count):
    axis_max = Chart([Column("", {"accept": count})]).axis_max
    assert count <= axis_max <= max(2, 1.5 * count)
    assert axis_max % 2 == 0
