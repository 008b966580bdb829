"""The progress bar of long-running commands."""

from collections.abc import Iterable, Sequence


def track[Item](items: Sequence[Item], description: str) -> Iterable[Item]:
    """Yield `items`, and show a progress bar if standard error is a terminal."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    return progress.track(items, description, console=console, disable=not console.is_terminal)
