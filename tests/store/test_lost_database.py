"""A database that is deleted, damaged, replaced or looked for in the wrong directory."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from ivrasv.cli.context import open_admin_services
from ivrasv.errors import ConfigError, InputError, StoreUnavailableError
from ivrasv.store.backup import create_backup
from ivrasv.store.carry_over import RolledBackCounts
from ivrasv.store.restore import restore_backup
from ivrasv.store.settings import StoreSettings
from tests.support.backups import load_audio_by_account
from tests.support.databases import make_admin_services


def overwrite_bytes(path, offset, size):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * size)


def execute_sql(path, sql):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(sql)


LOSSES = {
    "deleted": Path.unlink,
    "zero-bytes": lambda path: path.write_bytes(b""),
    "no-rows": lambda path: execute_sql(path, "DELETE FROM accounts; DELETE FROM keys"),
}
DAMAGES = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:20_000]),
    "bad-header": lambda path: overwrite_bytes(path, 0, 100),
    "bad-page": lambda path: overwrite_bytes(path, 10 * 4096, 4096),
    "dropped-table": lambda path: execute_sql(path, "DROP TABLE tokens"),
}


@pytest.fixture
def closed_store_backup(open_store, enrol_stub_account, offsite_directory):
    """The backup of a closed SQLite store, in which "ana" was erased after the backup."""
    store = open_store()
    for account_id in ("ana", "ben"):
        enrol_stub_account(store, account_id)
    create_backup(store, offsite_directory / "backup", "me")
    make_admin_services(store).accounts.erase_account("ana", actor="me")
    store.close()
    return offsite_directory / "backup"


@pytest.mark.parametrize("loss", LOSSES)
def test_lost_database_is_not_recreated(closed_store_backup, open_store, tmp_path, loss):
    LOSSES[loss](tmp_path / "ivrasv.db")
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"shows that a store existed\. Run `ivrasv restore`"):
            open_store()


def test_master_key_alone_prevents_empty_store(closed_store_backup, open_store, tmp_path):
    for filename in ("ivrasv.db", "erasures.jsonl"):
        (tmp_path / filename).unlink()
    with pytest.raises(ConfigError, match=r"master\.key shows that a store existed"):
        open_store()


@pytest.mark.slow
def test_dropped_postgresql_database_is_not_recreated(open_store, postgresql):
    open_store(url=postgresql.create_database()).close()
    with pytest.raises(ConfigError, match="shows that a store existed"):
        open_store(url=postgresql.create_database())


@pytest.mark.parametrize(
    "lose_file",
    [Path.unlink, LOSSES["zero-bytes"], lambda path: Path(shutil.copy(path, f"{path}2")).replace(path)],
    ids=["deleted", "emptied", "replaced"],
)
def test_open_store_with_lost_file_is_unhealthy(open_store, tmp_path, lose_file):
    store = open_store()
    lose_file(tmp_path / "ivrasv.db")
    with pytest.raises(StoreUnavailableError, match=r"ivrasv\.db"):
        make_admin_services(store).accounts.add_account("1001", actor="me")
    assert "ivrasv.db" in store.health.get_error()


@pytest.mark.parametrize("damage", LOSSES | DAMAGES)
def test_restore_over_damaged_database_succeeds(closed_store_backup, open_store, tmp_path, damage):
    (LOSSES | DAMAGES)[damage](tmp_path / "ivrasv.db")
    if damage in DAMAGES:
        with pytest.raises(InputError, match="not empty"):
            restore_backup(closed_store_backup, tmp_path, StoreSettings(), actor="me")

    summary = restore_backup(closed_store_backup, tmp_path, StoreSettings(), actor="me", may_replace=True)

    assert list(load_audio_by_account(open_store())) == ["ben"]
    if damage in DAMAGES:
        assert Path(summary.replaced_store).stat().st_size


def test_restore_over_empty_store_beside_old_key_succeeds(closed_store_backup, open_store, tmp_path):
    (tmp_path / "ivrasv.db").unlink()
    open_store(master_key=tmp_path / "master.key", erasure_list=tmp_path / "other").close()
    restore_backup(closed_store_backup, tmp_path, StoreSettings(), actor="me", may_replace=True)
    assert list(load_audio_by_account(open_store())) == ["ben"]


def test_restore_of_wrong_backup_is_undone_by_kept_store(
    store, backup_path, enrol_stub_account, database_url
):
    enrol_stub_account(store, "cy")
    target = (store.data_directory, StoreSettings(url=database_url))

    summary = restore_backup(backup_path, *target, actor="me", may_replace=True)
    assert summary.rolled_back == RolledBackCounts(accounts=1, enrolments=1, calls=0)
    restore_backup(Path(summary.replaced_store), *target, actor="me", may_replace=True)

    assert list(load_audio_by_account(store)) == ["ana", "ben", "cy"]
    assert len(list(store.data_directory.glob("before-restore-*"))) == 2
    make_admin_services(store).accounts.erase_account("cy", actor="me")
    assert list(store.data_directory.glob("before-restore-*")) == []


def test_command_creates_store_only_at_explicit_path(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="contains no store"), open_admin_services(None, None, create=True):
        pass
    assert list(tmp_path.iterdir()) == []

    with open_admin_services(None, Path("data"), create=True):
        assert capsys.readouterr().err == f"Created a new store in {tmp_path / 'data'}.\n"
