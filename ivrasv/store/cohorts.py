"""Cohort membership. A vocabulary's cohort is its enrolled accounts with the lowest subjects.

Subjects are keyed hashes, so the cohort is a uniform sample that nobody can choose to join. It needs no
membership table, it is read from an index, and it changes less often as the number of accounts grows.
Every change increments the cohort's version.
"""

from typing import NamedTuple

from sqlalchemy import Select, bindparam, func, select

from ivrasv.store.database import acquire_advisory_lock
from ivrasv.store.prepared import CompiledStatement
from ivrasv.store.schema import accounts, cohorts, models
from ivrasv.store.store import Transaction

_LOCK_NAME = "cohorts"
_SELECT_VERSION = CompiledStatement(
    select(cohorts.c.version).where(cohorts.c.vocabulary == bindparam("vocabulary"))
)


class CohortState(NamedTuple):
    size: int
    version: int


def get_cohort_version(tx: Transaction, vocabulary: str) -> int:
    return _SELECT_VERSION.fetch_scalar(tx.connection, vocabulary=vocabulary) or 0


def get_cohort_members(tx: Transaction, vocabulary: str) -> dict[str, str]:
    """Map each member's subject to the id of its generation-0 model, which adaptation does not change."""
    members = _select_lowest_subjects(vocabulary, _get_cohort_size(tx, vocabulary)).subquery()
    query = (
        select(members.c.subject, models.c.id)
        .join(models, models.c.subject == members.c.subject)
        .where(models.c.generation == 0)
        .order_by(members.c.subject)
    )
    return {row.subject: row.id for row in tx.connection.execute(query)}


def list_vocabularies_in_use(tx: Transaction) -> list[str]:
    """Return the vocabularies with which at least one account is enrolled."""
    is_in_use = select(accounts.c.subject).where(accounts.c.vocabulary == cohorts.c.vocabulary).exists()
    return list(tx.connection.scalars(select(cohorts.c.vocabulary).where(is_in_use)))


def set_cohort_size(tx: Transaction, vocabulary: str, size: int) -> None:
    """Set the maximum number of members, and create the cohort if it does not exist."""
    acquire_advisory_lock(tx.connection, _LOCK_NAME)
    previous_size = _get_cohort_size(tx, vocabulary)
    if not previous_size:
        tx.connection.execute(cohorts.insert(), {"vocabulary": vocabulary, "size": size, "version": 0})
    elif previous_size != size:
        _bump_version(tx, vocabulary, size)


def bump_version_if_affected(tx: Transaction, vocabulary: str, subject: str) -> None:
    """Increment the version if the enrolment or erasure of `subject` changes the cohort."""
    acquire_advisory_lock(tx.connection, _LOCK_NAME)
    size = _get_cohort_size(tx, vocabulary)
    lower_subjects = _select_lowest_subjects(vocabulary, size).where(accounts.c.subject < subject).subquery()
    if tx.connection.execute(select(func.count()).select_from(lower_subjects)).scalar_one() < size:
        _bump_version(tx, vocabulary, size)


def get_cohort_states(tx: Transaction) -> dict[str, CohortState]:
    """Map each vocabulary to the size and version of its cohort."""
    rows = tx.connection.execute(select(cohorts))
    return {row.vocabulary: CohortState(row.size, row.version) for row in rows}


def advance_versions_past(tx: Transaction, replaced_states: dict[str, CohortState]) -> None:
    """Make each version greater than in the store that this one replaces, so that its daemons reload."""
    for vocabulary, replaced_state in replaced_states.items():
        set_cohort_size(tx, vocabulary, replaced_state.size)
        version = max(replaced_state.version, get_cohort_version(tx, vocabulary)) + 1
        tx.connection.execute(
            cohorts.update().where(cohorts.c.vocabulary == vocabulary), {"version": version}
        )


def _bump_version(tx: Transaction, vocabulary: str, size: int) -> None:
    update = cohorts.update().where(cohorts.c.vocabulary == vocabulary)
    tx.connection.execute(update.values(size=size, version=cohorts.c.version + 1))


def _get_cohort_size(tx: Transaction, vocabulary: str) -> int:
    return tx.connection.scalar(select(cohorts.c.size).where(cohorts.c.vocabulary == vocabulary)) or 0


def _select_lowest_subjects(vocabulary: str, size: int) -> Select[str]:
    enrolled_subjects = select(accounts.c.subject).where(accounts.c.vocabulary == vocabulary)
    return enrolled_subjects.order_by(accounts.c.subject).limit(size)
