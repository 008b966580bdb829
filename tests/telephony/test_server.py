"""Complete SIP calls on loopback sockets."""

import asyncio
import gc
import socket
import weakref

import pytest
import uvloop
from structlog.testing import capture_logs

from ivrasv.common.limits import MAX_CALL_SECONDS
from ivrasv.errors import ConfigError, InputError
from ivrasv.outcome import Outcome, Reason, Result
from ivrasv.telephony.clip import AudioClip, Codec
from ivrasv.telephony.leg import HangupCause
from ivrasv.telephony.server import CallFailedError, TelephonyServer
from tests.support.legs import (
    CallCollector,
    RecordingLegListener,
    make_telephony_settings,
    make_tone,
    measure_tone_seconds,
)
from tests.support.rtp_streams import make_rtp_packet
from tests.support.sip_harness import SipRequestBuilder, UdpSipPeer, make_sdp, open_loopback_socket
from tests.support.waiting import async_wait_until

# The account id needs percent-encoding in a header.
ACCEPT_OUTCOME = Outcome(Result.ACCEPT, Reason.OK, "+0042 é\r\nX: y", 7.25)


@pytest.fixture
async def client():
    async with TelephonyServer(make_telephony_settings()) as client:
        yield client


@pytest.fixture
def callees():
    return CallCollector()


async def place_call(client, server, callees):
    """Return the listeners of the caller and the callee."""
    caller = RecordingLegListener(await client.dial(f"sip:1@{server.sip_address}"))
    return caller, await callees.wait_for_call()


@pytest.mark.parametrize("run_loop", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize(
    ("host", "transport", "codec", "srtp"),
    [
        ("127.0.0.1", "udp", Codec.PCMU, False),
        ("127.0.0.1", "tcp", Codec.PCMA, False),
        ("127.0.0.1", "tls", Codec.PCMU, True),
        ("[::1]", "udp", Codec.PCMA, True),
        ("[::1]", "tcp", Codec.PCMU, False),
    ],
)
def test_call_carries_audio_dtmf_and_outcome(run_loop, host, transport, codec, srtp, certificate):
    server_settings = make_telephony_settings(
        {"listen": f"{host}:0", "listen_tls": f"{host}:0", "certificate": certificate}
    )
    client_settings = make_telephony_settings({"listen": f"{host}:0", "ca_file": certificate})

    async def run_call():
        callees = CallCollector(make_tone(500, 0.3))
        async with (
            TelephonyServer(server_settings, callees) as server,
            TelephonyServer(client_settings) as client,
        ):
            address = server.tls_address if transport == "tls" else server.sip_address
            uri = f"sip:0042@{address};transport={transport}"
            leg = await client.dial(uri, caller="+1555", ticket="t", codec=codec, srtp=srtp)
            caller = RecordingLegListener(leg, make_tone(900, 0.2))
            callee = await callees.wait_for_call()
            await async_wait_until(lambda: caller.playback_end_indices)
            caller.leg.send_dtmf("11#")
            await async_wait_until(lambda: callee.digits.endswith("#"))
            await async_wait_until(lambda: measure_tone_seconds(500, caller.audio) > 0.25)
            callee.leg.end_call(ACCEPT_OUTCOME)
            await async_wait_until(lambda: caller.cause)
            assert server.legs == client.legs == set()
        return caller, callee

    caller, callee = run_loop(run_call())

    call = callee.leg.call
    assert (call.caller, call.dialled, call.ticket, call.own_pbx) == ("+1555", "0042", "t", True)
    assert (callee.leg.stats.codec, callee.leg.stats.encrypted) == (codec, srtp)
    assert measure_tone_seconds(900, callee.audio) > 0.15
    assert (callee.digits, callee.cause, len(callee.playback_end_indices)) == ("11#", None, 1)
    assert (caller.cause, caller.leg.remote_outcome) == (HangupCause.HUNG_UP, ACCEPT_OUTCOME)


async def test_peer_without_own_pbx_receives_no_outcome(client, callees):
    settings = make_telephony_settings(
        {"transfer": {"accept": "sip:vault@pbx"}}, peers=[{"addresses": ["127.0.0.1"]}]
    )
    async with TelephonyServer(settings, callees) as server:
        caller, callee = await place_call(client, server, callees)
        callee.leg.end_call(ACCEPT_OUTCOME)
        await async_wait_until(lambda: caller.cause)

    assert not callee.leg.call.own_pbx
    assert caller.leg.remote_outcome is None


async def test_ticket_from_peer_without_own_pbx_gets_403(client, callees):
    settings = make_telephony_settings(peers=[{"addresses": ["127.0.0.1"]}])
    async with TelephonyServer(settings, callees) as server:
        with pytest.raises(CallFailedError, match="403"):
            await client.dial(f"sip:1@{server.sip_address}", ticket="t")


@pytest.mark.parametrize(("transport", "status_code"), [("udp", 403), ("tcp", 408)])
async def test_unlisted_peer_is_rejected(client, callees, transport, status_code):
    settings = make_telephony_settings(peers=[{"addresses": ["127.0.0.2"]}])
    async with TelephonyServer(settings, callees) as server:
        with pytest.raises(CallFailedError) as exception_info:
            await client.dial(f"sip:1@{server.sip_address};transport={transport}")

        assert (exception_info.value.status, server.legs, callees) == (status_code, set(), [])


@pytest.mark.parametrize(
    "limit",
    [{"max_calls": 1}, {"peers": [{"addresses": ["127.0.0.1"], "max_calls": 1}]}],
    ids=["total", "per-peer"],
)
async def test_call_over_limit_gets_503_until_a_call_ends(client, callees, limit):
    async with TelephonyServer(make_telephony_settings(**limit), callees) as server:
        caller, callee = await place_call(client, server, callees)
        with pytest.raises(CallFailedError, match="503"):
            await place_call(client, server, callees)

        caller.leg.end_call()

        assert await async_wait_until(lambda: callee.cause) is HangupCause.HUNG_UP
        await place_call(client, server, callees)


async def test_call_ends_after_max_call_seconds(client, callees):
    async with TelephonyServer(make_telephony_settings(max_call_seconds=2), callees) as server:
        caller, callee = await place_call(client, server, callees)
        await async_wait_until(lambda: caller.cause)

    assert callee.cause is HangupCause.TOO_LONG


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_call_seconds": MAX_CALL_SECONDS + 1}, "max_call_seconds"),
        ({"sip": {"rtp_ports": (1023, 2000)}}, "greater than or equal to 1024"),
        ({"sip": {"rtp_ports": (2000, 65536)}}, "less than or equal to 65535"),
        ({"sip": {"rtp_ports": (2000, 2000)}}, r"ascending order, got \[2000, 2000\]"),
        ({"sip": {"listen_tls": "127.0.0.1:5061"}}, "certificate must be set"),
    ],
)
def test_invalid_setting_is_rejected(overrides, message):
    with pytest.raises(ValueError, match=message):
        make_telephony_settings(**overrides)


