"""The timeouts of an HTTP connection, and the limit on their number.

uvicorn closes only a connection that is idle after a response. It waits without limit for a first request,
for a header that arrives slowly, and for a client that does not read.
"""

import asyncio
import ssl
import time
from contextlib import suppress
from typing import Any, override

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_HTTP_CONNECTIONS = 256
MAX_RUNNING_REQUESTS = 1024
"""It exceeds the connection limit, because the request of a closed connection takes some time to end."""
HEADER_TIMEOUT_SECONDS = 10.0
"""The total time for a request's header. For a first request, it includes the TLS handshake."""
TRANSFER_TIMEOUT_SECONDS = 60.0
"""The total time for a request's body, and again for its response."""


class HttpConnection(H11Protocol):
    """An HTTP/1.1 connection that a stalled client cannot keep open, or use to exclude other clients.

    It performs its own TLS handshake, so that the limits also apply before the handshake has finished.
    """

    def __init__(self, *, ssl_context: ssl.SSLContext | None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._ssl_context = ssl_context
        self._handshake_task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._is_between_requests = False
        # The clock of uvloop has a resolution of 1 ms, which cannot order a burst of connections.
        self._last_activity_time = time.monotonic()

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        if len(self.connections) >= MAX_HTTP_CONNECTIONS:
            self._evict_stalled_connection()
        super().connection_made(transport)
        self._tcp_transport = transport
        self._restart_timer(HEADER_TIMEOUT_SECONDS)
        if self._ssl_context:
            # The task starts eagerly, so that TLS takes over the transport before its first read.
            self._handshake_task = self.loop.create_task(self._start_tls(self._ssl_context), eager_start=True)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    @override
    def data_received(self, data: bytes) -> None:
        self._last_activity_time = time.monotonic()
        if self._is_between_requests:
            self._is_between_requests = False
            self._restart_timer(HEADER_TIMEOUT_SECONDS)
        if self._handshake_task and not self._handshake_task.done():
            # Decrypted data can arrive before `start_tls` has returned the transport for the response.
            self.conn.receive_data(data)
        else:
            super().data_received(data)

    @override
    def handle_events(self) -> None:
        # uvicorn responds with 503 if either its connections or its running requests reach this limit.
        is_over_limit = len(self.connections) > MAX_HTTP_CONNECTIONS
        self.limit_concurrency = MAX_HTTP_CONNECTIONS if is_over_limit else MAX_RUNNING_REQUESTS
        previous_cycle = self.cycle
        super().handle_events()
        if self.cycle is not previous_cycle:
            self._is_between_requests = False
            self._restart_timer(TRANSFER_TIMEOUT_SECONDS)

    @override
    def on_response_complete(self) -> None:
        self._last_activity_time = time.monotonic()
        self._is_between_requests = True
        self._restart_timer(TRANSFER_TIMEOUT_SECONDS)
        super().on_response_complete()

    @override
    def handle_websocket_upgrade(self, event: h11.Request) -> None:
        # The WebSocket protocol replaces this object, and detects a stalled client with pings.
        self._cancel_timer()
        super().handle_websocket_upgrade(event)

    async def _start_tls(self, ssl_context: ssl.SSLContext) -> None:
        tls_transport = None
        with suppress(OSError):
            tls_transport = await self.loop.start_tls(self.transport, self, ssl_context, server_side=True)
        if tls_transport is None or self._tcp_transport.is_closing():
            self._abort()
            return
        super().connection_made(tls_transport)
        self.handle_events()

    def _is_waiting_for_client(self) -> bool:
        """Return whether the connection needs the client to send or to read. If not, a route is running."""
        return (
            not self.cycle or self.cycle.response_complete or self.cycle.more_body or self.flow.write_paused
        )

    def _evict_stalled_connection(self) -> None:
        """Close the connection that has waited longest for its client, if any is waiting."""
        waiting_connections = [
            connection
            for connection in self.connections
            if isinstance(connection, HttpConnection) and connection._is_waiting_for_client()
        ]
        if waiting_connections:
            min(waiting_connections, key=lambda connection: connection._last_activity_time)._abort()

    def _restart_timer(self, timeout_seconds: float) -> None:
        self._cancel_timer()
        self._timer = self.loop.call_later(timeout_seconds, self._handle_timeout)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _handle_timeout(self) -> None:
        if self._is_waiting_for_client():
            self._abort()
        else:
            self._restart_timer(TRANSFER_TIMEOUT_SECONDS)

    def _abort(self) -> None:
        # `close` would wait for the client to read any buffered data.
        self._tcp_transport.abort()
        self._cancel_timer()
        self.connections.discard(self)
