"""Sliding-window rate limits on the number of distinct targets that a source attempts without success.

A source is a caller ID, a peer or a sign-in address. A target is an account's subject, or a random string
that stands for one attempt at a code or password.
"""

from collections.abc import Sequence

from sqlalchemy import bindparam, select

from ivrasv.common.limits import SECONDS_PER_HOUR
from ivrasv.store.database import acquire_advisory_lock
from ivrasv.store.prepared import CompiledStatement
from ivrasv.store.schema import probes
from ivrasv.store.store import Transaction

WINDOW_SECONDS = SECONDS_PER_HOUR

_SOURCE_FILTER = probes.c.source == bindparam("source")
_SELECT_RECENT_TARGETS = CompiledStatement(
    select(probes.c.target).where(_SOURCE_FILTER, probes.c.at > bindparam("since"))
)
_INSERT_ATTEMPT = CompiledStatement(probes.insert())
_DELETE_ATTEMPT = CompiledStatement(
    probes.delete().where(_SOURCE_FILTER, probes.c.target == bindparam("target"))
)


def try_record_attempts(tx: Transaction, source: str, targets: Sequence[str], limit: int) -> bool:
    """Record an attempt at each target and return True, unless `source` would exceed `limit` targets."""
    source_digest = tx.keys.digest("source", source)
    acquire_advisory_lock(tx.connection, source_digest)
    recent_targets = _SELECT_RECENT_TARGETS.fetch_column(
        tx.connection, source=source_digest, since=tx.now - WINDOW_SECONDS
    )
    if len({*recent_targets, *targets}) > limit:
        return False
    delete_attempts(tx, source, targets)
    for target in targets:
        _INSERT_ATTEMPT.execute(tx.connection, source=source_digest, target=target, at=tx.now)
    return True


def delete_attempts(tx: Transaction, source: str, targets: Sequence[str]) -> None:
    source_digest = tx.keys.digest("source", source)
    for target in targets:
        _DELETE_ATTEMPT.execute(tx.connection, source=source_digest, target=target)


def purge_attempts(tx: Transaction) -> None:
    tx.connection.execute(probes.delete().where(probes.c.at <= tx.now - WINDOW_SECONDS))
