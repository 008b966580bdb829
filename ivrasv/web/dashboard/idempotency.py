"""Idempotent form submission: a form that is sent twice, as by a double click, takes effect once."""

import asyncio
import hashlib
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

FORM_ID_PARAMETER = "form_id"
"""The query parameter that identifies one form on one rendered page."""
SUBMISSION_TTL_SECONDS = 10

type SubmissionCache = dict[bytes, asyncio.Task[Response]]
"""The recent submissions, by a hash of their login, URL and body."""


class IdempotentRoute(APIRoute):
    """Gives a repeated POST with the same `FORM_ID_PARAMETER` and body the response of the first.

    The response must be reusable, so a form whose response is streamed must not have the parameter.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        route_handler = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            user = request.state.principal
            if request.method != "POST" or user is None or FORM_ID_PARAMETER not in request.query_params:
                return await route_handler(request)
            submissions: SubmissionCache = request.app.state.submissions
            key = hashlib.sha256(f"{user.actor} {request.url} ".encode() + await request.body()).digest()
            if key not in submissions:
                submissions[key] = asyncio.create_task(route_handler(request))
                asyncio.get_running_loop().call_later(SUBMISSION_TTL_SECONDS, submissions.pop, key, None)
            try:
                return await asyncio.shield(submissions[key])
            except Exception:
                # A failed submission changed nothing, so it may be retried.
                submissions.pop(key, None)
                raise

        return handle_request
