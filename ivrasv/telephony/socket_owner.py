"""Authentication of local peers by the user who owns their socket, with Linux's sock_diag(7).

An IP address cannot identify a local peer, because every process on the host can use any local address.
"""

import errno
import os
import pwd
import socket
import struct
import sys
from contextlib import suppress
from functools import cache
from typing import Protocol

from ivrasv.common.net import HostPort, parse_ip

ANY_USER = "*"

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ALL_TCP_STATES = -1
_INET_DIAG_NOCOOKIE = -1
# An nlmsghdr (length, type, flags) and an inet_diag_req_v2 (family, protocol, states, socket id, cookie).
_REQUEST = struct.Struct("=IHH8xBB2xi2s2s16s16s4xq")
# An nlmsghdr (type) and an inet_diag_msg (uid, inode).
_REPLY = struct.Struct("=4xH10x64xII")
_UNSUPPORTED_ERRNOS = (errno.EAFNOSUPPORT, errno.EPROTONOSUPPORT, errno.EPERM, errno.EACCES)


class LocalUserSettings(Protocol):
    """A settings model that has a `local_users` field."""

    @property
    def local_users(self) -> list[str]: ...


def check_local_user(
    socket_type: socket.SocketKind,
    peer: HostPort,
    local_address: HostPort,
    settings: LocalUserSettings,
    setting_name: str,
) -> str | None:
    """Return the reason why the owner of the socket at `peer` is not trusted, or None if it is.

    A remote peer passes, as do root, this process's user and `settings.local_users`. On a system without
    sock_diag, no local peer passes unless `local_users` contains `*`. The reason names `setting_name`.
    """
    users = settings.local_users
    if ANY_USER in users:
        return None
    try:
        if not _is_local_host(peer.host):
            return None
        if not is_sock_diag_available():
            return f"this system does not report socket owners, so {setting_name} must contain {ANY_USER}"
        uid = get_socket_uid(socket_type, peer, local_address)
    except OSError as error:
        return f"the socket owner lookup for {setting_name} failed: {error.strerror}"
    if uid is None:
        return f"the socket is closed, or the kernel lacks udp_diag or tcp_diag, which {setting_name} needs"
    if uid in (0, os.geteuid()) or any(uid == _resolve_uid(user) for user in users):
        return None
    return f"user {uid} is not in {setting_name}"


@cache
def is_sock_diag_available() -> bool:
    """Return whether the kernel reports socket owners. Linux does, except in some sandboxes."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        address = HostPort(*probe_socket.getsockname())
        try:
            return sys.platform == "linux" and get_socket_uid(probe_socket.type, address, address) is not None
        except OSError as error:
            if error.errno not in _UNSUPPORTED_ERRNOS:
                raise
    return False


def get_socket_uid(socket_type: socket.SocketKind, peer: HostPort, local_address: HostPort) -> int | None:
    """Return the owner of the socket that receives what `local_address` sends to `peer`. Raises OSError."""
    if socket_type == socket.SOCK_DGRAM:
        # udp_diag takes the socket's own address as the destination, whereas tcp_diag takes it as the source.
        return _query_sock_diag(socket.IPPROTO_UDP, source=local_address, destination=peer)
    uid = _query_sock_diag(socket.IPPROTO_TCP, source=peer, destination=local_address)
    if uid is None:
        # An outgoing connection has no owner until it is accepted, so the listening socket is looked up.
        return _query_sock_diag(socket.IPPROTO_TCP, source=peer, destination=HostPort(local_address.host, 0))
    return uid


def _query_sock_diag(protocol: int, source: HostPort, destination: HostPort) -> int | None:
    request = _REQUEST.pack(
        _REQUEST.size,
        _SOCK_DIAG_BY_FAMILY,
        _NLM_F_REQUEST,
        socket.AF_INET6 if ":" in source.host else socket.AF_INET,
        protocol,
        _ALL_TCP_STATES,
        source.port.to_bytes(2),
        destination.port.to_bytes(2),
        parse_ip(source.host).packed,
        parse_ip(destination.host).packed,
        _INET_DIAG_NOCOOKIE,
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as netlink_socket:
        netlink_socket.send(request)
        reply = netlink_socket.recv(_REPLY.size, socket.MSG_DONTWAIT)
    message_type, uid, inode = _REPLY.unpack(reply.ljust(_REPLY.size, b"\0"))
    # A socket that its process has closed has no inode, and may be reported as owned by root.
    return uid if message_type == _SOCK_DIAG_BY_FAMILY and inode else None


def _is_local_host(host: str) -> bool:
    if parse_ip(host).is_loopback:
        return True
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe_socket:
        try:
            probe_socket.bind((host, 0))
            # With ip_nonlocal_bind, a remote address can be bound but not connected. No packet is sent.
            probe_socket.connect(probe_socket.getsockname())
        except OSError as error:
            if error.errno in (errno.EADDRNOTAVAIL, errno.ENETUNREACH, errno.EINVAL):
                return False
            raise
    return True


def _resolve_uid(user: str) -> int | None:
    with suppress(KeyError, ValueError):
        return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    return None
