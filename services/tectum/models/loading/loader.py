"""Reads a checkpoint one layer at a time, straight into the back end's layout."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tectum.models.layers.linear import Linear
from tectum.models.layers.ranks import ALONE, Ranks
from tectum.models.loading.lora import Adapter
from tectum.models.quantization.awq import awq_part, read_awq
from tectum.runtime.errors import StartupError
from tectum_kernels import Activation, Backend, Int8Weight, Weight

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 2
_ALL = slice(None)


class Loader:
    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        backend: Backend,
        awq_group_size: int | None = None,
        ranks: Ranks = ALONE,
        *,
        int8: bool = False,
    ) -> None:
        self.backend = backend
        self.ranks = ranks
        # A layer's inputs can be split among ranks only at multiples of this.
        self.granule = max(16, awq_group_size or 0, Int8Weight.group_size * int8)
        self._tensors = tensors
        self._awq_group_size = awq_group_size
        self._int8 = int8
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
        return self._view(name, *shape).to(self.backend.device, dtype, copy=True)

    def linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool,
        activation: Activation = Activation.NONE,
        shares: Sequence[slice] = (),
        input_share: slice = _ALL,
    ) -> Linear:
        """One layer out of several that read the same input, given as name: output features.

        This rank keeps only its `shares` of their outputs, or its share of the inputs.
        """
        backend, shares = self.backend, shares or [_ALL] * len(outputs)

        def own(stacked: Tensor) -> Tensor:
            parts = zip(stacked.split([*outputs.values()]), shares, strict=True)
            return _stack([part[share] for part, share in parts])

        is_summed = self.ranks.count > 1 and input_share != _ALL
        biases = [self._view(f"{name}.bias", size) for name, size in outputs.items() if bias]
        adds_bias = bias and not (is_summed and self.ranks.rank)
        weight: Weight
        if self._awq_group_size and self.has(f"{next(iter(outputs))}.qweight"):
            weight = awq_part(
                read_awq(self._view, outputs, inputs, self._awq_group_size), own, input_share
            )
        else:
            layers = zip(outputs.items(), shares, strict=True)
            weight = _stack(
                [
                    self._view(f"{name}.weight", size, inputs)[share, input_share]
                    for (name, size), share in layers
                ]
            )
            weight = Int8Weight.of(weight) if self._int8 else weight
        packed = backend.pack(
            weight, own(torch.cat(biases)).float() if adds_bias else None, activation
        )
        factors = {
            adapter.name: (backend.pack(claimed[0][:, input_share]), backend.pack(own(claimed[1])))
            for adapter in self._adapters
            if (claimed := adapter.claim(outputs, inputs))
        }
        return Linear(backend, packed, factors, self.ranks.all_reduce if is_summed else None)

    def vocabulary_head(self, name: str, tokens: int, inputs: int) -> Linear:
        part = self.linear({name: tokens}, inputs, bias=False, shares=[self.ranks.share(tokens)])
        return (
            replace(part, complete=partial(self.ranks.all_gather, total=tokens))
            if self.ranks.count > 1
            else part
        )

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

    def _view(self, name: str, *shape: int) -> Tensor:
        if name not in self._tensors:
            raise StartupError(f"the checkpoint has no tensor {name}")
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise StartupError(f"{name} is {list(tensor.shape)}; the config implies {[*shape]}")
        return tensor


def _stack(parts: list[Tensor]) -> Tensor:
    """One part alone stays a view of its file, so the largest tensors are not copied twice."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)
