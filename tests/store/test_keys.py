import shutil

import pytest
from cryptography.exceptions import InvalidTag
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import select

from ivrasv.errors import ConfigError
from ivrasv.store import accounts, enrolments, key_backup, schema
from ivrasv.store.database import Database
from ivrasv.store.keys import AeadKey
from tests.support.backups import rotate_saved_key
from tests.support.databases import read_store_files


def load_audio(store, account_id):
    with store.read_transaction() as tx:
        return enrolments.load_enrolment_audio(tx, accounts.find_account(tx, account_id))


@given(st.binary(), st.data())
def test_sealed_blob_with_any_change_fails_to_open(plaintext, data):
    key = AeadKey(bytes(32))
    sealed = bytearray(key.seal(plaintext, "purpose"))
    assert key.open(bytes(sealed), "purpose") == plaintext
    with pytest.raises(InvalidTag):
        key.open(bytes(sealed), "other purpose")
    offsets = st.integers(0, len(sealed) - 1)
    with pytest.raises(InvalidTag):
        key.open(bytes(sealed[: data.draw(offsets)]), "purpose")
    sealed[data.draw(offsets)] ^= 1
    with pytest.raises(InvalidTag):
        key.open(bytes(sealed), "purpose")


def test_store_files_contain_no_plaintext(open_store, enrol_stub_account, tmp_path):
    enrol_stub_account(open_store(), "+442079460123", b"a distinctive voice")
    assert b"442079460123" not in read_store_files(tmp_path)
    assert b"distinctive" not in read_store_files(tmp_path)


def test_account_key_does_not_open_data_of_other_account(store, enrol_stub_account):
    ana = enrol_stub_account(store, "ana")
    ben = enrol_stub_account(store, "ben")
    with pytest.raises(InvalidTag):
        ben.key.open(ana.key.seal(b"voice", "takes"), "takes")


@pytest.mark.parametrize(
    ("damage_key_file", "expected_message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_text("ab" * 32), "is not this store's master key"),
        (lambda path: path.write_bytes(b"\xff"), "is not a master key"),
        (lambda path: path.chmod(0o644), "chmod 600"),
    ],
)
def test_invalid_master_key_is_rejected_unmodified(open_store, tmp_path, damage_key_file, expected_message):
    open_store().close()
    damage_key_file(tmp_path / "master.key")
    original_files = {path: path.read_bytes() for path in tmp_path.glob("master*")}
    with pytest.raises(ConfigError, match=expected_message):
        open_store()
    assert {path: path.read_bytes() for path in tmp_path.glob("master*")} == original_files


def test_group_readable_key_is_accepted_only_as_systemd_credential(open_store, tmp_path, monkeypatch):
    store_id = open_store().keys.store_id
    (tmp_path / "master.key").chmod(0o440)
    with pytest.raises(ConfigError, match="chmod 600"):
        open_store()
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    assert open_store().keys.store_id == store_id


def test_rotation_beside_open_store_invalidates_only_old_key(
    open_store, database_url, enrol_stub_account, tmp_path
):
    daemon_store = open_store(url=database_url)
    enrol_stub_account(daemon_store, "before")
    old_key_text = (tmp_path / "master.key").read_text()

    rotate_saved_key(open_store(url=database_url))

    enrol_stub_account(daemon_store, "after")
    for store in (daemon_store, open_store(url=database_url)):
        assert load_audio(store, "before") == load_audio(store, "after") == [b"voice"]
    (tmp_path / "master.key").write_text(old_key_text)
    with pytest.raises(ConfigError, match="not this store's"):
        open_store(url=database_url)


def test_host_with_old_key_after_rotation_is_unhealthy(open_store, database_url, tmp_path):
    local_store = open_store(url=database_url)
    key_copy_path = shutil.copy(local_store.key_path, tmp_path / "copy")
    remote_store = open_store(url=database_url, master_key=key_copy_path)
    rotate_saved_key(local_store)
    assert local_store.health.get_error() is None
    assert "not this store's master key" in remote_store.health.get_error()


def test_rotation_removes_old_wrapped_keys_from_disk(open_store, enrol_stub_account, tmp_path):
    store = open_store()
    enrol_stub_account(store, "1001")
    with store.read_transaction() as tx:
        old_wrapped_keys = list(tx.connection.scalars(select(schema.keys.c.wrapped)))
    rotate_saved_key(store)
    assert not any(wrapped_key in read_store_files(tmp_path) for wrapped_key in old_wrapped_keys)


@pytest.mark.parametrize("is_committed", [False, True])
def test_interrupted_rotation_keeps_store_readable(
    open_store, enrol_stub_account, tmp_path, offsite_directory, is_committed
):
    store = open_store()
    enrol_stub_account(store, "1001")
    with store.write_transaction() as tx:
        tx.keys.begin_rotation(tx.connection)
        if not is_committed:
            tx.connection.rollback()
    assert load_audio(open_store(), "1001") == [b"voice"]

    key_backup.save_key_backup(open_store(), offsite_directory / "key", "me")
    rotate_saved_key(open_store())

    assert [path.name for path in tmp_path.glob("*master*")] == ["master.key"]
    assert load_audio(open_store(), "1001") == [b"voice"]


def test_read_transaction_across_rotation_still_decrypts(
    open_store, database_url, enrol_stub_account, monkeypatch
):
    # The open read transaction would block the checkpoint until its attempts are exhausted.
    monkeypatch.setattr(Database, "purge_deleted_data", lambda _database: None)
    daemon_store = open_store(url=database_url)
    enrol_stub_account(daemon_store, "before")
    with daemon_store.read_transaction() as tx:
        assert accounts.find_account(tx, "404") is None
        rotate_saved_key(open_store(url=database_url))
        enrol_stub_account(daemon_store, "after")
        assert accounts.find_account(tx, "before").id == "before"
