"""Wildcard listeners and advertised addresses."""

import pytest

from ivrasv.telephony.server import TelephonyServer
from tests.support.legs import (
    CallCollector,
    RecordingLegListener,
    make_telephony_settings,
    make_tone,
    measure_tone_seconds,
)
from tests.support.waiting import async_wait_until

pytestmark = pytest.mark.peers


def get_contact_and_media_hosts(leg):
    return leg.session.dialog.remote_target.host, leg._media.remote_address[0]


@pytest.mark.parametrize("transport", ["udp", "tcp"])
@pytest.mark.parametrize(
    ("listen_host", "client_host"), [("0.0.0.0", "127.0.0.1"), ("[::]", "127.0.0.1"), ("[::]", "[::1]")]
)
async def test_wildcard_listener_advertises_address_that_caller_reached(listen_host, client_host, transport):
    server_settings = make_telephony_settings({"listen": f"{listen_host}:5060"})
    async with (
        TelephonyServer(server_settings, CallCollector(make_tone(500, 0.5))),
        TelephonyServer(make_telephony_settings({"listen": f"{client_host}:0"})) as client,
    ):
        caller = RecordingLegListener(await client.dial(f"sip:1@{client_host};transport={transport}"))
        await async_wait_until(lambda: measure_tone_seconds(500, caller.audio) > 0.2)
        assert get_contact_and_media_hosts(caller.leg) == (client_host.strip("[]"),) * 2


@pytest.mark.parametrize(
    ("local_networks", "expected_host"), [([], "127.0.0.9"), (["127.0.0.0/8"], "127.0.0.1")]
)
async def test_advertised_address_is_sent_only_outside_local_networks(
    local_networks, expected_host, telephony_client
):
    sip = {"listen": "0.0.0.0:5060", "advertise": "127.0.0.9", "local_networks": local_networks}
    async with TelephonyServer(make_telephony_settings(sip), CallCollector()):
        leg = await telephony_client.dial("sip:1@127.0.0.1")
        assert get_contact_and_media_hosts(leg) == (expected_host, expected_host)
