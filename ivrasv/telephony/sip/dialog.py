"""Dialog state, and the construction and routing of in-dialog requests (RFC 3261 §12)."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

from ivrasv.common.net import parse_ip
from ivrasv.telephony.sip.client_transactions import OutgoingRequest
from ivrasv.telephony.sip.headers import NameAddr, Uri, normalise_ip_literal
from ivrasv.telephony.sip.interfaces import Flow, TransportProtocol, get_default_port
from ivrasv.telephony.sip.message import Header, SipMessage
from ivrasv.telephony.sip.server_transactions import IncomingRequest


def get_contact_uri(message: SipMessage) -> Uri | None:
    """Return the URI of the first Contact, if there is one. Raises SipParseError."""
    contacts = message.get_addresses("contact")
    return contacts[0].uri if contacts else None


@dataclass(slots=True)
class SipDialog:
    call_id: str
    local_address: NameAddr
    remote_address: NameAddr
    remote_target: Uri
    flow: Flow
    """The flow on which the INVITE was received or sent."""
    route_set: list[NameAddr] = field(default_factory=list)
    proxied: bool = False
    """Whether a proxy may be between this endpoint and the remote user agent."""
    symmetric: bool = True
    """Whether the peer listens on its source port."""
    contact_scheme: str = "sip"
    """The scheme of the local Contact, which must be `sips` if the INVITE used it (§12.1.1)."""
    remote_allows_update: bool = False
    local_cseq: int = 0
    remote_cseq: int = -1

    @classmethod
    def from_invite(cls, invite: IncomingRequest, *, nat: bool) -> Self:
        """Create the UAS side of a dialog (§12.1.1). `nat` forces symmetric signalling."""
        message = invite.message
        dialog = cls(
            message.call_id,
            local_address=NameAddr.parse(invite.tagged_to_address),
            remote_address=message.from_address,
            remote_target=get_contact_uri(message) or message.from_address.uri,
            flow=invite.flow,
            route_set=message.get_addresses("record-route"),
            proxied=len(message.get_headers("via")) > 1,
            symmetric=nat or "rport" in message.via.parameters,
            remote_cseq=message.cseq,
        )
        is_tls = invite.flow.transport == "tls"
        if is_tls and "sips" in (message.request_uri.scheme, dialog._next_hop_uri.scheme):
            dialog.contact_scheme = "sips"
        return dialog

    def create_confirmed_dialog(self, response: SipMessage) -> Self:
        """Return the dialog that a 2xx to the initial INVITE creates (§12.1.2). Each fork creates one."""
        return replace(
            self,
            remote_address=response.to_address,
            route_set=response.get_addresses("record-route")[::-1],
            remote_target=get_contact_uri(response) or self.remote_target,
            proxied=True,
        )

    def build_request(
        self,
        method: str,
        headers: Iterable[Header] = (),
        body: bytes = b"",
        *,
        cseq: int | None = None,
        contains_outcome: bool = False,
    ) -> OutgoingRequest:
        """Build an in-dialog request (§12.2.1.1). It takes the next local CSeq unless `cseq` is given."""
        if cseq is None:
            self.local_cseq += 1
            cseq = self.local_cseq
        uri = self.remote_target.text
        routes = [route.text for route in self.route_set]
        if self.route_set and "lr" not in self.route_set[0].uri.parameters:
            # A strict router expects its own URI as the Request-URI, and the remote target as the last route.
            routes = [*routes[1:], f"<{uri}>"]
            uri = self.route_set[0].uri.text
        return OutgoingRequest(
            method,
            uri,
            cseq,
            from_address=self.local_address.text,
            to_address=self.remote_address.text,
            call_id=self.call_id,
            routes=tuple(routes),
            headers=tuple(headers),
            body=body,
            contains_outcome=contains_outcome,
        )

    def get_next_hop(self, transport: TransportProtocol) -> Flow:
        """Return the flow for an in-dialog request.

        The dialog's own flow is preferred, because NAT invalidates the addresses in headers.
        """
        flow = self.flow
        uri = self._next_hop_uri
        host = normalise_ip_literal(uri.host)
        port = uri.port or get_default_port(flow.transport)
        # A proxy that added no Record-Route does not expect in-dialog requests.
        if self.proxied and not self.route_set and host and self._is_routable(host):
            transport_name = uri.parameters.get("transport", "udp").lower()
            if transport_name == flow.transport:
                return Flow(transport_name, host, port, server_name=host)
        if flow.reliable:
            if transport.is_open(flow):
                return flow
            return replace(flow, port=port, server_name=flow.server_name or uri.host)
        if host == flow.host and not self.symmetric:
            return replace(flow, port=port)
        return flow

    @property
    def _next_hop_uri(self) -> Uri:
        return self.route_set[0].uri if self.route_set else self.remote_target

    def _is_routable(self, host: str) -> bool:
        """Return False for a different IP version, or for a private address behind a public peer."""
        peer_ip = parse_ip(self.flow.host)
        target_ip = parse_ip(host)
        return peer_ip.version == target_ip.version and (target_ip.is_global or not peer_ip.is_global)
