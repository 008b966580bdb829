"""The REGISTER client for one binding (RFC 3261 §10.2)."""

import random
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import quote

from ivrasv.telephony.settings import Registration
from ivrasv.telephony.sip.client_transactions import (
    TRANSACTION_TIMEOUT_SECONDS,
    ClientTransactionLayer,
    OutgoingRequest,
)
from ivrasv.telephony.sip.digest import Credentials
from ivrasv.telephony.sip.headers import NameAddr, SipParseError
from ivrasv.telephony.sip.interfaces import Flow, format_contact
from ivrasv.telephony.sip.message import SipMessage, parse_leading_int

_INITIAL_BACKOFF_SECONDS = 2
_MAX_BACKOFF_SECONDS = 300
# This caps the delays that a registrar can impose through Expires or Retry-After.
_MAX_DELAY_SECONDS = 3600
_MAX_REASON_PHRASE_LENGTH = 80


@dataclass(frozen=True, slots=True)
class RegistrationResult:
    delay_seconds: float
    """The time until the next refresh or retry."""
    error: str | None = None


class RegistrationClient:
    """Sends REGISTER requests, and computes when the next one is due."""

    def __init__(self, transactions: ClientTransactionLayer, settings: Registration) -> None:
        self.credentials = Credentials(
            settings.auth_user or settings.user, settings.password.get_secret_value()
        )
        host = settings.server.host
        self._domain = settings.domain or (f"[{host}]" if ":" in host else host)
        self._user = quote(settings.user, safe="+*")
        self.address_of_record = f"{self._user}@{self._domain}"
        self._transactions = transactions
        self._expires_seconds = settings.expires
        self._call_id = secrets.token_hex(16)
        self._from_tag = secrets.token_hex(8)
        self._cseq = 0
        self._failure_count = 0

    def register(self, flow: Flow, on_result: Callable[[RegistrationResult], None]) -> None:
        """Create or refresh the binding, and call `on_result` once."""
        self._transactions.send_request(
            flow,
            lambda: self._build_request(flow, self._expires_seconds),
            lambda response: on_result(self._handle_response(response, flow)),
            self.credentials,
        )

    def unregister(self, flow: Flow) -> None:
        self._transactions.send_request(
            flow, lambda: self._build_request(flow, expires_seconds=0), credentials=self.credentials
        )

    def record_failure(self, error: str, min_delay_seconds: float = 0) -> RegistrationResult:
        """Return a result with exponential backoff, and jitter to desynchronise daemons (RFC 5626 §4.5)."""
        max_backoff_seconds = min(_INITIAL_BACKOFF_SECONDS * 2**self._failure_count, _MAX_BACKOFF_SECONDS)
        self._failure_count += 1
        backoff_seconds = random.uniform(max_backoff_seconds / 2, max_backoff_seconds)
        return RegistrationResult(max(min(min_delay_seconds, _MAX_DELAY_SECONDS), backoff_seconds), error)

    def _handle_response(self, response: SipMessage | None, flow: Flow) -> RegistrationResult:
        if response is None:
            return self.record_failure("no response")
        if response.status_code >= 300:
            min_expires_seconds = parse_leading_int(response.get_header("min-expires"), 0)
            self._expires_seconds = max(self._expires_seconds, min_expires_seconds)
            return self.record_failure(
                f"{response.status_code} {response.reason_phrase[:_MAX_REASON_PHRASE_LENGTH]}",
                min_delay_seconds=parse_leading_int(response.get_header("retry-after"), 0),
            )
        granted_seconds = self._get_granted_expiry(response, flow)
        if not granted_seconds:
            return self.record_failure("the registrar granted an expiry of 0 seconds")
        self._failure_count = 0
        # The refresh starts early enough to complete all its retransmissions before the binding expires.
        delay_seconds = max(granted_seconds / 2, granted_seconds - 2 * TRANSACTION_TIMEOUT_SECONDS)
        return RegistrationResult(min(delay_seconds, _MAX_DELAY_SECONDS))

    def _format_contact(self, flow: Flow) -> str:
        return format_contact(self._transactions.transport, flow, self._user)

    def _build_request(self, flow: Flow, expires_seconds: int) -> OutgoingRequest:
        self._cseq += 1
        address = f"<sip:{self.address_of_record}>"
        return OutgoingRequest(
            "REGISTER",
            f"sip:{self._domain}",
            self._cseq,
            from_address=f"{address};tag={self._from_tag}",
            to_address=address,
            call_id=self._call_id,
            headers=(("Contact", self._format_contact(flow)), ("Expires", str(expires_seconds))),
        )

    def _get_granted_expiry(self, response: SipMessage, flow: Flow) -> int:
        """Return the expiry of the local binding in seconds.

        A 200 lists every binding. If the registrar rewrote the local Contact, the shortest expiry is safe.
        """
        default_seconds = parse_leading_int(response.get_header("expires"), self._expires_seconds)
        local_uri = NameAddr.parse(self._format_contact(flow)).uri
        bindings = []
        with suppress(SipParseError):
            bindings = response.get_addresses("contact")
        local_bindings = [
            binding
            for binding in bindings
            if (binding.uri.host, binding.uri.port) == (local_uri.host, local_uri.port)
        ]
        expiries = (
            parse_leading_int(binding.parameters.get("expires", ""), default_seconds)
            for binding in local_bindings or bindings
        )
        return min(expiries, default=default_seconds)
