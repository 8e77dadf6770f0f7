"""Routing and the grouped product, on every build that this processor runs."""

import weakref

import pytest
import torch

from tectum_kernels import Activation, Int8Weight, Routing, cpu
from tests.kernels.layers import fp8_weight, int4_weight

EXPERTS = 5
WEIGHTS = {
    "plain": lambda outputs, inputs: torch.randn(outputs, inputs) / inputs**0.5,
    "int8": lambda outputs, inputs: Int8Weight.of(torch.randn(outputs, inputs) / inputs**0.5),
    "int4": lambda outputs, inputs: int4_weight(outputs, inputs, 24),
    "fp8": lambda outputs, inputs: fp8_weight(outputs, inputs, 32),
}


def random_experts(kind, outputs=70, inputs=72):
    return [WEIGHTS[kind](outputs, inputs) for _ in range(EXPERTS)]


def random_routing(rows, top_k):
    return Routing(torch.rand(rows, EXPERTS).topk(top_k).indices.int(), torch.rand(rows, top_k))


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (5, 5), (37, 2), (256, 8)])
def test_routing_matches_the_reference(backend, reference, renormalize, experts, top_k):
    logits = (4 * torch.randn(70, experts + 2))[:, 1:-1]
    logits[:30] = logits[:30].round()  # Many are equal.
    logits[30] = 0
    logits[31] *= 1000
    logits[32] -= 1000
    logits[33, 1:] = -torch.inf
    ours, theirs = (s.route(logits, top_k, renormalize=renormalize) for s in (backend, reference))
    assert torch.equal(ours.expert_ids, theirs.expert_ids)
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=1e-5, atol=1e-7)


def test_a_row_with_nan_gets_real_experts_and_weights_that_show_it(backend):
    logits = torch.randn(3, 20)
    logits[0], logits[1, 0], logits[2, 19] = torch.nan, torch.nan, torch.nan
    routing = backend.route(logits, 4, renormalize=True)
    for ids in routing.expert_ids.tolist():
        assert len(set(ids) & set(range(20))) == 4
    assert routing.weights.isnan().all()


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("activation", [Activation.NONE, Activation.GATED_SILU])
@pytest.mark.parametrize(("rows", "top_k"), [(1, 3), (40, 1), (330, 3)])
def test_a_pair_has_the_bits_of_its_experts_own_linear_layer(
    backend, kind, activation, rows, top_k
):
    weights, ids = random_experts(kind), random_routing(rows, top_k).expert_ids
    experts = backend.pack_experts(iter(weights), EXPERTS, activation)
    x, addend = torch.randn(rows, 78).to(backend.dtype)[:, 3:-3], torch.randn(rows * top_k, 70)
    x_of_pairs = x.repeat_interleave(top_k, dim=0)
    layers = [backend.pack(weight, None, activation) for weight in weights]
    by_expert = torch.stack([backend.linear(x_of_pairs, layer, None, addend) for layer in layers])
    expected = by_expert[ids.flatten(), torch.arange(rows * top_k)]
    assert torch.equal(backend.grouped_linear(x, experts, ids, None, addend), expected)
    assert torch.equal(backend.grouped_linear(x_of_pairs, experts, ids, None, addend), expected)


@pytest.mark.parametrize(
    ("kind", "outputs", "inputs"),
    [("plain", 70, 72), ("int8", 70, 72), ("plain", 2, 72), ("plain", 70, 2)],  # Two are LoRA's.
)
def test_the_grouped_product_matches_the_reference(
    backend, reference, assert_close, kind, outputs, inputs
):
    weights, routing = random_experts(kind, outputs, inputs), random_routing(41, 2)
    ours, theirs = (side.pack_experts(weights, EXPERTS) for side in (backend, reference))
    x, addend = torch.randn(82, inputs).to(backend.dtype), torch.randn(82, outputs)
    assert_close(
        backend.grouped_linear(x[:41], ours, routing.expert_ids),
        reference.grouped_linear(x[:41], theirs, routing.expert_ids),
    )
    residual = torch.randn(41, outputs)
    expected = residual.clone()
    backend.add_grouped_linear(residual, x, ours, routing, addend)
    reference.add_grouped_linear(expected, x, theirs, routing, addend)
    torch.testing.assert_close(residual, expected, rtol=2e-5, atol=2e-5)


