"""What a zygote and its workers run.

A zygote loads what its jobs need once, and forks a worker for each socket pair that it is sent. So
a worker starts in milliseconds and shares those pages, and killing one loses nothing.
"""

import importlib
import mmap
import os
import pickle
import resource
import select
import signal
import socket
import sys
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import psutil

from tectum.gateway.workers.job import (
    MAX_KEPT_BYTES,
    CpuLimit,
    MemoryLimit,
    NeedsMemory,
    Outcome,
    Question,
)
from tectum.gateway.workers.kept_memory import KeptMemory
from tectum.runtime.errors import Unavailable, as_request_error
from tectum.runtime.host import settle_memory
from tectum.runtime.shared_arrays import descriptor_of, map_received

# The limit counts the stacks of the decoders' threads in full, though little of them is touched.
_THREAD_STACK_BYTES = 96 * 2**20


class PickleChannel:
    """Pickles over a socket. Large bytes and arrays pass without a copy, and without the GIL.

    With `side`, a shared array passes as its descriptor alone. That needs a socket of its own,
    because a buffered read would discard it.
    """

    def __init__(self, connection: socket.socket, side: socket.socket | None = None) -> None:
        self._connection = connection
        self._side = side
        self._reader = connection.makefile("rb")

    def send(self, value: Any) -> None:
        with self._connection.makefile("wb") as writer:
            pickle.dump(value, writer, protocol=5, buffer_callback=self._is_in_band)

    def receive(self) -> Any:
        return pickle.load(self._reader, buffers=self._shared_buffers())

    def has_message_within(self, seconds: float) -> bool:
        """Call it only when all that the peer has sent so far has been received."""
        return bool(select.select([self._connection], [], [], seconds)[0])

    def close(self) -> None:
        self._reader.close()
        self._connection.close()
        if self._side:
            self._side.close()

    def _is_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        descriptor = descriptor_of(memoryview(buffer).obj)
        if self._side is None or descriptor is None:
            return True
        socket.send_fds(self._side, [b"+"], [descriptor])
        return False

    def _shared_buffers(self) -> Iterator[mmap.mmap]:
        while self._side:
            # It was sent before the part of the pickle that refers to it, so this never waits.
            descriptors = socket.recv_fds(self._side, 1, 1)[1]
            if not descriptors:
                raise Unavailable("the gateway has too many open files to take a worker's pixels")
            yield map_received(descriptors[0])


class _WorkerLink:
    def __init__(self, channel: PickleChannel, preloaded: Any, limit: MemoryLimit) -> None:
        self.preloaded = preloaded
        self._channel = channel
        self._limit = limit

    def ask(self, message: Any) -> Any:
        self._channel.send(Question(message))
        return self._channel.receive()

    def require_memory(self, nbytes: int) -> None:
        # An estimate errs high, so the job is still tried if there is no more to be had.
        if nbytes > self._limit.nbytes and self._limit.can_grow:
            raise NeedsMemory(nbytes)

    def limit_time_between_messages(self, limit: CpuLimit) -> None:
        self.ask(limit)


def run_zygote(descriptor: int) -> NoReturn:
    control = socket.socket(fileno=descriptor)
    channel = PickleChannel(control)
    try:
        modules, load = channel.receive()
        for name in modules:
            importlib.import_module(name)
        preloaded = load() if load else None
        settle_memory()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps the workers.
        channel.send("ready")
        while descriptors := socket.recv_fds(control, 1, 2)[1]:
            if os.fork() == 0:
                channel.close()
                sockets = [socket.socket(fileno=each) for each in descriptors]
                _run_worker(PickleChannel(*sockets), preloaded)
            for each in descriptors:
                os.close(each)
    except (EOFError, ConnectionError):
        pass
    # The gateway has gone, however it died. This process leads the group that has its workers.
    os.killpg(os.getpid(), signal.SIGKILL)
    raise AssertionError("unreachable")


def _run_worker(channel: PickleChannel, preloaded: Any) -> NoReturn:
    try:
        # What libraries print about a bad file would break the log's format, or quote a client.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
        channel.send(os.getpid())
        kept = KeptMemory()
        while True:
            limit = channel.receive()
            if limit.keep_seconds:
                kept.start()
            elif kept.is_keeping:
                kept.release()
            _limit_memory(limit.nbytes - kept.nbytes)
            channel.send(_run_job(channel, preloaded, limit))
            may_keep = kept.is_keeping and kept.nbytes <= MAX_KEPT_BYTES
            if not (may_keep and channel.has_message_within(limit.keep_seconds)):
                kept.release()
    finally:
        os._exit(1)  # To the gateway, every way for a worker to end looks the same.


def _run_job(channel: PickleChannel, preloaded: Any, limit: MemoryLimit) -> Outcome:
    try:
        function = channel.receive()
        return Outcome(function(_WorkerLink(channel, preloaded, limit)))
    except NeedsMemory as need:
        return Outcome(error=NeedsMemory(need.nbytes))
    except MemoryError:  # Libraries have their own subclasses, which the gateway need not import.
        return Outcome(error=MemoryError())
    except Exception as cause:
        error = as_request_error(cause, "reading the request")
        return Outcome(error=error, traceback="" if error is cause else traceback.format_exc())


def _limit_memory(nbytes: int) -> None:
    """Past this many more bytes, allocations fail. Only Linux counts mapped memory this way."""
    if sys.platform == "linux":
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        soft = psutil.Process().memory_info().data + nbytes + _THREAD_STACK_BYTES
        if hard == resource.RLIM_INFINITY or soft < hard:
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


if __name__ == "__main__":
    run_zygote(int(sys.argv[1]))
