"""Health checks and metrics. These routes require no token, so they respond while the database is down."""

from typing import Literal

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel

from ivrasv.web.dependencies import ContextDep
from ivrasv.web.errors import describe_error_responses

router = APIRouter(tags=["anyone"])

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")
_NOT_READY_MESSAGE = "The daemon is not accepting calls."


class Health(BaseModel):
    """The body of a successful health check."""

    status: Literal["ok"] = "ok"


@router.get("/healthz", operation_id="alive")
async def check_liveness() -> Health:
    """Succeed if the process is running."""
    return Health()


@router.get("/readyz", operation_id="ready", responses=describe_error_responses(503))
def check_readiness(context: ContextDep) -> Health:
    """Succeed if the daemon accepts calls and its database accepts writes."""
    if not context.is_ready():
        raise HTTPException(503, _NOT_READY_MESSAGE)
    if context.service.store.health.get_error():
        raise HTTPException(503, "The database does not accept writes. Run `ivrasv doctor` for the cause.")
    return Health()


@router.get("/metrics", include_in_schema=False)
def get_metrics(request: Request, context: ContextDep) -> Response:
    """Return the Prometheus metrics to an allowed scraper.

    Access is restricted because a caller who watches the counters learns why a call was rejected.
    """
    if context.metrics is None:
        raise HTTPException(503, _NOT_READY_MESSAGE)
    is_proxied = any(header in request.headers for header in _PROXY_HEADERS)
    if (
        is_proxied
        or request.client is None
        or not context.metrics.is_scraper_allowed(request.client, request.scope["server"])
    ):
        raise HTTPException(
            403,
            "Only the addresses in monitoring.scrapers may read the metrics, and not through a proxy. "
            "On this host, only the users in monitoring.local_users may read them.",
        )
    return Response(context.metrics.render_metrics(), media_type="text/plain; version=0.0.4")
