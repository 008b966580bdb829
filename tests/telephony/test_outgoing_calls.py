"""The UAC side of an INVITE session."""

from ivrasv.telephony.sip.digest import Credentials
from ivrasv.telephony.sip.invite_session import SessionState
from tests.support.sip_harness import get_methods, make_response, make_sdp


def test_retransmitted_200_is_acknowledged_again(harness):
    invite = harness.place_call()
    response = make_response(
        invite, 200, make_sdp(), Record_Route="<sip:p2;lr>, <sip:10.0.0.2;lr>", Contact="<sip:far@h>"
    )

    acks = harness.send_message(response) + harness.send_message(response)

    assert [(ack.method, ack.request_uri_text, ack.cseq) for ack in acks] == [("ACK", "sip:far@h", 1)] * 2
    assert acks[0].get_headers("route") == ["<sip:10.0.0.2;lr>", "<sip:p2;lr>"]
    assert harness.listener.confirmation_count == 1


def test_200_from_second_fork_is_hung_up(harness):
    invite = harness.place_call()
    harness.send_message(make_response(invite, 200, make_sdp()))

    ack, bye = harness.send_message(make_response(invite, 200, make_sdp(), tag="fork"))

    assert (ack.method, ack.to_address.tag) == ("ACK", "fork")
    assert (bye.method, bye.to_address.tag) == ("BYE", "fork")
    assert (harness.session.state, harness.listener.cause) == (SessionState.CONFIRMED, None)


def test_rejection_is_acknowledged_within_its_transaction(harness):
    invite = harness.place_call()

    (ack,) = harness.send_message(make_response(invite, 486))

    assert (ack.method, ack.via.branch) == ("ACK", invite.via.branch)
    assert harness.listener.closing_message.status_code == 486


def test_200_that_crosses_cancel_after_ringing_timeout_is_hung_up(harness):
    invite = harness.place_call()
    assert get_methods(harness.advance_clock(0.5)) == ["INVITE"]
    harness.send_message(make_response(invite, 180))

    assert get_methods(harness.advance_clock(31.5)) == ["CANCEL"]
    assert get_methods(harness.send_message(make_response(invite, 200, make_sdp()))) == ["ACK", "BYE"]
    assert harness.listener.confirmation_count == 0


def test_hang_up_before_200_defers_bye(harness):
    invite = harness.place_call()

    harness.session.hang_up([])

    assert (harness.session.state, harness.read_messages()) == (SessionState.BYE_PENDING, [])
    assert get_methods(harness.send_message(make_response(invite, 200, make_sdp()))) == ["ACK", "BYE"]
    assert (harness.session.state, harness.listener.confirmation_count) == (SessionState.CLOSED, 0)


def test_ack_repeats_credentials_of_invite(harness):
    first_invite = harness.place_call(Credentials("77", "secret"))
    challenge = make_response(first_invite, 407, Proxy_Authenticate='Digest realm="pbx", nonce="n"')
    _, second_invite = harness.send_message(challenge)

    (ack,) = harness.send_message(make_response(second_invite, 200, make_sdp()))

    assert ack.get_header("proxy-authorization") == second_invite.get_header("proxy-authorization")
    assert ack.get_header("proxy-authorization").startswith("Digest ")
