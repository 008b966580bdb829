"""Deletes the voiceprints and audio that release 0.1 stored for people who had not consented.

It runs on a store of revision 0001, before the migration's backup is written, so that the backup has none.
"""

import json

from sqlalchemy import Connection, and_, func, or_, select

from ivrasv.store.keys import Keyring
from ivrasv.store.schema import call_audio, calls, enrolments, opt_outs

REVISION = "0001"

_BATCH_SIZE = 500


def purge_unconsented_voices(connection: Connection, keys: Keyring) -> None:
    """Anonymise the calls of people who opted out, and remove the voice from other calls without consent."""
    consented_at = select(func.min(enrolments.c.consented_at)).where(enrolments.c.subject == calls.c.subject)
    consented_at_column = consented_at.scalar_subquery()
    # A call that was scored against a model had consent, even if a later enrolment has replaced that record.
    has_consent = and_(
        consented_at_column.is_not(None),
        or_(calls.c.purpose != "enrol", calls.c.result == "enrolled"),
        or_(
            calls.c.model_id.is_not(None),
            consented_at_column <= calls.c.started_at,
            consented_at_column <= calls.c.ended_at,
        ),
    )
    connection.execute(
        call_audio.delete().where(call_audio.c.call_id.in_(select(calls.c.id).where(~has_consent)))
    )
    has_opted_out = calls.c.subject.in_(select(opt_outs.c.subject))
    connection.execute(
        calls.update().where(has_opted_out), dict.fromkeys(("subject", "key_id", "sealed", "model_id"))
    )

    query = select(*calls.c["id", "key_id", "sealed"]).where(calls.c.sealed.is_not(None), ~has_consent)
    last_id = ""
    while rows := connection.execute(
        query.where(calls.c.id > last_id).order_by(calls.c.id).limit(_BATCH_SIZE)
    ).all():
        for call_id, key_id, sealed in rows:
            key = keys.get_key(connection, key_id)
            details = json.loads(key.open(sealed, f"call {call_id}"))
            if details.get("prints"):
                resealed = key.seal(json.dumps(details | {"prints": []}).encode(), f"call {call_id}")
                connection.execute(calls.update().where(calls.c.id == call_id), {"sealed": resealed})
        last_id = rows[-1].id
