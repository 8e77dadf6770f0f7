"""The gateway's handles on a zygote, and on the workers that it forks."""

import asyncio
import contextlib
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from tectum.gateway.workers import child
from tectum.gateway.workers.child import PickleChannel
from tectum.gateway.workers.job import CpuLimit, Job, MemoryLimit, Outcome, Question
from tectum.runtime.errors import Unavailable

_ENVIRONMENT = {
    # A process that forks must have no threads, and these libraries would start some.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    # Out of memory, a Rust library that tries to print a backtrace hangs instead of ending.
    "RUST_BACKTRACE": "0",
}
# What reading from or writing to a process raises once it has died.
_PEER_DIED = (EOFError, ConnectionError, pickle.UnpicklingError)
_LOW_PRIORITY = 5  # As for `nice`.


class WorkerDied(Exception):
    """It crashed, or was killed."""


class ZygoteDied(Exception):
    """No job is to blame, since it runs none."""


class Worker:
    def __init__(self, channel: PickleChannel) -> None:
        self.messages = 0
        self.is_demoted = False
        self.limit_between_messages: CpuLimit | None = None  # Set by the job that it runs.
        self._channel = channel
        self._process = psutil.Process(channel.receive())

    @property
    def is_alive(self) -> bool:
        return self._process.is_running()

    @property
    def cpu_seconds(self) -> float:
        try:
            times = self._process.cpu_times()
        except psutil.NoSuchProcess:
            return 0.0
        return times.user + times.system

    def run(self, job: Job[Any], limit: MemoryLimit, on_message: Callable[[], None]) -> Outcome:
        """Blocks until the job ends, or until another thread kills the worker."""
        try:
            self._channel.send(limit)
            self._channel.send(job.function)
            while isinstance(message := self._channel.receive(), Question):
                self.messages += 1
                on_message()
                if isinstance(message.message, CpuLimit):
                    self.limit_between_messages = message.message
                    self._channel.send(None)
                else:
                    self._channel.send(job.answer(message.message))
        except _PEER_DIED:
            raise WorkerDied from None
        finally:
            self.limit_between_messages = None
        assert isinstance(message, Outcome)
        return message

    def demote(self) -> None:
        """Let the gateway, and short jobs, have the cores first. It cannot be undone."""
        self.is_demoted = True
        with contextlib.suppress(psutil.Error):
            self._process.nice(self._process.nice() + _LOW_PRIORITY)

    def kill(self) -> None:
        # psutil checks that the process id has not passed to another process.
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()

    def close(self) -> None:
        self._channel.close()


class Zygote:
    """It starts when it is first needed, if not before, and again if it has died."""

    def __init__(self, modules: Sequence[str], load: Callable[[], Any] | None = None) -> None:
        """It imports the modules that jobs are in. `load` then makes each job's `preloaded`."""
        self.idle: list[Worker] = []
        self._setup = (modules, load)
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket | None = None
        self._starting: asyncio.Task[None] | None = None

    def start(self) -> asyncio.Task[None]:
        """In the background, unless it runs already."""
        is_running = self._process is not None and self._process.poll() is None
        if self._starting is None or (self._starting.done() and not is_running):
            self._starting = asyncio.create_task(asyncio.to_thread(self._start))
        return self._starting

    async def wait_until_ready(self) -> None:
        await asyncio.shield(self.start())

    def take_worker(self) -> Worker:
        """Blocks for as long as a fork takes, if no worker is idle."""
        while worker := self._pop_idle():
            if worker.is_alive:
                return worker
            worker.close()
        control, process = self._control, self._process
        assert control is not None
        assert process is not None
        ours, theirs = socket.socketpair()
        our_side, their_side = socket.socketpair()
        channel = PickleChannel(ours, our_side)
        try:
            with theirs, their_side:
                socket.send_fds(control, [b"+"], [theirs.fileno(), their_side.fileno()])
            return Worker(channel)
        except (*_PEER_DIED, OSError, psutil.NoSuchProcess):
            channel.close()
            process.kill()
            process.wait()  # So that the next job finds it dead, and starts another.
            raise ZygoteDied from None

    def close(self) -> None:
        """The zygote then ends, with all of its workers."""
        while worker := self._pop_idle():
            worker.close()
        if self._control and self._process:
            self._control.close()
            self._process.wait()

    def _pop_idle(self) -> Worker | None:
        try:
            return self.idle.pop()
        except IndexError:  # Testing the list first would race with another thread.
            return None

    def _start(self) -> None:
        self.close()
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", child.__name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ENVIRONMENT,
                process_group=0,
            )
        channel = PickleChannel(self._control.dup())
        try:
            channel.send(self._setup)
            channel.receive()
        except _PEER_DIED:
            raise Unavailable("the gateway could not start its workers; its log says why") from None
        finally:
            channel.close()
