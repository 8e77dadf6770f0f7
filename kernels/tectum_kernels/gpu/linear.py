"""The epilogue that follows any GEMM: an adapter's addend, the activation and the residual."""

import triton
import triton.language as tl
from torch import Tensor

from tectum_kernels.interface import Activation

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


@triton.jit
def _total(product, addend, product_places, addend_places, mask):
    total = tl.load(product + product_places, mask, other=0.0).to(tl.float32)
    if addend is not None:
        total += tl.load(addend + addend_places, mask, other=0.0)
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
    in_product, in_addend = row * product_stride + columns, row * addend_stride + columns
    x = _total(product, addend, in_product, in_addend, mask)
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
    if GATED:
        x *= _total(product, addend, in_product + OUTPUTS, in_addend + OUTPUTS, mask)
    if ACCUMULATE:
        x += tl.load(out + row * out_stride + columns, mask)
    tl.store(out + row * out_stride + columns, x, mask)
