import errno
import json
import socket
import sqlite3
from contextlib import closing

import pytest

from ivrasv.doctor import network, storage
from ivrasv.doctor.checks import run_checks
from ivrasv.store.settings import StoreSettings
from ivrasv.telephony.settings import AsteriskSettings, TelephonySettings
from tests.support.call_harness import make_daemon_settings
from tests.support.cli import run_cli
from tests.support.daemon_process import EPHEMERAL_PORT_FLAGS, start_daemon_process


def get_failure_messages(results):
    return {result.check: result.message for result in results if result.status == "fail"}


def corrupt_calls_table(data_directory):
    database_path = data_directory / "ivrasv.db"
    with database_path.open("r+b") as file, closing(sqlite3.connect(database_path)) as database:
        [page_number] = database.execute("SELECT rootpage FROM sqlite_master WHERE name = 'calls'").fetchone()
        file.seek((page_number - 1) * 4096)
        file.write(b"\xff" * 100)


@pytest.mark.slow
def test_doctor_with_running_daemon_passes(enrolled_data_directory, tmp_path):
    with start_daemon_process(tmp_path) as daemon:
        master_key = (enrolled_data_directory / "master.key").read_text()
        run_cli("save-key", "-", "--data", enrolled_data_directory, input=master_key)
        run_cli("backup", tmp_path / "backup", "--data", enrolled_data_directory)
        address_flags = "--sip", daemon.addresses["sip"], "--http", daemon.addresses["http"]
        results = json.loads(run_cli("doctor", "--config", daemon.config_path, "--json", *address_flags))
        assert [event["reason"] for event in daemon.wait_for_call_events(1)] == ["hung-up"]
    assert {result["check"] for result in results if result["status"] != "ok"} <= {"erasures", "database"}
    assert [result["status"] for result in results if result["check"] == "call"] == ["ok", "ok"]


def test_doctor_without_store_creates_none(tmp_path):
    assert "no store yet" in run_cli(
        "doctor", "--data", tmp_path / "data", "--no-call", *EPHEMERAL_PORT_FLAGS
    )
    assert list(tmp_path.iterdir()) == []


def test_run_checks_with_misspelt_setting_suggests_key(tmp_path):
    (tmp_path / "toml").write_text("[lockout]\nfailure = 3")
    results = run_checks(tmp_path / "toml", None, None, None, place_calls=True)
    assert "Did you mean" in get_failure_messages(results)["settings"]


@pytest.mark.parametrize(
    ("damage_store", "check", "remedy"),
    [
        (lambda directory: None, "key", "ivrasv save-key"),
        (lambda directory: (directory / "master.key").unlink(), "key", "Restore it"),
        (lambda directory: (directory / "master.key").chmod(0o644), "key", "chmod 600"),
        (
            lambda directory: (directory / "ivrasv.db").write_text("junk" * 999),
            "database",
            "ivrasv restore",
        ),
        (corrupt_calls_table, "database", "ivrasv restore"),
        (lambda directory: (directory / "erasures.jsonl").write_text("junk\n"), "erasures", "line 2"),
        (lambda directory: (directory / "ivrasv.db").unlink(), "database", "ivrasv restore"),
    ],
)
def test_check_store_with_damaged_store_names_remedy(enrolled_data_directory, damage_store, check, remedy):
    damage_store(enrolled_data_directory)
    assert (
        remedy in get_failure_messages(storage.check_store(enrolled_data_directory, StoreSettings()))[check]
    )


def test_storage_checks_with_unreachable_servers_omit_passwords(tmp_path):
    settings = StoreSettings(
        url=f"postgresql://me:hunter2@/x?host={tmp_path}", redis_url=f"unix://:hunter2@{tmp_path}/redis"
    )
    messages = get_failure_messages([*storage.check_store(tmp_path, settings), storage.check_redis(settings)])
    assert "store.url" in messages["database"]
    assert "store.redis_url" in messages["redis"]
    assert "hunter2" not in str(messages)


def test_check_secret_status_follows_file_presence_and_mode(tmp_path):
    def get_statuses(**settings):
        return [result.status for result in network.check_secret(AsteriskSettings(**settings))]

    agi = "127.0.0.1:4573"
    secret_path = tmp_path / "secret"
    assert get_statuses() == []
    assert get_statuses(agi=agi) == ["warn"]
    assert get_statuses(agi=agi, enrol_secret=secret_path) == ["warn"]
    secret_path.write_text("5e" * 32)
    for mode, expected_status in (0o644, "fail"), (0o640, "ok"):
        secret_path.chmod(mode)
        assert get_statuses(agi=agi, enrol_secret=secret_path) == [expected_status]


def test_check_ports_with_port_in_use_fails(tmp_path):
    with socket.socket(type=socket.SOCK_DGRAM) as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{bound_socket.getsockname()[1]}"
        settings = make_daemon_settings(tmp_path, telephony={"sip": {"listen": address}})
        messages = get_failure_messages(network.check_ports(settings, None))
    assert f"{address}: Address already in use" in messages["ports"]


@pytest.mark.parametrize(
    ("sip", "peer", "status", "remedy"),
    [
        ({}, "127.0.0.1", "ok", ""),
        ({}, "10.0.0.0/8", "fail", "sip.listen"),
        ({"listen": "0.0.0.0:5060"}, "10.0.0.5", "ok", ""),
        ({"listen": "0.0.0.0:5060"}, "100.1.1.1", "warn", "sip.advertise"),
        ({"listen": "0.0.0.0:5060", "advertise": "203.0.113.7"}, "100.1.1.1", "ok", ""),
        ({"listen": "0.0.0.0:5060", "advertise": "203.0.113.7"}, "10.0.0.5", "warn", "sip.local_networks"),
        ({"advertise": "0.0.0.0"}, "127.0.0.1", "fail", "sip.advertise"),
    ],
)
def test_check_address_status_follows_reachability_from_peer(sip, peer, status, remedy):
    settings = TelephonySettings(sip=sip, peers=[{"addresses": [peer]}])
    [result] = network.check_address(settings, get_source=lambda peer: "10.0.0.2")
    assert result.status == status
    assert remedy in result.message


def test_check_address_without_route_names_peer():
    def raise_unreachable(peer):
        raise OSError(errno.ENETUNREACH, "Network is unreachable")

    settings = TelephonySettings(sip={"listen": "0.0.0.0:5060"}, peers=[{"addresses": ["10.0.0.5"]}])
    message = get_failure_messages(network.check_address(settings, raise_unreachable))["address"]
    assert "10.0.0.5 can't be reached: Network is unreachable" in message
