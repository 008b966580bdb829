"""The objects that FastAPI injects into routes.

The getters are coroutines because FastAPI would run a plain function in its thread pool.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Protocol

from fastapi import Depends
from fastapi.requests import HTTPConnection

from ivrasv.services.admin import AdminServices
from ivrasv.services.service import VerificationService
from ivrasv.web.uploads import UploadProcessor


class MetricsProvider(Protocol):
    """The daemon's Prometheus metrics."""

    def is_scraper_allowed(self, client: tuple[str, int], server: tuple[str, int]) -> bool:
        """Return whether the TCP connection from `client` to `server` may read the metrics."""

    def render_metrics(self) -> bytes:
        """Return the metrics in the Prometheus text exposition format."""


@dataclass(frozen=True, slots=True)
class ApiContext:
    """The collaborators of the routes."""

    service: VerificationService
    is_ready: Callable[[], bool]
    metrics: MetricsProvider | None
    uploads: UploadProcessor = field(default_factory=UploadProcessor)


async def get_context(connection: HTTPConnection) -> ApiContext:
    context: ApiContext = connection.app.state.context
    return context


async def get_service(connection: HTTPConnection) -> VerificationService:
    return (await get_context(connection)).service


async def get_admin_services(connection: HTTPConnection) -> AdminServices:
    return (await get_service(connection)).admin


ContextDep = Annotated[ApiContext, Depends(get_context)]
ServiceDep = Annotated[VerificationService, Depends(get_service)]
AdminDep = Annotated[AdminServices, Depends(get_admin_services)]
