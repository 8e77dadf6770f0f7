"""The thread that owns the engine. Everything else reaches the engine through its inbox."""

import contextlib
import math
import queue
import time
from collections.abc import Callable

from tectum.decode.engine.config import EngineConfig
from tectum.decode.engine.engine import Engine
from tectum.decode.engine.events import Event, Tokens, Waits
from tectum.decode.engine.runner_api import Runner
from tectum.decode.engine.step import Step
from tectum.decode.engine.wait_reasons import WaitReason
from tectum.decode.service.metrics import DecodeMetrics
from tectum.protocol.digest import digest
from tectum.runtime.errors import RequestError
from tectum.runtime.metrics import Metrics
from tectum.runtime.watchdog import Watchdog

Command = Callable[[Engine], None]


class EngineThread:
    def __init__(
        self,
        config: EngineConfig,
        runner: Runner,
        metrics: Metrics,
        watchdog: Watchdog,
        stream_delay: float,
    ) -> None:
        # Emptied before every step. Each command comes from a call that is still open.
        self._inbox: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._events = EventBuffer(stream_delay, time.monotonic)
        # Other threads may read it for a report, and must change it only through `post`.
        self.engine = Engine(config, runner, time.monotonic, self._events.put)
        self._metrics = DecodeMetrics(metrics, self.engine)
        self._watchdog = watchdog
        self._reasons: dict[int, WaitReason | None] = {}
        self._last_plan: object = None

    def post(self, command: Command) -> None:
        self._inbox.put(command)

    def run(self, publish: Callable[[list[Event]], None]) -> None:
        step_seconds = math.inf

        def flush(next_chance_in: float) -> None:
            if events := self._events.take(next_chance_in):
                publish(events)

        def before_running(step: Step) -> None:
            self._note_waits(step)
            # Needs go out before the model runs, so that the encoder works meanwhile. Only a decode
            # step is known to be about as short as the last.
            is_decode = step.work and all(request.decoding for request in step.work)
            flush(step_seconds if is_decode else math.inf)

        while True:
            with self._watchdog.step():
                for _ in range(self._inbox.qsize()):
                    self._inbox.get()(self.engine)
                step = self.engine.step(before_running)
                step_seconds = self._watchdog.step_seconds
                self._metrics.count_step(step, step_seconds)
            self._note_outcome(step)
            if step.work or step.failures:
                flush(0)
            else:
                flush(math.inf)
                self._sleep()

    def _note_waits(self, step: Step) -> None:
        plan = (step.waits, set(step.work), self.engine.admitted)
        if plan == self._last_plan:  # The usual case, which must not cost a pass over the queue.
            return
        self._last_plan, now = plan, time.monotonic()
        self._metrics.set_waits(step.waits)
        reasons = {request.id: reason for request, reason in self.engine.scheduler.wait_reasons()}
        for id, reason in reasons.items() - self._reasons.items():
            self._events.put(Waits(id, reason, now))
        self._reasons = reasons

    def _note_outcome(self, step: Step) -> None:
        for request, error in step.failures:
            if not isinstance(error, RequestError):
                keys = (unit.key for unit in request.plan.units)
                self._watchdog.failed(digest(request.plan.token_ids.tobytes(), *keys), error)
        # A prefill can succeed on a broken model, whose first token then fails.
        failed = {request for request, _ in step.failures}
        if any(chunks[0].samples and r not in failed for r, chunks in step.work.items()):
            self._watchdog.succeeded()

    def _sleep(self) -> None:
        wake_at = self.engine.wake_at()
        timeout = None if wake_at is None else max(0, wake_at - time.monotonic())
        with contextlib.suppress(queue.Empty):
            self._inbox.get(timeout=timeout)(self.engine)


class EventBuffer:
    """The engine's events on their way out.

    A message costs more than a fast step, in this process, the gateway and the client alike. So
    tokens that come within `--stream-delay` of each other travel together.
    """

    def __init__(self, delay: float, clock: Callable[[], float]) -> None:
        self._delay = delay
        self._clock = clock
        self._events: list[Event] = []
        self._tokens: dict[int, Tokens] = {}  # Each request's entry in `_events`.
        self._due = float("inf")

    def put(self, event: Event) -> None:
        may_wait = isinstance(event, Tokens) and not event.are_first
        self._due = min(self._due, self._clock() + self._delay * may_wait)
        if isinstance(event, Tokens) and may_wait:
            if earlier := self._tokens.get(event.request_id):
                earlier.tokens.extend(event.tokens)
                return
            self._tokens[event.request_id] = event
        self._events.append(event)

    def take(self, next_chance_in: float) -> list[Event]:
        """All of the events, unless all can wait for the next chance."""
        if self._clock() + next_chance_in < self._due:
            return []
        events, self._events, self._tokens, self._due = self._events, [], {}, float("inf")
        return events
