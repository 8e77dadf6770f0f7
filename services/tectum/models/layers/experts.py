"""A mixture of experts in place of an MLP: vLLM's FusedMoE, with its router and shared expert."""

from dataclasses import replace

import torch
from torch import Tensor

from tectum.models.layers.linear import AdapterRows
from tectum.models.loading.expert_weights import load_experts
from tectum.models.loading.loader import Loader
from tectum.models.spec import ExpertsSpec
from tectum_kernels import Activation


class SharedExpert:
    """The MLP that every token uses, behind a sigmoid gate. It adds only this rank's part."""

    def __init__(self, loader: Loader, name: str, hidden_size: int, size: int) -> None:
        self._backend = loader.backend
        shard = loader.shard(size)
        self._gate_up_proj = loader.linear(
            {f"{name}.gate_proj": size, f"{name}.up_proj": size},
            hidden_size,
            bias=False,
            activation=Activation.GATED_SILU,
            output_shards=[shard, shard],
        )
        down_proj = loader.linear(
            {f"{name}.down_proj": hidden_size}, size, bias=False, input_shard=shard
        )
        self._down_proj = replace(down_proj, collective=None)

    def add_to(self, total: Tensor, x: Tensor, gate: Tensor, adapters: AdapterRows) -> None:
        hidden = self._gate_up_proj(x, adapters)
        # down_proj is linear, so gating its input lets it add straight to the total.
        self._backend.sigmoid_gate(hidden, gate)
        self._down_proj.add_to(total, hidden, adapters)


class MixtureOfExperts:
    """Every rank routes alike, and holds a shard of each expert's intermediate features."""

    def __init__(self, loader: Loader, name: str, hidden_size: int, spec: ExpertsSpec) -> None:
        self._backend = loader.backend
        self._ranks = loader.ranks
        self._spec = spec
        gates = {f"{name}.gate": spec.count}
        self._shared = None
        if spec.shared_size:
            gates[f"{name}.shared_expert_gate"] = 1
            self._shared = SharedExpert(
                loader, f"{name}.shared_expert", hidden_size, spec.shared_size
            )
        # The router is small, and an error in it changes which experts run, so it is not rounded.
        self._gates = loader.linear(gates, hidden_size, bias=False, allow_int8=False)
        self._gate_widths = list(gates.values())
        self._gate_up_proj, self._down_proj = load_experts(
            loader, f"{name}.experts", hidden_size, spec
        )

    def add_to(self, residual: Tensor, x: Tensor, adapters: AdapterRows = None) -> None:
        if self._ranks.count == 1:
            self._add_own_part(residual, x, adapters)
            return
        part = torch.zeros_like(residual)
        self._add_own_part(part, x, adapters)
        residual += self._ranks.all_reduce(part)

    def _add_own_part(self, total: Tensor, x: Tensor, adapters: AdapterRows) -> None:
        spec = self._spec
        gates = self._gates(x, adapters, torch.float32).split_with_sizes(self._gate_widths, 1)
        routing = self._backend.route(gates[0], spec.top_k, renormalize=spec.renormalize)
        hidden = self._gate_up_proj(x, routing, adapters)
        self._down_proj.add_to(total, hidden, routing, adapters)
        if self._shared:
            self._shared.add_to(total, x, gates[1], adapters)
