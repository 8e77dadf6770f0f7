"""A linear layer, with the LoRA adapters that change it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tectum_kernels import Backend, LinearWeights

# Each LoRA adapter in a batch, with the indices of the rows that use it.
AdapterRows = Sequence[tuple[str, Tensor]]


@dataclass(frozen=True, slots=True)
class Linear:
    backend: Backend
    weights: LinearWeights
    # The A and B matrices of each adapter, by its name. B includes the scaling.
    loras: Mapping[str, tuple[LinearWeights, LinearWeights]] = field(default_factory=dict)
    # With tensor parallelism, what makes this rank's float32 result into the whole one: all_reduce
    # for a row-parallel layer, and all_gather for the lm_head.
    collective: Callable[[Tensor], Tensor] | None = None

    def __call__(
        self, x: Tensor, adapters: AdapterRows = (), dtype: torch.dtype | None = None
    ) -> Tensor:
        delta = self._lora_delta(x, adapters)
        if self.collective:
            part = self.backend.linear(x, self.weights, torch.float32, delta)
            return self.collective(part).to(dtype or self.backend.dtype)
        return self.backend.linear(x, self.weights, dtype, delta)

    def add_to(self, residual: Tensor, x: Tensor, adapters: AdapterRows = ()) -> None:
        if self.collective:
            residual += self(x, adapters, torch.float32)
        else:
            self.backend.add_linear(residual, x, self.weights, self._lora_delta(x, adapters))

    def _lora_delta(self, x: Tensor, adapters: AdapterRows) -> Tensor | None:
        """x @ A.T @ B.T. It is exactly zero in rows with no adapter, so they keep their bits."""
        delta = None
        for name, rows in adapters:
            if name in self.loras:
                lora_a, lora_b = self.loras[name]
                if delta is None:
                    delta = x.new_zeros(len(x), lora_b.out_features, dtype=torch.float32)
                low_rank = self.backend.linear(x[rows], lora_a)
                delta[rows] = self.backend.linear(low_rank, lora_b, torch.float32)
        return delta
