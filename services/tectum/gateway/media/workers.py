"""The threads that decode and resize media. Their work stops when nobody waits for it any more."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from tectum.runtime.errors import Unavailable
from tectum.runtime.host import usable_cores

Input = TypeVar("Input")
Result = TypeVar("Result")

# Each waiting input holds frames at their full size, so only a few are let in at a time.
_RESIZES_IN_FLIGHT = 3


class CancellationToken:
    """A thread cannot be interrupted, so long work checks this at every packet or frame."""

    def __init__(self) -> None:
        self._cancelled = threading.Event()

    def cancel(self) -> None:
        self._cancelled.set()

    def raise_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise Unavailable("the request has ended")


class MediaWorkers:
    def __init__(self, max_wait: float) -> None:
        self._max_wait = max_wait
        # Tokenizing uses asyncio's default pool. With these apart, text never waits behind a video.
        self._decode_threads = ThreadPoolExecutor(max(2, usable_cores()), "media")
        self._resize_threads = ThreadPoolExecutor(usable_cores(), "resize")

    async def run(self, work: Callable[[CancellationToken], Result]) -> Result:
        """Run `work` on a decoding thread. Cancel it if the caller leaves or --max-wait passes."""
        cancellation = CancellationToken()
        try:
            async with asyncio.timeout(self._max_wait):
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._decode_threads, work, cancellation)
        except TimeoutError:
            raise Unavailable(
                f"the request made no progress for {self._max_wait:g} s (--max-wait), waiting on "
                "media: the gateway had not finished decoding it"
            ) from None
        finally:
            cancellation.cancel()

    def parallel_map(
        self, resize: Callable[[Input], Result], inputs: Iterable[Input]
    ) -> Iterator[Result]:
        """Like `map`, but on the resizing threads, while the caller's thread decodes more input."""
        in_flight: deque[Future[Result]] = deque()
        for frames in inputs:
            in_flight.append(self._resize_threads.submit(resize, frames))
            if len(in_flight) > _RESIZES_IN_FLIGHT:
                yield in_flight.popleft().result()
        for future in in_flight:
            yield future.result()
