"""Quantized weights on a GPU: their layout, and products that dequantize them tile by tile.

A packed weight is one run of int32 words, first the codes and then a header for each group:

    4 bits   levels [inputs / 8, outputs], lowest nibble first   scale and zero [groups, outputs]
    FP8      bytes [outputs, inputs]                             scale [groups, outputs]

The inputs are padded to whole words. A group may have any size, and the last may be shorter.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from tectum_kernels.arithmetic import padding_to
from tectum_kernels.gpu.fp8 import as_codes, decode_fp8
from tectum_kernels.interface import LinearWeights
from tectum_kernels.quantized import Fp8Weight, Int4Weight

# With more rows, each tile would be dequantized many times. It is then done once, for cuBLAS.
_MAX_FUSED_ROWS = 256
_MAX_DEQUANTIZED_BYTES = 64 * 2**20
_DEQUANTIZED_TILE = 64


def packed_words(weight: Int4Weight | Fp8Weight) -> Tensor:
    if isinstance(weight, Fp8Weight):
        headers = weight.scales.float().contiguous().view(torch.int32)
        codes = _as_words(as_codes(weight.values))
    else:
        levels = functional.pad(weight.levels, (0, padding_to(weight.levels.shape[1], 2)))
        codes = _as_words(levels[:, ::2] | (levels[:, 1::2] << 4)).T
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
    LINES: tl.constexpr = (INPUTS * BITS + 31) // 32
    column_mask = columns < OUTPUTS
    runs = start + RUN * tl.arange(0, BLOCK_K // RUN)[:, None]
    headers = tl.load(
        words + (LINES + runs // GROUP) * OUTPUTS + columns, column_mask & (runs < INPUTS), other=0
    )[:, None, :]
    if BITS == 4:
        lines = start // 8 + tl.arange(0, BLOCK_K // 8)[:, None]
        packed = tl.load(words + lines * OUTPUTS + columns, column_mask & (lines < LINES), other=0)
        nibbles = (packed[:, None, :] >> (4 * tl.arange(0, 8))[None, :, None]) & 15
        values = tl.reshape(nibbles, [BLOCK_K // RUN, RUN, BLOCK_N]) - (headers & 15)
        headers &= -16
    else:
        inputs = start + tl.arange(0, BLOCK_K)[:, None]
        places = words.to(tl.pointer_type(tl.uint8)) + columns.to(tl.int64) * (4 * LINES) + inputs
        codes = tl.load(places, column_mask & (inputs < INPUTS), other=0)
        values = tl.reshape(decode_fp8(codes), [BLOCK_K // RUN, RUN, BLOCK_N])
    weights = values.to(tl.float32) * headers.to(tl.float32, bitcast=True)
    return tl.reshape(weights, [BLOCK_K, BLOCK_N])


def quantized_gemm(x: Tensor, weights: LinearWeights) -> Tensor:
    """The product with its bias, before any activation."""
    rows, inputs = x.shape
    out = x.new_empty(rows, product_width(weights))
    if rows > _MAX_FUSED_ROWS:
        _dequantize_and_multiply(x, weights, out)
        return out
    if rows <= 32:  # A small batch is bound by memory, and narrow tiles keep every SM reading.
        block_m, block_n, block_k = 16, 32, 128
    else:
        block_m, block_n, block_k = 64, 128, 128 // x.dtype.itemsize
    _quantized_gemm[cdiv(rows, block_m), cdiv(out.shape[1], block_n)](
        x, weights.weight, weights.bias, out, rows, x.stride(0),
        **tile_constants(weights, inputs, block_k), BLOCK_M=block_m, BLOCK_N=block_n,
        num_warps=8 if block_n > 64 else 4,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["row_count"])
def _quantized_gemm(
    x, words, bias, out, row_count, x_stride,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr,
    RUN: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None].to(tl.int64)
    columns = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    row_mask, column_mask = rows < row_count, columns < OUTPUTS
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        weights = dequantized_tile(
            words, start, columns, INPUTS, OUTPUTS, BITS, GROUP, RUN, BLOCK_K, BLOCK_N
        )
        inputs = start + tl.arange(0, BLOCK_K)[None, :]
        features = tl.load(x + rows * x_stride + inputs, row_mask & (inputs < INPUTS), other=0.0)
        acc = tl.dot(features, weights.to(features.dtype), acc, input_precision="ieee")
    if bias is not None:
        acc += tl.load(bias + columns, column_mask).to(tl.float32)
    tl.store(out + rows * OUTPUTS + columns, acc, row_mask & column_mask)


def _dequantize_and_multiply(x: Tensor, weights: LinearWeights, out: Tensor) -> None:
    """Takes as many outputs at a time as fit in a temporary of bounded size."""
    inputs, outputs, tile = x.shape[1], out.shape[1], _DEQUANTIZED_TILE
    tiles = max(1, _MAX_DEQUANTIZED_BYTES // (tile * inputs * x.dtype.itemsize))
    width = tile * min(tiles, cdiv(outputs, tile))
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
