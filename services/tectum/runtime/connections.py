"""Bounds the HTTP connections: their number, and how long one may stay open and do nothing."""

import asyncio
import json
import math
import time
from collections import OrderedDict
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tectum.runtime.errors import error_body

KEEP_ALIVE_SECONDS = 75
# An ASGI extension of our own. It has `BoundedProtocol.try_write_chunk`.
CHUNK_WRITER = "tectum.chunk_writer"
_MAX_HEADER_BYTES = 2**16
_REAL_PROGRESS_BYTES = 1024
_LAST_BYTES_SECONDS = 1  # For a WebSocket that is closing to send what it has left.


class ConnectionTable:
    """A connection either waits for its client, or is being answered.

    At the limit, the one that has waited longest makes room for a new one. So clients that are
    silent or slow cannot keep the others out.
    """

    def __init__(self, limit: int, client_timeout: float) -> None:
        self.limit = limit
        self._client_timeout = client_timeout
        self._open: set[BoundedProtocol] = set()
        # When each is closed if nothing happens. Those that have waited longest come first.
        self._waiting: OrderedDict[BoundedProtocol, float] = OrderedDict()
        self._upgraded: set[BoundedProtocol] = set()

    @property
    def is_crowded(self) -> bool:
        """Calls are then refused, which leaves connections for the probes and the refusals."""
        return len(self._open) - len(self._waiting) >= self.limit * 7 // 8

    @property
    def refusal(self) -> str:
        return f"the server has reached its limit of {self.limit} connections (ulimit -n)"

    def add(self, connection: "BoundedProtocol") -> None:
        self._open.add(connection)
        self.await_client(connection, self._client_timeout)
        if len(self._open) > self.limit:
            longest_waiting = next(iter(self._waiting))
            self.remove(longest_waiting)
            longest_waiting.refuse(429, self.refusal)

    def remove(self, connection: "BoundedProtocol") -> None:
        self._open.discard(connection)
        self.stop_waiting(connection)

    def await_client(self, connection: "BoundedProtocol", seconds: float) -> None:
        if connection in self._open:
            self._waiting[connection] = time.monotonic() + seconds
            self._waiting.move_to_end(connection)

    def stop_waiting(self, connection: "BoundedProtocol") -> None:
        self._waiting.pop(connection, None)

    def note_upgrade(self, connection: "BoundedProtocol") -> None:
        """It is a WebSocket now, whose protocol is uvicorn's own, and will not report its end."""
        self.stop_waiting(connection)
        self._upgraded.add(connection)

    def close_overdue(self) -> None:
        for connection in [c for c in self._upgraded if c.transport.is_closing()]:
            self._upgraded.remove(connection)
            self.await_client(connection, _LAST_BYTES_SECONDS)
        now = time.monotonic()
        for connection in [c for c, deadline in self._waiting.items() if deadline < now]:
            self.remove(connection)
            connection.transport.abort()  # Closing would wait for a client that does not read.


class BoundedProtocol(HttpToolsProtocol):
    def __init__(self, table: ConnectionTable, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._table = table
        self._header_bytes: int | None = 0  # None from the end of the headers to that of the body.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._table.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._table.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if (self._header_bytes or 0) > _MAX_HEADER_BYTES:
            self.refuse(431, f"the headers are over the limit of {_MAX_HEADER_BYTES} bytes")

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._table.await_client(self, math.inf)  # The route that reads the body has a time limit.
        self.scope["extensions"] = {CHUNK_WRITER: {"try_write": self.try_write_chunk}}
        super().on_headers_complete()

    def handle_websocket_upgrade(self) -> None:
        self._table.note_upgrade(self)
        super().handle_websocket_upgrade()

    def try_write_chunk(self, body: bytes) -> bool:
        """Add to a chunked response that has begun, unless that would have to wait for the client.

        It spares a stream's every token the waking of a task, and ASGI's layers of coroutines.
        """
        # If the client has sent its next request already, the cycle is that one's, and not begun.
        if self.flow.write_paused or not self.cycle.chunked_encoding or self.transport.is_closing():
            return False
        self.transport.write(b"%x\r\n%b\r\n" % (len(body), body))
        return True

    def on_body(self, body: bytes) -> None:
        if len(body) >= _REAL_PROGRESS_BYTES and self._is_answering:
            self._table.await_client(self, math.inf)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if self._is_answering:
            self._table.stop_waiting(self)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self._is_answering:  # Otherwise the client has sent its next request already.
            self._table.await_client(self, KEEP_ALIVE_SECONDS)

    def refuse(self, status: int, message: str) -> None:
        """Close it, with a response if a request is under way that has none."""
        is_owed = not self.cycle.response_started if self._is_answering else self._header_bytes
        if is_owed:
            body = json.dumps(error_body(status, message))
            self.transport.write(
                f"HTTP/1.1 {status} \r\ncontent-type: application/json\r\nretry-after: 1\r\n"
                f"content-length: {len(body)}\r\nconnection: close\r\n\r\n{body}".encode()
            )
            self.transport.close()
        else:
            self.transport.abort()

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete
