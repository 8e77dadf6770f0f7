"""Reads a checkpoint one layer at a time, straight into the back end's layout."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from tectum.models.layers.awq import read_awq
from tectum.models.layers.linear import Linear
from tectum.models.layers.lora import Adapter
from tectum.runtime.errors import StartupError
from tectum_kernels import Activation, Backend, Int4Weight

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 2


class Loader:
    def __init__(
        self, tensors: Mapping[str, Tensor], backend: Backend, awq_group_size: int | None = None
    ) -> None:
        self.backend = backend
        self._tensors = tensors
        self._awq_group_size = awq_group_size
        self._adapters: list[Adapter] = []

    def has(self, name: str) -> bool:
        return name in self._tensors

    def find(self, *spellings: str) -> str:
        """The name that this checkpoint gives a module: transformers has renamed most of them."""
        for spelling in spellings:
            if any(f"{name}.".startswith(f"{spelling}.") for name in self._tensors):
                return spelling
        return spellings[0]

    def tensor(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._view(name, *shape).to(dtype, copy=True)

    def linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool,
        activation: Activation = Activation.NONE,
    ) -> Linear:
        """One layer out of several that read the same input, given as name: output features."""
        backend = self.backend
        biases = [self.tensor(f"{name}.bias", size) for name, size in outputs.items() if bias]
        weight = self._weight(outputs, inputs)
        packed = backend.pack(weight, torch.cat(biases) if bias else None, activation)
        factors = {
            adapter.name: (backend.pack(claimed[0]), backend.pack(claimed[1]))
            for adapter in self._adapters
            if (claimed := adapter.claim(outputs, inputs))
        }
        return Linear(backend, packed, factors)

    def layers(self, prefix: str, count: int) -> Iterator[str]:
        """The names of a stack's layers. A slow load logs how far it has come."""
        logged_at = time.monotonic()
        for index in range(count):
            if time.monotonic() > logged_at + _PROGRESS_SECONDS:
                logger.info("loading weights: layer %d of %d", index + 1, count)
                logged_at = time.monotonic()
            yield f"{prefix}.{index}"

    @contextmanager
    def adapting(self, sources: Mapping[str, str], max_rank: int | None) -> Iterator[None]:
        """Give the layers loaded inside the block their parts of these adapters, all of them."""
        self._adapters = [Adapter(name, source, max_rank) for name, source in sources.items()]
        yield
        while self._adapters:
            self._adapters.pop().check_all_claimed()

    def _weight(self, outputs: Mapping[str, int], inputs: int) -> Tensor | Int4Weight:
        if self._awq_group_size and self.has(f"{next(iter(outputs))}.qweight"):
            return read_awq(self._view, outputs, inputs, self._awq_group_size)
        parts = [self._view(f"{name}.weight", size, inputs) for name, size in outputs.items()]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _view(self, name: str, *shape: int) -> Tensor:
        if name not in self._tensors:
            raise StartupError(f"the checkpoint has no tensor {name}")
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise StartupError(f"{name} is {list(tensor.shape)}; the config implies {[*shape]}")
        return tensor
