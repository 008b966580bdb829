"""Reads the journals that a restore replays, and decides whether they are current."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from ivrasv.common.limits import SECONDS_PER_HOUR
from ivrasv.errors import InputError
from ivrasv.store.journal_file import History, JournalContent, read_journal
from ivrasv.store.keys import Keyring

MAX_COPY_AGE_SECONDS = SECONDS_PER_HOUR


@dataclass(frozen=True, slots=True)
class JournalSource:
    path: Path
    content: JournalContent
    is_host_file: bool

    @property
    def complete_at(self) -> float:
        """The latest time at which the journal is known to have had every entry."""
        history = self.content.history
        entry_times = [entry.at for entry in history.entries.values()]
        erasure_times = [line.at for line in history.unconfirmed_erasures]
        return max([self.content.header.at if self.content.header else 0, *entry_times, *erasure_times])


def read_sources(
    paths: Sequence[Path] | None, host_path: Path, keys: Keyring, *, has_database: bool
) -> list[JournalSource]:
    """Return the journals at `paths` and this host's own, at `host_path`. An empty `paths` selects none."""
    if paths is None and not has_database:
        if not host_path.exists():
            raise InputError(
                f"{host_path}: the journal is missing, so erasures and revocations would be undone. "
                "Specify a copy of it.",
                parameter="erasures",
            )
        paths = [host_path]
    sources = [JournalSource(path, read_journal(path, keys), path == host_path) for path in paths or ()]
    if paths is None or (paths and host_path not in paths):
        # The host's journal only supplements the database or the given files.
        with suppress(InputError):
            sources.append(JournalSource(host_path, read_journal(host_path, keys), is_host_file=True))
    return sources


def check_sources_are_current(sources: Sequence[JournalSource], backup_history: History, now: float) -> None:
    """Raise InputError if every one of `sources` may lack entries that were made after the backup."""
    reasons = [(source, _find_staleness(source, backup_history, now)) for source in sources]
    if reasons and all(reason for _, reason in reasons):
        source, reason = max(reasons, key=lambda pair: pair[0].complete_at)
        extent = f"is complete up to {format_time(source.complete_at)}" if source.complete_at else "is empty"
        raise InputError(
            f"{source.path} {extent}, and {reason}. Any later erasure, revocation or suspension would be "
            "undone. Specify a newer copy or, if there is none, accept this one.",
            parameter="accept_stale",
        )


def format_time(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC"


def _find_staleness(source: JournalSource, backup_history: History, now: float) -> str | None:
    """Return the reason why `source` may be stale, or None if it is current."""
    content = source.content
    assert content.header is not None
    if content.is_truncated:
        return "is shorter than its header states"
    if content.header.size and content.header.last_id < max(backup_history.entries, default=0):
        return "is older than the backup"
    # Release 0.1's header has no size, and can't tell the original from a copy.
    if (content.is_original and not content.header.shared) or (
        source.is_host_file and not content.header.size
    ):
        return None
    if not content.is_original and not _extends_past_backups(source, backup_history):
        return "was copied no later than a backup was made"
    if now - source.complete_at > MAX_COPY_AGE_SECONDS:
        return "that is more than an hour ago"
    return None


def _extends_past_backups(source: JournalSource, backup_history: History) -> bool:
    entries = source.content.history.entries
    if entries and max(entries) not in backup_history.entries and entries[max(entries)].action != "backup":
        return True
    known_entries = [*backup_history.entries.values(), *entries.values()]
    return source.complete_at > max((entry.at for entry in known_entries), default=0)
