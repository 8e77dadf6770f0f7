"""Captures a step as CUDA graphs: one, or a piece for each stretch between calls that stay out."""

import contextlib
from collections.abc import Callable

import torch

Call = Callable[[], None]


class GraphRecorder:
    """All of its graphs share one memory pool, which is safe because they never run together."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)
        self._capturing: torch.cuda.CUDAGraph | None = None
        self._calls: list[Call] = []
        # torch ends a pool with its last graph, and then fails an assertion if it is used again.
        self._pool_keeper: torch.cuda.CUDAGraph | None = None

    def record(self, step: Call) -> Call:
        """Nothing runs during a capture, so no kernel of the step may still need compiling."""
        calls = self._calls = []
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            self._begin()
            try:
                step()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # It would hide the first error.
                    self._end()
                raise
            self._end()
        self._calls = []

        def replay() -> None:
            for call in calls:
                call()

        return replay

    def leave_out(self, call: Call) -> None:
        if self._capturing is None:
            call()
        else:
            self._end()
            self._calls.append(call)
            self._begin()

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._capturing = graph
        self._pool_keeper = self._pool_keeper or graph

    def _end(self) -> None:
        graph, self._capturing = self._capturing, None
        if graph is not None:
            graph.capture_end()
            self._calls.append(graph.replay)
