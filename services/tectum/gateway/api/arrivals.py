"""Bounds the memory of the messages that are still on their way in.

Neither gRPC nor a WebSocket tells a message's size, or how much of it has come, until it is whole.
So this watches the memory of the process instead, and ends the unfinished messages if it passes
what the accounts allow. A short message is whole at once, and is never ended.
"""

import asyncio
import time
from collections.abc import Awaitable
from typing import TypeVar

from tectum.gateway.memory import ProcessMemory
from tectum.runtime.errors import Overloaded
from tectum.runtime.host import release_freed_memory
from tectum.runtime.sizes import format_bytes

T = TypeVar("T")

_WATCH_SECONDS = 0.02
_GRACE_SECONDS = 0.1


class ArrivingMessages:
    def __init__(self, memory: ProcessMemory, max_bytes: int) -> None:
        """They may use whatever part of `max_bytes` the open calls do not."""
        self._memory = memory
        self._max_bytes = max_bytes
        self._reads: dict[asyncio.Timeout, float] = {}  # When each began.
        self._session_reads: dict[asyncio.Timeout, float] = {}
        self._watcher: asyncio.Task[None] | None = None

    async def wait_for(self, message: Awaitable[T], *, in_session: bool = False) -> T:
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch())
        reads = self._session_reads if in_session else self._reads
        read = asyncio.timeout(None)
        try:
            async with read:
                reads[read] = time.monotonic()
                return await message
        except TimeoutError:
            raise Overloaded(
                f"the messages that are arriving would take the requests past "
                f"{format_bytes(self._max_bytes)} of memory (--gateway-memory-bytes)"
            ) from None
        finally:
            reads.pop(read, None)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if not (self._reads or self._session_reads):
                return
            if self._memory.is_over(self._max_bytes):
                await asyncio.to_thread(release_freed_memory)
            if self._memory.is_over(self._max_bytes):
                self._end_slow_reads()

    def _end_slow_reads(self) -> None:
        """The oldest is spared for as long as there are others, so that one gets through."""
        cutoff = time.monotonic() - _GRACE_SECONDS
        # A live session's read is usually slow only because its camera is, so those come last.
        for reads in (self._reads, self._session_reads):
            if slow := [read for read, began in reads.items() if began < cutoff]:
                for read in slow[1:] or slow:
                    del reads[read]
                    read.reschedule(0)
                return
