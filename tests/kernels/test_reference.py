"""The oracle of the recurrent and expert kernels, against transformers' Qwen3.5."""

import pytest
import torch
from torch.nn import functional
from transformers import Qwen3_5MoeTextConfig
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

from tectum_kernels import NO_STATE, Activation
from tests.kernels.layers import Convolution, DeltaRule, NanStates

ROWS = 11


@pytest.fixture
def dtype():
    torch.manual_seed(0)
    return torch.float32


def in_two_steps(reference, layer, x):
    states = NanStates(layer, 2)
    first = layer(reference, x[:2], states.pages, states.batch((2, NO_STATE, 0)))
    rest = layer(reference, x[2:], states.pages, states.batch((ROWS - 2, 0, 1)))
    return torch.cat([first, rest])


def test_the_convolution(reference, assert_close):
    layer = Convolution()
    x = torch.randn(ROWS, layer.inputs)
    theirs = qwen.causal_conv1d_fn(x.T[None], layer.weight.T, activation="silu")
    assert_close(in_two_steps(reference, layer, x), theirs[0].T)


def test_the_gated_delta_rule(reference, assert_close):
    layer = DeltaRule(key_heads=2, value_heads=4)
    x = torch.randn(ROWS, layer.inputs)
    q, k, v, a, b = x[None].split(layer.widths, 2)
    theirs, _ = qwen.torch_recurrent_gated_delta_rule(
        *(heads.unflatten(2, (2, -1)).repeat_interleave(2, dim=2) for heads in (q, k)),
        v.unflatten(2, (4, -1)),
        g=-layer.weights.decay_rate * functional.softplus(a + layer.weights.dt_bias),
        beta=b.sigmoid(),
        use_qk_l2norm_in_kernel=True,
    )
    assert_close(in_two_steps(reference, layer, x), theirs[0].flatten(1))


@torch.no_grad()
def test_the_gated_norm(reference, assert_close):
    norm, (x, gate) = qwen.Qwen3_5MoeRMSNormGated(8, eps=1e-6), torch.randn(2, ROWS, 3, 8)
    norm.weight.normal_()
    theirs = norm(x, gate)
    reference.gated_norm_heads(x.flatten(1), gate.flatten(1), norm.weight, 1e-6)
    assert_close(x, theirs)


def test_partial_rotary(reference, assert_close):
    x, angles = torch.randn(ROWS, 3, 16), torch.randn(ROWS, 2)
    both_halves = angles.repeat(1, 2)
    theirs, _ = qwen.apply_rotary_pos_emb(x, x, both_halves.cos(), both_halves.sin())
    reference.partial_rotary(x.flatten(1), angles.cos(), angles.sin(), 16)
    assert_close(x, theirs)


@torch.no_grad()
def test_routing_and_experts(reference, assert_close):
    config = Qwen3_5MoeTextConfig(
        hidden_size=16, moe_intermediate_size=6, num_experts=7, num_experts_per_tok=3
    )
    router, experts = qwen.Qwen3_5MoeTopKRouter(config), qwen.Qwen3_5MoeExperts(config)
    for weight in (router.weight, experts.gate_up_proj, experts.down_proj):
        weight.normal_(std=0.3)
    x, residual = torch.randn(ROWS, 16), torch.zeros(ROWS, 16)
    logits, weights, ids = router(x)

    routing = reference.route(logits, 3, renormalize=True)
    gate_up = reference.pack_experts(experts.gate_up_proj, 7, Activation.GATED_SILU)
    hidden = reference.grouped_linear(x, gate_up, routing.expert_ids)
    down = reference.pack_experts(experts.down_proj, 7)
    reference.add_grouped_linear(residual, hidden, down, routing)
    assert_close(residual, experts(x, ids, weights))
