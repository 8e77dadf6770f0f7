"""A linear layer, with the LoRA adapters that change it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tectum_kernels import Backend, LinearWeights

# Each adapter in a batch, with the numbers of its rows.
AdapterRows = Sequence[tuple[str, Tensor]]


@dataclass(frozen=True, slots=True)
class Linear:
    backend: Backend
    weights: LinearWeights
    factors: Mapping[str, tuple[LinearWeights, LinearWeights]] = field(default_factory=dict)
    # If this rank holds only part of the layer: from its float32 result to the whole one.
    complete: Callable[[Tensor], Tensor] | None = None

    def __call__(
        self, x: Tensor, adapters: AdapterRows = (), dtype: torch.dtype | None = None
    ) -> Tensor:
        change = self._change(x, adapters)
        if self.complete:
            part = self.backend.linear(x, self.weights, torch.float32, change)
            return self.complete(part).to(dtype or self.backend.dtype)
        return self.backend.linear(x, self.weights, dtype, change)

    def add_to(self, residual: Tensor, x: Tensor, adapters: AdapterRows = ()) -> None:
        if self.complete:
            residual += self(x, adapters, torch.float32)
        else:
            self.backend.add_linear(residual, x, self.weights, self._change(x, adapters))

    def _change(self, x: Tensor, adapters: AdapterRows) -> Tensor | None:
        """Exactly zero in the other rows, so that they keep their bits."""
        change = None
        for name, rows in adapters:
            if name in self.factors:
                down, up = self.factors[name]
                if change is None:
                    change = x.new_zeros(len(x), up.out_features, dtype=torch.float32)
                narrow = self.backend.linear(x[rows], down)
                change[rows] = self.backend.linear(narrow, up, torch.float32)
        return change
