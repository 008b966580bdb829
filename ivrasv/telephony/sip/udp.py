"""The SIP UDP socket, which responds from the address that received the request (RFC 3581 §4).

A wildcard socket would otherwise use the route's preferred source address, and a peer that called a
floating or secondary address would discard the response.
"""

import socket
from contextlib import suppress

from ivrasv.common.net import parse_ip, to_host_port
from ivrasv.telephony.sip.interfaces import Flow
from ivrasv.telephony.sip.message import MAX_MESSAGE_BYTES

_ANY_INTERFACE_INDEX = bytes(4)
_ANCILLARY_BUFFER_BYTES = 64
_IPV4_MAPPED_PREFIX = "::ffff:"
# The offsets of the local address in an in_pktinfo and an in6_pktinfo: see ip(7) and ipv6(7).
_PKTINFO_IPV4_ADDRESS = slice(4, 8)
_PKTINFO_IPV6_ADDRESS = slice(0, 16)


class UdpTransport:
    def __init__(self, udp_socket: socket.socket) -> None:
        self._socket = udp_socket
        self.family = udp_socket.family
        self._is_ipv6 = self.family == socket.AF_INET6
        if parse_ip(to_host_port(udp_socket.getsockname()).host).is_unspecified:
            if self._is_ipv6:
                udp_socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, True)
            else:
                udp_socket.setsockopt(socket.IPPROTO_IP, socket.IP_PKTINFO, True)

    def receive(self) -> tuple[bytes, Flow]:
        """Return the next datagram and its flow. Raises OSError if none is waiting."""
        # The extra byte lets the parser detect an oversized message.
        data, ancillary, _, source = self._socket.recvmsg(MAX_MESSAGE_BYTES + 1, _ANCILLARY_BUFFER_BYTES)
        local_host = ""
        for _, _, pktinfo in ancillary:
            packed_address = pktinfo[_PKTINFO_IPV6_ADDRESS if self._is_ipv6 else _PKTINFO_IPV4_ADDRESS]
            local_host = socket.inet_ntop(self.family, packed_address).removeprefix(_IPV4_MAPPED_PREFIX)
        return data, Flow("udp", *to_host_port(source), local_host=local_host)

    def send(self, flow: Flow, data: bytes) -> None:
        """Send a datagram, from `flow.local_host` if that is set. An error drops the datagram."""
        with suppress(OSError):
            ancillary = [self._build_pktinfo(flow.local_host)] if flow.local_host else []
            self._socket.sendmsg([data], ancillary, 0, (self._map_to_family(flow.host), flow.port))

    def _build_pktinfo(self, source_host: str) -> tuple[int, int, bytes]:
        address = socket.inet_pton(self.family, self._map_to_family(source_host))
        if self._is_ipv6:
            return socket.IPPROTO_IPV6, socket.IPV6_PKTINFO, address + _ANY_INTERFACE_INDEX
        return socket.IPPROTO_IP, socket.IP_PKTINFO, _ANY_INTERFACE_INDEX + address + address

    def _map_to_family(self, host: str) -> str:
        return _IPV4_MAPPED_PREFIX + host if self._is_ipv6 and ":" not in host else host
