"""A system without sock_diag. tests/interop covers the check against other users."""

import socket

import pytest

from ivrasv.common.net import HostPort
from ivrasv.telephony import socket_owner
from ivrasv.telephony.settings import TelephonySettings

UNKNOWN_NETLINK_PROTOCOL = 31
REJECTION_REASON = "this system does not report socket owners, so users must contain *"


@pytest.mark.parametrize(
    ("overrides", "expected_reason"),
    [
        ({}, REJECTION_REASON),
        ({"local_users": ["asterisk"]}, REJECTION_REASON),
        ({"local_users": ["*"]}, None),
    ],
    ids=["default", "explicit-list", "any-user"],
)
def test_local_user_without_sock_diag_is_rejected_unless_any_user_is_allowed(
    monkeypatch, overrides, expected_reason
):
    # An unknown netlink protocol fails in the same way as a kernel without sock_diag.
    monkeypatch.setattr(socket_owner, "_NETLINK_SOCK_DIAG", UNKNOWN_NETLINK_PROTOCOL)
    uncached_probe = socket_owner.is_sock_diag_available.__wrapped__
    monkeypatch.setattr(socket_owner, "is_sock_diag_available", uncached_probe)
    with socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
        udp_socket.bind(("127.0.0.1", 0))
        address = HostPort(*udp_socket.getsockname())
        settings = TelephonySettings(**overrides)

        reason = socket_owner.check_local_user(udp_socket.type, address, address, settings, "users")

    assert reason == expected_reason
