"""The kernels of recurrent layers against the reference.

Each back end keeps a state in an order of its own, so a state is checked by the steps after it.
"""

import copy
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch.nn import functional

from tectum_kernels import NO_STATE, DeltaRuleWeights, StateBatch, StatePages
from tectum_kernels.gpu import GpuBackend, delta_rule
from tectum_kernels.gpu.flash_linear import FlashLinear
from tectum_kernels.gpu.states import gather_states, scatter_states
from tectum_kernels.reference import ReferenceBackend
from tests.gpu.comparison import compare
from tests.kernels.layers import Convolution, DeltaRule, NanStates

# Key heads, value heads, and the head size of each.
QWEN3_5_0_8B = (16, 16, 128, 128)
QWEN3_5_35B = (16, 32, 128, 128)
QWEN3_5_122B = (16, 64, 128, 128)


def moved(layer, put):
    layer = copy.copy(layer)
    if isinstance(layer, Convolution):
        layer.weight = put(layer.weight)
    else:
        rule = layer.weights
        layer.weights = replace(rule, decay_rate=put(rule.decay_rate), dt_bias=put(rule.dt_bias))
    return layer


def run_steps(agree, dtype, layer, steps, **paging):
    """A step lists each sequence's rows, and the numbers of its source and its target."""
    states = NanStates(layer, 1 + max(target for step in steps for *_, target in step), **paging)
    batches = [states.batch(*step) for step in steps]
    inputs = [torch.randn(batch.row_starts[-1], layer.inputs + 16).to(dtype) for batch in batches]
    # This brings the results near 1, so that the absolute tolerance hides nothing.
    scale = layer.weights.key_head_size**0.5 if isinstance(layer, DeltaRule) else 1

    def compute(side, put):
        own, pages = moved(layer, put), replace(states.pages, memory=put(states.pages.memory))
        outputs = [
            scale * own(side, put(x)[:, 8:-8], pages, batch.moved(put)).flatten()
            for x, batch in zip(inputs, batches, strict=True)
        ]
        # Both sides must have written the same floats, and no others.
        return torch.cat([*outputs, pages.memory.isnan().flatten()])

    agree(compute)


def conversation(prompt):
    """Prefills, a fork, a chunk that is shorter than the convolution, padding, and a repeat."""
    return [
        [(prompt, NO_STATE, 0), (1, NO_STATE, 1), (2, NO_STATE, 2)],
        [(1, 0, 3), (2, 0, 4), (5, 1, 5), (2, NO_STATE, NO_STATE)],
        [(1, 3, 1), (1, 4, 6), (1, 5, 7), (1, 2, NO_STATE), (1, NO_STATE, NO_STATE)],
        [(3, 1, NO_STATE), (1, 0, NO_STATE), (1, 6, NO_STATE)],
    ]


@pytest.mark.parametrize(("channels", "width"), [(100, 4), (24, 2)])
def test_the_convolution_carries_its_state_from_step_to_step(agree, dtype, channels, width):
    run_steps(agree, dtype, Convolution(width, channels), conversation(35))


@pytest.mark.parametrize("shape", [(1, 2, 128, 128), (2, 2, 24, 20)], ids=str)
def test_the_delta_rule_carries_its_state_from_step_to_step(agree, dtype, monkeypatch, shape):
    if shape[3] == 20:
        monkeypatch.setattr(delta_rule, "_BLOCK_V", 16)  # The interpreter's own is wider.
    run_steps(agree, dtype, DeltaRule(*shape), conversation(6))


def prefills_then_decodes(lengths):
    prefills = [number for number, rows in enumerate(lengths) if rows > 1]
    return [
        [(rows, NO_STATE, number) for number, rows in enumerate(lengths)],
        [(1, number, NO_STATE) for number in prefills],
    ]


def test_a_convolution_with_more_tiles_of_rows_than_programs(agree, dtype):
    run_steps(agree, dtype, Convolution(4, 24), prefills_then_decodes([1, 141, 5]))


@pytest.mark.parametrize("dtype", [torch.float16])
@pytest.mark.parametrize("decodes", [0, 253])
def test_prefills_may_begin_and_end_anywhere_in_a_chunk(agree, dtype, decodes):
    """After 253 decodes, some lie beyond the sequences that a program looks through at a time."""
    lengths = [*[1] * decodes, 32, 31, 2, 1, 63, 33, 64]
    run_steps(agree, dtype, DeltaRule(1, 1, 16, 16), prefills_then_decodes(lengths))