async def test_call_without_audio_ends_after_media_timeout(callees):
    async with TelephonyServer(make_telephony_settings(media_timeout=0.3), callees) as server:
        with UdpSipPeer(server.sip_address) as peer:
            await peer.complete_invite()
            await peer.wait_for_message(lambda message: message.method == "BYE")

    assert [callee.cause for callee in callees] == [HangupCause.MEDIA_TIMEOUT]


async def test_prompt_during_hold_is_sent_to_new_port_on_resume(callees):
    prompt = AudioClip(make_tone(500, 0.02))
    async with TelephonyServer(make_telephony_settings(), callees) as server:
        with UdpSipPeer(server.sip_address) as peer, open_loopback_socket() as new_socket:
            await peer.complete_invite()
            callee = await callees.wait_for_call()
            await peer.complete_invite("RTP/AVP 0\r\na=sendonly")
            callee.leg.play(prompt)
            await asyncio.sleep(0.2)
            assert callee.playback_end_indices == []

            await peer.complete_invite("RTP/AVP 8", new_socket)
            await async_wait_until(lambda: callee.playback_end_indices)
            packet = new_socket.recv(200)

    marker_with_pcma = 0x88
    assert (packet[1], packet[12:]) == (marker_with_pcma, prompt.encode(Codec.PCMA)[:160])


async def test_call_without_free_rtp_port_gets_503(client, callees):
    async with TelephonyServer(make_telephony_settings({"rtp_ports": (31202, 31203)}), callees) as server:
        await place_call(client, server, callees)

        with pytest.raises(CallFailedError, match="503"):
            await place_call(client, server, callees)


@pytest.mark.parametrize("socket_type", [socket.SOCK_DGRAM, socket.SOCK_STREAM], ids=["udp", "tcp"])
@pytest.mark.parametrize("wildcard", ["0.0.0.0", "[::]"])
async def test_call_to_secondary_address_is_answered_from_it(callees, wildcard, socket_type):
    loop = asyncio.get_running_loop()
    settings = make_telephony_settings({"listen": f"{wildcard}:0"})
    async with TelephonyServer(settings, callees) as server, asyncio.timeout(10):
        # A connected socket receives from only one address, like a peer behind NAT or a firewall.
        with socket.socket(type=socket_type) as peer_socket:
            peer_socket.bind(("127.0.0.1", 0))
            peer_socket.connect(("127.0.0.2", server.sip_address.port))
            peer_socket.setblocking(False)
            peer_socket.send(SipRequestBuilder().build_request("INVITE", make_sdp(host="127.0.0.1")))
            received_data = b""
            while b"a=sendrecv" not in received_data:
                received_data += await loop.sock_recv(peer_socket, 4096)

    assert b"Contact: <sip:ivrasv@127.0.0.2:" in received_data
    assert b"c=IN IP4 127.0.0.2" in received_data


