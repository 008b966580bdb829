import socket

import pytest

from ivrasv.common.net import HostPort, ListenAddress, ServiceKind, is_loopback_host, to_host_port
from ivrasv.errors import ConfigError


@pytest.mark.parametrize(
    ("text", "expected"),
    [("127.0.0.1:5060", ("127.0.0.1", 5060)), ("[::1]:0", ("::1", 0)), ("pbx:65535", ("pbx", 65535))],
)
def test_host_port_valid_text_round_trips(text, expected):
    assert HostPort.parse(text) == expected
    assert str(HostPort.parse(text)) == text


@pytest.mark.parametrize("text", ["", "5060", ":5060", "pbx:", "pbx:-1", "pbx:65536", "::1:8470"])
def test_host_port_invalid_text_is_rejected(text):
    with pytest.raises(ValueError, match="is not HOST:PORT"):
        HostPort.parse(text)


@pytest.mark.parametrize(
    ("host", "expected"),
    [("127.0.0.2", True), ("[::1]", True), ("localhost", True), ("0.0.0.0", False), ("pbx", False)],
)
def test_is_loopback_host_classifies_names_and_addresses(host, expected):
    assert is_loopback_host(host) is expected


@pytest.mark.parametrize(("host", "expected"), [("::ffff:127.0.0.1", "127.0.0.1"), ("fe80::1%lo", "fe80::1")])
def test_to_host_port_removes_ipv4_mapping_or_zone(host, expected):
    assert to_host_port((host, 5060, 0, 0)) == (expected, 5060)


@pytest.mark.parametrize("service", ServiceKind)
def test_bind_returns_non_blocking_socket_of_service_type(service):
    is_tcp = service is not ServiceKind.SIP
    with ListenAddress(HostPort("127.0.0.1", 0), service).bind() as bound_socket:
        assert bound_socket.type == (socket.SOCK_STREAM if is_tcp else socket.SOCK_DGRAM)
        assert bound_socket.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN) == is_tcp
        assert not bound_socket.getblocking()


def test_bind_address_in_use_raises_config_error():
    with ListenAddress(HostPort("127.0.0.1", 0), ServiceKind.HTTP).bind() as bound_socket:
        address = to_host_port(bound_socket.getsockname())
        with pytest.raises(ConfigError, match=f"HTTP on {address}: Address already in use"):
            ListenAddress(address, ServiceKind.HTTP).bind()
