"""Triton kernels for a mixture of experts: routing, the grouped GEMM, and the weighted sum.

A pair is a row and one of its experts. Every launch depends on shapes alone, so a CUDA graph can
hold it. Nothing uses atomics, so a step that is run again gives the same bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from tectum_kernels.experts import Routing
from tectum_kernels.gpu.quantized import dequantized_tile, product_width, tile_constants
from tectum_kernels.interface import LinearWeights

_SMALLEST_DOT = 16
_ROUTED_ROWS = 4  # One for each warp.
_SORT_WIDTH = 1024
_SUM_WIDTH = 512
# With this many experts for each pair, few pairs share one, and sorting them costs more than it
# saves.
_SPARSE = 8


def route(logits: Tensor, top_k: int, *, renormalize: bool) -> Routing:
    rows, experts = logits.shape
    routing = Routing(
        logits.new_empty(rows, top_k, dtype=torch.int32), logits.new_empty(rows, top_k)
    )
    _route[cdiv(rows, _ROUTED_ROWS),](
        logits, routing.expert_ids, routing.weights, rows, logits.stride(0),
        EXPERTS=experts, TOP_K=top_k, RENORMALIZE=renormalize,
        BLOCK_R=_ROUTED_ROWS, BLOCK_E=next_power_of_2(experts),
    )  # fmt: skip
    return routing


@triton.jit(do_not_specialize=["row_count"])
def _route(
    logits, topk_ids, topk_weights, row_count, logit_stride,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, RENORMALIZE: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_E: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R))[:, None].to(tl.int64)
    experts = tl.arange(0, BLOCK_E)[None, :]
    mask = (rows < row_count) & (experts < EXPERTS)
    scores = tl.load(logits + rows * logit_stride + experts, mask, other=0.0)
    scores = tl.where(experts < EXPERTS, scores, -float("inf"))
    # NaN equals nothing, so it would leave a rank with no expert, and the GEMM with a wild id.
    ordered = tl.where(scores == scores, scores, float("inf"))
    ranks = tl.full([BLOCK_R, BLOCK_E], TOP_K, tl.int32)  # TOP_K stands for "not chosen".
    for rank in range(TOP_K):
        free = ranks == TOP_K
        best = tl.max(tl.where(free, ordered, -float("inf")), 1, keep_dims=True)
        first = tl.min(tl.where(free & (ordered == best), experts, BLOCK_E), 1, keep_dims=True)
        ranks = tl.where(experts == first, rank, ranks)
    chosen = ranks < TOP_K
    shares = tl.exp(scores - tl.max(ordered, 1, keep_dims=True))
    if RENORMALIZE:
        shares = tl.where(chosen, shares, 0.0)
    places = rows * TOP_K + ranks
    tl.store(topk_ids + places, experts, mask & chosen)
    tl.store(topk_weights + places, shares / tl.sum(shares, 1, keep_dims=True), mask & chosen)


def grouped_gemm(
    x: Tensor, experts: LinearWeights, expert_ids: Tensor, dtype: torch.dtype
) -> Tensor:
    """Each pair's product, before any activation. It does the job of vLLM's fused_moe kernel.

    The weight is [experts, out, in], or each expert's `packed_words`.
    """
    pairs, inputs, count = expert_ids.numel(), x.shape[1], len(experts.weight)
    outputs = product_width(experts)
    block_m, block_n, block_k = _tile(x, experts, pairs, outputs)
    ids = expert_ids.contiguous()
    if len(expert_ids) == 1 or pairs * _SPARSE <= count:
        sorted_pairs = expert_starts = None
        tiles = pairs
    else:
        sorted_pairs, expert_starts = _sort_by_expert(ids, count)
        # However the pairs fall, each expert has at most one tile that is not full.
        tiles = min(pairs, pairs // block_m + count)
    out = x.new_empty(pairs, outputs, dtype=dtype)
    _grouped_gemm[tiles * cdiv(outputs, block_n),](
        x, experts.weight, out, ids, sorted_pairs, expert_starts,
        x.stride(0), experts.weight.stride(0),
        **tile_constants(experts, inputs, block_k),
        PAIRS_PER_ROW=pairs // len(x), EXPERTS=count, BLOCK_E=next_power_of_2(count),
        BLOCK_M=block_m, BLOCK_N=block_n, num_warps=8 if block_n > 64 else 4,
    )  # fmt: skip
    return out


def _tile(x: Tensor, experts: LinearWeights, pairs: int, outputs: int) -> tuple[int, int, int]:
    """The pairs, outputs and inputs that a program multiplies at a time."""
    # While each expert has few pairs, the product is bound by memory, and narrow tiles keep every
    # SM reading.
    if pairs <= _SMALLEST_DOT * len(experts.weight):
        block_m, block_n, block_k = _SMALLEST_DOT, 32, 256 // x.dtype.itemsize
    else:
        block_m, block_n, block_k = 64, 128, 128 // x.dtype.itemsize
    # An adapter's rank may be far narrower than a tile.
    block_n = min(block_n, max(_SMALLEST_DOT, next_power_of_2(outputs)))
    if x.shape[1] < _SMALLEST_DOT:  # Such inputs are read one by one, which takes many registers.
        block_n = min(block_n, 64)
    if not experts.bits:
        block_k = min(block_k, max(_SMALLEST_DOT, next_power_of_2(x.shape[1])))
    return block_m, block_n, block_k


def _sort_by_expert(expert_ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The pairs' numbers in order of expert, and where each expert's begin and the last's end.

    It does the job of vLLM's moe_align_block_size, but pads nothing: the GEMM masks its tiles.
    """
    pairs = expert_ids.numel()
    sorted_pairs, expert_starts = expert_ids.new_empty(pairs), expert_ids.new_empty(count + 1)
    _sort_pairs[count + 1,](expert_ids, sorted_pairs, expert_starts, pairs, WIDTH=_SORT_WIDTH)
    return sorted_pairs, expert_starts


