"""A linear layer, or one for each expert, with the LoRA adapters that change it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tectum_kernels import Backend, LinearWeights, LoraBatch, Loras, Routing

AdapterRows = LoraBatch | None  # None if no row of the batch has an adapter.
# The inputs of a weight of zeros, which is there only for the bias and activation that follow it.
IDLE_INPUTS = 16


@dataclass(frozen=True, slots=True)
class Linear:
    backend: Backend
    weights: LinearWeights
    loras: Loras | None = None
    # With tensor parallelism, what makes this rank's float32 result into the whole one: all_reduce
    # for a row-parallel layer, and all_gather for the lm_head.
    collective: Callable[[Tensor], Tensor] | None = None
    # int32: the input that each column of the weight multiplies, if they are not in order.
    features: Tensor | None = None
    # Fused layers that are quantized differently cannot be one weight. Each is then a part, the
    # parts' results are joined into the addend, and `weights` is zeros.
    parts: Sequence["Linear"] = ()

    def __call__(
        self, x: Tensor, adapters: AdapterRows = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        addend, x = self._addend(x, adapters), self._gathered(x)
        if self.collective:
            part = self.backend.linear(x, self.weights, torch.float32, addend)
            return self.collective(part).to(dtype or self.backend.dtype)
        return self.backend.linear(x, self.weights, dtype, addend)

    def add_to(self, residual: Tensor, x: Tensor, adapters: AdapterRows = None) -> None:
        if self.collective:
            residual += self(x, adapters, torch.float32)
        else:
            addend = self._addend(x, adapters)
            self.backend.add_linear(residual, self._gathered(x), self.weights, addend)

    def _gathered(self, x: Tensor) -> Tensor:
        return x if self.features is None else self.backend.copy(x, self.features)

    def _addend(self, x: Tensor, adapters: AdapterRows) -> Tensor | None:
        addend = self.loras(x, adapters) if adapters and self.loras else None
        if self.parts:
            widths = [part.weights.out_features for part in self.parts]
            if addend is None:
                addend = self.backend.zeros(len(x), sum(widths))
            for part, columns in zip(self.parts, addend.split_with_sizes(widths, 1), strict=True):
                part.add_to(columns, x)
        return addend


@dataclass(frozen=True, slots=True)
class GroupedLinear:
    """A layer for each expert. It gives a row for each pair of a token and one of its experts."""

    backend: Backend
    weights: LinearWeights
    # The A and B matrices of each expert, by the adapter's id. B includes the scaling.
    loras: Mapping[int, tuple[LinearWeights, LinearWeights]] = field(default_factory=dict)
    # These two are as in `Linear`, for each expert. `features` is int64 [experts, columns].
    features: Tensor | None = None
    parts: Sequence["GroupedLinear"] = ()

    def __call__(
        self, x: Tensor, routing: Routing, adapters: AdapterRows, dtype: torch.dtype | None = None
    ) -> Tensor:
        addend, x = self._addend(x, routing, adapters), self._gathered(x, routing.expert_ids)
        return self.backend.grouped_linear(x, self.weights, routing.expert_ids, dtype, addend)

    def add_to(self, residual: Tensor, x: Tensor, routing: Routing, adapters: AdapterRows) -> None:
        """Add to each token's row the weighted sum of its pairs."""
        addend, x = self._addend(x, routing, adapters), self._gathered(x, routing.expert_ids)
        self.backend.add_grouped_linear(residual, x, self.weights, routing, addend)

    def _gathered(self, x: Tensor, expert_ids: Tensor) -> Tensor:
        """A row for each pair, if each expert reads its inputs in an order of its own."""
        if self.features is None:
            return x
        tokens, top_k = expert_ids.shape
        by_pair: Tensor = x.unflatten(0, (tokens, -1)).expand(-1, top_k, -1)
        return by_pair.gather(2, self.features[expert_ids]).flatten(0, 1)

    def _addend(self, x: Tensor, routing: Routing, adapters: AdapterRows) -> Tensor | None:
        delta = self._lora_delta(x, routing.expert_ids, adapters)
        if not self.parts:
            return delta
        joined = torch.cat([part(x, routing, None, torch.float32) for part in self.parts], dim=1)
        return joined if delta is None else joined + delta

    def _lora_delta(self, x: Tensor, expert_ids: Tensor, adapters: AdapterRows) -> Tensor | None:
        # A step is captured only if none of its adapters changes the experts.
        if adapters is None or adapters.rows is None:
            return None
        delta = None
        tokens, top_k = expert_ids.shape
        for adapter_id, rows in adapters.rows:
            if adapter_id in self.loras:
                lora_a, lora_b = self.loras[adapter_id]
                if delta is None:
                    delta = x.new_zeros(tokens, top_k, lora_b.out_features, dtype=torch.float32)
                own_ids = expert_ids[rows]
                own_x = x.unflatten(0, (tokens, -1))[rows].flatten(0, 1)
                low_rank = self.backend.grouped_linear(own_x, lora_a, own_ids)
                pairs = self.backend.grouped_linear(low_rank, lora_b, own_ids, torch.float32)
                delta[rows] = pairs.unflatten(0, (-1, top_k))
        return None if delta is None else delta.flatten(0, 1)
