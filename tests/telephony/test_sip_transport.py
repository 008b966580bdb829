"""The SIP transport layer on loopback sockets."""

import asyncio
import socket
import time
from contextlib import AsyncExitStack

import pytest
import uvloop

from ivrasv.common.net import HostPort, ListenAddress, ServiceKind
from ivrasv.telephony.admission import AdmissionController
from ivrasv.telephony.sip.interfaces import Flow
from ivrasv.telephony.sip.transport import SipTransport
from ivrasv.telephony.tcp import TcpServer
from tests.support.legs import make_telephony_settings


class UntrustedUserAdmission(AdmissionController):
    def check_pbx_user(self, socket_type, peer, local_address):
        return "untrusted user"


@pytest.mark.parametrize("transport_name", ["udp", "tcp"])
async def test_pbx_only_message_to_untrusted_user_is_dropped(transport_name):
    """Over TCP, the first two messages wait for the connection, and the others use it."""
    loop = asyncio.get_running_loop()
    settings = make_telephony_settings()
    admission = UntrustedUserAdmission(settings, set, time.monotonic)
    transport = SipTransport(settings.sip, admission, lambda data, flow: None, lambda flow: None)
    async with AsyncExitStack() as exit_stack, asyncio.timeout(30):
        transport.start(exit_stack, ListenAddress.bind)
        socket_type = socket.SOCK_STREAM if transport_name == "tcp" else socket.SOCK_DGRAM
        peer_socket = exit_stack.enter_context(socket.socket(type=socket_type))
        peer_socket.bind(("127.0.0.1", 0))
        peer_socket.setblocking(False)
        flow = Flow(transport_name, *peer_socket.getsockname())

        transport.send(flow, b"outcome", pbx_only=True)
        transport.send(flow, b"first")
        if flow.reliable:
            peer_socket.listen()
            connection, _ = await loop.sock_accept(peer_socket)
            peer_socket = exit_stack.enter_context(connection)
        assert await loop.sock_recv(peer_socket, 100) == b"first"

        transport.send(flow, b"outcome", pbx_only=True)
        transport.send(flow, b"second")
        assert await loop.sock_recv(peer_socket, 100) == b"second"


@pytest.mark.parametrize("run_loop", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_accepted_connection_has_tcp_nodelay(run_loop):
    async def get_nodelay_option():
        async def record_option(reader, writer, peer):
            option.set_result(
                writer.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
            )

        option = asyncio.get_running_loop().create_future()
        listen_address = ListenAddress(HostPort("127.0.0.1", 0), ServiceKind.SIP_TCP)
        server = TcpServer(listen_address.bind(), lambda host: True, record_option)
        try:
            with socket.create_connection(server.address):
                return await asyncio.wait_for(option, 30)
        finally:
            await server.close()

    assert run_loop(get_nodelay_option())
