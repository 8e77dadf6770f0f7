"""/healthz, /readyz and /metrics, which every service answers from its first moment."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from tectum.runtime.errors import Unavailable
from tectum.runtime.http_get import http_get

logger = logging.getLogger(__name__)


def probe_routes(
    problem: Callable[[], str],
    is_ready: Callable[[], bool],
    own_metrics: Callable[[], Awaitable[bytes]],
    included: Sequence[str],
) -> APIRouter:
    router = APIRouter()

    @router.get("/healthz")
    async def healthz() -> Response:
        found = problem()
        return PlainTextResponse(f"{found or 'ok'}\n", 503 if found else 200)

    @router.get("/readyz")
    @router.get("/health")  # vLLM's name for it.
    async def readyz() -> Response:
        return PlainTextResponse("ready\n") if is_ready() else PlainTextResponse("not ready\n", 503)

    @router.get("/metrics")
    async def metrics() -> Response:
        # Each metric belongs to one kind of service, so the pages can simply be joined.
        others = await asyncio.gather(*(asyncio.to_thread(_scrape, peer) for peer in included))
        try:
            page = b"".join([await own_metrics(), *others])
        except Unavailable as error:
            return PlainTextResponse(f"{error}\n", 503)
        return Response(page, media_type=CONTENT_TYPE_LATEST)

    return router


def _scrape(address: str) -> bytes:
    page = http_get(address, "/metrics")
    if page is None:
        logger.warning("/metrics leaves out %s, which did not answer", address)
    return page or b""
