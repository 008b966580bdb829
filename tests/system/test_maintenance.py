"""Backup, restore and a full disk, with a running daemon."""

import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing, suppress

import pytest

from ivrasv.store.backup import create_backup
from ivrasv.store.restore import restore_backup
from ivrasv.store.settings import StoreSettings
from ivrasv.store.store import Store
from tests.support.call_harness import get_result_and_reason, run_daemon
from tests.support.cli import run_cli
from tests.support.daemon_process import http_get, scrape_metrics
from tests.support.waiting import wait_until


async def test_restore_on_new_host_keeps_speaker_and_later_opt_out(
    enrolled_data_directory, john_voice, database_url, tmp_path
):
    backup_path = tmp_path / "backup"
    key_path = tmp_path / "key"
    journal_path = tmp_path / "erasures"
    async with run_daemon(enrolled_data_directory) as harness:
        harness.service.accounts.add_account("1002", actor="me")
        assert "ivrasv save-key" in run_cli(
            "backup", backup_path, "--data", enrolled_data_directory, status=1
        )
        run_cli("save-key", key_path, "--data", enrolled_data_directory)
        harness.service.accounts.opt_out("1002", actor="me")
    shutil.copy(enrolled_data_directory / "erasures.jsonl", journal_path)
    shutil.rmtree(enrolled_data_directory)

    new_directory = tmp_path / "new"
    store_table = {"url": database_url} if database_url else {}
    output = run_cli(
        *(
            "restore",
            backup_path,
            "--data",
            new_directory,
            "--key",
            key_path,
            "--erasures",
            journal_path,
        ),
        env=os.environ | {"IVRASV_STORE": json.dumps(store_table)},
    )

    assert "Restored 1 accounts" in output
    async with run_daemon(new_directory, store=store_table) as harness:
        assert (await harness.place_call("1001", john_voice.render_text)).outcome.result == "accept"
        assert (await harness.place_call("1002", john_voice.render_text)).outcome.reason == "opted-out"


async def test_call_during_backup_and_restore_is_accepted(
    enrolled_data_directory, john_voice, database_url, tmp_path
):
    def restore_after_first_password(transcript, _):
        if transcript.texts and not backup_path.exists():
            create_backup(harness.service.store, backup_path, "me")
            harness.service.accounts.add_account("newer", actor="me")
            restore_backup(backup_path, enrolled_data_directory, store_settings, actor="me", may_replace=True)
        return False

    backup_path = tmp_path / "backup"
    store_settings = StoreSettings(url=database_url)
    if database_url:
        with closing(Store(enrolled_data_directory, StoreSettings())) as sqlite_store:
            create_backup(sqlite_store, tmp_path / "migration", "me")
        restore_backup(tmp_path / "migration", enrolled_data_directory, store_settings, actor="me")
    async with run_daemon(enrolled_data_directory, store={"url": database_url}) as harness:
        transcript = await harness.place_call(
            "1001", john_voice.render_text, should_hang_up=restore_after_first_password
        )
        assert transcript.outcome.result == "accept"
        assert [account.id for account in harness.service.accounts.list_accounts().accounts] == ["1001"]
        assert (await harness.place_call("1001", john_voice.render_text)).outcome.result == "accept"


@pytest.fixture
def small_disk(tmp_path):
    mount_point = tmp_path / "disk"
    mount_point.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", mount_point]).returncode:
        pytest.skip("mounting a tmpfs needs root")
    yield mount_point
    subprocess.run(["umount", "--lazy", mount_point], check=True)


@pytest.mark.peers
async def test_daemon_with_full_disk_fails_calls_until_space_is_freed(
    enrolled_data_directory, john_voice, small_disk
):
    data_directory = shutil.copytree(enrolled_data_directory, small_disk / "data")
    async with run_daemon(data_directory) as harness:
        with suppress(OSError), (small_disk / "filler").open("wb", buffering=0) as filler:
            for _ in range(4096):
                filler.write(bytes(4096))
        transcript = await harness.place_call("1001", john_voice.render_text)
        assert get_result_and_reason(transcript) == ("error", "unavailable")
        assert [http_get(harness.daemon, path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
        assert scrape_metrics(harness.daemon)["database_up"] == 0
        assert "full" in run_cli("backup", small_disk / "backup", "--data", data_directory, status=1)
        assert {path.name for path in small_disk.iterdir()} == {"data", "filler"}

        (small_disk / "filler").unlink()
        wait_until(lambda: http_get(harness.daemon, "/readyz").status_code == 200)
        assert (await harness.place_call("1001", john_voice.render_text)).outcome.result == "accept"
    with closing(sqlite3.connect(data_directory / "ivrasv.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
