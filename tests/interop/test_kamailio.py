"""A real daemon, registered as an extension of a Kamailio proxy."""

import asyncio

import pytest

from ivrasv.softphone.caller import SimulatedCaller, build_dtmf_responses
from tests.support.clips import load_prompt_templates
from tests.support.programs import run_kamailio_registrar
from tests.support.waiting import wait_until

pytestmark = pytest.mark.peers

SETTINGS_TEMPLATE = """
[telephony]
peers = []
sip.listen = "127.0.0.1:5070"

[[telephony.sip.registrations]]
server = "127.0.0.1:5060"
transport = "{transport}"
user = "7000"
password = "secret"
"""


@pytest.mark.parametrize("transport", ["udp", "tcp"])
async def test_call_through_late_registrar_is_accepted(
    transport, exit_stack, tmp_path, start_daemon, telephony_client, john_voice
):
    daemon = start_daemon(SETTINGS_TEMPLATE.format(transport=transport))
    exit_stack.enter_context(run_kamailio_registrar(tmp_path / "kamailio.log"))
    wait_until(lambda: daemon.read_events("registered"))
    await asyncio.sleep(12)  # Longer than the expiry that Kamailio grants.

    caller = SimulatedCaller(load_prompt_templates(), john_voice.render_text, build_dtmf_responses("1001"))
    transcript = await caller.run_call(await telephony_client.dial("sip:7000@127.0.0.1:5060"))

    [event] = daemon.wait_for_call_events(1)
    assert event["result"] == "accept"
    assert event["account_pseudonym"]
    assert transcript.outcome is None, "a peer without own_pbx must not receive the outcome"
