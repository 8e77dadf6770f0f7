"""One HTTP exchange, in plain ASGI, so that the status can be held back until the first token."""

import codecs
import json

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from tectum.gateway.api.admission import Admission
from tectum.gateway.api.calls import Call, with_client
from tectum.gateway.request import Json
from tectum.runtime.errors import Overloaded, RequestError, error_body

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class Disconnected(RequestError):
    code = "CANCELLED"


class Connection:
    def __init__(self, scope: Scope, receive: Receive, send: Send, max_wait: float) -> None:
        self.headers = Headers(scope=scope)
        self._scope, self._receive, self._send = scope, receive, send
        self._max_wait = max_wait
        self._streaming = False

    async def read_body(self, call: Call, admission: Admission) -> bytearray:
        declared = self.headers.get("content-length", "")
        admission.check_size(int(declared) if declared.isdecimal() else 0)
        body = bytearray()
        while True:
            message = await with_client(self._max_wait, self._receive())
            if message["type"] == "http.disconnect":
                raise Disconnected
            call.count_bytes(len(message["body"]))
            body += message["body"]
            if not message.get("more_body"):
                return body.removeprefix(codecs.BOM_UTF8)  # Windows editors save JSON with one.

    async def raise_on_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        raise Disconnected

    async def send_json(self, body: Json, status: int = 200, **headers: str) -> None:
        response = JSONResponse(body, status, {k.replace("_", "-"): v for k, v in headers.items()})
        await with_client(self._max_wait, response(self._scope, self._receive, self._send))

    async def send_events(self, *events: Json | None) -> None:
        """Send server-sent events in one write. None ends the stream."""
        if not self._streaming:
            self._streaming = True
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            )
        # ASCII only: some clients also split lines at Unicode's separators.
        texts = ("[DONE]" if e is None else json.dumps(e, separators=(",", ":")) for e in events)
        body = "".join(f"data: {text}\n\n" for text in texts).encode()
        message = {"body": body, "more_body": events[-1] is not None}
        await with_client(self._max_wait, self._send({"type": "http.response.body", **message}))

    async def send_error(self, error: RequestError) -> None:
        body = error_body(error.http_status, str(error), error.param)
        if self._streaming:
            await self.send_events(body, None)
        elif isinstance(error, Overloaded):
            await self.send_json(body, error.http_status, retry_after="1")
        else:
            await self.send_json(body, error.http_status)
