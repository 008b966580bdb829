"""Call events on a Redis stream. They contain no personal data, so an erasure need not touch the stream."""

from collections.abc import Mapping
from typing import Any

from ivrasv.store.redis_client import FailSafeRedis

STREAM_NAME = "ivrasv:calls"
EVENT_FIELDS = (
    "call_id",
    "purpose",
    "route",
    "result",
    "reason",
    "score",
    "threshold",
    "call_s",
    "verdict_ms",
)


def publish_call_event(redis: FailSafeRedis, fields: Mapping[str, Any], max_length: int) -> None:
    """Append the EVENT_FIELDS of an event to the stream, unless `max_length` is 0.

    Delivery is at most once: events are dropped while Redis is down.
    """
    if not max_length:
        return
    entry: dict[Any, Any] = {name: str(fields[name]) for name in EVENT_FIELDS if fields.get(name) is not None}
    redis.try_execute(lambda client: client.xadd(STREAM_NAME, entry, maxlen=max_length, approximate=True))
