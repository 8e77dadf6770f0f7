"""One HTTP exchange, in plain ASGI, so that the status can be held back until the first token."""

import asyncio
import codecs
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from json import JSONEncoder

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from tectum.gateway.api.http.lazy_json import encode_in_pieces
from tectum.gateway.api.timeouts import UploadDeadline, WriteDeadline
from tectum.gateway.context import CountBytes
from tectum.gateway.request import Json
from tectum.runtime.connections import CHUNK_WRITER
from tectum.runtime.errors import Overloaded, RequestError
from tectum.runtime.http_errors import error_body_for
from tectum.runtime.settings import Settings
from tectum.runtime.threads import rest_after

_STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}
_BODY_JSON = JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
# Events are kept to ASCII, because some clients also split lines at Unicode's separators.
_EVENT_JSON = JSONEncoder(separators=(",", ":"))
# A longer response is built and sent in parts of this length, and other tasks run between them.
_PART_CHARACTERS = 2**16


class Disconnected(RequestError):
    code = "CANCELLED"


class Connection:
    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: Settings) -> None:
        self.headers = Headers(scope=scope)
        self.response_headers: dict[str, str] = {}
        self._scope = scope
        self._receive = receive
        self._send = send
        self._try_write: Callable[[bytes], bool] = scope["extensions"][CHUNK_WRITER]["try_write"]
        self._settings = settings
        self._deadline = WriteDeadline(settings.max_wait)
        self._has_status = False
        self._streaming = False
        self._is_in_mid_value = False
        self._sending = asyncio.Lock()  # The prompts of one call share its stream.
        self._failure_events: Callable[[RequestError], list[Json]] | None = None

    def close(self) -> None:
        self._deadline.close()

    def use_named_events(self, on_failure: Callable[[RequestError], list[Json]]) -> None:
        """Each event is named by its `type`, and the stream has last events of its own.

        Otherwise events have no names, and the stream ends with [DONE], as a chat's does.
        """
        self._failure_events = on_failure

    @property
    def declared_length(self) -> int:
        """The body's size according to its header, or 0 if it has none."""
        declared = self.headers.get("content-length", "")
        return int(declared) if declared.isdecimal() else 0

    async def read_body(self, count_bytes: CountBytes) -> bytearray:
        body = bytearray()
        deadline = UploadDeadline(self._settings)
        while True:
            message = await deadline.wait_for(self._receive())
            if message["type"] == "http.disconnect":
                raise Disconnected
            deadline.count(len(message["body"]))
            count_bytes(len(message["body"]))
            body += message["body"]
            if not message.get("more_body"):
                break
        if body.startswith(codecs.BOM_UTF8):  # Some Windows editors save JSON with one.
            del body[: len(codecs.BOM_UTF8)]
        return body

    async def raise_on_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        raise Disconnected

    async def send_json(self, body: Json, status: int = 200) -> None:
        """The body may have lazy arrays in it."""
        headers = {"content-type": "application/json"}
        await self._send_text(encode_in_pieces(body, _BODY_JSON), status, headers, done=True)

    async def send_events(self, events: Iterable[Json], *, done: bool = False) -> None:
        """Send server-sent events. With `done`, the stream ends after them."""
        async with self._sending:
            self._streaming = True
            pieces = _event_pieces(events, named=self._failure_events is not None, done=done)
            await self._send_text(pieces, 200, _STREAM_HEADERS, done=done)

    def try_send_event(self, encoded: str) -> bool:
        """One more event of a stream that has begun, if it can go at once. It is JSON in ASCII."""
        return not self._sending.locked() and self._try_write(f"data: {encoded}\n\n".encode())

    async def send_error(self, error: RequestError) -> None:
        body = error_body_for(
            self._scope, error.http_status, str(error), error.param, error.openai_code
        )
        if self._is_in_mid_value or (self._has_status and not self._streaming):
            return  # Nothing can follow. The server then drops the connection, which clients see.
        if self._streaming:  # The status has been sent, so the error can only be an event.
            events = self._failure_events(error) if self._failure_events else [body]
            await self.send_events(events, done=True)
            return
        if isinstance(error, Overloaded):
            self.response_headers["retry-after"] = str(error.retry_after)
        await self.send_json(body, error.http_status)

    async def _send_text(
        self, pieces: Iterable[str], status: int, headers: Mapping[str, str], *, done: bool
    ) -> None:
        held: list[str] = []
        length = 0
        began = time.monotonic()
        for piece in pieces:
            if length >= _PART_CHARACTERS:
                self._is_in_mid_value = True
                busy_seconds = time.monotonic() - began
                await self._send_part("".join(held).encode(), status, headers, done=False)
                await rest_after(busy_seconds)
                held, length, began = [], 0, time.monotonic()
            held.append(piece)
            length += len(piece)
        await self._send_part("".join(held).encode(), status, headers, done=done)
        self._is_in_mid_value = False

    async def _send_part(
        self, body: bytes, status: int, headers: Mapping[str, str], *, done: bool
    ) -> None:
        if not self._has_status:
            self._has_status = True
            length = {"content-length": str(len(body))} if done else {}
            raw = Headers({**headers, **length, **self.response_headers}).raw
            start = {"type": "http.response.start", "status": status, "headers": raw}
            await self._deadline.wait_for(self._send(start))
        message = {"type": "http.response.body", "body": body, "more_body": not done}
        await self._deadline.wait_for(self._send(message))


def _event_pieces(events: Iterable[Json], *, named: bool, done: bool) -> Iterator[str]:
    for event in events:
        yield f"event: {event['type']}\ndata: " if named else "data: "
        yield from encode_in_pieces(event, _EVENT_JSON)
        yield "\n\n"
    if done and not named:
        yield "data: [DONE]\n\n"
