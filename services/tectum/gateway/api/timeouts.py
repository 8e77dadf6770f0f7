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
        raise Unavailable(
            f"the request made no progress for {max_wait:g} s (--max-wait), waiting on client: "
            "the client stopped sending or reading"
        ) from None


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
