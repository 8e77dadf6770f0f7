"""Names the work that has stopped advancing. It runs on the event loop, outside any step."""

import asyncio
import contextvars
import heapq
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from opentelemetry import trace

from tectum.runtime import logs
from tectum.runtime.metrics import Metrics
from tectum.v1.inference_pb2 import WaitingRequest

logger = logging.getLogger(__name__)

MAX_LISTED = 200


@dataclass(eq=False)
class Watched:
    """A call that is watched for stalls. Make it inside the call, whose ids and span it takes."""

    began: float = field(default_factory=time.monotonic)
    span: trace.Span = field(default_factory=trace.get_current_span)
    context: contextvars.Context = field(default_factory=contextvars.copy_context)


@dataclass(frozen=True, slots=True)
class Waiting:
    watched: Watched
    reason: str
    advanced_at: float
    # Says what the work needs, what is free, and who holds the rest.
    explain: Callable[[], str]


class StallWatch:
    def __init__(
        self, stall_after: float, remedies: Mapping[str, str], find: Callable[[], Iterable[Waiting]]
    ) -> None:
        self._stall_after = stall_after
        self._remedies = remedies
        self._find = find

    def export(self, metrics: Metrics, name: str, help: str) -> None:
        def by_reason() -> dict[str, int]:
            counts = Counter(waiting.reason for waiting in self._stalled())
            return {reason: counts[reason] for reason in self._remedies}

        metrics.gauges(name, help, "reason", by_reason)

    async def run(self) -> None:
        # The reasons given since each call last advanced. One stall can have several: a slow step
        # may end, and leave the call waiting for room.
        reported: dict[Watched, set[str]] = {}
        while True:
            await asyncio.sleep(min(2, self._stall_after / 4))
            stalled = self._stalled()
            reported = {w.watched: reported.get(w.watched, set()) for w in stalled}
            for waiting in stalled:
                if waiting.reason not in reported[waiting.watched]:
                    reported[waiting.watched].add(waiting.reason)
                    waiting.watched.context.run(self._report, waiting)

    def listing(self) -> list[WaitingRequest]:
        """The waiting requests that have gone longest without advancing."""
        now = time.monotonic()
        return [
            WaitingRequest(
                request_id=waiting.watched.context.get(logs.request_id, ""),
                trace_id=waiting.watched.context.get(logs.trace_id, ""),
                age_seconds=now - waiting.watched.began,
                seconds_without_progress=now - waiting.advanced_at,
                stalled=now - waiting.advanced_at >= self._stall_after,
                reason=waiting.reason,
                detail=waiting.explain(),
                remedy=self._remedies[waiting.reason],
            )
            for waiting in heapq.nsmallest(MAX_LISTED, self._find(), key=lambda w: w.advanced_at)
        ]

    def _stalled(self) -> list[Waiting]:
        cutoff = time.monotonic() - self._stall_after
        return [waiting for waiting in self._find() if waiting.advanced_at <= cutoff]

    def _report(self, waiting: Waiting) -> None:
        reason = waiting.reason
        detail = waiting.explain()
        remedy = self._remedies[reason]
        seconds = time.monotonic() - waiting.advanced_at
        logger.warning("stalled for %.0f s on %s: %s; %s", seconds, reason, detail, remedy)
        facts = {"reason": reason, "detail": detail, "remedy": remedy}
        waiting.watched.span.add_event("stalled", {f"tectum.wait.{k}": v for k, v in facts.items()})
