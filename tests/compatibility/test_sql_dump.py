"""Every sealed column of a 0.1 store decrypts to its known plaintext."""

import sqlite3
from contextlib import closing
from pathlib import Path

from ivrasv.store import accounts, audio_blob, fingerprints, speaker_models, watchlist
from tests.support.databases import make_admin_services


def test_released_sql_dump_decrypts_to_known_plaintexts(open_store, tmp_path):
    with closing(sqlite3.connect(tmp_path / "ivrasv.db")) as connection:
        connection.executescript(Path(__file__).with_name("store-0.1.sql").read_text())
    (tmp_path / "master.key").touch(0o600)
    (tmp_path / "master.key").write_text("00" * 32)
    store = open_store()
    admin = make_admin_services(store)

    export = admin.accounts.export_personal_data("+007", actor="me")
    assert [recording.text for recording in export.recordings] == [("4", "0")] * 2
    assert [(call.caller, call.answers[0].reason) for call in export.calls] == [("5550100", "wrong-voice")]
    assert admin.tokens.authenticate_token("example").role == "read"
    with store.read_transaction() as tx:
        account = accounts.find_account(tx, "+007")
        [entry] = watchlist.list_entries(tx)
        assert accounts.get_recent_passwords(account) == [tuple("40719")]
        assert speaker_models.load_model(tx, account, account.model_id).blob == b"model"
        assert fingerprints.load_fingerprints(tx, account) == [b"fingerprint"]
        assert accounts.has_opted_out(tx, "1002")
        assert watchlist.load_voiceprints(tx, "p1") == {entry.id: b"\xffprint"}
        utterances = audio_blob.decode_utterances(watchlist.load_entry_audio(tx, entry.id))
        assert utterances[0].samples.tolist() == [0, 0.25, -0.5]
