"""The deadline that all of one request's waits for the database share."""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import IO, Any

REQUEST_TIMEOUT_SECONDS = 5.0
TRANSACTION_TIMEOUT_SECONDS = 10.0
"""How long a transaction outside a request waits for its connection and locks, in total."""

_FILE_LOCK_POLL_SECONDS = 0.002

_request_deadline: ContextVar[float | None] = ContextVar("request_deadline", default=None)


@contextmanager
def request_deadline(timeout_seconds: float | None = None) -> Iterator[None]:
    """Limit the block's waits for connections and locks to `timeout_seconds` in total.

    The default is REQUEST_TIMEOUT_SECONDS. An enclosing deadline that is earlier stays in force.
    """
    timeout_seconds = REQUEST_TIMEOUT_SECONDS if timeout_seconds is None else timeout_seconds
    with _set_deadline(time.monotonic() + timeout_seconds):
        yield


def bind_deadline[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Return `function` with a deadline that starts now, so that its time in an executor's queue counts."""
    deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS

    def run_with_deadline(*args: P.args, **kwargs: P.kwargs) -> R:
        with _set_deadline(deadline):
            return function(*args, **kwargs)

    return run_with_deadline


def get_request_deadline() -> float | None:
    """Return the current request's deadline on the monotonic clock, or None outside a request."""
    return _request_deadline.get()


def compute_deadline(min_wait_seconds: float) -> float:
    """Return the monotonic time at which a wait that starts now must end."""
    now = time.monotonic()
    deadline = get_request_deadline()
    return now + TRANSACTION_TIMEOUT_SECONDS if deadline is None else max(deadline, now + min_wait_seconds)


def get_remaining_seconds(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0)


def try_lock_file(file: IO[Any], deadline: float) -> bool:
    """Lock `file` exclusively until it is closed. Return False if it is still locked at `deadline`."""
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_FILE_LOCK_POLL_SECONDS)
        else:
            return True


@contextmanager
def _set_deadline(deadline: float) -> Iterator[None]:
    enclosing_deadline = get_request_deadline()
    with _request_deadline.set(deadline if enclosing_deadline is None else min(deadline, enclosing_deadline)):
        yield
