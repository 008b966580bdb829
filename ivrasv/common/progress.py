"""Progress reporting for long-running jobs, independent of the user interface."""

from collections.abc import Iterable, Sequence
from typing import Protocol


class ProgressTracker(Protocol):
    """A callable that yields `items` and reports progress under the label `description`."""

    def __call__[Item](self, items: Sequence[Item], description: str) -> Iterable[Item]: ...


def no_progress[Item](items: Sequence[Item], description: str) -> Iterable[Item]:
    """Return `items` without reporting progress."""
    return items
