"""Polling helpers for conditions that another thread, task or process makes true."""

import asyncio
import time
from contextlib import suppress

POLL_INTERVAL_SECONDS = 0.02


def wait_until(condition, timeout=120, *, ignored_errors=()):
    """Poll `condition` until it returns a true value, and return that value.

    Exceptions of the types in `ignored_errors` count as a false value. Raises TimeoutError after `timeout`
    seconds.
    """
    deadline = time.monotonic() + timeout
    while True:
        with suppress(ignored_errors):
            if value := condition():
                return value
        if time.monotonic() >= deadline:
            raise TimeoutError(f"{condition!r} was still false after {timeout} s")
        time.sleep(POLL_INTERVAL_SECONDS)


async def async_wait_until(condition, timeout=30):
    """Poll `condition` like `wait_until`, without blocking the event loop between polls."""
    async with asyncio.timeout(timeout):
        while not (value := condition()):
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
    return value
