"""The open API calls: bounds their number and their bytes, and follows each one to its end."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from tectum.gateway.context import CountBytes, GatewayWaitReason, RequestContext
from tectum.gateway.metrics import GatewayMetrics
from tectum.runtime import tracing
from tectum.runtime.errors import InvalidRequest, Overloaded
from tectum.runtime.settings import Settings
from tectum.runtime.stalls import StallWatch, Waiting

logger = logging.getLogger(__name__)

_EXPLANATIONS = {
    "media": "its media are being fetched or decoded",
    "pod": "no pod can take it",
}
_REMEDIES = {
    "media": "check the media's host, or add gateways if their cores are busy decoding",
    "pod": "check that decode pods, and encoders with the same weights, are ready",
}


class Admission:
    def __init__(
        self, settings: Settings, metrics: GatewayMetrics, seq_slots: Callable[[], int]
    ) -> None:
        """`seq_slots` gives how many sequences all decode pods together can run now."""
        self.held_bytes = 0
        self.stalls = StallWatch(settings.stall_after, _REMEDIES, self._waiting)
        self._settings = settings
        self._metrics = metrics
        self._seq_slots = seq_slots
        self._open: set[RequestContext] = set()

    @property
    def num_open(self) -> int:
        return len(self._open)

    @property
    def num_running(self) -> int:
        return sum(1 for context in self._open if context.is_running)

    @contextmanager
    def admit(self, name: str, headers: Mapping[str, str]) -> Iterator[RequestContext]:
        """Hold a place for one call until the block ends. A refusal is traced and counted too."""
        code = "OK"
        began = time.monotonic()
        try:
            with tracing.serving(name, headers), self._hold_bytes() as count_bytes:
                self._check_queue_has_room()
                context = RequestContext(count_bytes, self._metrics)
                self._open.add(context)
                try:
                    yield context
                finally:
                    self._open.remove(context)
        except BaseException as error:
            code = tracing.code_of(error)
            raise
        finally:
            self._metrics.status_codes[code] += 1
            logger.debug("%s ended with %s after %.3f s", name, code, time.monotonic() - began)

    def check_size(self, nbytes: int) -> None:
        """Refuse a request that could not be held even alone."""
        for limit, flag in [
            (self._settings.max_request_bytes, "--max-request-bytes"),
            (self._settings.max_queued_bytes, "--max-queued-bytes"),
        ]:
            if nbytes > limit:
                raise InvalidRequest(
                    f"the request has at least {nbytes} bytes, over the limit of {limit} ({flag})"
                )

    def _check_queue_has_room(self) -> None:
        slots = self._seq_slots()
        max_queued = self._settings.max_queued_requests
        if slots and self.num_open >= slots + max_queued:
            raise Overloaded(
                f"the queue is full: {self.num_open} requests are live, and at most {slots} may "
                f"run while {max_queued} wait (--max-queued-requests)"
            )

    @contextmanager
    def _hold_bytes(self) -> Iterator[CountBytes]:
        """Count one call's bytes as they arrive, and release them all when it ends."""
        limit = self._settings.max_queued_bytes
        own_bytes = 0

        def count_bytes(nbytes: int) -> None:
            nonlocal own_bytes
            self.check_size(own_bytes + nbytes)
            if self.held_bytes + nbytes > limit:
                raise Overloaded(
                    f"the queue is full: its requests would hold {self.held_bytes + nbytes} bytes, "
                    f"over the limit of {limit} (--max-queued-bytes)"
                )
            own_bytes += nbytes
            self.held_bytes += nbytes

        try:
            yield count_bytes
        finally:
            self.held_bytes -= own_bytes

    def _waiting(self) -> Iterator[Waiting]:
        for context in self._open:
            if context.waits:
                reason, since = context.waits[0]
                yield Waiting(context.watched, reason, since, partial(self._explain, reason))

    def _explain(self, reason: GatewayWaitReason) -> str:
        alike = sum(1 for context in self._open if context.is_waiting_on(reason))
        return f"{_EXPLANATIONS[reason]}, and {alike - 1} other requests are in the same state"
