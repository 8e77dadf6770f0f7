"""Services as child processes that live and die together."""

import contextlib
import logging
import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Sequence
from typing import Self

from tectum.cli.flags import command_line, secret_variables
from tectum.runtime.settings import Role, Settings

logger = logging.getLogger(__name__)

_STOP_SECONDS = 5
_WAKE_SECONDS = 0.5


class Children:
    """Entering it takes over SIGINT and SIGTERM. Leaving it stops the children that still run."""

    def __init__(self) -> None:
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        # The name of each child that has exited, and the number of each signal that has arrived.
        self._endings: queue.SimpleQueue[str | int] = queue.SimpleQueue()

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: self._endings.put(received))
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._processes.values():
            child.send_signal(signal.SIGINT)
        deadline = time.monotonic() + _STOP_SECONDS
        for child in self._processes.values():
            try:
                child.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                child.kill()
                child.wait()

    @property
    def must_end(self) -> bool:
        return not self._endings.empty()

    def start(self, name: str, role: Role, settings: Settings, options: Sequence[str] = ()) -> None:
        # -P keeps the working directory off the import path. In its own process group, a child does
        # not hear Ctrl-C, so its exit is never taken for a crash.
        command = [sys.executable, "-P", "-m", "tectum", str(role.name).lower()]
        command += ["--exit-with-stdin", *options, *command_line(settings, role)]
        variables = os.environ | secret_variables(settings)
        child = self._processes[name] = subprocess.Popen(
            command, stdin=subprocess.PIPE, env=variables, start_new_session=True
        )

        def report_exit() -> None:
            child.wait()
            self._endings.put(name)

        threading.Thread(target=report_exit, daemon=True).start()

    def wait(self, to_drain: Collection[str], drain_seconds: float) -> int:
        """Until a signal comes or a child exits. Returns the status to exit with.

        SIGTERM is passed on to those in `to_drain`, and the others serve them until they are done.
        """
        ended = self._next_ending()
        if ended == signal.SIGTERM:
            self._drain(set(to_drain), drain_seconds)
        if isinstance(ended, int):
            return 0
        status = self._processes[ended].wait()
        logger.error("%s exited with status %d; stopping the rest", ended, status)
        return 1

    def _drain(self, names: set[str], seconds: float) -> None:
        for name in names:
            self._processes[name].terminate()
        deadline = time.monotonic() + seconds + _STOP_SECONDS
        with contextlib.suppress(TimeoutError):
            while names:
                ended = self._next_ending(deadline)
                if isinstance(ended, str) and ended in names:
                    names.remove(ended)
                elif ended != signal.SIGTERM:
                    return

    def _next_ending(self, deadline: float = math.inf) -> str | int:
        """Waits in short turns, because the system may give a signal to any thread.

        Python runs the handler only in the main thread, and does not wake it for that.
        """
        while time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                return self._endings.get(timeout=_WAKE_SECONDS)
        raise TimeoutError
