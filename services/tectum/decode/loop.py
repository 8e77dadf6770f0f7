"""The thread that owns the engine. Everything else reaches the engine through its inbox."""

import contextlib
import queue
import time
from collections.abc import Callable

from tectum.decode.engine import Engine, EngineConfig, Runner
from tectum.decode.events import Event
from tectum.decode.metrics import DecodeMetrics
from tectum.runtime.metrics import Metrics

Command = Callable[[Engine], None]


class EngineLoop:
    def __init__(self, config: EngineConfig, runner: Runner, metrics: Metrics) -> None:
        # Emptied before every step. Each command comes from a call that is still open.
        self._inbox: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._events: list[Event] = []
        self._engine = Engine(config, runner, time.monotonic, self._events.append)
        self._metrics = DecodeMetrics(metrics, self._engine)

    def post(self, command: Command) -> None:
        self._inbox.put(command)

    def run(self, publish: Callable[[list[Event]], None]) -> None:
        def flush() -> None:
            if self._events:
                publish(self._events.copy())
                self._events.clear()

        while True:
            started = time.monotonic()
            # Needs and refusals go out before the model runs, so the encoder works meanwhile.
            step = self._engine.step(before_running=flush)
            self._metrics.count_step(step)
            flush()
            if not (step.work or step.failures):
                self._sleep()
            for _ in range(self._inbox.qsize()):
                self._inbox.get()(self._engine)
            self._metrics.count_waits(step.waits, time.monotonic() - started)

    def _sleep(self) -> None:
        wake_at = self._engine.wake_at()
        timeout = None if wake_at is None else max(0, wake_at - time.monotonic())
        with contextlib.suppress(queue.Empty):
            self._inbox.get(timeout=timeout)(self._engine)
