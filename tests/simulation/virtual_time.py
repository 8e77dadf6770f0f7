"""An asyncio event loop whose clock jumps to the next timer, so a run is quick and repeatable."""

import asyncio
import time
from types import SimpleNamespace
from unittest import mock


class VirtualLoop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._selector = SimpleNamespace(select=self._pass_time)
        self.thread_seconds = lambda function: 0.0  # What a function takes on a thread.

    def time(self):
        return self._now

    def run_in_executor(self, executor, function, *arguments):
        async def run():
            await asyncio.sleep(self.thread_seconds(function))
            return function(*arguments)

        return self.create_task(run())

    def _pass_time(self, seconds):
        assert seconds is not None, "stalled: every task waits for another"
        self._now += seconds
        return []

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


def run_in_virtual_time(coroutine):
    with (
        asyncio.Runner(loop_factory=VirtualLoop) as runner,
        mock.patch.object(time, "monotonic", runner.get_loop().time),
    ):
        return runner.run(coroutine)
