"""An HTTP error, in the shape that the clients of its route expect."""

from collections.abc import Mapping

from starlette.responses import JSONResponse
from starlette.types import Scope

from tectum.runtime.errors import error_body
from tectum.runtime.root_path import route_path

_ANTHROPIC_ROUTES = "/v1/messages"
_ANTHROPIC_KINDS = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def anthropic_error_body(status: int, message: str) -> dict[str, object]:
    kind = _ANTHROPIC_KINDS.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_body_for(
    scope: Scope, status: int, message: str, param: str | None = None, code: str | None = None
) -> dict[str, object]:
    if route_path(scope).startswith(_ANTHROPIC_ROUTES):
        return anthropic_error_body(status, message)
    return error_body(status, message, param, code)


def error_response(
    scope: Scope, status: int, message: str, headers: Mapping[str, str] | None = None
) -> JSONResponse:
    return JSONResponse(error_body_for(scope, status, message), status, headers)
