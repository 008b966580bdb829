"""Client transactions (RFC 3261 §17.1): retransmission, timeout and authentication of outgoing requests."""

import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace

from ivrasv.telephony.sip.digest import Credentials, build_authorization, is_nonce_stale
from ivrasv.telephony.sip.interfaces import Flow, LoopClock, RestartableTimer, TransportProtocol
from ivrasv.telephony.sip.message import Header, Headers, SipMessage, serialise_request

# The round-trip estimate and the maximum retransmission interval (§17.1.1.1, §17.1.2.2).
T1_SECONDS = 0.5
T2_SECONDS = 4.0
TRANSACTION_TIMEOUT_SECONDS = 64 * T1_SECONDS

# One challenge from a proxy, one from the server behind it, and one for a stale nonce.
_MAX_CHALLENGE_COUNT = 3

type ResponseHandler = Callable[[SipMessage | None], None]
"""Receives the final response, or None after a timeout or transport error.

For an INVITE it also receives every retransmitted 2xx, because each needs an ACK.
"""

type _TransactionKey = tuple[str, str]
"""The Via branch and the method (§17.1.3)."""


def ignore_response(response: SipMessage | None) -> None:
    """Serve as the handler of a request whose result does not matter."""


@dataclass(slots=True)
class OutgoingRequest:
    method: str
    uri: str
    cseq: int
    from_address: str
    to_address: str
    call_id: str
    routes: tuple[str, ...] = ()
    headers: tuple[Header, ...] = ()
    body: bytes = b""
    contains_outcome: bool = False
    """Whether `headers` disclose an outcome. The transport then checks the recipient at each transmission."""

    def serialise(self, via: str) -> bytes:
        headers: Headers = [
            ("Via", via),
            ("Max-Forwards", "70"),
            *(("Route", route) for route in self.routes),
            ("From", self.from_address),
            ("To", self.to_address),
            ("Call-ID", self.call_id),
            ("CSeq", f"{self.cseq} {self.method}"),
            *self.headers,
        ]
        return serialise_request(self.method, self.uri, headers, self.body)


class RetransmissionTimer:
    """Retransmits a message with exponential backoff until it is cancelled (timers A, E and G)."""

    def __init__(self, clock: LoopClock) -> None:
        self._timer = RestartableTimer(clock)

    def start(
        self,
        send: Callable[[], None],
        max_interval_seconds: float = T2_SECONDS,
        interval_seconds: float = T1_SECONDS,
    ) -> None:
        def retransmit() -> None:
            self.start(send, max_interval_seconds, min(2 * interval_seconds, max_interval_seconds))
            send()

        self._timer.start(interval_seconds, retransmit)

    def cancel(self) -> None:
        self._timer.cancel()


@dataclass(slots=True)
class _ClientTransaction:
    request: OutgoingRequest
    via: str
    flow: Flow
    on_response: ResponseHandler
    retransmission_timer: RetransmissionTimer
    timeout_timer: RestartableTimer
    proceeding: bool = False
    completed: bool = False


