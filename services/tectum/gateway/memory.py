"""Divides the gateway's memory among the things that grow with its traffic."""

import asyncio
import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from tectum.runtime.host import release_freed_memory, usable_memory
from tectum.runtime.settings import Settings
from tectum.runtime.sizes import format_bytes

logger = logging.getLogger(__name__)

# Python, the tokenizers, the zygotes, connections, and the caches that are bounded by a count.
_FIXED_BYTES = 768 * 2**20
# The part of that which the gateway's own process takes only under load.
_GROWTH_BYTES = 192 * 2**20
_BYTES_BETWEEN_CHECKS = 128 * 2**20
# With less than this to divide, an ordinary photo could not be served.
_LEAST_TO_DIVIDE = 640 * 2**20


@dataclass(frozen=True)
class MemoryBudget:
    request_bytes: int  # For the bodies, prompts and answers of the open calls.
    worker_bytes: int  # For the jobs that are running.

    @classmethod
    def of(cls, settings: Settings) -> "MemoryBudget":
        total = settings.gateway_memory_bytes
        if total is None:  # Under `tectum serve`, the other two services need the rest.
            total = usable_memory() // 2 if settings.include_metrics else usable_memory()
        count = settings.api_server_count
        total //= count
        # gRPC copies a message twice as it hands it over, before anything can count it.
        set_aside = _FIXED_BYTES + settings.pixel_cache_bytes + 2 * settings.max_request_bytes
        to_divide = max(_LEAST_TO_DIVIDE, total - set_aside)
        if set_aside + to_divide > total:
            logger.warning(
                "the gateway has %s of memory, but under heavy use may take %s; raise its limit, "
                "or lower %s--max-request-bytes and --pixel-cache-bytes",
                format_bytes(count * total),
                format_bytes(count * (set_aside + to_divide)),
                "--api-server-count, " if count > 1 else "",
            )
        request_bytes = min(settings.max_queued_bytes, 2 * to_divide // 5)
        return cls(request_bytes, to_divide - request_bytes)


class ProcessMemory:
    """What the gateway's own process really takes, against what its accounts explain."""

    def __init__(self, settings: Settings) -> None:
        """Make it when loading has ended."""
        self._process = psutil.Process()
        self._explained = (
            self._process.memory_info().rss + settings.pixel_cache_bytes + _GROWTH_BYTES
        )
        self._released_bytes = 0
        # A full collection stops the event loop for longer the more calls are open, and Python
        # starts one whenever their number has grown by a quarter. `note_release` knows better.
        young, middle, old = gc.get_threshold()
        gc.set_threshold(young, middle, 100 * old)

    def is_over(self, accounted_bytes: int) -> bool:
        return self._process.memory_info().rss > self._explained + accounted_bytes

    def note_release(self, nbytes: int, accounted_bytes: Callable[[], int]) -> None:
        """An ended call's files may be held by a cycle, such as an error and its traceback."""
        self._released_bytes += nbytes
        if self._released_bytes >= _BYTES_BETWEEN_CHECKS:
            self._released_bytes = 0
            # By then, the call's own frames have gone.
            asyncio.get_running_loop().call_later(0.1, self._collect_if_over, accounted_bytes)

    def _collect_if_over(self, accounted_bytes: Callable[[], int]) -> None:
        if self.is_over(accounted_bytes()):
            gc.collect()
            release_freed_memory()
