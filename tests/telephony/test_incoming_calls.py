"""The UAS side: transactions, routing, rejections, transfers and INFO."""

import pytest

from ivrasv.telephony.leg import HangupCause
from ivrasv.telephony.sip.digest import Credentials
from ivrasv.telephony.sip.interfaces import Flow
from ivrasv.telephony.sip.invite_session import SessionState
from ivrasv.telephony.sip.message import SipMessage
from tests.support.sip_harness import PEER_FLOW, SipHarness, get_methods, make_response, make_sdp

OUTCOME_HEADERS = [("X-Ivrasv-Result", "accept")]


def get_status_codes(messages):
    return [message.status_code for message in messages]


def test_retransmitted_requests_create_one_call(harness):
    invite = harness.build_request("INVITE", make_sdp())
    (first_response,) = harness.send_message(invite)
    (second_response,) = harness.send_message(invite)
    harness.send_ack()
    harness.send_ack()
    bye = harness.build_request("BYE")
    assert get_status_codes(harness.send_message(bye) + harness.send_message(bye)) == [200, 200]
    (late_response,) = harness.send_message(invite)

    assert first_response.body == second_response.body == late_response.body
    assert len(harness.answered_sessions) == 1
    assert (harness.listener.confirmation_count, harness.listener.cause) == (1, HangupCause.HUNG_UP)
    assert harness.clock.idle


def test_merged_invite_gets_482(harness):
    harness.complete_invite()
    harness.to_tag = ""

    response = harness.send_request("INVITE", make_sdp(), cseq=1, Via="SIP/2.0/UDP 10.0.0.2;branch=z9hG4bKb")

    assert response.status_code == 482


def test_200_is_retransmitted_until_matching_ack(harness):
    harness.send_request("INVITE", make_sdp())
    assert get_status_codes(harness.advance_clock(1.6)) == [200, 200]

    harness.send_ack(cseq=9)
    assert (harness.session.state, harness.listener.confirmation_count) == (SessionState.ANSWERED, 0)

    harness.send_ack()
    assert (harness.session.state, harness.listener.confirmation_count) == (SessionState.CONFIRMED, 1)
    assert harness.advance_clock(60) == []


@pytest.mark.parametrize(
    ("own_pbx", "media_host", "confirmation_count"),
    [(False, "10.0.0.2", 1), (False, "9.9.9.9", 0), (True, "10.0.0.2", 0)],
)
def test_ack_with_wrong_tag_is_accepted_only_if_spoofing_is_harmless(own_pbx, media_host, confirmation_count):
    harness = SipHarness([{"addresses": ["10.0.0.2"], "own_pbx": own_pbx}])
    harness.send_request("INVITE", make_sdp(host=media_host))
    harness.to_tag = "wrong"

    harness.send_ack()

    assert harness.listener.confirmation_count == confirmation_count


def test_register_is_accepted_without_timers(harness):
    response = harness.send_request("REGISTER", Expires="60")

    assert response.get_headers("contact") == ["<sip:555@10.0.0.2:5060>;expires=60"]
    assert harness.send_request("REGISTER", Expires="0", Contact="*").status_code == 200
    assert harness.clock.idle


def test_ack_timeout_sends_bye(harness):
    harness.send_request("INVITE", make_sdp())

    assert get_methods(harness.advance_clock(32)) == ["INVITE"] * 10 + ["BYE"]
    assert (harness.listener.confirmation_count, harness.listener.cause) == (0, HangupCause.PEER_LOST)
    assert get_methods(harness.advance_clock(60)) == ["BYE"] * 10
    assert harness.clock.idle


def test_cancel_that_crosses_200_ends_call_unconfirmed(harness):
    invite_response = harness.send_request("INVITE", make_sdp())

    cancel_response = harness.send_request("CANCEL")

    assert cancel_response.status_code == 200
    assert cancel_response.to_address.tag == invite_response.to_address.tag
    assert harness.session.state is SessionState.BYE_PENDING
    assert get_methods(harness.send_ack()) == ["BYE"]
    assert (harness.listener.confirmation_count, harness.listener.cause) == (0, HangupCause.HUNG_UP)


def test_cancel_after_ack_has_no_effect(harness):
    harness.complete_invite()

    assert harness.send_request("CANCEL").status_code == 200
    assert harness.send_request("CANCEL", cseq=9).status_code == 481
    assert harness.listener.cause is None


