"""The load's HTTP client. A full one spends more on an event than the server does."""

import asyncio
import json
import re
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import httptools

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

_TEXT = re.compile(rb'"(?:content|reasoning)": ?"([^"]*)"')
_ERROR = re.compile(rb'data: \{ ?"error"')
_HEADERS = "Host: 127.0.0.1\r\nContent-Type: application/json"
_READ_BYTES = 2**16


class _Response:
    """What httptools' parser calls."""

    def __init__(self) -> None:
        self.body = b""
        self.is_complete = False

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        self.is_complete = True


async def _exchange(port: int, method: str, path: str, body: bytes) -> AsyncGenerator[bytes, None]:
    """The pieces of the answer's body, as they arrive."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        headers = f"{_HEADERS}\r\nContent-Length: {len(body)}"
        writer.writelines([f"{method} {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode(), body])
        response = _Response()
        parser = httptools.HttpResponseParser(response)
        while not response.is_complete:
            if not (data := await reader.read(_READ_BYTES)):
                raise ConnectionError(f"the server hung up on {path}")
            parser.feed_data(data)
            if response.body and parser.get_status_code() == 200:
                piece, response.body = response.body, b""
                yield piece
        if (status := parser.get_status_code()) != 200:
            raise RuntimeError(f"{path} answered {status}: {response.body.decode()}")
    finally:
        writer.close()


def uncached(body: bytes) -> bytes:
    """The JSON object with a new cache_salt, so that no cache helps."""
    return b'{"cache_salt": "%s", %s' % (secrets.token_hex().encode(), body[1:])


async def get(port: int, path: str) -> str:
    return b"".join([piece async for piece in _exchange(port, "GET", path, b"")]).decode()


async def post(port: int, path: str, body: bytes) -> Any:
    pieces = [piece async for piece in _exchange(port, "POST", path, uncached(body))]
    return json.loads(b"".join(pieces))


@dataclass
class Stream:
    """One user, who asks again whenever an answer ends."""

    started: asyncio.Event = field(default_factory=asyncio.Event)
    arrived: asyncio.Event = field(default_factory=asyncio.Event)
    # For each arrival but an answer's first: its time, the wait for it, and its tokens.
    arrivals: list[tuple[float, float, int]] = field(default_factory=list)

    async def run(self, port: int, body: bytes) -> None:
        while True:
            async with aclosing(_exchange(port, "POST", CHAT, uncached(body))) as pieces:
                await self._read(pieces)

    async def _read(self, pieces: AsyncIterator[bytes]) -> None:
        previous, unread = None, b""
        async for piece in pieces:
            events, _, unread = (unread + piece).rpartition(b"\n\n")
            if _ERROR.search(events):
                raise RuntimeError(f"a stream ended with {events.decode()}")
            if tokens := b"".join(_TEXT.findall(events)).count(b" "):
                now = time.monotonic()
                if previous is not None:
                    self.arrivals.append((now, now - previous, tokens))
                    self.arrived.set()
                previous = now
                self.started.set()
