"""The W8A8 product of FP8 weights, on the FP8 matrix units of compute capability 8.9 and later.

The activations are rounded to FP8 with a dynamic scale for each row and group of the weights.
The weights are in the layout of `quantized.py`.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from tectum_kernels.gpu.fp8 import dot_fp8, encode_fp8
from tectum_kernels.interface import LinearWeights

# The matrix units add with fewer bits than float32 has, so they get only this many inputs before
# their sum joins a float32 one.
_BLOCK_K = 128
_TILE = {"BLOCK_M": 64, "BLOCK_N": 128, "num_warps": 4, "STAGES": 3}
# This many tiles of rows take each tile of outputs in turn, so that both stay in the L2 cache.
_ROW_TILES_TOGETHER = 16
_QUANTIZED_AT_ONCE = 2048


@functools.cache
def has_fp8_units(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def takes(x: Tensor, weights: LinearWeights) -> bool:
    """In float32, which is chosen for its precision, activations are never rounded."""
    inputs = x.shape[1]
    has_whole_tiles = weights.group_size == _BLOCK_K or weights.group_size >= inputs
    return (
        weights.fp8_activations
        and x.dtype.itemsize == 2
        and inputs % 16 == 0
        and has_whole_tiles
        and has_fp8_units(x.device)
    )


def quantize_rows(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """The codes of `x`, and float32 scales as [groups, rows]."""
    rows, inputs = x.shape
    groups = cdiv(inputs, group_size)
    codes = x.new_empty(rows, inputs, dtype=torch.uint8)
    scales = x.new_empty(groups, rows, dtype=torch.float32)
    width = min(_QUANTIZED_AT_ONCE, triton.next_power_of_2(group_size))
    block_r = _QUANTIZED_AT_ONCE // width
    _quantize_rows[cdiv(rows, block_r), groups](
        x, codes, scales, rows, x.stride(0),
        INPUTS=inputs, GROUP=group_size, BLOCK_R=block_r, WIDTH=width,
    )  # fmt: skip
    return codes, scales


@triton.jit(do_not_specialize=["row_count"])
def _quantize_rows(
    x, codes, scales, row_count, x_stride,
    INPUTS: tl.constexpr, GROUP: tl.constexpr, BLOCK_R: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R))[:, None].to(tl.int64)
    group = tl.program_id(1)
    first_inputs = group * GROUP + tl.arange(0, WIDTH)[None, :]
    largest = tl.zeros([BLOCK_R, WIDTH], tl.float32)
    for start in range(0, GROUP, WIDTH):
        inputs = first_inputs + start
        values = tl.load(x + rows * x_stride + inputs, (rows < row_count) & (inputs < INPUTS), 0.0)
        largest = tl.maximum(largest, tl.abs(values.to(tl.float32)))
    # The floor gives a row of zeros a scale that it can be divided by.
    scale = tl.maximum(tl.max(largest, 1, keep_dims=True), 1e-20) / 448
    tl.store(scales + group * row_count + rows, scale, rows < row_count)
    for start in range(0, GROUP, WIDTH):
        inputs = first_inputs + start
        mask = (rows < row_count) & (inputs < INPUTS)
        values = tl.load(x + rows * x_stride + inputs, mask, 0.0).to(tl.float32)
        tl.store(codes + rows * INPUTS + inputs, encode_fp8(values / scale), mask)


def multiply(x: Tensor, weights: LinearWeights, out: Tensor) -> None:
    """Fill `out` with the product and its bias."""
    (rows, inputs), outputs = x.shape, out.shape[1]
    codes, scales = quantize_rows(x, min(weights.group_size, inputs))
    _fp8_gemm[cdiv(rows, _TILE["BLOCK_M"]) * cdiv(outputs, _TILE["BLOCK_N"]),](
        codes, scales, weights.weight, weights.bias, out, rows,
        INPUTS=inputs, OUTPUTS=outputs, GROUPED=len(scales) > 1, TOGETHER=_ROW_TILES_TOGETHER,
        BLOCK_K=_BLOCK_K, **_TILE,
    )  # fmt: skip


@triton.jit(do_not_specialize=["row_count"])
def _fp8_gemm(
    codes, row_scales, words, bias, out, row_count,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUPED: tl.constexpr, TOGETHER: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    band_programs = TOGETHER * tl.cdiv(OUTPUTS, BLOCK_N)
    first_tile = tl.program_id(0) // band_programs * TOGETHER
    band_tiles = tl.minimum(TOGETHER, tl.cdiv(row_count, BLOCK_M) - first_tile)
    in_band = tl.program_id(0) % band_programs
    rows = (first_tile + in_band % band_tiles) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = in_band // band_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    # Rows and outputs past the last read the last again, which spares the loop their masks.
    read_rows, read_columns = tl.minimum(rows, row_count - 1), tl.minimum(columns, OUTPUTS - 1)
    inputs = tl.arange(0, BLOCK_K)
    features = codes + read_rows[:, None].to(tl.int64) * INPUTS + inputs[None, :]
    weights = words.to(tl.pointer_type(tl.uint8)) + inputs[:, None]
    weights += read_columns[None, :].to(tl.int64) * INPUTS
    column_scales = words.to(tl.pointer_type(tl.float32)) + INPUTS // 4 * OUTPUTS + read_columns

    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    # Given its stages, the loop also fetches the scales ahead.
    for group in tl.range(tl.cdiv(INPUTS, BLOCK_K), num_stages=STAGES):
        start = group * BLOCK_K
        present = start + inputs < INPUTS
        part = dot_fp8(features + start, weights + start, present[None, :], present[:, None])
        if GROUPED:
            part *= tl.load(row_scales + group * row_count + read_rows)[:, None]
            part *= tl.load(column_scales + group * OUTPUTS)[None, :]
        acc += part
    if not GROUPED:
        acc *= tl.load(row_scales + read_rows)[:, None] * tl.load(column_scales)[None, :]
    if bias is not None:
        acc += tl.load(bias + read_columns).to(tl.float32)[None, :]
    places = rows[:, None].to(tl.int64) * OUTPUTS + columns[None, :]
    tl.store(out + places, acc, (rows < row_count)[:, None] & (columns < OUTPUTS)[None, :])
