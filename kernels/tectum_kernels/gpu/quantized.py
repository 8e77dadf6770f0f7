"""Quantized weights on a GPU: their layout, and products that dequantize them tile by tile.

A packed weight is one run of int32 words, first the codes and then a header for each group:

    4 bits   levels [inputs / 8, outputs]   scale and zero [groups, outputs]
    FP8      bytes [outputs, inputs]        scale [groups, outputs]

FP8's inputs are padded to whole words. 4-bit levels are in blocks of 32 inputs, or four words. Word
t of a block has inputs 8j + 2t and 8j + 2t + 1 in nibble j of its low and its high half. Those are
the inputs that one thread gives to the matrix units, so no level moves between threads.

A group may have any size, and the last may be shorter.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from tectum_kernels.arithmetic import padding_to
from tectum_kernels.gpu import fp8_gemm
from tectum_kernels.gpu.fp8 import as_codes, decode_fp8
from tectum_kernels.interface import LinearWeights
from tectum_kernels.quantized import Fp8Weight, Int4Weight

# Up to here FP8 matrix units would gain nothing, so activations are not rounded for them.
_MAX_ROWS_BOUND_BY_MEMORY = 64
# With more rows, each tile would be dequantized many times. It is then done once, for cuBLAS.
_MAX_FUSED_ROWS = 256
_MAX_DEQUANTIZED_BYTES = 256 * 2**20
_DEQUANTIZED_TILE = 64
_SUM_WIDTH = 512
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@dataclass(frozen=True, slots=True)
class Tiling:
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    # A layer with fewer tiles than this has its inputs split among programs (split-K), because a
    # small batch is bound by memory, and only many programs keep every SM reading.
    programs: int


# By the most rows that each takes. Those are powers of two, so that a warm-up at each power of two
# compiles every variant. They were timed on an H100, on Qwen2.5-VL-7B's layers, but for 32 rows.
_TILINGS = {
    16: Tiling(16, 64, 128, 4, 4, 528),
    32: Tiling(32, 64, 128, 4, 4, 528),
    64: Tiling(64, 64, 128, 4, 3, 264),
    256: Tiling(128, 64, 128, 4, 3, 264),
}


def packed_words(weight: Int4Weight | Fp8Weight) -> Tensor:
    if isinstance(weight, Fp8Weight):
        headers = weight.scales.float().contiguous().view(torch.int32)
        codes = _as_words(as_codes(weight.values))
    else:
        levels = functional.pad(weight.levels, (0, padding_to(weight.levels.shape[1], 32)))
        nibbles = levels.unflatten(1, (-1, 4, 8))
        halves = (nibbles[:, :, ::2] | (nibbles[:, :, 1::2] << 4)).transpose(2, 3)
        codes = _as_words(halves.flatten(1)).T
        headers = weight.headers()
    return torch.cat([codes.flatten(), headers.T.flatten()])


def _as_words(codes: Tensor) -> Tensor:
    padded = functional.pad(codes, (0, padding_to(codes.shape[1], 4)))
    return padded.contiguous().view(torch.int32)


def product_width(weights: LinearWeights) -> int:
    """The outputs before the activation."""
    return weights.out_features * (2 if weights.activation.is_gated else 1)


def tile_constants(weights: LinearWeights, inputs: int, block_k: int) -> dict[str, int]:
    """What a kernel that calls `dequantized_tile` must be told of the weights."""
    group = weights.group_size
    return {
        "INPUTS": inputs,
        "OUTPUTS": product_width(weights),
        "BITS": weights.bits,
        "GROUP": group,
        # A tile's inputs fall into runs of this length, each of which is within one group.
        "RUN": block_k if group >= inputs else math.gcd(group, block_k),
        "BLOCK_K": block_k,
    }


@triton.jit
def dequantized_tile(
    words, start, columns,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The float32 weights of `columns`, for BLOCK_K inputs from `start`.

    Those past the last input are finite, but need not be zero.
    """
    values, scales = unscaled_tile(
        words, start, columns, INPUTS, OUTPUTS, BITS, GROUP, RUN, BLOCK_K, BLOCK_N, tl.float16
    )
    return tl.reshape(values.to(tl.float32) * scales, [BLOCK_K, BLOCK_N])


