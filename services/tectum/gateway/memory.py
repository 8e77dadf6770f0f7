"""Divides the gateway's memory among the things that grow with its traffic."""

import logging
from dataclasses import dataclass

from tectum.runtime.host import usable_memory
from tectum.runtime.settings import Settings
from tectum.runtime.sizes import format_bytes

logger = logging.getLogger(__name__)

# Python, the tokenizers, the zygotes, connections, and the caches that are bounded by a count.
_FIXED_BYTES = 768 * 2**20
GROWTH_BYTES = (
    192 * 2**20
)  # The part of that which the gateway's own process takes only under load.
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
        # gRPC copies a message twice as it hands it over, before anything can count it.
        set_aside = _FIXED_BYTES + settings.pixel_cache_bytes + 2 * settings.max_request_bytes
        to_divide = max(_LEAST_TO_DIVIDE, total - set_aside)
        if set_aside + to_divide > total:
            logger.warning(
                "the gateway has %s of memory, but under heavy use may take %s; raise its limit, "
                "or lower --max-request-bytes and --pixel-cache-bytes",
                format_bytes(total),
                format_bytes(set_aside + to_divide),
            )
        request_bytes = min(settings.max_queued_bytes, 2 * to_divide // 5)
        return cls(request_bytes, to_divide - request_bytes)
