"""Keeping long work from holding up the event loop."""

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

_LONGEST_REST_SECONDS = 0.05


async def in_daemon_thread(work: Callable[[], T], name: str) -> T:
    """Like `asyncio.to_thread`, for work so long that shutting down must not wait for it."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return await asyncio.wrap_future(outcome)


async def rest_after(busy_seconds: float) -> None:
    """Between two slices of long work on the event loop, sleep for as long as the last one took.

    It is not enough to let other tasks run. A loop that never sleeps takes the GIL back after each
    system call before any other thread can, and gRPC hears of its messages on a thread.
    """
    await asyncio.sleep(min(busy_seconds, _LONGEST_REST_SECONDS))


async def in_slices(items: Sequence[T], size: int) -> AsyncIterator[Sequence[T]]:
    """The items, a few at a time. Between two slices, every other task gets its turn."""
    began = time.monotonic()
    for start in range(0, len(items), size):
        if start:
            await rest_after(time.monotonic() - began)
            began = time.monotonic()
        yield items[start : start + size]


async def join_bytes(chunks: Sequence[bytes]) -> bytes:
    """Joining a large file releases the GIL, so on a thread it holds nothing up."""
    return await asyncio.to_thread(b"".join, chunks)
