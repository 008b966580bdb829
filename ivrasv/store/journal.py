"""Mirrors the database's audit entries and tracked changes to this host's journal."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from sqlalchemy import func, select

from ivrasv.common.files import atomic_write
from ivrasv.errors import ConfigError
from ivrasv.store import schema
from ivrasv.store.database import MIN_WAIT_SECONDS, Database
from ivrasv.store.deadline import compute_deadline, try_lock_file
from ivrasv.store.errors import ConflictError
from ivrasv.store.health import MIN_FREE_BYTES, get_free_bytes
from ivrasv.store.journal_file import (
    HEADER_BYTES,
    Header,
    History,
    encode_history,
    load_history,
    parse_header,
    parse_journal,
)
from ivrasv.store.keys import Keyring


class JournalError(ConflictError):
    """The journal can't be written."""

    def __init__(self, path: Path, reason: str | None) -> None:
        super().__init__(f"{path}: the journal can't be written: {reason}.")


class Journal:
    """The journal at `path`. Entries reach it only after they commit, and before they are acknowledged."""

    def __init__(self, path: Path, database: Database, keys: Keyring, clock: Callable[[], float]) -> None:
        self.path = path
        self._database = database
        self._keys = keys
        self._clock = clock

    def sync(self, *, heartbeat: bool = False) -> None:
        """Append the entries that the file lacks, including those of other hosts. A lost file is recreated.

        `heartbeat` records that the file is complete at this time, even if nothing has changed.
        """
        with self._open_locked() as file:
            header = parse_header(file.readline(HEADER_BYTES), self._keys.store_id)
            heartbeat_time = self._clock() if heartbeat else header.at if header else 0
            new_history = self._load_appendable_history(header, file) if header else None
            if header is None or new_history is None:
                with self._database.read_transaction() as connection:
                    database_history = load_history(connection)
                self._rewrite_file(file, database_history, heartbeat_time, is_live=True)
            elif new_history.entries or heartbeat or not header.is_original(os.fstat(file.fileno())):
                file.seek(header.size)
                file.write(encode_history(new_history, self._keys))
                self._write_header(file, header.model_copy(update={"at": heartbeat_time}), new_history)
                os.fsync(file.fileno())

    def merge_history(self, history: History) -> None:
        """Add `history`, which a restore is about to write to an empty database."""
        with self._open_locked() as file:
            self._rewrite_file(file, history, heartbeat_time=0, is_live=False)

    def check_writable(self) -> None:
        """Raise JournalError unless an entry could be appended now."""
        with self._open_locked():
            if get_free_bytes(self.path.parent) < MIN_FREE_BYTES:
                raise JournalError(self.path, "the disk is full")

    def check_database_is_current(self) -> None:
        """Raise ConfigError if the database was rolled back without a restore, which undoes revocations."""
        try:
            with self.path.open("rb") as file:
                header = parse_header(file.readline(HEADER_BYTES), self._keys.store_id)
        except OSError:
            return
        with self._database.read_transaction() as connection:
            last_id = connection.scalar(select(func.max(schema.audit.c.id))) or 0
        if header and header.last_id > last_id:
            raise ConfigError(
                f"{self._database.name} is older than its journal, {self.path}, so it lacks erasures or "
                "revocations. Run `ivrasv restore FILE --replace`, with a backup or with that ivrasv.db."
            )

    def _load_appendable_history(self, header: Header, file: BinaryIO) -> History | None:
        """Return the entries after the header's last one, or None if the file must be rewritten instead."""
        if header.size != os.fstat(file.fileno()).st_size:
            return None
        audit = schema.audit
        with self._database.read_transaction() as connection:
            last_at = connection.scalar(select(audit.c.at).where(audit.c.id == header.last_id)) or 0
            history = load_history(connection, header.last_id)
        is_restored = any(entry.action == "restore" for entry in history.entries.values())
        # Earlier lines contain the voiceprint of a watchlist entry that has now been removed.
        has_removed_voice = any(
            json.loads(change.target)[:2] == ["row", "watchlist"] and json.loads(change.value) is None
            for change in history.changes.values()
        )
        return None if last_at != header.last_at or is_restored or has_removed_voice else history

    def _rewrite_file(
        self, file: BinaryIO, history: History, heartbeat_time: float, *, is_live: bool
    ) -> None:
        """Replace the file with the union of its content and `history`, without superseded changes."""
        file.seek(0)
        content = parse_journal(file.read(), self._keys)
        if is_live:
            content.history.discard_uncommitted_erasures(history)
        merged_history = History()
        merged_history.merge(history)
        merged_history.merge(content.history)
        with atomic_write(self.path.resolve()) as temporary_path, temporary_path.open("r+b") as new_file:
            new_file.seek(HEADER_BYTES)
            new_file.write(b"".join(content.foreign_lines) + encode_history(merged_history, self._keys))
            self._write_header(new_file, Header(store=self._keys.store_id, at=heartbeat_time), history)

    def _write_header(self, file: BinaryIO, header: Header, new_history: History) -> None:
        """Write `header`, updated for `new_history`, which ends at the file's current position."""
        fields = {
            "size": file.tell(),
            "inode": os.fstat(file.fileno()).st_ino,
            "written_at": time.time(),
            "shared": self._database.sqlite_path is None,
        }
        if new_history.entries:
            last_entry = max(new_history.entries.values())
            fields |= {"last_id": last_entry.id, "last_at": last_entry.at}
        file.seek(0)
        file.write(header.model_copy(update=fields).encode_line())
        file.flush()

    @contextmanager
    def _open_locked(self) -> Iterator[BinaryIO]:
        deadline = compute_deadline(MIN_WAIT_SECONDS)
        try:
            while True:
                with os.fdopen(os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                    if not try_lock_file(file, deadline):
                        raise JournalError(self.path, "another process has locked it")
                    # The previous holder of the lock may have replaced the file.
                    if os.path.samestat(os.fstat(file.fileno()), self.path.stat()):
                        yield file
                        return
        except OSError as error:
            raise JournalError(self.path, error.strerror) from None
