"""float8_e4m3fn in Triton kernels, which take it as bytes: before sm_89, Triton has no such type.

A code is a sign, four bits of exponent with a bias of 7, and three bits of fraction. There is no
infinity, and the one magnitude 0x7F is NaN.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq


def as_codes(tensor: Tensor) -> Tensor:
    """An FP8 tensor as bytes, and any other as it is."""
    return tensor.view(torch.uint8) if tensor.dtype is torch.float8_e4m3fn else tensor


@triton.constexpr_function
def _device_decodes() -> bool:
    # The interpreter's own conversion would make NaN a number.
    return not triton.knobs.runtime.interpret and cuda_capability_geq(8, 9)


@triton.constexpr_function
def _device_encodes() -> bool:
    # For sm_89 Triton narrows to float16 first, which would round twice.
    return not triton.knobs.runtime.interpret and cuda_capability_geq(9, 0)


@triton.jit
def decode_fp8(codes):
    """As float16, which holds every value exactly."""
    if _device_decodes():
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = codes.to(tl.uint16)
        magnitude = wide & 0x7F
        # In float16's places, subnormals too are 2**8 too small, since its bias is 15.
        bits = (wide & 0x80) << 8 | tl.where(magnitude == 0x7F, 0x7E00, magnitude << 7)
        values = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256.0
    return values


@triton.jit
def encode_fp8(values):
    """The nearest codes, with ties to even. What is beyond 448 becomes 448, and NaN stays NaN."""
    if _device_encodes():
        codes = values.to(tl.float32).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        codes = _encode_by_bits(values)
    return codes


@triton.jit
def _encode_by_bits(values):
    bits = values.to(tl.float32).to(tl.int32, bitcast=True)
    unsigned = bits & 0x7FFFFFFF
    magnitude = tl.minimum(unsigned, 0x43E00000)  # The bits of 448.
    # Round away 20 of float32's 23 bits of fraction, and change the exponent's bias from 127 to 7.
    normal = ((magnitude + 0x7FFFF + (magnitude >> 20 & 1)) >> 20) - ((127 - 7) << 3)
    # Subnormals are multiples of 2**-9. So are the floats above 2**14, so this sum rounds to one.
    size = magnitude.to(tl.float32, bitcast=True)
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15
    codes = tl.where(size < 2.0**-6, subnormal, normal)
    codes = tl.where(unsigned > 0x7F800000, 0x7F, codes)  # Above infinity's bits are NaN's.
    return (codes | (bits >> 24 & 0x80)).to(tl.uint8)
