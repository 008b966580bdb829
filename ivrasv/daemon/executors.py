"""The thread pools that keep SQL and scoring off the event loop that paces audio."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ivrasv.store.deadline import bind_deadline

# The pools are small because their threads compete with the pacer for the GIL: each busy thread adds to its
# send delay.
_LOW_LATENCY_THREAD_COUNT = 3
_LONG_RUNNING_THREAD_COUNT = 2


class Executors:
    """Two pools, so that a verdict never queues behind an enrolment or an adaptation."""

    def __init__(self) -> None:
        self._low_latency_pool = ThreadPoolExecutor(_LOW_LATENCY_THREAD_COUNT, "verdict")
        self._long_running_pool = ThreadPoolExecutor(_LONG_RUNNING_THREAD_COUNT, "long-running")

    def submit_job[T](self, job: Callable[[], T], *, long_running: bool = False) -> asyncio.Future[T]:
        """Queue `job`. The deadline for its database waits starts now, so a backlog cannot extend it."""
        pool = self._long_running_pool if long_running else self._low_latency_pool
        return asyncio.get_running_loop().run_in_executor(pool, bind_deadline(job))

    def close(self) -> None:
        self._low_latency_pool.shutdown()
        self._long_running_pool.shutdown()
