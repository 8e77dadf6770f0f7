"""Health that follows the work: idle, loading and busy are healthy; stuck and failing are not."""

import logging
import re
import sys
import threading
import time
import traceback
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from tectum.runtime.errors import RequestError

logger = logging.getLogger(__name__)

# One bad input can be sent any number of times, so only different ones are counted.
UNRELATED_FAILURES = 5
# How torch, Triton, cuBLAS, cuDNN, NCCL and flash-attn word a fault, which only a restart clears.
# They share no exception class, and a service that needs no torch must not import it.
_DEVICE_FAULT = re.compile(
    r"CUDA (driver )?error|Triton Error \[CUDA\]|CUDA_ERROR_|cudaError|CUBLAS_STATUS_|CUDNN_STATUS_"
    r"|NCCL error|NCCL communicator was aborted|^AcceleratorError|^DistBackendError"
)
# The same libraries word a lack of memory as a fault, but a smaller batch can still succeed.
_OUT_OF_MEMORY = re.compile(r"out.of.memory|ALLOC(ATION)?_FAILED|MemoryAllocation", re.IGNORECASE)


class Watchdog:
    """The worker's thread reports to it, and any other thread may ask it."""

    def __init__(self, step_timeout: float) -> None:
        self._step_timeout = step_timeout
        self._step_began: float | None = None
        self._failing: set[Hashable] = set()
        self._fault = ""
        self._logged = ""

    @property
    def step_seconds(self) -> float:
        """How long the current step has run, or 0 between steps."""
        began = self._step_began
        return 0 if began is None else time.monotonic() - began

    @contextmanager
    def step(self) -> Iterator[None]:
        self._step_began = time.monotonic()
        try:
            yield
        finally:
            self._step_began = None

    def succeeded(self) -> None:
        self._failing.clear()

    def failed(self, work: Hashable, error: Exception) -> None:
        if len(self._failing) < UNRELATED_FAILURES:
            self._failing.add(work)
        if fault := _device_fault(error):
            first_line = str(fault).partition("\n")[0]
            self.faulted(f"the device has faulted: {first_line}")

    def faulted(self, fault: str) -> None:
        self._fault = fault

    def problem(self) -> str:
        """Empty while healthy. A new problem is logged once."""
        problem = self._fault
        stuck = self.step_seconds > self._step_timeout
        if stuck:
            problem = f"a step has run for over {self._step_timeout:g} s (--step-timeout)"
        elif len(self._failing) >= UNRELATED_FAILURES:
            problem = problem or f"{UNRELATED_FAILURES} different requests in a row have failed"
        if problem and problem != self._logged:
            logger.error("unhealthy: %s%s", problem, _stacks() if stuck else "")
        self._logged = problem
        return problem


def _device_fault(error: BaseException | None) -> BaseException | None:
    """The error, or one of its causes, if that is a fault."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        described = f"{type(error).__name__}: {error}"
        is_fault = _DEVICE_FAULT.search(described) and not _OUT_OF_MEMORY.search(described)
        # A request's own error may quote whatever its client sent.
        if is_fault and not isinstance(error, RequestError):
            return error
        error = error.__cause__ or error.__context__
    return None


def _stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "".join(
        f"\nthread {names.get(ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
    )
