"""The W8A8 product of FP8 weights, on the FP8 matrix units of compute capability 8.9 and later.

Our kernel rounds the activations to FP8, with a dynamic scale for each row and group of the
weights, and torch's scaled product does the rest. The weights are in the layout of `quantized.py`.
"""

import functools
import logging

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from tectum_kernels.arithmetic import round_up
from tectum_kernels.gpu.fp8 import encode_fp8
from tectum_kernels.interface import LinearWeights

logger = logging.getLogger(__name__)

_FP8 = torch.float8_e4m3fn
_BLOCK = 128  # The only group, short of all the inputs, that cuBLAS has scales for.
_MULTIPLE = 16  # Of the rows, the inputs and the outputs, for cuBLAS.
_QUANTIZED_AT_ONCE = 2048


def takes(x: Tensor, weights: LinearWeights, outputs: int, dtype: torch.dtype) -> bool:
    """In float32, which is chosen for its precision, activations are never rounded."""
    inputs = x.shape[1]
    in_blocks = weights.group_size < inputs
    return (
        weights.fp8_activations
        and x.dtype.itemsize == 2
        and inputs % _MULTIPLE == outputs % _MULTIPLE == 0
        and (not in_blocks or (weights.group_size == _BLOCK and inputs % _BLOCK == 0))
        and has_product(x.device, dtype, in_blocks)
    )


@functools.cache
def has_product(device: torch.device, dtype: torch.dtype, in_blocks: bool) -> bool:
    """Which scales and results torch takes depends on its version, on CUDA's and on the GPU."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9):
        return False
    codes = torch.zeros(_BLOCK, 4 * _BLOCK, dtype=torch.uint8, device=device)
    scales = torch.ones(4 if in_blocks else 1, _BLOCK, device=device)
    try:
        _scaled_product(codes, scales, codes, scales, dtype)
    except torch.OutOfMemoryError:
        raise  # That says nothing of the next try, so it must not be remembered.
    except (RuntimeError, ValueError) as error:
        logger.info("some FP8 layers cannot use the FP8 matrix units, and run as W8A16: %s", error)
        return False
    return True


def multiply(x: Tensor, weights: LinearWeights, outputs: int, dtype: torch.dtype) -> Tensor:
    """The product with its bias."""
    rows, inputs = x.shape
    code_words = outputs * inputs // 4
    weight_codes = weights.weight[:code_words].view(torch.uint8).view(outputs, inputs)
    weight_scales = weights.weight[code_words:].view(torch.float32).view(-1, outputs)
    codes, scales = quantize_rows(x, min(weights.group_size, inputs))
    product = _scaled_product(codes, scales, weight_codes, weight_scales, dtype)[:rows]
    return product if weights.bias is None else product.add_(weights.bias)


def _scaled_product(
    codes: Tensor, scales: Tensor, weight_codes: Tensor, weight_scales: Tensor, dtype: torch.dtype
) -> Tensor:
    """Both scales are contiguous, with the groups as their first axis."""
    row_scales = scales.T if len(scales) > 1 else scales.view(-1, 1)
    return torch._scaled_mm(
        codes.view(_FP8), weight_codes.view(_FP8).T, row_scales, weight_scales, out_dtype=dtype
    )


def quantize_rows(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    """The codes of `x` padded with rows of zeros, and float32 scales as [groups, padded rows]."""
    rows, inputs = x.shape
    padded_rows, groups = round_up(rows, _MULTIPLE), cdiv(inputs, group_size)
    codes = x.new_empty(padded_rows, inputs, dtype=torch.uint8)
    scales = x.new_empty(groups, padded_rows, dtype=torch.float32)
    width = min(_QUANTIZED_AT_ONCE, triton.next_power_of_2(group_size))
    block_r = min(_MULTIPLE, _QUANTIZED_AT_ONCE // width)
    _quantize_rows[padded_rows // block_r, groups](
        x, codes, scales, rows, x.stride(0), scales.stride(0),
        INPUTS=inputs, GROUP=group_size, BLOCK_R=block_r, WIDTH=width,
    )  # fmt: skip
    return codes, scales


@triton.jit(do_not_specialize=["row_count"])
def _quantize_rows(
    x, codes, scales, row_count, x_stride, scale_stride,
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
    tl.store(scales + group * scale_stride + rows, scale)
    for start in range(0, GROUP, WIDTH):
        inputs = first_inputs + start
        mask = (rows < row_count) & (inputs < INPUTS)
        values = tl.load(x + rows * x_stride + inputs, mask, 0.0).to(tl.float32)
        tl.store(codes + rows * INPUTS + inputs, encode_fp8(values / scale), inputs < INPUTS)