def test_bye_before_ack_closes_session(harness):
    harness.send_request("INVITE", make_sdp())

    assert harness.send_request("BYE").status_code == 200
    assert harness.send_ack(cseq=1) == []
    assert (harness.session.state, harness.listener.confirmation_count) == (SessionState.CLOSED, 0)
    assert harness.clock.idle


def test_reinvite_after_lost_ack_confirms_session(harness):
    harness.send_request("INVITE", make_sdp())

    assert harness.send_request("INVITE", make_sdp()).status_code == 200
    assert harness.listener.confirmation_count == 1


def test_reinvite_before_expected_answer_gets_491(harness):
    harness.send_request("INVITE")

    assert harness.send_request("INVITE", make_sdp()).status_code == 491
    assert harness.session.state is SessionState.ANSWERED


def test_bye_is_retransmitted_until_final_response(harness):
    harness.complete_invite()
    harness.session.hang_up([])

    bye, retransmitted_bye = harness.advance_clock(0.6)
    assert bye.via.branch == retransmitted_bye.via.branch

    harness.send_message(make_response(bye, 100))
    assert get_methods(harness.advance_clock(1)) == ["BYE"]

    harness.send_message(make_response(bye, 200))
    harness.send_message(make_response(bye, 200))
    assert harness.clock.idle


def test_out_of_order_reinvite_gets_500(harness):
    harness.complete_invite()
    older_reinvite = harness.build_request("INVITE", make_sdp("m=audio 1000 RTP/AVP 0"))
    harness.complete_invite(make_sdp("m=audio 2000 RTP/AVP 0"))

    assert get_status_codes(harness.send_message(older_reinvite)) == [500]
    assert harness.listener.media.remote_address == ("10.0.0.2", 2000)


@pytest.mark.parametrize(
    ("record_route", "request_uri", "routes"),
    [
        ("<sip:10.0.0.2;lr>, <sip:p2;lr>", "sip:555@10.9.9.9", ["<sip:10.0.0.2;lr>", "<sip:p2;lr>"]),
        ("<sip:10.0.0.2>, <sip:p2;lr>", "sip:10.0.0.2", ["<sip:p2;lr>", "<sip:555@10.9.9.9>"]),
    ],
    ids=["loose", "strict"],
)
def test_bye_follows_route_set(harness, record_route, request_uri, routes):
    harness.complete_invite(Record_Route=record_route, Contact="<sip:555@10.9.9.9>")

    harness.session.hang_up([])

    (bye,) = harness.read_messages()
    assert (bye.request_uri_text, bye.get_headers("route")) == (request_uri, routes)
    assert harness.last_destination == PEER_FLOW


def test_bye_bypasses_proxy_without_record_route(harness):
    phone_flow = Flow("udp", "10.9.9.9", 5062)
    vias = "SIP/2.0/UDP 10.0.0.2;branch=z9hG4bK1, SIP/2.0/UDP 10.9.9.9:5062;branch=z9hG4bK2"
    harness.send_request("INVITE", make_sdp(), Via=vias, Contact="<sip:555@10.9.9.9:5062>")
    harness.send_ack(flow=phone_flow)

    harness.session.hang_up([])

    assert (get_methods(harness.read_messages()), harness.last_destination) == (["BYE"], phone_flow)


@pytest.mark.parametrize(
    ("sent_by", "expected_port", "added_parameters"),
    [
        ("192.168.1.5:5060;rport", 40000, {"received": "10.0.0.2", "rport": "40000"}),
        ("192.168.1.5:5060", 40000, {"received": "10.0.0.2"}),
        ("10.0.0.2:5062", 5062, {}),
    ],
    ids=["rport", "nat", "asymmetric"],
)
def test_destination_port_depends_on_via(harness, sent_by, expected_port, added_parameters):
    response = harness.complete_invite(
        flow=Flow("udp", "10.0.0.2", 40000),
        Via=f"SIP/2.0/UDP {sent_by};branch=b",
        Contact=f"<sip:555@{sent_by.partition(';')[0]}>",
    )
    assert response.via.parameters == {"branch": "b", **added_parameters}
    assert harness.last_destination.port == expected_port

    harness.session.hang_up([])
    assert harness.last_destination == Flow("udp", "10.0.0.2", expected_port)


