"""The transport and clock interfaces on which the SIP state machines depend."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from ivrasv.common.net import HostPort


@dataclass(frozen=True, slots=True)
class Flow:
    """The remote end of a connection or of a datagram exchange (RFC 5626 §2.1)."""

    transport: str
    host: str
    port: int
    server_name: str = field(default="", compare=False)
    """The name that the peer's certificate must match on an outgoing TLS connection."""
    local_host: str = field(default="", compare=False)
    """The local address that the peer contacted, if the peer created the flow."""

    @property
    def reliable(self) -> bool:
        return self.transport != "udp"


class TransportProtocol(Protocol):
    def send(self, flow: Flow, data: bytes, *, pbx_only: bool = False) -> None:
        """Send `data`, connecting first if necessary. A failure drops the message and raises nothing.

        With `pbx_only`, the message is dropped if the receiving socket belongs to an untrusted local user.
        """

    def is_open(self, flow: Flow) -> bool:
        """Return whether `flow` is an established connection."""

    def get_advertised_address(self, flow: Flow) -> HostPort:
        """Return the address at which the peer of `flow` can reach this endpoint."""


class CancellableTimer(Protocol):
    def cancel(self) -> None: ...


class LoopClock(Protocol):
    """The timer methods of an asyncio event loop."""

    def time(self) -> float: ...

    def call_later(self, delay: float, callback: Callable[[], object], /) -> CancellableTimer: ...


class RestartableTimer:
    """A one-shot timer. Starting it cancels the previous callback."""

    def __init__(self, clock: LoopClock) -> None:
        self._clock = clock
        self._handle: CancellableTimer | None = None

    def start(self, delay_seconds: float, callback: Callable[[], object]) -> None:
        self.cancel()
        self._handle = self._clock.call_later(delay_seconds, callback)

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()
            self._handle = None


def get_default_port(transport_name: str) -> int:
    return 5061 if transport_name == "tls" else 5060


def format_contact(
    transport: TransportProtocol, flow: Flow, user: str = "ivrasv", scheme: str = "sip"
) -> str:
    """Return the local Contact value for messages that are sent on `flow`."""
    parameter = f";transport={flow.transport}" if flow.reliable and scheme == "sip" else ""
    return f"<{scheme}:{user}@{transport.get_advertised_address(flow)}{parameter}>"
