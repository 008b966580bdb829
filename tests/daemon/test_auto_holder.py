"""The port holder that `ivrasv serve` starts when no supervisor provides one."""

import shutil
import socket
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from ivrasv.daemon import auto_holder, holder
from ivrasv.daemon.listen_addresses import get_listen_addresses
from ivrasv.errors import ConfigError
from tests.support.call_harness import make_daemon_settings
from tests.support.waiting import wait_until


@pytest.fixture(autouse=True)
def root_directory(monkeypatch):
    # pytest's directories may be too long for the address of a Unix socket.
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.setattr(auto_holder, "_PARENT_DIRECTORY", Path(directory))
        yield auto_holder.get_root_directory()


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_port_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


@contextmanager
def hold_ports(data_directory, agi_port, sip_port=0):
    data_directory.mkdir(exist_ok=True)
    telephony = {"sip": {"listen": f"127.0.0.1:{sip_port}"}, "asterisk": {"agi": f"127.0.0.1:{agi_port}"}}
    settings = make_daemon_settings(data_directory, telephony=telephony)
    with (
        auto_holder.open_holder(settings) as state_directory,
        holder.acquire_sockets(get_listen_addresses(settings), state_directory) as sockets,
    ):
        yield sockets


@pytest.mark.slow
def test_port_stays_bound_between_daemons_until_data_directory_is_deleted(tmp_path):
    port = find_free_port()
    with hold_ports(tmp_path / "first", port), hold_ports(tmp_path / "first", port) as concurrent_sockets:
        assert concurrent_sockets == {}
    assert not is_port_free(port)

    with hold_ports(tmp_path / "second", port) as sockets:
        assert len(sockets) == 1
    with hold_ports(tmp_path / "third", port, sip_port=find_free_port()) as sockets:
        assert len(sockets) == 3
    assert not is_port_free(port)

    shutil.rmtree(tmp_path / "third")
    wait_until(lambda: is_port_free(port))


def test_daemon_without_pbx_settings_starts_no_holder(tmp_path, root_directory):
    settings = make_daemon_settings(tmp_path, telephony={"sip": {"listen": "127.0.0.1:5060"}})

    with auto_holder.open_holder(settings) as state_directory:
        assert (state_directory, root_directory.exists()) == (None, False)


def test_root_directory_that_others_can_write_is_rejected(tmp_path, root_directory):
    root_directory.mkdir()
    root_directory.chmod(0o777)

    with pytest.raises(ConfigError, match="only this user"), hold_ports(tmp_path, find_free_port()):
        pass
