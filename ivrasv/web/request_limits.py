"""The limits on a request: the size and idle time of its body, and its time waiting for the database."""

import asyncio

from fastapi import HTTPException, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ivrasv.store.deadline import request_deadline

BODY_IDLE_TIMEOUT_SECONDS = 10.0


class DeadlineMiddleware:
    """Gives each HTTP request one database deadline, which includes its wait for a worker thread."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            with request_deadline():
                await self._app(scope, receive, send)
        else:  # A WebSocket lasts for a whole call.
            await self._app(scope, receive, send)


def limit_body(request: Request, max_body_bytes: int) -> Receive:
    """Wrap the request's ASGI `receive`, so that it raises 413 after `max_body_bytes` and 408 on a stall."""
    declared_bytes = int(request.headers.get("content-length", 0))
    received_bytes = 0
    has_more_body = True

    async def receive_message() -> Message:
        nonlocal received_bytes, has_more_body
        # After the body, `receive` only waits for a disconnection.
        if not has_more_body:
            return await request.receive()
        if declared_bytes <= max_body_bytes:
            message = await _receive_body_chunk(request)
            has_more_body = message.get("more_body", False)
            received_bytes += len(message.get("body", b""))
            if received_bytes <= max_body_bytes:
                return message
        raise HTTPException(413, f"The request body exceeds {max_body_bytes // 1024} KiB.")

    return receive_message


async def _receive_body_chunk(request: Request) -> Message:
    try:
        async with asyncio.timeout(BODY_IDLE_TIMEOUT_SECONDS):
            return await request.receive()
    except TimeoutError:
        detail = f"No part of the request body arrived for {BODY_IDLE_TIMEOUT_SECONDS:g} s."
        raise HTTPException(408, detail, {"Connection": "close"}) from None
