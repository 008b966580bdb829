"""Enrolment audio and its consent record. An account has one row for each of up to two enrolment calls."""

from dataclasses import asdict, dataclass
from enum import StrEnum

from sqlalchemy import select

from ivrasv.store import call_features, changes
from ivrasv.store.accounts import Account
from ivrasv.store.schema import enrolments
from ivrasv.store.store import Transaction


class Mode(StrEnum):
    FIRST = "first"
    REPLACE = "replace"
    SECOND_CALL = "second-call"


@dataclass(frozen=True, slots=True)
class Consent:
    call_id: str
    consented_at: float
    wording: str
    """The text to which the person consented."""
    vouched_by: str
    """The actor who authorised the enrolment."""


def save_enrolment(tx: Transaction, account: Account, mode: Mode, consent: Consent, audio: bytes) -> None:
    """Store an enrolment call. SECOND_CALL replaces only the second call, and other modes replace both."""
    part = 2 if mode is Mode.SECOND_CALL else 1
    delete_enrolments(tx, account, first_part=part)
    row = {
        "subject": account.subject,
        "part": part,
        "enrolled_at": tx.now,
        "sealed": account.key.seal(audio, "takes"),
        **asdict(consent),
    }
    tx.connection.execute(enrolments.insert(), row)
    if part == 1:
        changes.track_enrolment(tx, account.subject)


def load_enrolment_audio(tx: Transaction, account: Account) -> list[bytes]:
    """Return one blob for each enrolment call, in order, for `audio_blob.decode_utterances`."""
    query = select(enrolments.c.sealed).where(enrolments.c.subject == account.subject)
    sealed_blobs = tx.connection.scalars(query.order_by(enrolments.c.part))
    return [account.key.open(sealed_blob, "takes") for sealed_blob in sealed_blobs]


def list_consents(tx: Transaction, account: Account) -> list[Consent]:
    """Return the consent record of each enrolment call, in order."""
    query = (
        select(*enrolments.c["call_id", "consented_at", "wording", "vouched_by"])
        .where(enrolments.c.subject == account.subject)
        .order_by(enrolments.c.part)
    )
    return [Consent(*row) for row in tx.connection.execute(query)]


def delete_enrolments(tx: Transaction, account: Account, first_part: int = 1) -> None:
    """Delete enrolment calls. The features of recent calls are retained only under the first's consent."""
    if first_part == 1:
        call_features.delete_features(tx, account)
    owner_filter = enrolments.c.subject == account.subject
    tx.connection.execute(enrolments.delete().where(owner_filter, enrolments.c.part >= first_part))
