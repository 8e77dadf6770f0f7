"""API keys, checked before anything else of a request is read."""

import base64
import hashlib
import hmac
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cache
from typing import Any

import grpc
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tectum.runtime import rpc, tracing
from tectum.runtime.errors import Unauthenticated
from tectum.runtime.http_errors import error_response
from tectum.runtime.root_path import route_path

# These need no key, because the kubelet and Prometheus have none.
OPEN_PATHS = ("/health", "/healthz", "/readyz", "/metrics")
# The page holds no data, and it is the page that asks for the key.
_PAGE_FILES = "/page/"
# A browser cannot set a WebSocket's headers, so the key comes as one of its subprotocols.
_KEY_SUBPROTOCOL = "tectum-key."
_OPEN_SERVICE = "/grpc.health.v1.Health/"
_REFUSAL = (
    "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY' "
    "(--api-key)"
)


def _matching_key(headers: Mapping[str, str], keys: Sequence[str]) -> str:
    """Empty if there is none. Anthropic's clients use x-api-key, and some send both headers."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
    subprotocols = headers.get("sec-websocket-protocol", "").split(",")
    offered += [text for text in subprotocols if _KEY_SUBPROTOCOL in text][:1]
    # Every key is compared, so that the time taken does not tell which one matched.
    matches = [
        key
        for text in offered
        for key in keys
        for form in (key, _as_subprotocol(key))
        if hmac.compare_digest(text.strip().encode(), form.encode())
    ]
    return matches[0] if matches else ""


@cache
def _as_subprotocol(key: str) -> str:
    return _KEY_SUBPROTOCOL + base64.urlsafe_b64encode(key.encode()).decode().rstrip("=")


def tenant_of(headers: Mapping[str, str], keys: Sequence[str]) -> str:
    """A name for the call's key, which other services may see. Without keys it is empty."""
    if not keys:
        return ""
    return hashlib.sha256(_matching_key(headers, keys).encode()).hexdigest()[:16]


class HttpAccess:
    def __init__(self, app: ASGIApp, keys: Sequence[str], *, has_page: bool = False) -> None:
        self._app = app
        self._has_page = has_page
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = route_path(scope)
        is_page = self._has_page and (path == "/" or path.startswith(_PAGE_FILES))
        if path in OPEN_PATHS or is_page or _matching_key(Headers(scope=scope), self._keys):
            await self._app(scope, receive, send)
            return
        status = Unauthenticated.http_status
        refusal = error_response(scope, status, _REFUSAL, {"www-authenticate": "Bearer"})
        await refusal(scope, receive, send)


class GrpcAccess(grpc.aio.ServerInterceptor):
    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        async def refuse(requests: object, context: rpc.Context) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, _REFUSAL)

        headers = tracing.headers_of(details.invocation_metadata)
        if details.method.startswith(_OPEN_SERVICE) or _matching_key(headers, self._keys):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(refuse)
