"""Triton kernels for linear layers: the 4-bit product, and all that follows a product."""

import math

import triton
import triton.language as tl
from torch import Tensor

from tectum_kernels.interface import Activation, LinearWeights

SMALLEST_GROUP = 16
_FINISHED_TOGETHER = 1024


def int4_product(x: Tensor, weights: LinearWeights) -> Tensor:
    """The weight is `Int4Weight.words`, with a column for each output."""
    (rows, inputs), outputs = x.shape, weights.weight.shape[1]
    out = x.new_empty(rows, outputs)
    # A few rows are bound by memory, and need narrow tiles to keep every unit reading.
    down, across, depth = (16, 32, 128) if rows <= 32 else (64, 128, 128 // x.dtype.itemsize)
    _int4_product[triton.cdiv(rows, down), triton.cdiv(outputs, across)](
        x, weights.weight, weights.bias, out, rows, x.stride(0),
        INPUTS=inputs, OUTPUTS=outputs, GROUP=weights.group_size,
        DOWN=down, ACROSS=across, DEPTH=math.gcd(weights.group_size, depth),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["row_count"])
def _int4_product(
    x, words, bias, out, row_count, x_stride,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GROUP: tl.constexpr,
    DOWN: tl.constexpr, ACROSS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * DOWN + tl.arange(0, DOWN))[:, None].to(tl.int64)
    columns = (tl.program_id(1) * ACROSS + tl.arange(0, ACROSS))[None, :]
    real_rows, real_columns = rows < row_count, columns < OUTPUTS
    sums = tl.zeros([DOWN, ACROSS], tl.float32)
    for start in range(0, INPUTS, DEPTH):
        group = words + start // GROUP * (1 + GROUP // 8) * OUTPUTS + columns
        header = tl.load(group, real_columns, other=0)
        lines = 1 + start % GROUP // 8 + tl.arange(0, DEPTH // 8)[:, None]
        packed = tl.load(group + lines * OUTPUTS, real_columns, other=0)
        nibbles = (packed[:, None, :] >> (4 * tl.arange(0, 8))[None, :, None]) & 15
        levels = tl.reshape(nibbles, [DEPTH, ACROSS]) - (header & 15)
        weights = levels.to(tl.float32) * (header & -16).to(tl.float32, bitcast=True)
        features = tl.load(
            x + rows * x_stride + start + tl.arange(0, DEPTH)[None, :], real_rows, other=0.0
        )
        sums = tl.dot(features, weights.to(features.dtype), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + columns, real_columns).to(tl.float32)
    tl.store(out + rows * OUTPUTS + columns, sums, real_rows & real_columns)


def finish(
    product: Tensor, addend: Tensor | None, activation: Activation, out: Tensor, *, accumulate: bool
) -> None:
    """out = activation(product + addend), or out += that."""
    outputs, addend_stride = out.shape[1], 0 if addend is None else addend.stride(0)
    _finish[len(out), triton.cdiv(outputs, _FINISHED_TOGETHER)](
        product, addend, out, product.stride(0), addend_stride, out.stride(0), OUTPUTS=outputs,
        ACTIVATION=activation.name, ACCUMULATE=accumulate, WIDTH=_FINISHED_TOGETHER,
    )  # fmt: skip


@triton.jit
def _total(product, addend, product_places, addend_places, real):
    total = tl.load(product + product_places, real, other=0.0).to(tl.float32)
    if addend is not None:
        total += tl.load(addend + addend_places, real, other=0.0)
    return total


@triton.jit
def _finish(
    product, addend, out, product_stride, addend_stride, out_stride,
    OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    real = columns < OUTPUTS
    in_product, in_addend = row * product_stride + columns, row * addend_stride + columns
    x = _total(product, addend, in_product, in_addend, real)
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
            product, addend, in_product + OUTPUTS, in_addend + OUTPUTS, real
        )
    if ACCUMULATE:
        x += tl.load(out + row * out_stride + columns, real)
    tl.store(out + row * out_stride + columns, x, real)
