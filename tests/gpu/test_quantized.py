"""Products with 4-bit and FP8 weights against the reference."""

from dataclasses import replace

import pytest
import torch

from tectum_kernels import Activation, Fp8Weight, Int4Weight
from tectum_kernels.gpu import fp8_gemm, quantized

FP8 = torch.float8_e4m3fn


def random_int4(outputs, inputs, group):
    """Its scales have either sign, and all of float32's bits."""
    levels, zeros = (torch.randint(16, (outputs, n)).byte() for n in (inputs, inputs // group))
    return Int4Weight(levels, zeros, torch.randn(zeros.shape) / 7 / inputs**0.5)


def random_fp8(outputs, inputs, group):
    values = (100 * torch.randn(outputs, inputs)).clamp(-448, 448).to(FP8)
    return Fp8Weight(values, torch.randn(outputs, -(-inputs // group)) / 100 / inputs**0.5, group)


def compare_product(agree, dtype, rows, weight, activation=Activation.NONE, *, biased=True):
    inputs = weight.dequantized().shape[1]
    x, bias = torch.randn(rows, inputs + 3).to(dtype), torch.randn(len(weight)).to(dtype) / 2

    def compute(side, put):
        return side.linear(put(x)[:, 3:], side.pack(weight, bias if biased else None, activation))

    agree(compute)


@pytest.mark.parametrize(
    ("make", "rows", "inputs", "group"),
    [
        (random_int4, 1, 384, 128),
        (random_int4, 2, 144, 16),
        (random_int4, 40, 96, 32),
        (random_int4, 3, 192, 64),
        (random_int4, 70, 192, 96),
        (random_int4, 5, 48, 24),
        (random_int4, 5, 141, 141),
        (random_fp8, 1, 384, 128),
        (random_fp8, 3, 150, 16),
        (random_fp8, 70, 200, 128),
        (random_fp8, 5, 141, 141),
    ],
)
def test_any_groups(agree, dtype, make, rows, inputs, group):
    compare_product(agree, dtype, rows, make(130, inputs, group), biased=rows > 1)


@pytest.mark.parametrize(
    ("make", "rows", "group"), [(random_int4, 1, 128), (random_int4, 17, 32), (random_fp8, 3, 1152)]
)
def test_few_rows_split_their_inputs_among_programs(agree, dtype, make, rows, group):
    compare_product(agree, dtype, rows, make(70, 1152, group), biased=rows > 1)


@pytest.mark.parametrize("dtype", [torch.float16])
def test_a_captured_split_product_follows_its_input_and_repeats_its_bits(backend, dtype):
    weights = backend.pack(random_int4(24, 1024, 128))
    x = torch.zeros(2, 1024, dtype=dtype, device=backend.device)
    out = x.new_empty(2, 24)
    replay = backend.record(lambda: out.copy_(backend.linear(x, weights)))
    x.copy_(torch.randn(x.shape))
    replay()
    assert out.any()
    assert torch.equal(out, backend.linear(x, weights))


@pytest.mark.parametrize("rows", [2, 257])
@pytest.mark.parametrize("dtype", [torch.float16])
def test_a_float32_result_is_not_rounded_on_its_way(backend, dtype, rows):
    levels = torch.ones(16, 128).byte()
    weights = backend.pack(Int4Weight(levels, 0 * levels[:, :1], torch.ones(16, 1)))
    x = torch.zeros(rows, 128, dtype=dtype, device=backend.device)
    x[:, 0], x[:, 1] = 2048, 1
    assert (backend.linear(x, weights, torch.float32) == 2049).all()


def scaled_mm_on_the_host(left, right, left_scales, right_scales, out_dtype):
    """What torch documents, on the layouts that it asks for."""
    assert all(each.is_contiguous() for each in (left, right.T, left_scales.T, right_scales))
    assert len(left) % 4 == 0
    group = left.shape[1] // len(right_scales)
    left, right = Fp8Weight(left, left_scales, group), Fp8Weight(right.T, right_scales.T, group)
    return (left.dequantized() @ right.dequantized().T).to(out_dtype)


@pytest.fixture
def fp8_units(backend, monkeypatch):
    if backend.device.type != "cuda":
        monkeypatch.setattr(fp8_gemm, "has_product", lambda *_: True)
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm_on_the_host)


@pytest.mark.usefixtures("fp8_units")
@pytest.mark.parametrize(("inputs", "group"), [(384, 128), (2304, 2304)])
def test_w8a8_rounds_each_group_of_a_large_batch_to_fp8(backend, dtype, inputs, group):
    weight, bias = random_fp8(144, inputs, group), torch.randn(144).to(dtype) / 2
    x = torch.randn(67, inputs).to(dtype)
    x[1], x[2, :128] = 0, x[2, :128] / 100
    on_device = x.to(backend.device)
    out = backend.linear(on_device, backend.pack(replace(weight, fp8_activations=True), bias))
    if dtype is torch.float32 or not fp8_gemm.has_product(on_device.device, dtype, group < inputs):
        is_hopper = out.is_cuda and torch.cuda.get_device_capability()[0] == 9
        assert not (is_hopper and dtype is torch.bfloat16 and torch.version.cuda >= "12.9")
        assert torch.equal(out, backend.linear(on_device, backend.pack(weight, bias)))
        return
    codes, scales = (part.cpu() for part in fp8_gemm.quantize_rows(on_device, group))
    assert not codes[67:].any()
    codes, scales = codes[:67], scales[:, :67]
    largest = torch.stack([part.abs().amax(1) for part in x.float().split(group, 1)])
    torch.testing.assert_close(scales * 448, largest, rtol=1e-6, atol=1e-19)
    rounded = Fp8Weight(codes.view(FP8), scales.T, group).dequantized()
    # Three bits of fraction leave an error of at most 1/16, and subnormals one of half their step.
    torch.testing.assert_close(rounded, x.float(), rtol=1 / 16, atol=scales.max().item() / 2**10)
    tolerance = 4 * torch.finfo(dtype).eps
    expected = rounded @ weight.dequantized().T + bias
    torch.testing.assert_close(out.cpu().float(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.usefixtures("fp8_units")
@pytest.mark.parametrize(
    ("rows", "group", "is_w8a8"), [(64, 128, True), (65, 64, True), (65, 128, False)]
)
@pytest.mark.parametrize("dtype", [torch.float16])
def test_other_fp8_products_keep_their_activations(agree, dtype, rows, group, is_w8a8):
    weight = replace(random_fp8(48, 256, group), fp8_activations=is_w8a8)
    compare_product(agree, dtype, rows, weight)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("make", [random_int4, random_fp8])
def test_many_rows_dequantize_a_few_outputs_at_a_time(agree, dtype, monkeypatch, make, biased):
    monkeypatch.setattr(quantized, "_MAX_DEQUANTIZED_BYTES", 128 * 80 * dtype.itemsize)
    widths, name = [], "addmm" if biased else "mm"
    multiply = getattr(torch, name)

    def measuring(*operands, out):
        widths.append(operands[-1].shape[1])
        return multiply(*operands, out=out)

    monkeypatch.setattr(torch, name, measuring)
    compare_product(agree, dtype, 257, make(150, 80, 16), biased=biased)
    assert widths == [128, 22]


@pytest.mark.parametrize("make", [random_int4, random_fp8])
def test_a_gated_layer(agree, dtype, make):
    compare_product(agree, dtype, 3, make(40, 64, 32), Activation.GATED_GELU_TANH)


@pytest.mark.parametrize("rows", [1, 64, 200, 600])
@pytest.mark.parametrize(
    ("make", "group"), [(random_int4, 32), (random_int4, 128), (random_fp8, 128)]
)
def test_published_shapes(agree, backend, dtype, make, group, rows):
    if backend.device.type != "cuda":
        pytest.skip("it needs a GPU")
    compare_product(agree, dtype, rows, make(21504, 5376, group))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, about NaN.
@pytest.mark.parametrize("rows", [1, 257])
def test_every_fp8_code_is_exact(backend, dtype, rows):
    values = torch.arange(256).byte().view(FP8)[:, None]
    weights = backend.pack(Fp8Weight(values, torch.ones(256, 1), 1))
    out = backend.linear(torch.ones(rows, 1, dtype=dtype, device=backend.device), weights)
    torch.testing.assert_close(out[:1].cpu(), values.T.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("dtype", [torch.float32])
def test_4_bit_scales_keep_their_precision(backend, source):
    weight = random_int4(64, 16, 16)
    weight = replace(weight, scales=weight.scales.to(source).float())
    out = backend.linear(torch.eye(16, device=backend.device), backend.pack(weight))
    rtol = 1.1e-6 if source is torch.float32 else 0
    torch.testing.assert_close(out.cpu().T, weight.dequantized(), rtol=rtol, atol=0)


@pytest.mark.parametrize("group", [16, 32, 64, 128, 384])
@pytest.mark.parametrize("make", [random_int4, random_fp8])
@pytest.mark.parametrize("dtype", [torch.float16])
def test_weights_stay_packed(backend, make, group):
    weight = make(8, 384, group)
    size = 8 * 384 * weight.bits // 8 + weight.scales.nbytes
    assert backend.pack(weight).weight.nbytes == size
    assert backend.pack_experts([weight] * 3, 3).weight.nbytes == 3 * size