def test_bye_after_connection_closed_goes_to_contact(harness):
    flow = Flow("tcp", "10.0.0.2", 40000)
    harness.transport.open_flows.add(flow)
    assert "transport=tcp" in harness.complete_invite(flow=flow).get_header("contact")
    assert harness.last_destination == flow

    harness.transport.open_flows.clear()
    harness.session.hang_up([])

    assert get_methods(harness.advance_clock(10)) == ["BYE"]
    assert harness.last_destination == Flow("tcp", "10.0.0.2", 5060)


@pytest.mark.parametrize(
    ("method", "out_of_dialog_status_code"),
    [("OPTIONS", 200), ("NOTIFY", 200), ("UPDATE", 481), ("INFO", 481)],
)
def test_request_without_body_is_answered_in_every_state(harness, method, out_of_dialog_status_code):
    assert harness.send_request(method).status_code == out_of_dialog_status_code

    harness.send_request("INVITE", make_sdp())
    assert harness.send_request(method).status_code == 200

    harness.send_ack(cseq=2)
    assert harness.send_request(method).status_code == 200
    assert (harness.listener.confirmation_count, harness.listener.cause) == (1, None)

    harness.send_request("BYE")
    assert harness.send_request(method).status_code == 481


@pytest.mark.parametrize(
    ("method", "overrides", "status_code"),
    [
        ("SUBSCRIBE", {}, 405),
        ("REFER", {}, 405),
        ("INVITE", {"uri": "mailto:a@b"}, 416),
        ("INVITE", {"uri": "sip:@:"}, 400),
        ("INVITE", {"Require": "100rel, precondition"}, 420),
        ("INVITE", {"Supported": "timer", "Session-Expires": "30"}, 422),
        ("INVITE", {"X-Ivrasv-Ticket": "t"}, 403),
        ("INVITE", {"uri": "sip:ticket@h"}, 403),
    ],
)
def test_unsupported_request_is_rejected(harness, method, overrides, status_code):
    assert harness.send_request(method, make_sdp(), **overrides).status_code == status_code
    assert harness.answered_sessions == []


@pytest.mark.parametrize("method", ["INVITE", "OPTIONS"])
def test_request_while_draining_gets_503_with_retry_after(harness, method):
    harness.admission.draining = True

    response = harness.send_request(method, make_sdp())

    assert (response.status_code, response.get_header("retry-after")) == (503, "5")


def test_invite_from_unlisted_peer_creates_no_state(harness):
    assert harness.send_request("INVITE", make_sdp(), Flow("udp", "10.6.6.6", 5060)).status_code == 403
    assert harness.answered_sessions == []
    assert harness.clock.idle
    assert harness.user_agent.server_transactions.cached_response_count == 0


@pytest.mark.parametrize(
    ("host", "status_code", "media_host"),
    [("10.6.6.6", 403, "10.0.0.2"), ("10.0.0.9", 481, "10.0.0.2"), ("10.0.0.3", 200, "10.0.0.3")],
    ids=["unlisted", "other-peer", "same-peer"],
)
def test_reinvite_redirects_audio_only_from_same_peer(harness, host, status_code, media_host):
    harness.complete_invite()

    response = harness.send_request("INVITE", make_sdp(host=host), Flow("udp", host, 5060))

    assert (response.status_code, harness.listener.media.remote_address) == (status_code, (media_host, 4000))


def test_sips_invite_gets_sips_contact(harness):
    response = harness.complete_invite(flow=Flow("tls", "10.0.0.2", 5061), uri="sips:1001@10.0.0.1")

    assert response.get_header("contact") == "<sips:ivrasv@10.0.0.1:5060>"


def test_tls_call_rejects_plaintext_request(harness):
    harness.complete_invite(flow=Flow("tls", "10.0.0.2", 5061))

    assert (harness.send_request("BYE").status_code, harness.listener.cause) == (481, None)


def test_rejected_reinvite_changes_neither_media_nor_target(harness):
    harness.complete_invite()
    unusable_offer = make_sdp("m=audio 4000 RTP/AVP 18")

    assert harness.send_request("INVITE", unusable_offer, Contact="<sip:new@h>").status_code == 488
    assert harness.send_request("INVITE", make_sdp(host="10.0.0.3"), Contact="<sip:@:>").status_code == 400

    assert harness.listener.media.remote_address == ("10.0.0.2", 4000)
    harness.session.hang_up([])
    assert harness.read_messages()[0].request_uri_text == "sip:555@10.0.0.2:5060"


