"""Server transactions (RFC 3261 §17.2).

Every request gets its final response immediately, so a transaction is only a cached response. A rejection
needs no retransmission timer: no provisional response precedes it, so the client keeps retransmitting.
"""

import hashlib
import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from ivrasv.telephony.sip.client_transactions import TRANSACTION_TIMEOUT_SECONDS
from ivrasv.telephony.sip.headers import Via, parse_parameters
from ivrasv.telephony.sip.interfaces import Flow, LoopClock, TransportProtocol, get_default_port
from ivrasv.telephony.sip.message import Header, MalformedRequest, SipMessage, serialise_response

MAX_CACHE_BYTES = 16 * 2**20

type _CacheKey = tuple[int, str]


class _CachedResponse(NamedTuple):
    expiry_time: float
    data: bytes


@dataclass(slots=True)
class IncomingRequest:
    """A received request, with the state that is needed to respond to it."""

    message: SipMessage
    flow: Flow
    local_tag: str
    """The local tag of the dialog that the request belongs to or would create."""
    transaction_layer: ServerTransactionLayer

    @property
    def tagged_to_address(self) -> str:
        """The To value of a response, which always includes `local_tag`."""
        to_address = self.message.to_address
        return to_address.text if to_address.tag else f"{to_address.text};tag={self.local_tag}"

    def respond(
        self, status_code: int, headers: Iterable[Header] = (), body: bytes = b"", *, cache: bool = True
    ) -> Callable[[], None]:
        """Send a response, and return a function that retransmits it.

        With `cache`, a retransmission of the request gets the same response without being processed again.
        """
        request = self.message
        copied_headers = [
            ("Via", request.via.add_received_params(self.flow.host, self.flow.port)),
            *(("Via", via) for via in request.get_headers("via")[1:]),
            ("From", request.from_address.text),
            ("To", self.tagged_to_address),
            ("Call-ID", request.call_id),
            ("CSeq", f"{request.cseq} {request.method}"),
        ]
        data = serialise_response(status_code, [*copied_headers, *headers], body)
        if cache:
            self.transaction_layer.cache_response(self, data)
        self.send_response(data)
        return lambda: self.send_response(data)

    def get_cache_key(self, method: str = "") -> _CacheKey:
        """Return the key of this request's transaction, or of the matching transaction for `method`.

        The branch alone is insufficient, because RFC 2543 peers omit it. The fields are hashed because the
        peer controls their length.
        """
        request = self.message
        fields = (self.flow.host, request.via.branch, request.call_id, self.local_tag, request.cseq)
        return hash(fields), method or request.method

    def send_response(self, data: bytes) -> None:
        self.transaction_layer.send_response(data, self.flow, self.message.via)


class ServerTransactionLayer:
    """Absorbs retransmitted requests with a response cache that is bounded in age and size."""

    def __init__(self, transport: TransportProtocol, clock: LoopClock) -> None:
        self.transport = transport
        self._clock = clock
        self._tag_key = secrets.token_bytes()
        self._responses: OrderedDict[_CacheKey, _CachedResponse] = OrderedDict()
        self._cached_bytes = 0

    @property
    def cached_response_count(self) -> int:
        return len(self._responses)

    def wrap_request(self, message: SipMessage, flow: Flow) -> IncomingRequest:
        return IncomingRequest(message, flow, message.to_address.tag or self.derive_tag(message), self)

    def derive_tag(self, request: SipMessage) -> str:
        """Return a stateless To tag, equal for an INVITE, its retransmissions, CANCEL and ACK (§8.2.7)."""
        seed = f"{request.call_id}\n{request.from_address.tag}\n{request.cseq}".encode()
        return hashlib.blake2s(seed, key=self._tag_key, digest_size=10).hexdigest()

    def send_response(self, data: bytes, flow: Flow, via: Via) -> None:
        """Send a serialised response to the source host of the request with `flow` and `via` (§18.2.2).

        A Via that names a different host indicates NAT, and is treated as if it had `rport`.
        """
        if flow.reliable:
            use_source_port = self.transport.is_open(flow)
        else:
            use_source_port = "rport" in via.parameters or via.host != flow.host
        if not use_source_port:
            flow = replace(flow, port=via.port or get_default_port(flow.transport), server_name=via.host)
        self.transport.send(flow, data)

    def reject_malformed_request(self, request: MalformedRequest, flow: Flow, warning: Header) -> None:
        """Respond with 400, statelessly (§8.2.7)."""
        seed = repr(request.copied_headers).encode()
        tag = hashlib.blake2s(seed, key=self._tag_key, digest_size=10).hexdigest()
        headers = [
            ("Via", request.via.add_received_params(flow.host, flow.port)),
            *(("Via", via) for via in request.other_vias),
            *(
                (
                    name,
                    f"{value};tag={tag}" if name == "To" and "tag" not in parse_parameters(value) else value,
                )
                for name, value in request.copied_headers
            ),
            warning,
        ]
        self.send_response(serialise_response(400, headers), flow, request.via)

    def resend_cached_response(self, request: IncomingRequest) -> bool:
        """Resend the response to a retransmitted request. Return False if the request is new."""
        self._evict_responses()
        cached_response = self._responses.get(request.get_cache_key())
        if cached_response is None:
            return False
        request.send_response(cached_response.data)
        return True

    def has_matching_invite(self, cancel: IncomingRequest) -> bool:
        return cancel.get_cache_key("INVITE") in self._responses

    def cache_response(self, request: IncomingRequest, data: bytes) -> None:
        expiry_time = self._clock.time() + TRANSACTION_TIMEOUT_SECONDS
        self._responses[request.get_cache_key()] = _CachedResponse(expiry_time, data)
        self._cached_bytes += len(data)

    def _evict_responses(self) -> None:
        now = self._clock.time()
        while self._responses:
            oldest_response = next(iter(self._responses.values()))
            if self._cached_bytes <= MAX_CACHE_BYTES and oldest_response.expiry_time >= now:
                return
            self._responses.popitem(last=False)
            self._cached_bytes -= len(oldest_response.data)
