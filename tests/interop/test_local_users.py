"""Sockets of other local users, which have the same IP address as a PBX on the same host."""

import asyncio
import os
import pwd
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from ivrasv.common.net import HostPort
from ivrasv.outcome import Outcome, Reason, Result
from ivrasv.telephony.server import CallFailedError, TelephonyServer
from tests.support.legs import (
    ASTERISK_LISTENERS,
    CallCollector,
    FakeTicketProvider,
    RecordingLegListener,
    make_telephony_settings,
)
from tests.support.waiting import async_wait_until

pytestmark = pytest.mark.peers

OTHER_USER = pwd.getpwnam("daemon")
REJECTION_REASON = f"user {OTHER_USER.pw_uid} is not in telephony.local_users"
LOCKED_OUTCOME = Outcome(Result.REJECT, Reason.LOCKED, "1001")


@contextmanager
def as_other_user():
    """Change the effective user, who owns the sockets that are created meanwhile."""
    os.seteuid(OTHER_USER.pw_uid)
    try:
        yield
    finally:
        os.seteuid(0)


def bind_as_other_user(listen_address):
    with as_other_user():
        return listen_address.bind()


def patch_connect_as_other_user(client):
    """Make the outgoing TCP connections of `client` belong to the other user."""
    transport = client._sip.transport

    async def connect(flow):
        if flow.reliable:
            with as_other_user():
                connection = socket.socket(transport._udp.family)
            connection.connect((flow.host, flow.port))
            reader, transport._writers[flow] = await asyncio.open_connection(sock=connection)
            transport._tasks.start(transport._read_stream(reader, transport._writers[flow], flow))

    transport.connect = connect


@pytest.mark.parametrize("transport", ["udp", "tcp"])
@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]", "192.0.2.2"])
@pytest.mark.parametrize("local_users", [None, [OTHER_USER.pw_name], [OTHER_USER.pw_uid], ["*"]], ids=str)
async def test_call_from_other_user_is_answered_only_if_listed(local_users, host, transport, program):
    for address in "192.0.2.1/24", "192.0.2.2/24":
        subprocess.run([program("ip"), "address", "add", address, "dev", "lo"], check=True)
    overrides = {"local_users": local_users} if local_users else {}
    if host == "192.0.2.2":
        overrides["peers"] = [{"addresses": ["192.0.2.0/24"], "own_pbx": True}]
    incoming_calls = CallCollector()
    async with (
        TelephonyServer(make_telephony_settings({"listen": "[::]:5060"}, **overrides), incoming_calls),
        TelephonyServer(make_telephony_settings({"listen": f"{host}:0"}), bind=bind_as_other_user) as client,
    ):
        patch_connect_as_other_user(client)
        uri = f"sip:1001@{host};transport={transport}"
        if local_users:
            caller = RecordingLegListener(await client.dial(uri))
            (await incoming_calls.wait_for_call()).leg.end_call(LOCKED_OUTCOME)
            assert await async_wait_until(lambda: caller.leg.remote_outcome, 60) == LOCKED_OUTCOME
        else:
            with capture_logs() as events, pytest.raises(CallFailedError, match="403"):
                await client.dial(uri)
            assert ([event["why"] for event in events], incoming_calls) == ([REJECTION_REASON], [])


async def test_call_from_other_user_without_own_pbx_receives_no_outcome():
    incoming_calls = CallCollector()
    async with (
        TelephonyServer(
            make_telephony_settings(peers=[{"addresses": ["127.0.0.1"]}]), incoming_calls
        ) as server,
        TelephonyServer(make_telephony_settings(), bind=bind_as_other_user) as client,
    ):
        caller = RecordingLegListener(await client.dial(f"sip:1001@{server.sip_address}"))
        (await incoming_calls.wait_for_call()).leg.end_call(LOCKED_OUTCOME)
        await async_wait_until(lambda: caller.cause, 60)
        assert caller.leg.remote_outcome is None


async def test_outcome_after_other_user_rebinds_port_is_not_retransmitted():
    incoming_calls = CallCollector()
    async with (
        TelephonyServer(make_telephony_settings(), incoming_calls) as server,
        TelephonyServer(make_telephony_settings()) as client,
    ):
        RecordingLegListener(await client.dial(f"sip:1001@{server.sip_address}"))
        (await incoming_calls.wait_for_call()).leg.end_call(LOCKED_OUTCOME)
        # The first BYE is lost when dup2 closes the client's socket.
        client_socket = client._sip.transport._udp._socket
        asyncio.get_running_loop().remove_reader(client_socket)
        with as_other_user():
            other_user_socket = socket.socket(type=socket.SOCK_DGRAM)
        with other_user_socket, capture_logs() as events:
            os.dup2(other_user_socket.fileno(), client_socket.fileno())
            other_user_socket.bind(client.sip_address)
            await async_wait_until(lambda: REJECTION_REASON in [event.get("why") for event in events], 60)
            with pytest.raises(BlockingIOError):
                other_user_socket.recv(2000, socket.MSG_DONTWAIT)


@pytest.mark.parametrize("closes_early", [False, True])
async def test_agi_request_from_other_user_creates_no_ticket(closes_early):
    tickets = FakeTicketProvider()
    settings = make_telephony_settings(asterisk=ASTERISK_LISTENERS)
    async with TelephonyServer(settings, CallCollector(), tickets) as server:
        with as_other_user():
            connection = socket.create_connection(server.agi_address)
        with connection, capture_logs() as events:
            connection.sendall(b"agi_network: yes\nagi_network_script: verify?account=1001\n\n")
            if closes_early:
                connection.close()
            [event] = await async_wait_until(lambda: events, 60)
    assert "telephony.local_users" in event["why"]
    assert tickets.requests == []


async def test_remote_pbx_with_nonlocal_bind_skips_user_check(network_namespace):
    """Hosts with a floating address enable `ip_nonlocal_bind`. The setting is per network namespace."""
    Path("/proc/sys/net/ipv4/ip_nonlocal_bind").write_text("1")
    async with TelephonyServer(make_telephony_settings()) as server:
        remote_pbx = HostPort("192.0.2.5", 5060)
        assert server._admission.check_pbx_user(socket.SOCK_DGRAM, remote_pbx, server.sip_address) is None
