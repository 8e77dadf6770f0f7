"""Time the C++ kernels against torch, in one run, on the default model's shapes in bfloat16."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch.nn import functional

from tectum.runtime.host import keep_freed_memory, usable_cores
from tectum_kernels import cpu

ROUNDS = 15
CALLS = 10
PATCHES, HEADS, HEAD_SIZE = 1024, 12, 64


def seconds_per_call(call: Callable[[], object]) -> float:
    time.sleep(0.3)  # The other library's workers spin for a while after their last job.
    call()
    started = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - started) / CALLS


def compare(name: str, flop: int, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    rounds = [(seconds_per_call(ours), seconds_per_call(theirs)) for _ in range(ROUNDS)]
    our_rate, their_rate = (
        flop / statistics.median(side) / 1e9 for side in zip(*rounds, strict=True)
    )
    # Each round's two sides ran back to back, so their ratio is steadier than either rate.
    ratio = statistics.median(their_time / our_time for our_time, their_time in rounds)
    print(f"{name:34}{our_rate:10.0f}{their_rate:10.0f}{ratio:9.2f}x", flush=True)


def vision_attention(backend: cpu.CpuBackend) -> None:
    fused = torch.randn(PATCHES, 3 * HEADS * HEAD_SIZE, dtype=backend.dtype)
    q, k, v = fused.chunk(3, dim=1)
    # torch gets its best layout for free; our time includes repacking the keys and values.
    tq, tk, tv = (x.view(1, PATCHES, HEADS, -1).transpose(1, 2).contiguous() for x in (q, k, v))
    compare(
        f"vision attention {HEADS}x{PATCHES}x{HEAD_SIZE}",
        4 * HEADS * PATCHES * PATCHES * HEAD_SIZE,
        lambda: backend.varlen_attention(q, k, v, [PATCHES], HEAD_SIZE),
        lambda: functional.scaled_dot_product_attention(tq, tk, tv),
    )


def linear(backend: cpu.CpuBackend, rows: int, inputs: int, outputs: int) -> None:
    x = torch.randn(rows, inputs, dtype=backend.dtype)
    weight = torch.randn(outputs, inputs, dtype=backend.dtype)
    packed = backend.pack(weight)
    compare(
        f"linear {rows}x{inputs} -> {outputs}",
        2 * rows * inputs * outputs,
        lambda: backend.linear(x, packed),
        lambda: functional.linear(x, weight),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", choices=cpu.instruction_sets(), help="default: the fastest")
    arguments = parser.parse_args()
    keep_freed_memory()  # As the services do. It helps torch alike.
    threads = usable_cores()
    torch.set_num_threads(threads)
    cpu.set_thread_count(threads)
    backend = cpu.CpuBackend(torch.bfloat16, arguments.kernels)
    print(f"{backend.name}, {threads} threads, torch {torch.__version__}, median of {ROUNDS}")
    print(f"{'GFLOP/s':34}{'tectum':>10}{'torch':>10}{'ratio':>10}")
    vision_attention(backend)
    for shape in [(1024, 768, 3072), (1024, 3072, 768), (16, 576, 49280), (1, 576, 49280)]:
        linear(backend, *shape)


if __name__ == "__main__":
    main()
