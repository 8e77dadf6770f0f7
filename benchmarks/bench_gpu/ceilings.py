"""The most that the device does: its memory's bandwidth, and its matrix rate in bfloat16."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float  # Read and written together, by a copy.
    flop_per_second: float


def measure_ceilings(device: torch.device, side: int) -> Ceilings:
    """With matrices of `side` by `side`. The copy is of eight, which is far beyond any cache."""
    source = torch.randn(8, side, side, dtype=torch.bfloat16, device=device)
    target = torch.empty_like(source)
    copy = _least_seconds(lambda: target.copy_(source), device)
    product = _least_seconds(lambda: torch.mm(source[0], source[1].T, out=target[0]), device)
    return Ceilings(2 * source.nbytes / copy, 2 * side**3 / product)


def _least_seconds(call: Callable[[], object], device: torch.device, calls: int = 10) -> float:
    """The best of a few short bursts. Under a lasting load, a GPU lowers its clock."""

    def burst() -> float:
        started = time.perf_counter()
        for _ in range(calls):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - started) / calls

    return min(burst() for _ in range(6))
