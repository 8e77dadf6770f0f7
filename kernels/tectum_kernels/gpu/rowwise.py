"""Triton kernels that treat each row alone: norms, gates, rotation and the KV cache write."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from tectum_kernels.gpu.fp8 import as_codes, encode_fp8
from tectum_kernels.interface import KvPages

_GATE_WIDTH = 1024
_GATED_HEADS = 8  # For each program.


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, out: Tensor) -> None:
    """LayerNorm, or RMSNorm with no bias, of each stretch of a row that is as wide as `weight`.

    `out` may be `x`.
    """
    size = len(weight)
    _norm[len(x), x.shape[1] // size](
        x, weight, bias, out, x.stride(0), out.stride(0), epsilon,
        SIZE=size, WIDTH=next_power_of_2(size), num_warps=8 if size > 2048 else 4,
    )  # fmt: skip


@triton.jit
def _norm(
    x, weight, bias, out, x_stride, out_stride, epsilon, SIZE: tl.constexpr, WIDTH: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    features = tl.arange(0, WIDTH)
    columns = tl.program_id(1) * SIZE + features
    mask = features < SIZE
    values = tl.load(x + row * x_stride + columns, mask, other=0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(mask, values - tl.sum(values, 0) / SIZE, 0.0)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 0) / SIZE + epsilon)
    values *= inverse_rms * tl.load(weight + features, mask)
    if bias is not None:
        values += tl.load(bias + features, mask)
    tl.store(out + row * out_stride + columns, values, mask)


def add_norm(residual: Tensor, x: Tensor, weight: Tensor, epsilon: float, scale: float) -> None:
    size = len(weight)
    _add_norm[len(x),](
        residual, x, weight, residual.stride(0), x.stride(0), epsilon, float(scale),
        SIZE=size, WIDTH=next_power_of_2(size), num_warps=8 if size > 2048 else 4,
    )  # fmt: skip


@triton.jit
def _add_norm(
    residual, x, weight, residual_stride, x_stride, epsilon, scale,
    SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    features = tl.arange(0, WIDTH)
    mask = features < SIZE
    values = tl.load(x + row * x_stride + features, mask, other=0.0)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 0) / SIZE + epsilon)
    values *= inverse_rms * tl.load(weight + features, mask)
    places = residual + row * residual_stride + features
    tl.store(places, (tl.load(places, mask) + values) * scale, mask)


def gated_norm_heads(x: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> None:
    size = len(weight)
    heads = x.shape[1] // size
    _gated_norm_heads[len(x), triton.cdiv(heads, _GATED_HEADS)](
        x, gate, weight, x.stride(0), gate.stride(0), epsilon,
        HEADS=heads, HEAD=size, BLOCK_H=_GATED_HEADS, BLOCK_D=next_power_of_2(size),
    )  # fmt: skip


@triton.jit
def _gated_norm_heads(
    x, gate, weight, x_stride, gate_stride, epsilon,
    HEADS: tl.constexpr, HEAD: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    features = tl.arange(0, BLOCK_D)[None, :]
    columns, mask = heads * HEAD + features, (heads < HEADS) & (features < HEAD)
    values = tl.load(x + row * x_stride + columns, mask, other=0.0).to(tl.float32)
    gates = tl.load(gate + row * gate_stride + columns, mask, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / HEAD + epsilon)
    values *= tl.load(weight + features, features < HEAD) * gates * tl.sigmoid(gates)
    tl.store(x + row * x_stride + columns, values, mask)


def sigmoid_gate(x: Tensor, gate: Tensor) -> None:
    _sigmoid_gate[len(x), triton.cdiv(x.shape[1], _GATE_WIDTH)](
        x, gate, x.stride(0), gate.stride(0),
        SIZE=x.shape[1], ONE_GATE=gate.shape[1] == 1, WIDTH=_GATE_WIDTH,
    )  # fmt: skip


@triton.jit
def _sigmoid_gate(
    x, gate, x_stride, gate_stride, SIZE: tl.constexpr, ONE_GATE: tl.constexpr, WIDTH: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    mask = columns < SIZE
    if ONE_GATE:
        gates = tl.load(gate + row * gate_stride)
    else:
        gates = tl.load(gate + row * gate_stride + columns, mask, other=0.0)
    places = x + row * x_stride + columns
    tl.store(places, tl.load(places, mask).to(tl.float32) * tl.sigmoid(gates.to(tl.float32)), mask)


def rotary_cos_sin(
    positions: Tensor, frequencies: Tensor, axes: Tensor, amplitude: float
) -> tuple[Tensor, Tensor]:
    rows, half = positions.shape[1], len(frequencies)
    cos, sin = (positions.new_empty(rows, half, dtype=torch.float32) for _ in range(2))
    _rotary_cos_sin[rows,](
        positions, frequencies, axes, cos, sin, positions.stride(0), float(amplitude),
        HALF=half, BLOCK_D=next_power_of_2(half), num_warps=2,
    )  # fmt: skip
    return cos, sin


@triton.jit(do_not_specialize=["axis_stride"], do_not_specialize_on_alignment=["positions"])
def _rotary_cos_sin(
    positions, frequencies, axes, cosines, sines, axis_stride, amplitude,
    HALF: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row, features = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)
    mask = features < HALF
    own = tl.load(positions + tl.load(axes + features, mask, other=0) * axis_stride + row)
    angles = own.to(tl.float32) * tl.load(frequencies + features, mask, other=0.0)
    tl.store(cosines + row * HALF + features, amplitude * tl.cos(angles), mask)
    tl.store(sines + row * HALF + features, amplitude * tl.sin(angles), mask)


def rotary(x: Tensor, cos: Tensor, sin: Tensor, head_size: int) -> None:
    """Turns the first 2 * cos.shape[1] features of each head."""
    half = cos.shape[1]
    heads = x.shape[1] // head_size
    _rotary[len(x),](
        x, cos, sin, x.stride(0), cos.stride(0), sin.stride(0), HEAD=head_size,
        HEADS=heads, HALF=half, BLOCK_H=next_power_of_2(heads), BLOCK_D=next_power_of_2(half),
    )  # fmt: skip


@triton.jit
def _rotary(
    x, cosines, sines, x_stride, cos_stride, sin_stride, HEAD: tl.constexpr,
    HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    heads, features = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    cos = tl.load(cosines + row * cos_stride + features, features < HALF)
    sin = tl.load(sines + row * sin_stride + features, features < HALF)
    places = x + row * x_stride + heads * HEAD + features
    mask = (heads < HEADS) & (features < HALF)
    first = tl.load(places, mask).to(tl.float32)
    second = tl.load(places + HALF, mask).to(tl.float32)
    tl.store(places, first * cos - second * sin, mask)
    tl.store(places + HALF, second * cos + first * sin, mask)


def write_cache(keys: Tensor, values: Tensor, slot_mapping: Tensor, pages: KvPages) -> None:
    heads, size = len(pages.keys), pages.head_size
    _write_cache[len(keys),](
        keys, values, slot_mapping, as_codes(pages.keys), as_codes(pages.values),
        keys.stride(0), values.stride(0), pages.keys.stride(0), pages.values.stride(0),
        HEADS=heads, HEAD=size, BLOCK_H=next_power_of_2(heads), BLOCK_D=next_power_of_2(size),
    )  # fmt: skip


@triton.jit(do_not_specialize_on_alignment=["slot_mapping"])
def _write_cache(
    keys, values, slot_mapping, key_pages, value_pages,
    key_stride, value_stride, key_head_stride: tl.int64, value_head_stride: tl.int64,
    HEADS: tl.constexpr, HEAD: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    slot = tl.load(slot_mapping + row).to(tl.int64)
    heads, features = tl.arange(0, BLOCK_H)[:, None].to(tl.int64), tl.arange(0, BLOCK_D)[None, :]
    # The rows that pad a CUDA graph's batch have a slot of -1.
    mask = (heads < HEADS) & (features < HEAD) & (slot >= 0)
    key = tl.load(keys + row * key_stride + heads * HEAD + features, mask)
    value = tl.load(values + row * value_stride + heads * HEAD + features, mask)
    if key_pages.dtype.element_ty == tl.uint8:
        key, value = encode_fp8(key), encode_fp8(value)
    tl.store(key_pages + heads * key_head_stride + slot * HEAD + features, key, mask)
    tl.store(value_pages + heads * value_head_stride + slot * HEAD + features, value, mask)
