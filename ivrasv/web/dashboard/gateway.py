"""The interface through which the dashboard reaches the daemon's live calls."""

from collections.abc import AsyncIterable, Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

from fastapi import Depends
from fastapi.requests import HTTPConnection

from ivrasv.telephony.leg import CallInfo

HANG_UP = "hang-up"
MICROPHONE_LOST = "microphone-lost"

type ClientMessage = bytes | str
"""A message from the browser: 16-bit PCM at 8 kHz, a DTMF digit, `HANG_UP` or `MICROPHONE_LOST`."""
type ServerMessage = bytes | dict[str, Any]
"""A message to the browser: 16-bit PCM at 8 kHz, the caption of a clip, or the call's state."""


@dataclass(frozen=True, slots=True)
class CallInProgress:
    """A live call. `seconds` is its duration so far."""

    purpose: str
    account: str | None
    route: str
    caller: str
    seconds: float


@dataclass(frozen=True, slots=True)
class DaemonStatus:
    """A snapshot of one daemon. `registrations` maps each SIP registration to whether it is active."""

    calls: list[CallInProgress]
    max_calls: int
    draining: bool
    registrations: dict[str, bool]


class CallGateway(Protocol):
    """Access to the daemon's calls. The coroutines may be awaited on any event loop."""

    async def get_status(self) -> DaemonStatus: ...

    async def run_browser_call(
        self,
        call_info: CallInfo,
        client_messages: AsyncIterable[ClientMessage],
        send: Callable[[ServerMessage], Awaitable[None]],
        /,
    ) -> None:
        """Run a call, and return once it has ended and its record is stored.

        Raises:
            CapacityError: The daemon is at its call limit or is draining.
        """


async def _get_gateway(connection: HTTPConnection) -> CallGateway:
    gateway: CallGateway = connection.app.state.gateway
    return gateway


CallGatewayDep = Annotated[CallGateway, Depends(_get_gateway)]
