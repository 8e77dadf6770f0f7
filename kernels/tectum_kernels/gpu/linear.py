"""Triton kernels for linear layers: the 4-bit GEMM, and the epilogue that follows any GEMM."""

import math

import triton
import triton.language as tl
from torch import Tensor

from tectum_kernels.interface import Activation, LinearWeights

SMALLEST_GROUP = 16
_EPILOGUE_WIDTH = 1024


def int4_gemm(x: Tensor, weights: LinearWeights) -> Tensor:
    """Dequantizes each tile as it goes. The weight is `Int4Weight.words`, transposed."""
    rows, inputs = x.shape
    outputs = weights.weight.shape[1]
    out = x.new_empty(rows, outputs)
    if rows <= 32:  # A small batch is bound by memory, and narrow tiles keep every SM reading.
        block_m, block_n, block_k = 16, 32, 128
    else:
        block_m, block_n, block_k = 64, 128, 128 // x.dtype.itemsize
    _int4_gemm[triton.cdiv(rows, block_m), triton.cdiv(outputs, block_n)](
        x, weights.weight, weights.bias, out, rows, x.stride(0),
        INPUTS=inputs, OUTPUTS=outputs, GROUP=weights.group_size,
        BLOCK_M=block_m, BLOCK_N=block_n, BLOCK_K=math.gcd(weights.group_size, block_k),
    )  # fmt: skip
    return out


@triton.jit
def int4_tile(
    words, start, columns,
    OUTPUTS: tl.constexpr, GROUP: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The float32 weights of `columns`, for BLOCK_K inputs from `start`, all in one group."""
    column_mask = columns < OUTPUTS
    group = words + start // GROUP * (1 + GROUP // 8) * OUTPUTS + columns
    # A group's header is its float scale, with the zero point in its lowest four bits.
    header = tl.load(group, column_mask, other=0)
    lines = 1 + start % GROUP // 8 + tl.arange(0, BLOCK_K // 8)[:, None]
    packed = tl.load(group + lines * OUTPUTS, column_mask, other=0)
    nibbles = (packed[:, None, :] >> (4 * tl.arange(0, 8))[None, :, None]) & 15
    levels = tl.reshape(nibbles, [BLOCK_K, BLOCK_N]) - (header & 15)
    return levels.to(tl.float32) * (header & -16).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["row_count"])
def _int4_gemm(
    x, words, bias, out, row_count, x_stride,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None].to(tl.int64)
    columns = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    row_mask, column_mask = rows < row_count, columns < OUTPUTS
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        weights = int4_tile(words, start, columns, OUTPUTS, GROUP, BLOCK_N, BLOCK_K)
        features = tl.load(
            x + rows * x_stride + start + tl.arange(0, BLOCK_K)[None, :], row_mask, other=0.0
        )
        acc = tl.dot(features, weights.to(features.dtype), acc, input_precision="ieee")
    if bias is not None:
        acc += tl.load(bias + columns, column_mask).to(tl.float32)
    tl.store(out + rows * OUTPUTS + columns, acc, row_mask & column_mask)


def epilogue(
    product: Tensor, addend: Tensor | None, activation: Activation, out: Tensor, *, accumulate: bool
) -> None:
    """out = activation(product + addend), or out += that."""
    outputs = out.shape[1]
    addend_stride = 0 if addend is None else addend.stride(0)
    _epilogue[len(out), triton.cdiv(outputs, _EPILOGUE_WIDTH)](
        product, addend, out, product.stride(0), addend_stride, out.stride(0), OUTPUTS=outputs,
        ACTIVATION=activation.name, ACCUMULATE=accumulate, WIDTH=_EPILOGUE_WIDTH,
    )  # fmt: skip


@triton.jit
def _total(product, addend, product_places, addend_places, mask):
    total = tl.load(product + product_places, mask, other=0.0).to(tl.float32)
    if addend is not None:
        total += tl.load(addend + addend_places, mask, other=0.0)
    return total


@triton.jit
def _epilogue(
    product, addend, out, product_stride, addend_stride, out_stride,
    OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    mask = columns < OUTPUTS
    in_product, in_addend = row * product_stride + columns, row * addend_stride + columns
    x = _total(product, addend, in_product, in_addend, mask)
    if ACTIVATION == "RELU":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "GELU":
        x *= 0.5 + 0.5 * tl.erf(x * 0.70710678)
    elif ACTIVATION == "GELU_TANH":  # 0.5 (1 + tanh(u)) is sigmoid(2u).
        x *= tl.sigmoid(1.59576912 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "QUICK_GELU":
        x *= tl.sigmoid(1.702 * x)
    elif ACTIVATION == "GATED_SILU":
        x *= tl.sigmoid(x) * _total(
            product, addend, in_product + OUTPUTS, in_addend + OUTPUTS, mask
        )
    if ACCUMULATE:
        x += tl.load(out + row * out_stride + columns, mask)
    tl.store(out + row * out_stride + columns, x, mask)
