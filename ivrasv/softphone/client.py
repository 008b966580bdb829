"""A SIP client that places any number of concurrent calls on one socket and one pacer."""

from typing import Self
from urllib.parse import quote

from ivrasv.common.net import HostPort, get_source_address
from ivrasv.errors import CallError
from ivrasv.softphone.caller import CallTranscript, SimulatedCaller
from ivrasv.telephony.clip import Codec
from ivrasv.telephony.server import CallFailedError, TelephonyServer
from ivrasv.telephony.settings import SipSettings, TelephonySettings

MAX_CONCURRENT_CALLS = 5000


class SipClient:
    """Places calls to the daemon at `daemon_address`. Use it as an asynchronous context manager."""

    def __init__(self, daemon_address: HostPort) -> None:
        self._daemon_address = daemon_address
        try:
            sip_settings = SipSettings(listen=HostPort(get_source_address(daemon_address), 0))
        except (OSError, UnicodeError) as error:
            raise CallError(f"{daemon_address}: the address is unreachable: {error}.") from None
        self._telephony = TelephonyServer(TelephonySettings(sip=sip_settings, max_calls=MAX_CONCURRENT_CALLS))

    async def __aenter__(self) -> Self:
        await self._telephony.start()
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self._telephony.close()

    @property
    def address(self) -> HostPort:
        return self._telephony.sip_address

    async def place_call(
        self,
        number: str,
        caller: SimulatedCaller,
        *,
        caller_id: str = "softphone",
        ticket: str | None = None,
        codec: Codec = Codec.PCMU,
    ) -> CallTranscript:
        """Dial `number`, let `caller` answer the prompts, and return the transcript when the call ends.

        Raises CallError if the INVITE is rejected or times out.
        """
        uri = f"sip:{quote(number, safe='+')}@{self._daemon_address}"
        try:
            leg = await self._telephony.dial(uri, caller=caller_id, ticket=ticket, codec=codec)
        except CallFailedError as error:
            raise CallError(
                f"The call failed: {error}. Check that the daemon is running at that address."
            ) from None
        return await caller.run_call(leg)
