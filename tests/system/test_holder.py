"""The port holder as a process, with the test acting as its daemon."""

import socket
import subprocess

import pytest

from ivrasv.common.net import HostPort, ListenAddress, ServiceKind
from ivrasv.daemon.holder import acquire_sockets
from ivrasv.errors import ConfigError

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("network_namespace")]

AGI = ListenAddress(HostPort("127.0.0.1", 4573), ServiceKind.AGI)
SIP = ListenAddress(HostPort("0.0.0.0", 5070), ServiceKind.SIP)


def can_bind(listen_address, host=None):
    with socket.socket(type=listen_address.socket_type) as probe:
        for option in socket.SO_REUSEADDR, socket.SO_REUSEPORT:
            probe.setsockopt(socket.SOL_SOCKET, option, True)
        try:
            probe.bind((host or listen_address.address.host, listen_address.address.port))
        except OSError:
            return False
    return True


def is_connection_closed(listen_address):
    with socket.create_connection(listen_address.address, 60) as connection:
        return connection.recv(1) == b""


def test_holder_between_daemons_keeps_ports_bound_without_queueing(start_port_holder):
    with start_port_holder():
        for _ in range(2):
            with acquire_sockets([AGI, SIP]) as sockets, socket.create_connection(AGI.address, 60) as client:
                client.sendall(b"!")
                with sockets[AGI].accept()[0] as connection:
                    assert connection.recv(1) == b"!"
                with pytest.raises(BlockingIOError):
                    sockets[SIP].recv(100)
            assert not any(
                can_bind(address, host) for address in (AGI, SIP) for host in ("127.0.0.1", "0.0.0.0")
            )
            with socket.socket(type=socket.SOCK_DGRAM) as stale_sender:
                stale_sender.sendto(b"INVITE", ("127.0.0.1", 5070))
            assert is_connection_closed(AGI)


def test_holder_after_restart_binds_saved_addresses(start_port_holder, program):
    removed_address = ListenAddress(HostPort("192.0.2.1", 5060), ServiceKind.SIP)
    hostname_address = ListenAddress(HostPort("localhost", 8470), ServiceKind.HTTP)
    subprocess.run([program("ip"), "address", "add", "192.0.2.1/32", "dev", "lo"], check=True)
    with start_port_holder():
        with acquire_sockets([AGI, SIP]):
            pass
        with acquire_sockets([removed_address, hostname_address, AGI]):
            assert can_bind(SIP)
    subprocess.run([program("ip"), "address", "del", "192.0.2.1/32", "dev", "lo"], check=True)
    assert can_bind(AGI)

    with start_port_holder():
        assert is_connection_closed(AGI)
        assert is_connection_closed(hostname_address)
        assert not can_bind(removed_address, "0.0.0.0")


def test_holder_with_released_state_file_binds_its_addresses(start_port_holder, tmp_path):
    (tmp_path / "ports.json").write_text('[{"address":["127.0.0.1",4573],"service":"FastAGI"}]')
    with start_port_holder():
        assert is_connection_closed(AGI)


def test_acquire_sockets_without_holder_raises_config_error(start_port_holder):
    with pytest.raises(ConfigError, match=r"port holder in .* does not answer"), acquire_sockets([AGI]):
        pass


def test_acquire_sockets_with_port_in_use_names_address(start_port_holder):
    message = r"FastAGI on 127\.0\.0\.1:4573: Address already in use"
    with (
        start_port_holder(),
        AGI.bind(),
        pytest.raises(ConfigError, match=message),
        acquire_sockets([SIP, AGI]),
    ):
        pass