@pytest.mark.parametrize(("status_code", "header"), [(401, "WWW-Authenticate"), (407, "Proxy-Authenticate")])
@pytest.mark.parametrize(
    ("second_via", "expected_methods"),
    [("", ["BYE"]), (", SIP/2.0/UDP 9.9.9.9;branch=b", [])],
    ids=["direct", "proxied"],
)
def test_in_dialog_challenge_is_answered_only_without_proxy(
    harness, status_code, header, second_via, expected_methods
):
    harness.credentials = Credentials("77", "secret")
    harness.complete_invite(Via=f"SIP/2.0/UDP 10.0.0.2;branch=a{second_via}")
    harness.session.hang_up([])
    (bye,) = harness.read_messages()

    challenge = make_response(bye, status_code, **{header: 'Digest realm="pbx", nonce="chosen"'})

    assert get_methods(harness.send_message(challenge)) == expected_methods


@pytest.mark.parametrize("scenario", ["succeeded", "failed", "rejected", "timed-out"])
def test_transfer_ends_with_bye_that_has_outcome(harness, scenario):
    harness.complete_invite()
    harness.session.transfer_call("sip:500@pbx", OUTCOME_HEADERS)
    (refer,) = harness.read_messages()
    assert (refer.get_header("refer-to"), refer.get_header("x-ivrasv-result")) == ("<sip:500@pbx>", "accept")

    messages = harness.send_message(make_response(refer, 603 if scenario == "rejected" else 202))
    if scenario != "rejected":
        headers = {"Event": "refer", "Content-Type": "message/sipfrag"}
        assert harness.send_request("NOTIFY", "SIP/2.0 100 Trying", **headers).status_code == 200
        if scenario == "timed-out":
            messages = harness.advance_clock(32)
        else:
            sipfrag = f"SIP/2.0 {200 if scenario == 'succeeded' else 486} X"
            messages = harness.send_message(harness.build_request("NOTIFY", sipfrag, **headers))

    assert (messages[-1].method, messages[-1].get_header("x-ivrasv-result")) == ("BYE", "accept")


def test_every_transmission_with_outcome_is_pbx_only(harness):
    """This covers a REFER, its retry with credentials, the BYE, and the retransmissions of each."""
    harness.credentials = Credentials("77", "secret")
    harness.complete_invite()
    harness.session.transfer_call("sip:500@pbx", OUTCOME_HEADERS)
    refer, _ = harness.advance_clock(0.6)
    harness.send_message(make_response(refer, 401, WWW_Authenticate='Digest realm="pbx", nonce="n"'))
    harness.advance_clock(100)

    transmissions = {
        (SipMessage(data).method, b"X-Ivrasv-Result" in data, pbx_only)
        for _, data, pbx_only in harness.transport.sent_messages
    }

    assert transmissions == {("INVITE", False, False), ("REFER", True, True), ("BYE", True, True)}


def test_bye_without_outcome_is_not_pbx_only(harness):
    harness.complete_invite()

    harness.session.hang_up([])

    assert get_methods(harness.read_messages()) == ["BYE"]
    assert not harness.transport.sent_messages[-1].pbx_only


@pytest.mark.parametrize(
    ("subtype", "body", "digits"),
    [
        ("dtmf-relay", "Signal=5\r\nDuration=160\r\n", "5"),
        ("dtmf-relay", "Duration=1\nsignal = 11", "#"),
        ("dtmf-relay", "Signal=16\r\n", ""),
        ("dtmf", "*", "*"),
    ],
)
def test_retransmitted_info_digit_is_counted_once(harness, subtype, body, digits):
    harness.complete_invite()
    info = harness.build_request("INFO", body, Content_Type=f"application/{subtype}")

    assert get_status_codes(harness.send_message(info) + harness.send_message(info)) == [200, 200]
    assert harness.listener.digits == digits


def test_info_without_valid_digit_gets_400(harness):
    harness.complete_invite()

    response = harness.send_request("INFO", "Signal=x\r\n", Content_Type="application/dtmf-relay")

    assert (response.status_code, harness.listener.digits) == (400, "")