class Mixture:
    def __init__(self, backend, kind):
        self.backend, self.router = backend, backend.pack(torch.randn(EXPERTS, 72))
        gate_up = random_experts(kind, 2 * 48, 72)
        self.gate_up = backend.pack_experts(gate_up, EXPERTS, Activation.GATED_SILU)
        self.down = backend.pack_experts(random_experts(kind, 72, 48), EXPERTS)

    def add_to(self, residual, x):
        logits = self.backend.linear(x, self.router, torch.float32)
        routing = self.backend.route(logits, 3, renormalize=True)
        hidden = self.backend.grouped_linear(x, self.gate_up, routing.expert_ids)
        self.backend.add_grouped_linear(residual, hidden, self.down, routing)

    def __call__(self, x):
        residual = torch.zeros(x.shape)
        self.add_to(residual, x)
        return residual


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_row_has_the_same_bits_whatever_else_is_routed(backend, kind):
    mixture, x = Mixture(backend, kind), torch.randn(400, 72).to(backend.dtype)
    whole = mixture(x)
    for threads, size in [(1, 1), (2, 17), (4, 130)]:
        cpu.set_thread_count(threads)
        assert torch.equal(torch.cat([mixture(rows) for rows in x.split(size)]), whole)


@pytest.mark.parametrize("kind", WEIGHTS)
def test_a_replay_routes_its_rows_anew(backend, kind):
    mixture, residual, runs = Mixture(backend, kind), torch.zeros(9, 72), []
    x = torch.randn(9, 72).to(backend.dtype)
    replay = backend.record(lambda: runs.append(mixture.add_to(residual, x)))
    x.normal_()
    residual.zero_()
    replay()
    assert len(runs) == 1
    assert torch.equal(residual, mixture(x))


def test_experts_are_packed_one_at_a_time(backend):
    earlier = []

    def weights():
        for _ in range(EXPERTS):
            assert all(weight() is None for weight in earlier[:-1])
            weight = torch.randn(64, 8).to(backend.dtype)
            earlier.append(weakref.ref(weight))
            yield weight

    assert backend.pack_experts(weights(), EXPERTS).weight.numel() == EXPERTS * 64 * 8


def test_experts_that_are_missing_extra_or_unlike_the_first_are_refused(backend):
    weights = random_experts("plain")
    with pytest.raises(ValueError, match="only 5 of 6 experts"):
        backend.pack_experts(weights, 6)
    with pytest.raises(ValueError, match="more than 4 experts"):
        backend.pack_experts(weights, 4)
    with pytest.raises(ValueError, match="expert 1 differs from the first"):
        backend.pack_experts([weights[0], weights[1][:-1]], 2)


def test_a_wrong_id_or_shape_is_an_error_not_a_stray_write(backend):
    experts, routing = backend.pack_experts(random_experts("plain"), EXPERTS), random_routing(2, 2)
    x = torch.zeros(4, 72, dtype=backend.dtype)
    with pytest.raises(ValueError, match="a row for each pair"):
        backend.grouped_linear(x[:3], experts, routing.expert_ids)
    with pytest.raises(ValueError, match="do not match"):
        backend.grouped_linear(x[:, :70], experts, routing.expert_ids)
    with pytest.raises(ValueError, match="the addend must"):
        backend.grouped_linear(x, experts, routing.expert_ids, None, torch.zeros(2, 70))
    with pytest.raises(ValueError, match="must match"):
        backend.add_grouped_linear(torch.zeros(1, 70), x, experts, routing)
    with pytest.raises(ValueError, match="at most the number of experts"):
        backend.route(torch.zeros(2, 3), 4, renormalize=True)
    replay = backend.record(lambda: backend.grouped_linear(x, experts, routing.expert_ids))
    for wrong in (-1, EXPERTS):
        routing.expert_ids[1, 1] = wrong
        with pytest.raises(ValueError, match="names no expert"):
            replay()
