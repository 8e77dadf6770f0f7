"""One HTTP exchange, in plain ASGI, so that the status can be held back until the first token."""

import codecs
import json
from collections.abc import Mapping, Sequence

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from tectum.gateway.api.timeouts import wait_for_client
from tectum.gateway.context import CountBytes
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
        self._scope = scope
        self._receive = receive
        self._send = send
        self._max_wait = max_wait
        self._streaming = False

    @property
    def declared_length(self) -> int:
        """The body's size according to its header, or 0 if it has none."""
        declared = self.headers.get("content-length", "")
        return int(declared) if declared.isdecimal() else 0

    async def read_body(self, count_bytes: CountBytes) -> bytearray:
        body = bytearray()
        while True:
            message = await wait_for_client(self._receive(), self._max_wait)
            if message["type"] == "http.disconnect":
                raise Disconnected
            count_bytes(len(message["body"]))
            body += message["body"]
            if not message.get("more_body"):
                # Some Windows editors save JSON with a byte order mark.
                return body.removeprefix(codecs.BOM_UTF8)

    async def raise_on_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        raise Disconnected

    async def send_json(
        self, body: Json, status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        response = JSONResponse(body, status, headers)
        await wait_for_client(response(self._scope, self._receive, self._send), self._max_wait)

    async def send_events(self, events: Sequence[Json], *, done: bool = False) -> None:
        """Send server-sent events in one write. With `done`, the stream ends after them."""
        if not self._streaming:
            self._streaming = True
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            )
        # The JSON is kept to ASCII, because some clients also split lines at Unicode's separators.
        texts = [json.dumps(event, separators=(",", ":")) for event in events]
        if done:
            texts.append("[DONE]")
        body = "".join(f"data: {text}\n\n" for text in texts).encode()
        message = {"type": "http.response.body", "body": body, "more_body": not done}
        await wait_for_client(self._send(message), self._max_wait)

    async def send_error(self, error: RequestError) -> None:
        body = error_body(error.http_status, str(error), error.param)
        if self._streaming:  # The status has been sent, so the error can only be an event.
            await self.send_events([body], done=True)
        elif isinstance(error, Overloaded):
            await self.send_json(body, error.http_status, headers={"retry-after": "1"})
        else:
            await self.send_json(body, error.http_status)