@triton.jit(do_not_specialize=["expert_ids", "pair_count"])
def _sort_pairs(expert_ids, sorted_pairs, expert_starts, pair_count, WIDTH: tl.constexpr):
    """A counting sort. Each expert's program reads every id, so none waits for another."""
    expert = tl.program_id(0)
    earlier = tl.zeros([WIDTH], tl.int32)
    for start in range(0, pair_count, WIDTH):
        pairs = start + tl.arange(0, WIDTH)
        ids = tl.load(expert_ids + pairs, pairs < pair_count, other=expert)
        earlier += (ids < expert).to(tl.int32)
    place = tl.sum(earlier, 0)
    tl.store(expert_starts + expert, place)
    for start in range(0, pair_count, WIDTH):
        pairs = start + tl.arange(0, WIDTH)
        is_own = tl.load(expert_ids + pairs, pairs < pair_count, other=-1) == expert
        tl.store(sorted_pairs + place + tl.cumsum(is_own.to(tl.int32), 0) - 1, pairs, is_own)
        place += tl.sum(is_own.to(tl.int32), 0)


@triton.jit
def _find_tile(
    expert_starts, tile, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr
):
    """A tile's expert, its start in the sorted pairs, and that expert's end. Spare tiles get 0."""
    experts = tl.arange(0, BLOCK_E)
    starts = tl.load(expert_starts + experts, experts < EXPERTS, other=0)
    ends = tl.load(expert_starts + experts + 1, experts < EXPERTS, other=0)
    tiles = (ends - starts + (BLOCK_M - 1)) // BLOCK_M
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    is_own = (within >= 0) & (within < tiles)
    return (
        tl.sum(tl.where(is_own, experts, 0), 0),
        tl.sum(tl.where(is_own, starts + within * BLOCK_M, 0), 0),
        tl.sum(tl.where(is_own, ends, 0), 0),
    )


@triton.jit(do_not_specialize=["expert_ids"])
def _grouped_gemm(
    x, weights, out, expert_ids, sorted_pairs, expert_starts, x_stride, expert_stride,
    PAIRS_PER_ROW: tl.constexpr, EXPERTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    BITS: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs share a tile's rows, and neighbouring tiles an expert, in the L2 cache.
    column_blocks = (OUTPUTS + BLOCK_N - 1) // BLOCK_N
    tile = tl.program_id(0) // column_blocks
    columns = (tl.program_id(0) % column_blocks * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    lanes = tl.arange(0, BLOCK_M)[:, None]
    if sorted_pairs is None:  # Each pair is a tile of its own.
        expert = tl.load(expert_ids + tile)
        live = lanes == 0
        pairs = (tile + lanes).to(tl.int64)
    else:
        expert, first, end = _find_tile(expert_starts, tile, EXPERTS, BLOCK_E, BLOCK_M)
        if first == end:
            return
        live = first + lanes < end
        pairs = tl.load(sorted_pairs + first + lanes, live, other=0).to(tl.int64)

    weight = weights + expert.to(tl.int64) * expert_stride
    rows = x + pairs // PAIRS_PER_ROW * x_stride
    column_mask = columns < OUTPUTS
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        inputs = start + tl.arange(0, BLOCK_K)
        features = tl.load(rows + inputs[None, :], live & (inputs[None, :] < INPUTS), other=0.0)
        if BITS:
            part = dequantized_tile(
                weight, start, columns, INPUTS, OUTPUTS, BITS, GROUP, RUN, BLOCK_K, BLOCK_N
            )
        else:
            mask = column_mask & (inputs[:, None] < INPUTS)
            part = tl.load(weight + columns * INPUTS + inputs[:, None], mask, other=0.0)
        acc = tl.dot(features, part.to(features.dtype), acc, input_precision="ieee")
    tl.store(out + pairs * OUTPUTS + columns, acc, live & column_mask)


def add_weighted(residual: Tensor, results: Tensor, weights: Tensor) -> None:
    """Add to each row its pairs' contiguous `results`, times their `weights`: vLLM's moe_sum."""
    rows, outputs = residual.shape
    _add_weighted[rows, cdiv(outputs, _SUM_WIDTH)](
        residual, results, weights, residual.stride(0), weights.stride(0),
        OUTPUTS=outputs, TOP_K=weights.shape[1], WIDTH=_SUM_WIDTH,
    )  # fmt: skip


@triton.jit(do_not_specialize=["topk_weights", "weight_stride"])
def _add_weighted(
    residual, results, topk_weights, residual_stride, weight_stride,
    OUTPUTS: tl.constexpr, TOP_K: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    mask = columns < OUTPUTS
    total = tl.zeros([WIDTH], tl.float32)
    for rank in tl.static_range(TOP_K):
        result = tl.load(results + (row * TOP_K + rank) * OUTPUTS + columns, mask, other=0.0)
        total += result.to(tl.float32) * tl.load(topk_weights + row * weight_stride + rank)
    places = residual + row * residual_stride + columns
    tl.store(places, tl.load(places, mask) + total, mask)
