"""A client that stops sending or reading must not hold its place for ever."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from tectum.runtime.errors import Unavailable

T = TypeVar("T")


async def wait_for_client(read_or_write: Awaitable[T], max_wait: float) -> T:
    try:
        async with asyncio.timeout(max_wait):
            return await read_or_write
    except TimeoutError:
        raise Unavailable(
            f"the request made no progress for {max_wait:g} s (--max-wait), waiting on client: "
            "the client stopped sending or reading"
        ) from None
