"""Session timers (RFC 4028)."""

import pytest

from ivrasv.telephony.leg import HangupCause
from tests.support.sip_harness import AUDIO_STREAM, get_methods, make_response, make_sdp


@pytest.mark.parametrize("method", ["INVITE", "UPDATE"])
def test_session_expires_when_peer_stops_refreshing(harness, method):
    timer_headers = {"Supported": "timer", "Session-Expires": "90"}
    assert harness.complete_invite(**timer_headers).get_header("require") == "timer"
    for _ in range(3):
        assert harness.advance_clock(45) == []
        harness.send_request(method, make_sdp() if method == "INVITE" else "", **timer_headers)
        harness.send_ack()

    assert get_methods(harness.advance_clock(60)) == ["BYE"]
    assert harness.listener.cause is HangupCause.PEER_LOST


@pytest.mark.parametrize("method", ["INVITE", "UPDATE"])
def test_local_refresher_refreshes_until_481(harness, method):
    is_invite = method == "INVITE"
    response = harness.complete_invite(Supported="timer", Session_Expires="90;refresher=uas", Allow=method)
    for _ in range(3):
        (refresh,) = harness.advance_clock(45)
        assert (refresh.method, refresh.body) == (method, response.body if is_invite else b"")
        refresh_response = make_response(refresh, 200, make_sdp(), Session_Expires="90;refresher=uac")
        assert get_methods(harness.send_message(refresh_response)) == (["ACK"] if is_invite else [])

    (refresh,) = harness.advance_clock(45)

    assert harness.send_message(make_response(refresh, 481))[-1].method == "BYE"


def test_refresh_uses_largest_min_se(harness):
    harness.complete_invite(Session_Expires="200", Min_SE="150", Allow="UPDATE")
    (refresh,) = harness.advance_clock(100)
    assert harness.send_message(make_response(refresh, 422, Min_SE="300")) == []
    (retry,) = harness.advance_clock(3)

    assert refresh.get_header("min-se") == "150"
    assert refresh.get_header("session-expires") == "200;refresher=uac"
    assert retry.get_header("min-se") == "300"
    assert retry.get_header("session-expires") == "300;refresher=uac"


def test_refresh_is_not_retried_after_same_error_twice(harness):
    harness.complete_invite(Session_Expires="200", Min_SE="150", Allow="UPDATE")
    for delay_seconds, status_code in (100, 422), (3, 403), (3, 403):
        (refresh,) = harness.advance_clock(delay_seconds)
        harness.send_message(make_response(refresh, status_code, Min_SE="300"))

    assert harness.advance_clock(60) == []
    assert get_methods(harness.advance_clock(2)) == ["BYE"]
    assert harness.listener.cause is HangupCause.PEER_LOST


def test_require_timer_implies_support(harness):
    response = harness.complete_invite(Require="timer", Session_Expires="90;refresher=uac")

    assert response.get_header("session-expires") == "90;refresher=uac"


def test_refresh_after_glare_is_retried(harness):
    harness.complete_invite(Session_Expires="90")
    (refresh,) = harness.advance_clock(45)

    assert harness.send_request("INVITE", make_sdp()).status_code == 491
    assert get_methods(harness.send_message(make_response(refresh, 491))) == ["ACK"]
    assert get_methods(harness.advance_clock(3)) == ["INVITE"]


@pytest.mark.parametrize("direction", ["sendonly", "inactive", "recvonly"])
def test_refresh_on_hold_repeats_last_sdp_and_keeps_hold(harness, direction):
    harness.complete_invite()
    hold_offer = make_sdp(f"{AUDIO_STREAM}\r\na={direction}")
    hold_answer = harness.complete_invite(hold_offer, Session_Expires="90")

    (refresh,) = harness.advance_clock(45.1)
    harness.send_message(make_response(refresh, 200, hold_offer))

    assert (refresh.method, refresh.body) == ("INVITE", hold_answer.body)
    assert harness.listener.media.on_hold