@triton.jit
def unscaled_tile(
    words, start, columns,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr, DTYPE: tl.constexpr,
):  # fmt: skip
    """Exact values as [runs, RUN, BLOCK_N] in a DTYPE of 16 bits, and each run's float32 scales."""
    LINES: tl.constexpr = (INPUTS + 31) // 32 * 4 if BITS == 4 else (INPUTS + 3) // 4
    RUNS: tl.constexpr = BLOCK_K // RUN
    column_mask = columns < OUTPUTS
    runs = start + RUN * tl.arange(0, RUNS)[:, None]
    headers = tl.load(
        words + (LINES + runs // GROUP) * OUTPUTS + columns, column_mask & (runs < INPUTS), other=0
    )[:, None, :]
    if BITS == 4:
        lines = start // 8 + tl.arange(0, BLOCK_K // 8)[:, None]
        packed = tl.load(words + lines * OUTPUTS + columns, column_mask & (lines < LINES), other=0)
        packed = tl.reshape(packed, [BLOCK_K // 32, 4, BLOCK_N])
        halves = tl.join(packed.to(tl.int16), (packed >> 16).to(tl.int16))
        even = tl.join(_offset_nibble(halves, 0, DTYPE), _offset_nibble(halves, 8, DTYPE))
        odd = tl.join(_offset_nibble(halves, 4, DTYPE), _offset_nibble(halves, 12, DTYPE))
        # From [block, word, output, half, nibble // 2, nibble % 2] to the order of the inputs.
        levels = tl.reshape(tl.permute(tl.join(even, odd), 0, 4, 5, 1, 3, 2), [RUNS, RUN, BLOCK_N])
        values = levels - ((headers & 15) + (128 if DTYPE.is_bf16() else 1024)).to(DTYPE)
        headers &= -16
    else:
        inputs = start + tl.arange(0, BLOCK_K)[:, None]
        places = words.to(tl.pointer_type(tl.uint8)) + columns.to(tl.int64) * (4 * LINES) + inputs
        codes = tl.load(places, column_mask & (inputs < INPUTS), other=0)
        values = tl.reshape(decode_fp8(codes), [RUNS, RUN, BLOCK_N]).to(DTYPE)
    return values, headers.to(tl.float32, bitcast=True)


@triton.jit
def _offset_nibble(halves, SHIFT: tl.constexpr, DTYPE: tl.constexpr):
    """A nibble of each int16, plus 128 in bfloat16 or 1024 in float16.

    The last bit of those numbers is worth 1, so setting their low bits takes the place of a
    conversion, which is several times slower.
    """
    OFFSET: tl.constexpr = 0x4300 if DTYPE.is_bf16() else 0x6400
    if _IS_INTERPRETED:
        bits = (halves >> SHIFT & 15 | OFFSET).to(tl.int16)
    else:
        # The same for two halves at once, which the compiler does not find. 0xEA is a & b | c.
        bits = tl.inline_asm_elementwise(
            f"shr.u32 $0, $1, {SHIFT}; lop3.b32 $0, $0, 0x000F000F, {OFFSET * 0x10001}, 0xEA;",
            "=r,r", [halves], tl.int16, is_pure=True, pack=2,
        )  # fmt: skip
    return bits.to(DTYPE, bitcast=True)


def quantized_gemm(x: Tensor, weights: LinearWeights, dtype: torch.dtype | None = None) -> Tensor:
    """The product with its bias, before any activation, in `dtype` or else in that of `x`."""
    outputs, dtype = product_width(weights), dtype or x.dtype
    if len(x) > _MAX_ROWS_BOUND_BY_MEMORY and fp8_gemm.takes(x, weights, outputs, dtype):
        return fp8_gemm.multiply(x, weights, outputs, dtype)
    out = x.new_empty(len(x), outputs, dtype=dtype)
    if len(x) <= _MAX_FUSED_ROWS:
        _multiply_fused(x, weights, out, next(t for most, t in _TILINGS.items() if len(x) <= most))
    elif out.dtype is x.dtype:
        _dequantize_and_multiply(x, weights, out)
    else:  # The result of cuBLAS would be rounded to the dtype of `x` on its way.
        _multiply_fused(x, weights, out, _TILINGS[_MAX_FUSED_ROWS], may_split=False)
    return out


def _multiply_fused(
    x: Tensor, weights: LinearWeights, out: Tensor, tiling: Tiling, *, may_split: bool = True
) -> None:
    """The splits' sums are added in order by a second kernel, so every run gives the same bits."""
    (rows, inputs), outputs = x.shape, out.shape[1]
    block_k = tiling.inputs * 2 // x.dtype.itemsize
    column_tiles, steps = cdiv(outputs, tiling.outputs), cdiv(inputs, block_k)
    tiles = cdiv(next_power_of_2(rows), tiling.rows) * column_tiles
    # A split that is shorter than the pipeline would only wait for memory.
    wanted = min(tiling.programs // tiles, steps // tiling.stages) if may_split else 1
    steps_each = cdiv(steps, max(1, wanted))
    splits = cdiv(steps, steps_each)
    sums = out if splits == 1 else x.new_empty(splits, rows, outputs, dtype=torch.float32)
    _quantized_gemm[cdiv(rows, tiling.rows), column_tiles, splits](
        x, weights.weight, weights.bias if splits == 1 else None, sums, rows, steps_each,
        x.stride(0), **tile_constants(weights, inputs, block_k),
        BLOCK_M=tiling.rows, BLOCK_N=tiling.outputs, STAGES=tiling.stages, num_warps=tiling.warps,
    )  # fmt: skip
    if splits > 1:
        _add_splits[rows, cdiv(outputs, _SUM_WIDTH)](
            sums, weights.bias, out, rows, OUTPUTS=outputs, SPLITS=splits, WIDTH=_SUM_WIDTH
        )


@triton.jit(do_not_specialize=["row_count", "steps_each"])
def _quantized_gemm(
    x, words, bias, out, row_count, steps_each, x_stride,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """It computes the transposed product. Hopper's matrix units take only their left operand from
    registers, where the weights are dequantized, and only their right one may have few rows."""
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[None, :].to(tl.int64)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    row_mask, split = rows < row_count, tl.program_id(2)
    first_step = split * steps_each
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    end_step = tl.minimum(first_step + steps_each, tl.cdiv(INPUTS, BLOCK_K))
    for step in tl.range(first_step, end_step, num_stages=STAGES):
        start = step * BLOCK_K
        inputs = start + tl.arange(0, BLOCK_K)[:, None]
        features = tl.load(x + rows * x_stride + inputs, row_mask & (inputs < INPUTS), other=0.0)
        if RUN == BLOCK_K and features.dtype != tl.float32:
            # One scale for the tile multiplies its few sums, in place of its many weights.
            values, scales = unscaled_tile(
                words, start, columns[None, :],
                INPUTS, OUTPUTS, BITS, GROUP, RUN, BLOCK_K, BLOCK_N, features.dtype,
            )  # fmt: skip
            sums = tl.dot(tl.trans(tl.reshape(values, [BLOCK_K, BLOCK_N])), features)
            acc += sums * tl.reshape(scales, [BLOCK_N, 1])
        else:
            weights = dequantized_tile(
                words, start, columns[None, :], INPUTS, OUTPUTS, BITS, GROUP, RUN, BLOCK_K, BLOCK_N
            )
            acc = tl.dot(
                tl.trans(weights.to(features.dtype)), features, acc, input_precision="ieee"
            )
    column_mask = columns[:, None] < OUTPUTS
    if bias is not None:
        acc += tl.load(bias + columns[:, None], column_mask).to(tl.float32)
    places = (split * row_count + rows) * OUTPUTS + columns[:, None]
    tl.store(out + places, acc, row_mask & column_mask)


@triton.jit(do_not_specialize=["row_count"])
def _add_splits(
    sums, bias, out, row_count, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr
):
    row = tl.program_id(0)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    mask = columns < OUTPUTS
    total = tl.zeros([WIDTH], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(sums + (split * row_count + row) * OUTPUTS + columns, mask, 0.0)
    if bias is not None:
        total += tl.load(bias + columns, mask, 0.0).to(tl.float32)
    tl.store(out + row * OUTPUTS + columns, total, mask)


def _dequantize_and_multiply(x: Tensor, weights: LinearWeights, out: Tensor) -> None:
    """Takes as many outputs at a time as fit in a temporary of bounded size."""
    inputs, outputs, tile = x.shape[1], out.shape[1], _DEQUANTIZED_TILE
    most_tiles = max(1, _MAX_DEQUANTIZED_BYTES // (tile * inputs * x.dtype.itemsize))
    # The parts are about equal, since a narrow last one would leave most SMs idle.
    width = tile * cdiv(outputs, tile * cdiv(outputs, tile * most_tiles))
    temporary = x.new_empty(inputs, width)
    for first in range(0, outputs, width):
        count = min(width, outputs - first)
        _dequantize[cdiv(count, tile), cdiv(inputs, tile)](
            weights.weight, temporary, first, width,
            **tile_constants(weights, inputs, tile), BLOCK_N=tile,
        )  # fmt: skip
        columns = slice(first, first + count)
        if weights.bias is None:
            torch.mm(x, temporary[:, :count], out=out[:, columns])
        else:
            torch.addmm(weights.bias[columns], x, temporary[:, :count], out=out[:, columns])


@triton.jit
def _dequantize(
    words, out, first_column, out_stride,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    columns = (tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    start = tl.program_id(1) * BLOCK_K
    weights = dequantized_tile(
        words, start, first_column + columns, INPUTS, OUTPUTS, BITS, GROUP, RUN, BLOCK_K, BLOCK_N
    )
    inputs = start + tl.arange(0, BLOCK_K)[:, None]
    tl.store(out + inputs * out_stride + columns, weights, inputs < INPUTS)
