"""Where one request's time goes in decode: its spans, and the phases before its first token."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import trace

from tectum.decode.engine.wait_reasons import WaitReason
from tectum.runtime import tracing
from tectum.runtime.stalls import Watched
from tectum.v1.decode_pb2 import Phases

MAX_WAIT_SPANS = 256


class Timeline:
    def __init__(self) -> None:
        self.watched = Watched()
        self.reason: WaitReason | None = None
        self.is_scheduled = False  # Until then it waits for the step that was running when it came.
        self._parent = trace.set_span_in_context(self.watched.span)
        self._since = self.watched.began
        # By wait reason. The time in which the request ran is under None.
        self._seconds: defaultdict[WaitReason | None, float] = defaultdict(float)
        self._wait: trace.Span = trace.INVALID_SPAN
        self._waits = 0
        self._stage: trace.Span | None = None
        self._has_tokens = False
        self._fetches = 0
        self._fetching_since = 0.0
        self._fetch_seconds = 0.0

    def change(self, reason: WaitReason | None, at: float) -> None:
        """From `at` on, the request waits for this reason, or runs."""
        if self.is_scheduled:
            self._seconds[self.reason] += at - self._since
        self.reason = reason
        self._since = at
        self.is_scheduled = True
        stamp = tracing.epoch_nanoseconds(at)
        self._wait.end(stamp)
        self._wait = trace.INVALID_SPAN
        if reason:
            self._waits += 1
            if self._waits <= MAX_WAIT_SPANS:
                self._wait = self._start(f"wait {reason}", stamp)
                self._wait.set_attribute("tectum.wait.reason", reason.value)
        elif self._stage is None:
            self._stage = self._start("prefill", stamp)

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """Fetches overlap, and the time in which any is running counts once."""
        if not self._fetches:
            self._fetching_since = time.monotonic()
        self._fetches += 1
        try:
            with tracing.span("fetch", trace.SpanKind.CLIENT):
                yield
        finally:
            self._fetches -= 1
            if not self._fetches:
                self._fetch_seconds += time.monotonic() - self._fetching_since

    def note_tokens(self) -> Phases | None:
        """For a request's first tokens, how the time until now was spent. Later, None."""
        if self._has_tokens:
            return None
        self._has_tokens = True
        now = time.monotonic()
        if self._stage:
            self._stage.end()
        self._stage = self._start("decode", None)
        prefill = self._seconds[None] + now - self._since
        media = self._seconds[WaitReason.ENCODER]
        fetch = min(media, self._fetch_seconds)
        queue = max(0.0, now - self.watched.began - prefill - media)
        return Phases(encode=media - fetch, fetch=fetch, queue=queue, prefill=prefill)

    def close(self) -> None:
        self.watched.span.set_attribute("tectum.wait.count", self._waits)
        self._wait.end()
        if self._stage:
            self._stage.end()

    def _start(self, name: str, stamp: int | None) -> trace.Span:
        return tracing.tracer.start_span(name, self._parent, start_time=stamp)
