"""4-bit and FP8 weights, whose activations stay in the model's dtype."""

import dataclasses

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tectum_kernels import Activation, Fp8Weight, Int4Weight, cpu
from tectum_kernels.reference import ReferenceBackend
from tests.kernels.layers import fp8_weight, int4_weight

FP8 = torch.float8_e4m3fn


def exact_product(x, weight, bias, activation):
    """The kernels never round a dequantized weight to the model's dtype, so neither does this."""
    in_float = ReferenceBackend(torch.float32)
    return in_float.linear(x, in_float.pack(weight, bias, activation))


def read_back(backend, packed, inputs, rows_at_once):
    identity = torch.eye(inputs, dtype=backend.dtype).split(rows_at_once)
    return torch.cat([backend.linear(rows, packed, torch.float32) for rows in identity]).T


@pytest.mark.parametrize("activation", [Activation.NONE, Activation.GATED_GELU_TANH])
@pytest.mark.parametrize(
    ("make", "inputs", "group"),
    [
        *[(int4_weight, 384, group) for group in (16, 32, 64, 128, 384)],
        (int4_weight, 8, 8),
        (int4_weight, 400, 200),
        (int4_weight, 134, 134),
        (fp8_weight, 2, 2),
        (fp8_weight, 72, 16),
        (fp8_weight, 576, 128),
        (fp8_weight, 400, 256),
        (fp8_weight, 270, 270),
    ],
)
def test_the_product_is_exact_and_gives_a_row_the_same_bits_in_any_batch(
    backend, activation, make, inputs, group
):
    x, bias = torch.randn(201, inputs + 6).to(backend.dtype)[:, 3:-3], torch.randn(150)
    weight = make(150, inputs, group)
    packed = backend.pack(weight, bias, activation)
    whole = backend.linear(x, packed, torch.float32)
    expected = exact_product(x, weight, bias, activation)
    torch.testing.assert_close(whole, expected, rtol=2e-5, atol=2e-5)
    cpu.set_thread_count(2)
    parts = x.split([1, 2, 3, 4, 5, 6, 7, 8, 12, 13, 140])
    assert torch.equal(torch.cat([backend.linear(p, packed, torch.float32) for p in parts]), whole)


@pytest.mark.parametrize("make", [int4_weight, fp8_weight])
@pytest.mark.parametrize("rows", [1, 200])
def test_results_are_rounded_once_or_added_to_the_residual(backend, make, rows):
    x, packed = torch.randn(rows, 64).to(backend.dtype), backend.pack(make(70, 64, 32))
    residual, addend = torch.randn(2, rows, 70)
    wide = backend.linear(x, packed, torch.float32) + addend
    assert torch.equal(backend.linear(x, packed, None, addend), wide.to(backend.dtype))
    expected = residual + wide
    backend.add_linear(residual, x, packed, addend)
    assert torch.equal(residual, expected)


@pytest.mark.parametrize("rows_at_once", [1, 16])
@pytest.mark.parametrize("flushes_subnormals", [False, True])
def test_every_finite_fp8_code_is_exact(backend, rows_at_once, flushes_subnormals):
    codes = torch.arange(256, dtype=torch.uint8)
    codes[[0x7F, 0xFF]] = 0
    weight = Fp8Weight(codes.view(FP8).view(16, 16), torch.randn(16, 1), 16)
    packed, expected = backend.pack(weight), weight.dequantized()
    cpu.set_thread_count(1)  # The mode belongs to the calling thread.
    torch.set_flush_denormal(flushes_subnormals)
    try:
        assert torch.equal(read_back(backend, packed, 16, rows_at_once), expected)
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16, torch.float32])
def test_four_bit_weights_keep_their_scales_precision(backend, source):
    scales = (torch.randn(40, 2) * torch.logspace(-7, 3, 40)[:, None]).to(source).float()
    weight = dataclasses.replace(int4_weight(40, 64, 32), scales=scales)
    tolerance = 2**-20 + 2**-23 if source is torch.float32 else 0
    ours = read_back(backend, backend.pack(weight), 64, 64)
    torch.testing.assert_close(ours, weight.dequantized(), rtol=tolerance, atol=0)


def test_nan_in_a_weight_shows_in_its_output(backend):
    fp8, int4 = fp8_weight(3, 64, 32), int4_weight(3, 64, 32)
    fp8.values.view(torch.uint8)[1, 40] = 0xFF
    int4.scales.view(torch.int32)[1, 1] = -1  # Rounding must not carry this NaN over into zero.
    for weight in (fp8, int4):
        out = backend.linear(torch.ones(1, 64, dtype=backend.dtype), backend.pack(weight))
        assert out.isnan().tolist() == [[False, True, False]]


@pytest.mark.parametrize(
    ("make", "inputs", "group", "share"),
    [
        (fp8_weight, 576, 128, 0.55),
        (fp8_weight, 4304, 128, 0.55),
        (fp8_weight, 4304, 4304, 0.55),
        (int4_weight, 576, 32, 0.35),
        (int4_weight, 4304, 4304, 0.35),
    ],
)
def test_weights_stay_small_and_meta_tensors_give_their_size(backend, make, inputs, group, share):
    packed = backend.pack(make(64, inputs, group)).weight
    assert packed.nbytes < share * 64 * inputs * torch.bfloat16.itemsize
    with torch.device("meta"):
        weight = make(64, inputs, group)
    planned = backend.pack(weight).weight
    assert (planned.is_meta, planned.shape, planned.dtype) == (True, packed.shape, packed.dtype)
    assert backend.pack_experts([weight] * 3, 3).weight.shape == (3, *packed.shape)


class LargestCopy(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.nbytes = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and func.__name__ in ("pad", "cat", "contiguous"):
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


@pytest.mark.parametrize("bits", [4, 8])
def test_a_large_layer_is_packed_a_part_at_a_time(bits):
    backend, x = cpu.CpuBackend(torch.float32), torch.randn(1, 2048)
    codes, scales = torch.randint(16, (6000, 2048), dtype=torch.uint8), torch.rand(6000, 16) / 100
    weight = Fp8Weight(codes.view(FP8), scales, 128)
    if bits == 4:
        weight = Int4Weight(codes, codes[:, :16], scales.half().float())
    with LargestCopy() as largest:
        packed = backend.pack(weight, None, Activation.GATED_SILU)
    assert 0 < largest.nbytes < codes.nbytes / 4
    gate, up = (x @ weight.dequantized().T).chunk(2, 1)
    expected = torch.nn.functional.silu(gate) * up
    torch.testing.assert_close(backend.linear(x, packed), expected, rtol=1e-4, atol=1e-4)


def test_groups_and_widths_that_do_not_fit_are_refused(backend):
    with pytest.raises(ValueError, match="multiple of 8, not 12"):
        backend.pack(int4_weight(4, 24, 12))
    with pytest.raises(ValueError, match=r"need 4 by 3 scales, not \[4, 2\]"):
        backend.pack(dataclasses.replace(fp8_weight(4, 48, 32), group_size=16))
    with pytest.raises(ValueError, match="do not match"):
        backend.linear(torch.zeros(1, 56, dtype=backend.dtype), backend.pack(fp8_weight(4, 48, 16)))
