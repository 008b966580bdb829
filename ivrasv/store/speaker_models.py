"""Speaker models. Generation 0 is built from the enrolment audio, and each adaptation adds a generation."""

import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from cryptography.exceptions import InvalidTag
from sqlalchemy import ColumnElement, bindparam, select

from ivrasv.store import accounts, changes, schema
from ivrasv.store.accounts import Account
from ivrasv.store.prepared import CompiledStatement
from ivrasv.store.schema import models
from ivrasv.store.store import Transaction

MAX_ADAPTED_MODELS = 5

type ModelSource = Literal["redis", "sql"]

_SELECT_MODEL = CompiledStatement(select(models.c.sealed).where(models.c.id == bindparam("id")))
_SELECT_MODEL_VERSIONS = CompiledStatement(
    select(*models.c["id", "generation", "verifier_version", "created_at", "call_id", "confirmed_by"])
    .where(models.c.subject == bindparam("subject"))
    .order_by(models.c.generation)
)
_INSERT_MODEL = CompiledStatement(models.insert())


@dataclass(frozen=True, slots=True)
class StoredModel:
    id: str
    verifier_version: str
    blob: bytes = field(repr=False)
    source: ModelSource


@dataclass(frozen=True, slots=True)
class ModelVersion:
    id: str
    generation: int
    verifier_version: str
    created_at: float
    call_id: str | None
    """The call from which this generation was learned, if the operator `confirmed_by` confirmed one."""
    confirmed_by: str | None


def load_model(tx: Transaction, account: Account, model_id: str) -> StoredModel:
    """Return a model from the cache or, if the cache has no valid entry, from the database."""
    if cached_model := tx.cache.get_model(account.subject, model_id):
        with suppress(InvalidTag):
            return open_model(account, model_id, cached_model, "redis")
    [sealed_model] = _SELECT_MODEL.fetch_column(tx.connection, id=model_id)
    tx.on_commit.append(lambda: tx.cache.put_model(account.subject, model_id, sealed_model))
    return open_model(account, model_id, sealed_model, "sql")


def list_model_versions(tx: Transaction, account: Account) -> list[ModelVersion]:
    """Return the account's models, oldest first. The last one is in use."""
    rows = _SELECT_MODEL_VERSIONS.fetch_all(tx.connection, subject=account.subject)
    return [ModelVersion(*row) for row in rows]


def has_model(tx: Transaction, account: Account, model_id: str) -> bool:
    """Return whether `model_id` is one of the account's stored generations."""
    return model_id == account.model_id or any(
        model_id == version.id for version in list_model_versions(tx, account)
    )


def find_stale_subjects(tx: Transaction, vocabulary: str, verifier_version: str, limit: int) -> list[str]:
    """Return subjects enrolled with `vocabulary` whose models were not built by `verifier_version`."""
    # Two range conditions can use the index, whereas `!=` would scan every row.
    is_stale = (models.c.verifier_version < verifier_version) | (models.c.verifier_version > verifier_version)
    owner_vocabulary = (
        select(schema.accounts.c.vocabulary)
        .where(schema.accounts.c.subject == models.c.subject)
        .scalar_subquery()
    )
    query = select(models.c.subject).where(is_stale, models.c.generation == 0, owner_vocabulary == vocabulary)
    return list(tx.connection.scalars(query.limit(limit)))


def replace_models(tx: Transaction, account: Account, verifier_version: str, blob: bytes) -> str:
    """Replace all of the account's models with `blob` as generation 0, and return the new model's id."""
    delete_models(tx, account)
    return _insert_model(tx, account, 0, verifier_version, blob)


def add_adapted_model(
    tx: Transaction,
    account: Account,
    verifier_version: str,
    blob: bytes,
    *,
    call_id: str | None = None,
    confirmed_by: str | None = None,
) -> str:
    """Add the next generation, and return its id.

    Generation 0 is kept, and the last MAX_ADAPTED_MODELS of each kind: automatic, and from a confirmed call.
    """
    versions = list_model_versions(tx, account)
    same_kind_ids = [version.id for version in versions[1:] if bool(version.call_id) == bool(call_id)]
    delete_models(tx, account, models.c.id.in_(same_kind_ids[: 1 - MAX_ADAPTED_MODELS]))
    generation = versions[-1].generation + 1
    return _insert_model(tx, account, generation, verifier_version, blob, call_id, confirmed_by)


def roll_back_adaptations(tx: Transaction, account: Account, since: float) -> int:
    """Delete the adapted models that were created at or after `since`, and return their count."""
    changes.track_rollback(tx, account.subject, since)
    for previous_version, version in pairwise(list_model_versions(tx, account)):
        if version.created_at >= since:
            accounts.update_account(tx, account, model_id=previous_version.id)
            # Each generation is adapted from the previous one, so all later generations are deleted too.
            return delete_models(tx, account, models.c.generation >= version.generation)
    return 0


def delete_models(tx: Transaction, account: Account, *conditions: ColumnElement[bool]) -> int:
    """Delete the account's models that satisfy `conditions`, also from the cache, and return their count."""
    deletion = models.delete().where(models.c.subject == account.subject, *conditions)
    model_ids = list(tx.connection.scalars(deletion.returning(models.c.id)))
    tx.on_commit.append(lambda: tx.cache.delete_models(account.subject, model_ids))
    return len(model_ids)


def _insert_model(
    tx: Transaction,
    account: Account,
    generation: int,
    verifier_version: str,
    blob: bytes,
    call_id: str | None = None,
    confirmed_by: str | None = None,
) -> str:
    model_id = uuid.uuid4().hex
    sealed_model = account.key.seal(verifier_version.encode() + b"\n" + blob, f"model {model_id}")
    _INSERT_MODEL.execute(
        tx.connection,
        id=model_id,
        subject=account.subject,
        generation=generation,
        created_at=tx.now,
        verifier_version=verifier_version,
        sealed=sealed_model,
        call_id=call_id,
        confirmed_by=confirmed_by,
    )
    accounts.update_account(tx, account, model_id=model_id)
    tx.on_commit.append(lambda: tx.cache.put_model(account.subject, model_id, sealed_model))
    return model_id


def open_model(account: Account, model_id: str, sealed_model: bytes, source: ModelSource) -> StoredModel:
    verifier_version, _, blob = account.key.open(sealed_model, f"model {model_id}").partition(b"\n")
    return StoredModel(model_id, verifier_version.decode(), blob, source)
