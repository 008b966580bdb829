"""The task that maintains one registration: name resolution, refreshes, retries and NAT keep-alives."""

import asyncio
from contextlib import suppress

import structlog

from ivrasv.telephony.admission import AdmissionController
from ivrasv.telephony.settings import Registration
from ivrasv.telephony.sip.client_transactions import ClientTransactionLayer
from ivrasv.telephony.sip.framing import PING
from ivrasv.telephony.sip.interfaces import Flow
from ivrasv.telephony.sip.registration import RegistrationClient, RegistrationResult
from ivrasv.telephony.sip.transport import SipTransport

_log = structlog.get_logger()

# Many NATs expire an idle UDP mapping after 30 seconds.
_KEEP_ALIVE_INTERVAL_SECONDS = 25
_RECONNECT_DELAY_SECONDS = 1


class RegistrationLoop:
    def __init__(
        self,
        settings: Registration,
        transactions: ClientTransactionLayer,
        transport: SipTransport,
        admission: AdmissionController,
    ) -> None:
        self.settings = settings
        self._transport = transport
        self._admission = admission
        self._client = RegistrationClient(transactions, settings)
        self.address_of_record = self._client.address_of_record
        self.credentials = self._client.credentials
        self._registered_flow: Flow | None = None
        self._flow_lost = asyncio.Event()
        self._failure_count = 0

    @property
    def registered(self) -> bool:
        return self._registered_flow is not None

    def handle_flow_lost(self, flow: Flow) -> None:
        if flow == self._registered_flow:
            self._flow_lost.set()

    async def run(self) -> None:
        """Keep the binding registered until the task is cancelled, and then unregister it."""
        try:
            while True:
                self._flow_lost.clear()
                result = await self._attempt_registration()
                if result.error:
                    self._registered_flow = None
                    self._failure_count += 1
                    _log.warning(
                        "registration-failed",
                        name=self.address_of_record,
                        why=result.error,
                        wait=round(result.delay_seconds),
                    )
                with suppress(TimeoutError):
                    async with asyncio.timeout(result.delay_seconds):
                        await self._send_keep_alives()
        finally:
            if self._registered_flow:
                self._client.unregister(self._registered_flow)
            self._registered_flow = None

    async def _attempt_registration(self) -> RegistrationResult:
        try:
            flows = await self._transport.resolve_flows(self.settings.transport, self.settings.server)
            flow = self._select_flow(flows)
            await self._transport.connect(flow)
        except (OSError, ValueError) as error:
            return self._client.record_failure(str(error) or "connection failed")
        self._admission.set_registrar_hosts(self.settings, {resolved_flow.host for resolved_flow in flows})
        results: asyncio.Queue[RegistrationResult] = asyncio.Queue()
        self._client.register(flow, results.put_nowait)
        result = await results.get()
        if not result.error:
            if not self.registered:
                _log.info("registered", name=self.address_of_record)
            self._registered_flow = flow
        return result

    def _select_flow(self, flows: list[Flow]) -> Flow:
        """Keep the address that works, and rotate through the registrar's addresses after each failure."""
        if self._registered_flow and self._registered_flow in flows:
            return self._registered_flow
        return flows[self._failure_count % len(flows)]

    async def _send_keep_alives(self) -> None:
        """Send keep-alives until the connection is lost, after which calls need a new registration."""
        while not self._flow_lost.is_set():
            try:
                await asyncio.wait_for(self._flow_lost.wait(), _KEEP_ALIVE_INTERVAL_SECONDS)
            except TimeoutError:
                if self._registered_flow:
                    self._transport.send(self._registered_flow, PING)
        self._registered_flow = None
        await asyncio.sleep(_RECONNECT_DELAY_SECONDS)