class ClientTransactionLayer:
    """Sends requests, and matches responses to them."""

    def __init__(self, transport: TransportProtocol, clock: LoopClock) -> None:
        self.transport = transport
        self.clock = clock
        self._transactions: dict[_TransactionKey, _ClientTransaction] = {}

    @property
    def has_pending_requests(self) -> bool:
        return not all(transaction.completed for transaction in self._transactions.values())

    def send_request(
        self,
        flow: Flow,
        build_request: Callable[[], OutgoingRequest],
        on_response: ResponseHandler = ignore_response,
        credentials: Credentials | None = None,
    ) -> None:
        """Send a request, and answer digest challenges with `credentials`.

        `build_request` is called for each attempt, and must increment the CSeq.
        """
        self._send_attempt(flow, build_request, on_response, credentials, authorizations=())

    def send_ack(self, flow: Flow, ack: OutgoingRequest, response: SipMessage) -> None:
        """Acknowledge a 2xx outside any transaction, with the credentials of its INVITE (§13.2.2.4)."""
        invite = self._transactions[response.via.branch, "INVITE"].request
        ack.headers = tuple((name, value) for name, value in invite.headers if name.endswith("Authorization"))
        self.transport.send(flow, ack.serialise(self._format_via(flow, _generate_branch())))

    def handle_response(self, response: SipMessage) -> None:
        key = (response.via.branch, response.method)
        transaction = self._transactions.get(key)
        if transaction is None:
            return
        is_invite = response.method == "INVITE"
        if response.status_code < 200:
            transaction.proceeding = True
            if is_invite:
                transaction.retransmission_timer.cancel()
            return
        if is_invite and response.status_code >= 300:
            ack = replace(
                transaction.request, method="ACK", to_address=response.to_address.text, headers=(), body=b""
            )
            self.transport.send(transaction.flow, ack.serialise(transaction.via))
        if not transaction.completed:
            self._complete_transaction(key, response)
        elif response.status_code < 300:
            transaction.on_response(response)

    def handle_flow_lost(self, flow: Flow) -> None:
        """Fail every pending transaction on `flow` (§17.1.4)."""
        for key, transaction in list(self._transactions.items()):
            if transaction.flow == flow and not transaction.completed:
                self._complete_transaction(key, None)

    def close(self) -> None:
        """Cancel all timers, and fail every pending transaction."""
        transactions, self._transactions = self._transactions, {}
        for transaction in transactions.values():
            transaction.retransmission_timer.cancel()
            transaction.timeout_timer.cancel()
            if not transaction.completed:
                transaction.on_response(None)

    def _send_attempt(
        self,
        flow: Flow,
        build_request: Callable[[], OutgoingRequest],
        on_response: ResponseHandler,
        credentials: Credentials | None,
        authorizations: tuple[Header, ...],
    ) -> None:
        """Send the request with the latest headers in `authorizations`, which has one per challenge."""
        request = build_request()
        latest_authorizations = dict(authorizations)
        request.headers += tuple(latest_authorizations.items())

        def retry_if_challenged(response: SipMessage | None) -> None:
            may_retry = len(authorizations) < _MAX_CHALLENGE_COUNT
            if may_retry and credentials and response and response.status_code in (401, 407):
                header = build_authorization(response, credentials, request.uri)
                # A second challenge of the same type means a wrong password, unless the nonce is stale.
                if header and (header[0] not in latest_authorizations or is_nonce_stale(response)):
                    self._send_attempt(
                        flow, build_request, on_response, credentials, (*authorizations, header)
                    )
                    return
            on_response(response)

        self._start_transaction(flow, request, retry_if_challenged, _generate_branch())

    def _format_via(self, flow: Flow, branch: str) -> str:
        sent_by = self.transport.get_advertised_address(flow)
        return f"SIP/2.0/{flow.transport.upper()} {sent_by};rport;branch={branch}"

    def _start_transaction(
        self, flow: Flow, request: OutgoingRequest, on_response: ResponseHandler, branch: str
    ) -> None:
        key = (branch, request.method)
        via = self._format_via(flow, branch)
        data = request.serialise(via)

        def transmit() -> None:
            self.transport.send(flow, data, pbx_only=request.contains_outcome)

        transaction = _ClientTransaction(
            request, via, flow, on_response, RetransmissionTimer(self.clock), RestartableTimer(self.clock)
        )
        self._transactions[key] = transaction
        transaction.timeout_timer.start(TRANSACTION_TIMEOUT_SECONDS, lambda: self._handle_timeout(key))
        if not flow.reliable:
            max_interval_seconds = math.inf if request.method == "INVITE" else T2_SECONDS
            transaction.retransmission_timer.start(transmit, max_interval_seconds)
        transmit()

    def _handle_timeout(self, key: _TransactionKey) -> None:
        transaction = self._transactions[key]
        branch, method = key
        if method == "INVITE" and transaction.proceeding:
            cancel = replace(transaction.request, method="CANCEL", headers=(), body=b"")
            self._start_transaction(transaction.flow, cancel, ignore_response, branch)
        self._complete_transaction(key, None)

    def _complete_transaction(self, key: _TransactionKey, response: SipMessage | None) -> None:
        transaction = self._transactions[key]
        transaction.completed = True
        transaction.retransmission_timer.cancel()
        if transaction.request.method == "INVITE":
            # The transaction is kept to acknowledge late and retransmitted responses (RFC 6026 §7.2).
            transaction.timeout_timer.start(TRANSACTION_TIMEOUT_SECONDS, lambda: self._transactions.pop(key))
        else:
            transaction.timeout_timer.cancel()
            del self._transactions[key]
        transaction.on_response(response)


def _generate_branch() -> str:
    return f"z9hG4bK{secrets.token_hex(12)}"
