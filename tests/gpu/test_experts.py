"""Routing and the grouped product against the reference."""

import weakref

import pytest
import torch

from tectum_kernels import Activation, Routing
from tectum_kernels.gpu import backend as gpu_backend
from tectum_kernels.gpu import experts as gpu_experts
from tests.gpu.test_quantized import random_fp8, random_int4


def random_experts(count, outputs, inputs, quantize=None, group=0):
    if not quantize:
        return torch.randn(count, outputs, inputs) / inputs**0.5
    return [quantize(outputs, inputs, group or inputs) for _ in range(count)]


def random_routing(rows, count, top_k):
    """The first expert is crowded, and the second unused."""
    logits = torch.rand(rows, count)
    logits[:, 0], logits[:, 1] = 0.9, -1
    weights, expert_ids = logits.topk(top_k)
    return Routing(expert_ids.int(), weights / top_k)


def compare_products(
    agree, dtype, rows, count, top_k, hidden, width, form=(), activation=Activation.GATED_SILU
):
    """Both products of an expert's MLP, on inputs that are slices of wider ones."""
    gate_up = random_experts(count, 2 * width, hidden, *form)
    down = random_experts(count, hidden, width, *form)
    routing = random_routing(rows, count, top_k)
    x = torch.randn(rows, hidden + 3).to(dtype)
    inner = torch.randn(rows * top_k, width + 3).to(dtype)
    residual = torch.randn(rows, hidden + 3)
    addends = [torch.randn(rows * top_k, n) / 2 for n in (2 * width, hidden)]

    def compute(side, put):
        own = Routing(put(routing.expert_ids), put(routing.weights))
        experts = side.pack_experts(iter(gate_up), count, activation)
        activated = side.grouped_linear(
            put(x)[:, 3:], experts, own.expert_ids, addend=put(addends[0])
        )
        assert activated.dtype is dtype
        experts, total = side.pack_experts(iter(down), count), put(residual)
        side.add_grouped_linear(total[:, 3:], put(inner)[:, 3:], experts, own, put(addends[1]))
        return torch.cat([activated.flatten(), total.flatten()])

    agree(compute)


@pytest.mark.parametrize(
    ("rows", "count", "form"),
    [
        pytest.param(1, 5, (), id="one row"),
        pytest.param(2, 32, (random_int4, 16), id="sparse, 4 bits"),
        pytest.param(2, 32, (random_fp8, 0), id="sparse, fp8 in one group"),
        pytest.param(21, 5, (), id="sorted"),
        pytest.param(9, 5, (random_int4, 24), id="odd groups"),
        pytest.param(70, 4, (), id="prefill"),
        pytest.param(70, 4, (random_int4, 48), id="prefill, 4 bits"),
        pytest.param(70, 4, (random_fp8, 64), id="prefill, fp8 in ragged groups"),
    ],
)
def test_the_grouped_products(agree, dtype, monkeypatch, rows, count, form):
    monkeypatch.setattr(gpu_experts, "_SORT_WIDTH", 32)  # So that the sort takes several turns.
    hidden, width = (96, 48) if form else (70, 20)
    compare_products(agree, dtype, rows, count, 2, hidden, width, form)


def test_experts_with_a_gated_gelu(agree, dtype):
    compare_products(agree, dtype, 2, 3, 2, 32, 16, (random_fp8, 16), Activation.GATED_GELU_TANH)


def test_a_long_prefill_is_summed_in_parts(agree, dtype, monkeypatch):
    monkeypatch.setattr(gpu_backend, "_MAX_PAIRS", 7)
    compare_products(agree, dtype, 5, 4, 3, 16, 16)


@pytest.mark.parametrize(
    "form", [(), (random_int4, 128), (random_fp8, 128)], ids=["plain", "4 bits", "fp8"]
)
@pytest.mark.parametrize("rows", [1, 4, 64, 600])
@pytest.mark.parametrize(("count", "width"), [(256, 512), (128, 768)], ids=["35B", "30B"])
def test_published_shapes(agree, backend, dtype, count, width, rows, form):
    if backend.device.type != "cuda":
        pytest.skip("it needs a GPU")
    if dtype is not torch.bfloat16:
        pytest.skip("the reference is slow at this size")
    compare_products(agree, dtype, rows, count, 8, 2048, width, form)


@pytest.mark.parametrize("rank", [2, 6])
def test_an_adapters_narrow_products(agree, dtype, rank):
    down, up = random_experts(3, rank, 40), random_experts(3, 24, rank)
    x, expert_ids = torch.randn(5, 40).to(dtype), random_routing(5, 3, 2).expert_ids

    def compute(side, put):
        narrow = side.grouped_linear(put(x), side.pack_experts(down, 3), put(expert_ids))
        return side.grouped_linear(narrow, side.pack_experts(up, 3), put(expert_ids), torch.float32)

    assert agree(compute).dtype is torch.float32


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("count", "top_k"), [(256, 8), (6, 6)])
@pytest.mark.parametrize("dtype", [torch.float32])
def test_routing_gives_ties_to_the_first_expert(agree, count, top_k, renormalize):
    logits = 3 * torch.randn(5, count + 1)
    logits[1], logits[2], logits[3, 3:] = 0, logits[2].round() + 200, -torch.inf

    def compute(side, put):
        routing = side.route(put(logits)[:, :count], top_k, renormalize=renormalize)
        assert routing.expert_ids.dtype is torch.int32
        return torch.cat([routing.expert_ids, routing.weights])

    agree(compute)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, about NaN.
@pytest.mark.parametrize("dtype", [torch.float32])
def test_a_row_of_nan_gets_real_experts_and_spoils_no_other(backend):
    logits = torch.arange(6.0, device=backend.device).repeat(3, 1)
    logits[0], logits[1, 2] = torch.nan, torch.nan
    routing = backend.route(logits, 3, renormalize=True)
    assert routing.expert_ids.tolist() == [[0, 1, 2], [2, 5, 4], [5, 4, 3]]
    assert routing.weights.isnan().tolist() == [[True] * 3, [True] * 3, [False] * 3]
    with pytest.raises(ValueError, match="7 of 6 experts"):
        backend.route(logits, 7, renormalize=True)


@pytest.mark.parametrize("dtype", [torch.float16])
def test_experts_are_packed_one_at_a_time(backend):
    given = []

    def weights(count):
        for number in range(count):
            assert all(earlier() is None for earlier in given[:-2])
            weight = torch.full([4, 4], float(number))
            given.append(weakref.ref(weight))
            yield weight

    assert backend.pack_experts(weights(6), 6).weight[:, 0, 0].tolist() == [*range(6)]
    with pytest.raises(ValueError, match="shorter"):
        backend.pack_experts(weights(5), 6)


@pytest.mark.parametrize("dtype", [torch.float16])
def test_a_captured_step_follows_the_routing_of_each_replay(agree, dtype):
    weights, steps = random_experts(4, 16, 16), torch.randn(3, 3, 16 + 4)

    def compute(side, put):
        experts, inputs = side.pack_experts(weights, 4), put(torch.zeros(3, 16 + 4))
        x, logits = inputs.split([16, 4], 1)
        total = put(torch.zeros(3, 16))
        replay = side.record(
            lambda: side.add_grouped_linear(
                total, x.to(dtype), experts, side.route(logits, 2, renormalize=True)
            )
        )
        for step in steps:
            inputs.copy_(step)
            replay()
        return total

    agree(compute)
