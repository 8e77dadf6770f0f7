"""The epilogue that follows any GEMM, and the product of a single row, which has it built in.

The epilogue is an adapter's addend, the activation and the residual.
"""

import triton
import triton.language as tl
from torch import Tensor

from tectum_kernels.interface import Activation, LinearWeights

_EPILOGUE_WIDTH = 1024


def epilogue(
    product: Tensor, addend: Tensor | None, activation: Activation, out: Tensor, *, accumulate: bool
) -> None:
    """out = activation(product + addend), or out += that."""
    outputs = out.shape[1]
    addend_stride = 0 if addend is None else addend.stride(0)
    _epilogue[len(out), triton.cdiv(outputs, _EPILOGUE_WIDTH)](
        product, addend, out, product.stride(0), addend_stride, out.stride(0), OUTPUTS=outputs,
        ACTIVATION=activation.name, GATED=activation.is_gated, ACCUMULATE=accumulate,
        WIDTH=_EPILOGUE_WIDTH,
    )  # fmt: skip


def gemv(
    x: Tensor, weights: LinearWeights, addend: Tensor | None, out: Tensor, *, accumulate: bool
) -> None:
    """The same for the product of one row. It is bound by memory, and needs no matrix units."""
    inputs, outputs, activation = x.shape[1], out.shape[1], weights.activation
    block_n, block_k, warps = _gemv_tile(inputs, outputs)
    _gemv[triton.cdiv(outputs, block_n),](
        x, weights.weight, weights.bias, addend, out, INPUTS=inputs, OUTPUTS=outputs,
        ACTIVATION=activation.name, GATED=activation.is_gated, ACCUMULATE=accumulate,
        BLOCK_N=block_n, BLOCK_K=block_k, num_warps=warps,
    )  # fmt: skip


def _gemv_tile(inputs: int, outputs: int) -> tuple[int, int, int]:
    """The outputs and the inputs that a program takes at a time, and its warps."""
    block_k = min(512, triton.next_power_of_2(inputs))
    return 4096 // block_k, block_k, 4


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "RELU":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "GELU":
        x *= 0.5 + 0.5 * tl.erf(x * 0.70710678)
    elif ACTIVATION == "GELU_TANH" or ACTIVATION == "GATED_GELU_TANH":
        # 0.5 (1 + tanh(u)) is sigmoid(2u).
        x *= tl.sigmoid(1.59576912 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "QUICK_GELU":
        x *= tl.sigmoid(1.702 * x)
    elif ACTIVATION == "GATED_SILU":
        x *= tl.sigmoid(x)
    return x


@triton.jit
def _plus(total, values, places, mask):
    if values is not None:
        total += tl.load(values + places, mask, other=0.0).to(tl.float32)
    return total


@triton.jit
def _epilogue(
    product, addend, out, product_stride, addend_stride, out_stride,
    OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    ACCUMULATE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    mask = columns < OUTPUTS
    in_product, in_addend = product + row * product_stride + columns, row * addend_stride + columns
    x = tl.load(in_product, mask, other=0.0).to(tl.float32)
    x = _activate(_plus(x, addend, in_addend, mask), ACTIVATION)
    if GATED:
        up = tl.load(in_product + OUTPUTS, mask, other=0.0).to(tl.float32)
        x *= _plus(up, addend, in_addend + OUTPUTS, mask)
    if ACCUMULATE:
        x += tl.load(out + row * out_stride + columns, mask)
    tl.store(out + row * out_stride + columns, x, mask)


@triton.jit
def _gemv(
    x, weight, bias, addend, out, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, ACCUMULATE: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    columns = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = columns < OUTPUTS
    sums, up_sums = (
        tl.zeros([BLOCK_N, BLOCK_K], tl.float32),
        tl.zeros([BLOCK_N, BLOCK_K], tl.float32),
    )
    for start in range(0, INPUTS, BLOCK_K):
        features = start + tl.arange(0, BLOCK_K)[None, :]
        values = tl.load(x + features, features < INPUTS, other=0.0).to(tl.float32)
        own, exists = (
            weight + columns[:, None] * INPUTS + features,
            mask[:, None] & (features < INPUTS),
        )
        sums += values * tl.load(own, exists, other=0.0).to(tl.float32)
        if GATED:
            up_sums += values * tl.load(own + OUTPUTS * INPUTS, exists, other=0.0).to(tl.float32)
    total = _plus(_plus(tl.sum(sums, 1), bias, columns, mask), addend, columns, mask)
    total = _activate(total, ACTIVATION)
    if GATED:
        up = _plus(tl.sum(up_sums, 1), bias, columns + OUTPUTS, mask)
        total *= _plus(up, addend, columns + OUTPUTS, mask)
    if ACCUMULATE:
        total += tl.load(out + columns, mask)
    tl.store(out + columns, total, mask)
