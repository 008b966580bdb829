"""Call statistics for a period, from the call counters."""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum

from ivrasv.outcome import Reason, Result
from ivrasv.store.call_counters import LATENCY_BOUNDS_MS, BucketSize, CounterKind, query_counters
from ivrasv.store.store import Store


class ReportPeriod(StrEnum):
    HOUR = "hour"
    DAY = "day"
    MONTH = "month"
    QUARTER = "quarter"


# Each period's bucket size and bucket count.
_PERIOD_BUCKETS = {
    ReportPeriod.HOUR: (BucketSize.MINUTE, 60),
    ReportPeriod.DAY: (BucketSize.HOUR, 24),
    ReportPeriod.MONTH: (BucketSize.DAY, 30),
    ReportPeriod.QUARTER: (BucketSize.DAY, 90),
}


@dataclass(frozen=True, slots=True)
class CallStatistics:
    bucket_size: BucketSize
    outcomes: dict[int, Counter[tuple[Result, Reason]]]
    """Call counts by each bucket's start time, oldest first. The last bucket is incomplete."""
    margins: Counter[int]
    """Call counts by score minus threshold, rounded down."""
    latencies: dict[float, int]
    """Verdict counts by the upper bound of their latency in milliseconds, in ascending order."""

    @property
    def totals(self) -> Counter[tuple[Result, Reason]]:
        return sum(self.outcomes.values(), Counter())

    def get_latency_quantile(self, quantile: float) -> float | None:
        """Return the lowest bound, in milliseconds, that covers the fraction `quantile` of the verdicts."""
        remaining_count = quantile * sum(self.latencies.values())
        for bound_ms, verdict_count in self.latencies.items():
            remaining_count -= verdict_count
            if verdict_count and remaining_count <= 0:
                return bound_ms
        return None


class StatisticsService:
    def __init__(self, store: Store) -> None:
        self._store = store

    def get_statistics(self, period: ReportPeriod) -> CallStatistics:
        """Return the statistics of the `period` that ends now."""
        bucket_size, bucket_count = _PERIOD_BUCKETS[period]
        with self._store.read_transaction() as tx:
            last_index = int(tx.now // bucket_size)
            first_index = last_index - bucket_count + 1
            counters = {kind: query_counters(tx, bucket_size, first_index, kind) for kind in CounterKind}
        statistics = CallStatistics(
            bucket_size,
            outcomes={index * bucket_size: Counter() for index in range(first_index, last_index + 1)},
            margins=Counter(),
            latencies=dict.fromkeys(LATENCY_BOUNDS_MS, 0),
        )
        for bucket_index, key, call_count in counters[CounterKind.OUTCOME]:
            result, reason = key.split()
            # Another host's clock may be ahead, so its counts can be in a future bucket.
            bucket_start = min(bucket_index, last_index) * bucket_size
            statistics.outcomes[bucket_start][Result(result), Reason(reason)] += call_count
        for _, key, call_count in counters[CounterKind.MARGIN]:
            statistics.margins[int(key)] += call_count
        for _, key, call_count in counters[CounterKind.DELAY]:
            statistics.latencies[LATENCY_BOUNDS_MS[int(key)]] += call_count
        return statistics