@pytest.mark.parametrize("dtype", [torch.float16])
@pytest.mark.parametrize("spread", [1, 0.05], ids=["random keys", "keys that are alike"])
def test_a_prefill_of_several_chunks_with_a_long_memory(agree, dtype, spread):
    """An image of one colour gives keys that are almost the same, and hardly any decay."""
    queries, keys = (torch.randn(2, 1, 128) + spread * torch.randn(2, 150, 128)).to(dtype)
    values, b = torch.randn(150, 32).to(dtype), (2 + torch.randn(150, 1)).to(dtype)
    no_state = torch.full([1, 1], NO_STATE, dtype=torch.int32)
    batch = StateBatch(torch.tensor([0, 150], dtype=torch.int32), no_state, no_state, 150)

    def compute(side, put):
        weights = DeltaRuleWeights(put(torch.tensor([1e-3])), put(torch.zeros(1)), 128)
        state = StatePages(put(torch.zeros(1, 1, 4096)), 0)
        inputs = map(put, (queries, keys, values, b, b))
        return 128**0.5 * side.gated_delta_rule(*inputs, weights, state, batch.moved(put))

    agree(compute)


@pytest.mark.parametrize("shape", [QWEN3_5_0_8B, QWEN3_5_35B, QWEN3_5_122B], ids=str)
def test_published_shapes(agree, backend, dtype, shape):
    if backend.device.type != "cuda":
        pytest.skip("it needs a GPU")
    key_heads, heads, key_size, value_size = shape
    convolution = Convolution(4, 2 * key_heads * key_size + heads * value_size)
    for layer in (convolution, DeltaRule(*shape)):
        run_steps(agree, dtype, layer, conversation(300), block_pages=40, page_size=2048)


@pytest.mark.parametrize("dtype", [torch.float16])
def test_only_prefills_go_to_flash_linear_attention(backend, dtype):
    """Plain torch stands in for the library, and does what its documentation says."""
    calls = []

    def stand_in(q, k, v, g, beta, initial_state, cu_seqlens, chunk_indices, **_):
        calls.append((cu_seqlens.tolist(), chunk_indices.tolist()))
        q, k = (functional.normalize(x[0].float(), dim=2)[..., None] for x in (q, k))
        out = torch.empty_like(v)
        for state, bounds in zip(initial_state, pairwise(cu_seqlens.tolist()), strict=True):
            for row in range(*bounds):
                state *= g[0, row, :, None, None].exp()
                error = v[0, row, :, :, None] - state @ k[row]
                state += beta[0, row, :, None, None] * error * k[row].mT
                out[0, row] = (state @ q[row])[..., 0] / k.shape[2] ** 0.5
        return out, initial_state

    with_library = GpuBackend(dtype, backend.device, None, FlashLinear(stand_in))
    run_steps(partial(compare, with_library), dtype, DeltaRule(1, 2), conversation(65))
    assert calls == [
        ([0, 65, 67], [[0, 0], [0, 1], [1, 0]]),
        ([0, 2, 7, 9], [[0, 0], [1, 0], [2, 0]]),
        ([0, 3], [[0, 0]]),
    ]


@pytest.mark.parametrize("dtype", [torch.float32])
def test_a_slow_decay_keeps_its_precision(backend):
    """Over thousands of rows, a small relative error in the decay becomes a large one."""
    rates = torch.tensor([1e7, 1e4, 30, 1e-2])
    weights = DeltaRuleWeights(rates, torch.tensor([-16, -9, -3.6, 100]), 16)
    ones, no_state = torch.ones(2, 64), torch.full([1, 1], NO_STATE, dtype=torch.int32)
    # The second row adds nothing, so its result is the first one's, decayed.
    b = torch.tensor([[9.0] * 4, [-50.0] * 4])
    batch = StateBatch(torch.tensor([0, 2], dtype=torch.int32), no_state, no_state, 2)

    def decay(side):
        put = side.transfers.upload
        own = replace(weights, decay_rate=put(rates), dt_bias=put(weights.dt_bias))
        inputs = map(put, (ones, ones, ones, 0 * b, b))
        state = StatePages(put(torch.zeros(1, 1, 1024)), 0)
        out = side.gated_delta_rule(*inputs, own, state, batch.moved(put)).cpu()
        return out[1] / out[0]

    expected = decay(ReferenceBackend(torch.float32))
    assert 0.1 < expected.min() < expected.max() < 0.9
    torch.testing.assert_close(decay(backend), expected, rtol=2e-5, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32])
def test_a_state_may_lie_beyond_2_to_the_31_floats(backend):
    # On the host only the pages that are written take memory.
    memory = torch.empty(3, 2**20 + 1, 1024, device=backend.device)
    state, last = StatePages(memory, 1024), memory.shape[1] - 1
    table = torch.tensor([[last]], dtype=torch.int32, device=backend.device)
    values = torch.randn(1, 2, 1024, device=backend.device)
    scatter_states(values, state, table)
    assert torch.equal(memory[1:, last], values[0])
    assert torch.equal(gather_states(state, table, 2, 1024), values)
