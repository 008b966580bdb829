"""Outgoing REGISTER requests: authentication, refresh and backoff."""

import hashlib
import re

import pytest

from ivrasv.telephony.settings import Registration
from ivrasv.telephony.sip.registration import RegistrationClient
from tests.support.sip_harness import PEER_FLOW, make_response


class FakeRegistrar:
    """Answers a RegistrationClient. `requests` holds the requests of the latest attempt."""

    def __init__(self, harness):
        settings = Registration(
            server="10.0.0.2:5060", user="77", password="secret", domain="pbx", expires=300
        )
        self.requests = []
        self._harness = harness
        self._client = RegistrationClient(harness.user_agent.client_transactions, settings)

    def run_attempt(self, *responses):
        """Answer each request with the next (status code, headers) pair, and return the result."""
        results = []
        self._client.register(PEER_FLOW, results.append)
        self.requests = self._harness.read_messages()
        for status_code, headers in responses:
            response = make_response(self.requests[-1], status_code, **headers)
            self.requests += self._harness.send_message(response)
        (result,) = results
        return result


@pytest.fixture
def registrar(harness):
    return FakeRegistrar(harness)


def make_challenge(nonce, suffix=""):
    return 401, {"WWW-Authenticate": f'Digest realm="pbx", nonce="{nonce}", qop="auth,auth-int"{suffix}'}


@pytest.mark.parametrize(("sip_algorithm", "hashlib_algorithm"), [("MD5", "md5"), ("SHA-256", "sha256")])
def test_stale_nonce_is_answered_with_correct_digest(registrar, sip_algorithm, hashlib_algorithm):
    def compute_digest(text):
        return hashlib.new(hashlib_algorithm, text.encode()).hexdigest()

    stale_challenge = make_challenge("n2", f", stale=TRUE, algorithm={sip_algorithm}")

    result = registrar.run_attempt(make_challenge("n1"), stale_challenge, (200, {}))

    assert ([request.cseq for request in registrar.requests], result.error) == ([1, 2, 3], None)
    parameters = dict(re.findall(r'(\w+)="?([^",]+)', registrar.requests[-1].get_header("authorization")))
    ha1 = compute_digest("77:pbx:secret")
    ha2 = compute_digest("REGISTER:sip:pbx")
    assert parameters["response"] == compute_digest(f"{ha1}:n2:00000001:{parameters['cnonce']}:auth:{ha2}")


def test_wrong_password_backs_off_until_success(registrar):
    results = [registrar.run_attempt(make_challenge("a"), make_challenge("b")) for _ in range(12)]

    delays = [result.delay_seconds for result in results]
    assert {result.error for result in results} == {"401 Test"}
    assert delays[0] <= 2 < delays[2] <= 8 < 150 <= delays[-1] <= 300

    registrar.run_attempt((200, {}))
    assert registrar.run_attempt((500, {})).delay_seconds <= 2


def test_retry_after_sets_retry_delay(registrar):
    assert registrar.run_attempt((503, {"Retry-After": "120"})).delay_seconds == 120


@pytest.mark.parametrize(
    ("headers", "delay_seconds"),
    [
        ({"Contact": "<sip:77@10.7.7.7>;expires=5, <sip:77@10.0.0.1:5060>;expires=60", "Expires": "999"}, 30),
        ({"Contact": "<sip:77@10.7.7.7>;expires=40"}, 20),
        ({"Expires": "1000"}, 936),
    ],
)
def test_refresh_delay_follows_granted_expiry(registrar, headers, delay_seconds):
    assert registrar.run_attempt((200, headers)).delay_seconds == delay_seconds


def test_423_raises_requested_expiry(registrar):
    registrar.run_attempt((500, {}))
    assert registrar.run_attempt((423, {"Min-Expires": "900"})).error == "423 Test"

    registrar.run_attempt((200, {}))

    assert registrar.requests[0].get_header("expires") == "900"
