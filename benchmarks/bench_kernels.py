"""Time the C++ kernels against torch, in one run, in bfloat16.

The shapes are the default model's, then Qwen3.5-0.8B's, and then those of the 35B's experts. The
tower's are also timed against torch's float32, which is its best on a processor without BF16.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch.nn import functional
from transformers import Qwen3_5MoeTextConfig
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

from tectum.runtime.host import keep_freed_memory, usable_cores
from tectum_kernels import (
    Activation,
    DeltaRuleWeights,
    KvPages,
    PagedBatch,
    StateBatch,
    StatePages,
    cpu,
)

ROUNDS = 15
CALLS = 10
PATCHES, HEADS, HEAD_SIZE = 1024, 12, 64
DELTA_HEADS, DELTA_HEAD_SIZE, CONV_WIDTH = 16, 128, 4
PAGE_SIZE, PAGE_FLOATS = 16, 2048
# torch and its libraries read these as they load.
TORCH_AT_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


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
    print(f"{name:40}{our_rate:10.1f}{their_rate:10.1f}{ratio:9.2f}x", flush=True)


def vision_attention(backend: cpu.CpuBackend, theirs: torch.dtype) -> None:
    fused = torch.randn(PATCHES, 3 * HEADS * HEAD_SIZE, dtype=backend.dtype)
    q, k, v = fused.chunk(3, dim=1)
    # torch gets its best layout for free; our time includes repacking the keys and values.
    tq, tk, tv = (
        x.to(theirs).view(1, PATCHES, HEADS, -1).transpose(1, 2).contiguous() for x in (q, k, v)
    )
    compare(
        f"vision attention {HEADS}x{PATCHES}x{HEAD_SIZE}, {_name(theirs)}",
        4 * HEADS * PATCHES * PATCHES * HEAD_SIZE,
        lambda: backend.varlen_attention(q, k, v, [PATCHES], HEAD_SIZE),
        lambda: functional.scaled_dot_product_attention(tq, tk, tv),
    )


def linear(
    backend: cpu.CpuBackend, theirs: torch.dtype, rows: int, inputs: int, outputs: int
) -> None:
    x = torch.randn(rows, inputs, dtype=backend.dtype)
    weight = torch.randn(outputs, inputs, dtype=backend.dtype)
    packed, their_x, their_weight = backend.pack(weight), x.to(theirs), weight.to(theirs)
    compare(
        f"linear {rows}x{inputs} -> {outputs}, {_name(theirs)}",
        2 * rows * inputs * outputs,
        lambda: backend.linear(x, packed),
        lambda: functional.linear(their_x, their_weight),
    )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def decode_attention(backend: cpu.CpuBackend, streams: int, length: int) -> None:
    heads, kv_heads, head_size = 8, 2, 256
    # The heads that share keys are rows of one head to torch, which then need not repeat the keys.
    queries = torch.randn(streams, kv_heads, heads // kv_heads, head_size, dtype=backend.dtype)
    keys, values = torch.randn(2, streams, kv_heads, length, head_size, dtype=backend.dtype)
    # Random numbers are as good in one layout as in another, so both sides read the same memory.
    pages = KvPages(keys.view(kv_heads, -1), values.view(kv_heads, -1), PAGE_SIZE, head_size)
    batch = PagedBatch(
        torch.arange(streams + 1).int(),
        torch.randperm(streams * length // PAGE_SIZE).view(streams, -1).int(),
        torch.tensor([[0, length]] * streams).int(),
    )
    compare(
        f"attention {streams}x1 on {length}x{head_size}",
        4 * streams * heads * length * head_size,
        lambda: backend.paged_attention(queries.flatten(1), pages, batch),
        lambda: functional.scaled_dot_product_attention(queries, keys, values),
    )


def scattered_states(streams: int, rows: int, floats: int) -> tuple[StatePages, StateBatch]:
    """A source and a target for each stream, in blocks of one page."""
    blocks = 2 * streams * floats // PAGE_FLOATS
    sources, targets = torch.randperm(blocks).int().view(2, streams, -1)
    batch = StateBatch(rows * torch.arange(streams + 1).int(), sources, targets, rows)
    return StatePages(torch.randn(1, blocks, PAGE_FLOATS), 0), batch


def convolution(backend: cpu.CpuBackend, streams: int, rows: int) -> None:
    channels = 3 * DELTA_HEADS * DELTA_HEAD_SIZE
    x = torch.randn(streams * rows, channels, dtype=backend.dtype)
    weight = torch.randn(CONV_WIDTH, channels)
    states = scattered_states(streams, rows, (CONV_WIDTH - 1) * channels)
    earlier = torch.randn(streams, CONV_WIDTH - 1, channels, dtype=backend.dtype)

    # torch's conv1d, which transformers calls, is far slower than this with so many groups.
    def shifted_products() -> torch.Tensor:
        inputs = torch.cat([earlier, x.view(streams, rows, -1)], dim=1)
        total = inputs[:, :rows] * weight[0]
        for tap in range(1, CONV_WIDTH):
            total.addcmul_(inputs[:, tap : tap + rows], weight[tap])
        return functional.silu(total).to(backend.dtype)

    compare(
        f"convolution {streams}x{rows}x{channels}",
        2 * CONV_WIDTH * x.numel(),
        lambda: backend.causal_conv1d(x, weight, *states),
        shifted_products,
    )


def delta_rule(backend: cpu.CpuBackend, streams: int, rows: int) -> None:
    heads, size = DELTA_HEADS, DELTA_HEAD_SIZE
    q, k, v = torch.randn(3, streams * rows, heads * size, dtype=backend.dtype)
    a, b = torch.randn(2, streams * rows, heads, dtype=backend.dtype)
    weights = DeltaRuleWeights(torch.ones(heads) / 10, torch.zeros(heads), size)
    states = scattered_states(streams, rows, heads * size * size)
    their_rule = (
        qwen.torch_chunk_gated_delta_rule if rows > 1 else qwen.torch_recurrent_gated_delta_rule
    )
    their_heads = [x.view(streams, rows, heads, size) for x in (q, k, v)]
    their_options = {
        "g": -functional.softplus(a.float()).view(streams, rows, heads) / 10,
        "beta": b.sigmoid().view(streams, rows, heads),
        "initial_state": torch.randn(streams, heads, size, size),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
    }
    compare(
        f"delta rule {streams}x{rows}x{heads}x{size}",
        7 * size * v.numel(),  # For each float of the state: its decay and three multiply-adds.
        lambda: backend.gated_delta_rule(q, k, v, a, b, weights, *states),
        lambda: their_rule(*their_heads, **their_options),
    )


@torch.no_grad()
def experts(backend: cpu.CpuBackend, rows: int) -> None:
    # A quarter of the 35B's 256 experts, which is far more than any cache holds.
    count, top_k, hidden, intermediate = 64, 8, 2048, 512
    config = Qwen3_5MoeTextConfig(
        hidden_size=hidden, moe_intermediate_size=intermediate, num_experts=count
    )
    theirs = qwen.Qwen3_5MoeExperts(config).to(backend.dtype)
    gate_up = backend.pack_experts(
        theirs.gate_up_proj.normal_(std=0.02), count, Activation.GATED_SILU
    )
    down = backend.pack_experts(theirs.down_proj.normal_(std=0.02), count)
    x, residual = torch.randn(rows, hidden, dtype=backend.dtype), torch.zeros(rows, hidden)

    # Each call routes anew, so that it does not find its experts in the cache.
    def run_ours() -> None:
        routing = backend.route(torch.randn(rows, count), top_k, renormalize=True)
        activated = backend.grouped_linear(x, gate_up, routing.expert_ids)
        backend.add_grouped_linear(residual, activated, down, routing)

    def run_theirs() -> None:
        weights, expert_ids = torch.randn(rows, count).softmax(1).topk(top_k)
        theirs(x, expert_ids, weights.to(backend.dtype))

    flop = 2 * rows * top_k * 3 * hidden * intermediate
    compare(f"experts {rows}x{hidden}, {top_k} of {count}", flop, run_ours, run_theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--kernels", choices=cpu.instruction_sets(), help="avx2 holds torch to it too"
    )
    parser.add_argument("--tower", action="store_true", help="only the tower, against float32")
    arguments = parser.parse_args()
    holds_torch = (arguments.kernels or "").startswith("avx2")
    if holds_torch and not TORCH_AT_AVX2.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | TORCH_AT_AVX2)
    keep_freed_memory()  # As the services do. It helps torch alike.
    threads = usable_cores()
    torch.set_num_threads(threads)
    cpu.set_thread_count(threads)
    backend = cpu.CpuBackend(torch.bfloat16, arguments.kernels)
    print(f"{backend.name}, {threads} threads, torch {torch.__version__}, median of {ROUNDS}")
    print(f"{'GFLOP/s':40}{'tectum':>10}{'torch':>10}{'ratio':>10}")
    for theirs in (torch.float32, torch.bfloat16):
        vision_attention(backend, theirs)
        linear(backend, theirs, 1024, 768, 3072)
        linear(backend, theirs, 1024, 3072, 768)
        if arguments.tower:
            return
    for rows in (16, 1):
        linear(backend, torch.bfloat16, rows, 576, 49280)
    decode_attention(backend, streams=8, length=4096)
    for streams, rows in [(1, 512), (16, 1)]:
        convolution(backend, streams, rows)
        delta_rule(backend, streams, rows)
    for rows in (64, 1):
        experts(backend, rows)


if __name__ == "__main__":
    main()
