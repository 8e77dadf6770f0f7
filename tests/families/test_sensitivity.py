"""The comparison with transformers would notice a fault in any part of the hybrid models."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tectum_kernels import Routing
from tests.support.in_process import InProcess
from tests.support.media import picture
from tests.support.reference import TOLERANCE, Case, Reference, greedy

CASE = Case((picture(0, (150, 90)), "Describe the picture."))


def a_state_that_forgets(kernel, q, k, v, a, b, weights, *rest):
    return kernel(q, k, v, a, b, replace(weights, decay_rate=weights.decay_rate + 1e4), *rest)


def a_state_that_never_decays(kernel, q, k, v, a, b, weights, *rest):
    return kernel(q, k, v, a, b, replace(weights, decay_rate=weights.decay_rate * 0), *rest)


def no_dt_bias(kernel, q, k, v, a, b, weights, *rest):
    return kernel(q, k, v, a, b, replace(weights, dt_bias=weights.dt_bias * 0), *rest)


def a_and_b_swapped(kernel, q, k, v, a, b, *rest):
    return kernel(q, k, v, b, a, *rest)


def the_oldest_row_left_out(kernel, x, weight, *rest):
    return kernel(x, torch.cat([weight[:1] * 0, weight[1:]]), *rest)


def a_constant_gate(kernel, x, gate, *rest):
    kernel(x, torch.ones_like(gate), *rest)


def a_constant_gate_on_attention(kernel, x, gate):
    kernel(x, gate * (gate.shape[1] == 1))


def a_constant_gate_on_the_shared_expert(kernel, x, gate):
    kernel(x, gate * (gate.shape[1] > 1))


def every_feature_turns(kernel, x, cos, sin, head_size):
    kernel(x, cos, sin, 2 * cos.shape[1])


def one_expert_too_few(kernel, logits, top_k, *, renormalize):
    return kernel(logits, top_k - 1, renormalize=renormalize)


def no_renormalizing(kernel, logits, top_k, *, renormalize):
    return kernel(logits, top_k, renormalize=False)


def weights_on_the_wrong_experts(kernel, logits, top_k, *, renormalize):
    routing = kernel(logits, top_k, renormalize=renormalize)
    return Routing(routing.expert_ids, routing.weights.flip(1))


# Each fault is given the kernel that it wraps, and then the kernel's arguments.
OF_HYBRIDS = {
    a_state_that_forgets: "gated_delta_rule",
    a_state_that_never_decays: "gated_delta_rule",
    no_dt_bias: "gated_delta_rule",
    a_and_b_swapped: "gated_delta_rule",
    the_oldest_row_left_out: "causal_conv1d",
    a_constant_gate: "gated_norm_heads",
    a_constant_gate_on_attention: "sigmoid_gate",
    every_feature_turns: "partial_rotary",
}
OF_EXPERTS = dict.fromkeys(
    [one_expert_too_few, no_renormalizing, weights_on_the_wrong_experts], "route"
)
FAULTS = {
    "qwen3_5": OF_HYBRIDS,
    "qwen3_5_moe": OF_HYBRIDS | OF_EXPERTS | {a_constant_gate_on_the_shared_expert: "sigmoid_gate"},
    "qwen3_vl_moe": OF_EXPERTS,
    "qwen3_moe": OF_EXPERTS,
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_moves_the_logprobs_far_past_the_tolerance(tiny, monkeypatch, name):
    reference = Reference(tiny(name))
    case = CASE if reference.takes.images else Case(CASE.parts[1:])
    expected = greedy(reference.model(), reference.inputs(case), 16)
    ours = InProcess(reference.ours, dtype="float32")
    backend = ours.decoder.backend

    def error():
        moved = replace(expected, logits=ours.logits(case, expected.token_ids))
        return (moved.logprobs - expected.logprobs).abs().max()

    assert error() < TOLERANCE
    for fault, kernel in FAULTS[name].items():
        with monkeypatch.context() as patch:
            patch.setattr(backend, kernel, partial(fault, getattr(backend, kernel)))
            assert error() > 50 * TOLERANCE, fault.__name__
