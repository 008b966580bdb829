"""Conversion of the times that operators enter."""

from datetime import UTC, datetime


def to_epoch_seconds(timestamp: datetime) -> float:
    """Return `timestamp` in seconds since the Unix epoch. A time without a zone is read as UTC."""
    return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()
