"""Conversion of exceptions to HTTP responses. The API's error body is `{"detail": "..."}`."""

from collections.abc import Callable
from typing import Any

import structlog
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.routing import compile_path

from ivrasv.errors import CapacityError, IvrasvError, StoreUnavailableError
from ivrasv.store.errors import ConflictError, NotFoundError, ThrottledError

type ErrorRenderer = Callable[[Request, int, str], Response]
"""Builds a response from the request, a status code and a message."""

_STATUS_DESCRIPTIONS = {
    400: "The request body cannot be parsed.",
    401: "The token is missing or invalid.",
    403: "The token's role does not allow this request.",
    404: "The resource does not exist.",
    408: "The request body stopped arriving.",
    409: "The request conflicts with the resource's current state.",
    413: "The request body is too large.",
    415: "The request body is not audio in a supported format.",
    422: "A parameter or the request body is invalid.",
    503: "The daemon or its database is unavailable.",
}
_STATUS_BY_ERROR_TYPE: dict[type[IvrasvError], int] = {
    NotFoundError: 404,
    ConflictError: 409,
    ThrottledError: 429,
    CapacityError: 503,
    StoreUnavailableError: 503,
}
_DEFAULT_ERROR_STATUS = 422
# The values of `IvrasvError.parameter` that an HTTP client can set. The others are CLI flags only.
_QUERY_PARAMETERS = frozenset({"channel"})

log = structlog.get_logger()


class Problem(BaseModel):
    """The body of an error response."""

    detail: str


def describe_error_responses(*status_codes: int) -> dict[int | str, dict[str, Any]]:
    """Return a route's `responses` argument, which documents `status_codes` in OpenAPI."""
    return {code: {"model": Problem, "description": _STATUS_DESCRIPTIONS[code]} for code in status_codes}


def format_error_detail(error: IvrasvError) -> str:
    """Return the message for an HTTP client, with the query parameter that remedies `error`, if any."""
    if isinstance(error, StoreUnavailableError):
        # The driver's message can name the database's host and user.
        return "The database is not available."
    if error.parameter in _QUERY_PARAMETERS:
        return f"{error} Use the query parameter {error.parameter}."
    return str(error)


def register_error_handlers(app: FastAPI, render_error: ErrorRenderer) -> None:
    """Make `app` respond to expected errors and to validation errors with `render_error`."""

    @app.exception_handler(IvrasvError)
    async def handle_expected_error(request: Request, error: IvrasvError) -> Response:
        if isinstance(error, StoreUnavailableError):
            log.error("database-unavailable", error=str(error))
        return render_error(request, _get_status_code(error), format_error_detail(error))

    @app.exception_handler(ClientDisconnect)
    async def handle_disconnection(request: Request, _error: ClientDisconnect) -> Response:
        return render_error(request, 400, "The request body is incomplete.")

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"]))
        return render_error(request, 422, f"{location}: {first_error['msg']}.")


def register_api_error_handlers(app: FastAPI) -> None:
    """Make `app` respond to errors with a JSON `Problem`."""
    register_error_handlers(app, _render_json_error)

    @app.exception_handler(405)
    async def handle_method_not_allowed(request: Request, _error: Exception) -> JSONResponse:
        # RFC 9110, section 15.5.6, requires every supported method in `Allow`. Starlette lists only
        # those of the first route that matches the path.
        allowed_methods = []
        for path_template, operations in app.openapi()["paths"].items():
            path_pattern, _, _ = compile_path(path_template)
            if path_pattern.match(request.scope["path"]):
                allowed_methods += list(operations)
        response = _render_json_error(request, 405, f"The method {request.method} is not allowed here.")
        response.headers["Allow"] = ", ".join(allowed_methods).upper()
        return response


def _get_status_code(error: IvrasvError) -> int:
    codes = (code for error_type, code in _STATUS_BY_ERROR_TYPE.items() if isinstance(error, error_type))
    return next(codes, _DEFAULT_ERROR_STATUS)


def _render_json_error(_request: Request, status_code: int, detail: str) -> JSONResponse:
    # A JSON request can contain a lone surrogate, which UTF-8 cannot encode.
    return JSONResponse({"detail": detail.encode(errors="replace").decode()}, status_code)
