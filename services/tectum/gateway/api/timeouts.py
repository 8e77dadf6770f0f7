"""A client that stops sending or reading must not hold its place for ever."""

import asyncio
import time
from collections.abc import Awaitable
from typing import TypeVar

from tectum.runtime.errors import Unavailable
from tectum.runtime.settings import Settings

T = TypeVar("T")

_BYTES_PER_TIMEOUT = 16 * 2**10


async def wait_for_client(read_or_write: Awaitable[T], max_wait: float) -> T:
    try:
        async with asyncio.timeout(max_wait):
            return await read_or_write
    except TimeoutError:
        raise _stopped(max_wait) from None


def _stopped(max_wait: float) -> Unavailable:
    return Unavailable(
        f"the request made no progress for {max_wait:g} s (--max-wait), waiting on client: "
        "the client stopped sending or reading"
    )


class WriteDeadline:
    """`wait_for_client` for a stream's writes, which come one at a time. Close it after the last.

    Setting and cancelling a timer costs about as much as a write, so they all share one.
    """

    def __init__(self, max_wait: float) -> None:
        self._max_wait = max_wait
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._writer: asyncio.Task[object] | None = None
        self._deadline = 0.0
        self._has_expired = False

    async def wait_for(self, write: Awaitable[None]) -> None:
        writer = self._writer = asyncio.current_task(self._loop)
        self._deadline = time.monotonic() + self._max_wait
        if self._timer is None:
            self._timer = self._loop.call_later(self._max_wait, self._check)
        try:
            await write
        except asyncio.CancelledError:
            if self._has_expired and writer and not writer.uncancel():
                raise _stopped(self._max_wait) from None
            raise
        finally:
            self._writer, self._has_expired = None, False

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _check(self) -> None:
        self._timer = None
        if self._writer is None:
            return
        if (seconds_left := self._deadline - time.monotonic()) > 0:
            self._timer = self._loop.call_later(seconds_left, self._check)
        else:
            self._has_expired = True
            self._writer.cancel()


class UploadDeadline:
    """A body must keep coming at a least rate, since a byte now and then would be progress too."""

    def __init__(self, settings: Settings) -> None:
        self._seconds = settings.client_timeout
        self._max_wait = settings.max_wait
        self._deadline = time.monotonic() + self._seconds
        self._received = 0

    def count(self, nbytes: int) -> None:
        self._received += nbytes
        if self._received >= _BYTES_PER_TIMEOUT:
            self._received = 0
            self._deadline = time.monotonic() + self._seconds

    async def wait_for(self, read: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(self._deadline - time.monotonic()):
                return await wait_for_client(read, self._max_wait)
        except TimeoutError:
            raise Unavailable(
                f"the client sent {self._received} bytes in {self._seconds:g} s, and must send "
                f"{_BYTES_PER_TIMEOUT} or end its request (--client-timeout)"
            ) from None