@pytest.mark.parametrize("callee_hangs_up", [True, False])
async def test_ended_session_is_freed_without_garbage_collector(client, callees, callee_hangs_up, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    async with TelephonyServer(make_telephony_settings(), callees) as server:
        caller, callee = await place_call(client, server, callees)
        session_reference = weakref.ref(callee.leg.session)

        (callee if callee_hangs_up else caller).leg.end_call()
        del callee

        await async_wait_until(lambda: session_reference() is None, 10)


async def test_close_hangs_up_live_calls(client, callees):
    async with TelephonyServer(make_telephony_settings(), callees) as server:
        caller, callee = await place_call(client, server, callees)

    assert callee.cause is HangupCause.SHUTDOWN
    assert await async_wait_until(lambda: caller.cause) is HangupCause.HUNG_UP


async def test_listener_exception_ends_only_its_call(client, callees):
    async with TelephonyServer(make_telephony_settings(), callees) as server:
        failing_caller, failing_callee = await place_call(client, server, callees)
        healthy_caller, healthy_callee = await place_call(client, server, callees)

        failing_callee.on_audio = lambda samples: 1 / 0
        await async_wait_until(lambda: failing_caller.cause)
        healthy_caller.leg.send_dtmf("5")

        assert await async_wait_until(lambda: healthy_callee.digits) == "5"
        assert (failing_callee.cause, healthy_callee.cause) == (HangupCause.INTERNAL_ERROR, None)


def make_digit_packet(digit):
    return make_rtp_packet(1, 0, bytes([digit, 0x8A, 0x03, 0x20]), payload_type=0x80 | 101)


async def test_datagrams_from_unknown_source_do_not_affect_call(callees):
    datagrams = [
        b"",
        b"\r\n\r\n",
        bytes(range(256)),
        b"INVITE sip:1 SIP/2.0\r\n\r\n",
        b"x" * 60000,
        make_digit_packet(9),
    ]
    async with TelephonyServer(make_telephony_settings({"rtp_ports": (31000, 31100)}), callees) as server:
        with UdpSipPeer(server.sip_address) as peer, open_loopback_socket() as unknown_socket:
            await peer.complete_invite()
            callee = await callees.wait_for_call()
            assert 31000 <= peer.server_rtp_address[1] <= 31100

            for datagram in datagrams:
                unknown_socket.sendto(datagram, server.sip_address)
                unknown_socket.sendto(datagram, peer.server_rtp_address)
            peer.send_rtp(make_digit_packet(1))

            assert await async_wait_until(lambda: callee.digits) == "1"
            assert server.legs == {callee.leg}


async def test_dropped_packets_are_counted_and_logged(callees):
    async with TelephonyServer(make_telephony_settings(), callees) as server:
        with UdpSipPeer(server.sip_address) as peer, open_loopback_socket() as other_socket:
            await peer.complete_invite()
            callee = await callees.wait_for_call()
            peer.send_rtp(make_digit_packet(1))
            other_socket.sendto(make_digit_packet(9), peer.server_rtp_address)
            peer.send_rtp(make_digit_packet(2))
            await async_wait_until(lambda: callee.digits == "12")
            with capture_logs() as events:
                callee.leg.end_call()

    assert callee.leg.stats.dropped == 1
    assert [(event["event"], event["packets"]) for event in events] == [("rtp-dropped", 1)]


async def test_oversized_message_closes_its_connection(callees):
    async with TelephonyServer(make_telephony_settings(), callees) as server:
        reader, writer = await asyncio.open_connection(*server.sip_address)
        writer.write(b"\r\n\r\n")
        assert await reader.readexactly(2) == b"\r\n"

        writer.write(b"INVITE sip:1@a SIP/2.0\r\nContent-Length: 99999\r\n\r\n")

        assert await reader.read() == b""
        writer.close()


async def test_dial_with_untrusted_certificate_fails(client, callees, certificate):
    settings = make_telephony_settings({"listen_tls": "127.0.0.1:0", "certificate": certificate})
    async with TelephonyServer(settings, callees) as server:
        with pytest.raises(CallFailedError, match="certificate"):
            await client.dial(f"sips:1@{server.tls_address}")


async def test_dial_with_invalid_uri_raises_input_error(client):
    with pytest.raises(InputError, match='"1001" is not a SIP address'):
        await client.dial("1001")


async def test_start_with_port_in_use_raises_config_error(client):
    with pytest.raises(ConfigError, match=f"SIP on {client.sip_address}: Address already in use"):
        await TelephonyServer(make_telephony_settings({"listen": client.sip_address})).start()


async def test_start_with_missing_certificate_raises_config_error(tmp_path):
    settings = make_telephony_settings({"listen_tls": "127.0.0.1:0", "certificate": tmp_path / "none.pem"})

    with pytest.raises(ConfigError, match=r"none\.pem can't be served: No such file"):
        await TelephonyServer(settings).start()
