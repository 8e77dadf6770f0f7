"""The weight loader: reads a checkpoint one layer at a time, into the back end's layout."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tectum.models.layers.linear import Linear
from tectum.models.layers.ranks import ALONE, LEAST_ALIGNMENT, Ranks
from tectum.models.loading.lora import LoraAdapter
from tectum.models.quantization.awq import awq_shard, read_awq
from tectum.runtime.errors import StartupError
from tectum_kernels import Activation, Backend, Int8Weight, Weight

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 2
ALL = slice(None)
# The outputs of a layer that this rank keeps: a run of them, or their indices in a new order.
OutputShard = slice | Tensor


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
        # A layer's inputs can be sharded only at multiples of this, so that no group is cut.
        self.alignment = max(
            LEAST_ALIGNMENT, awq_group_size or 0, Int8Weight.group_size if int8 else 0
        )
        self._tensors = tensors
        self._awq_group_size = awq_group_size
        self._int8 = int8
        self.adapters: list[LoraAdapter] = []

    def has(self, name: str) -> bool:
        return name in self._tensors

    def find(self, *spellings: str) -> str:
        """The name that this checkpoint gives a module: transformers has renamed most of them."""
        for spelling in spellings:
            if any(f"{name}.".startswith(f"{spelling}.") for name in self._tensors):
                return spelling
        return spellings[0]

    def tensor(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.view(name, *shape).to(self.backend.device, dtype, copy=True)

    def view(self, name: str, *shape: int) -> Tensor:
        """A tensor as it lies in its file. What is read of it stays resident while it is held."""
        if name not in self._tensors:
            raise StartupError(f"the checkpoint has no tensor {name}")
        tensor = self._tensors[name]
        if tensor.shape != shape:
            raise StartupError(f"{name} is {list(tensor.shape)}; the config implies {list(shape)}")
        return tensor

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return tuple(self._tensors[name].shape) if self.has(name) else None

    def is_quantized(self, layer: str) -> bool:
        """Whether the checkpoint stores it so. A quantized model leaves some layers as floats."""
        return bool(self._awq_group_size) and self.has(f"{layer}.qweight")

    def rounded(self, weight: Tensor) -> Weight:
        """A float weight as --quantization asks for it."""
        return Int8Weight.of(weight) if self._int8 else weight

    def weight(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        output_shards: Sequence[OutputShard],
        input_shard: slice,
        *,
        allow_int8: bool = True,
    ) -> Weight:
        """This rank's part of the layers' weights, stacked and ready to pack. See `linear`."""
        if self._awq_group_size and self.is_quantized(next(iter(outputs))):
            whole = read_awq(self.view, outputs, inputs, self._awq_group_size)
            return awq_shard(whole, partial(own_outputs, outputs, output_shards), input_shard)
        weight = _stack(
            [
                self.view(f"{name}.weight", size, inputs)[shard, input_shard]
                for (name, size), shard in zip(outputs.items(), output_shards, strict=True)
            ]
        )
        return self.rounded(weight) if allow_int8 else weight

    def linear(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        *,
        bias: bool,
        activation: Activation = Activation.NONE,
        output_shards: Sequence[OutputShard] = (),
        input_shard: slice = ALL,
        allow_int8: bool = True,
    ) -> Linear:
        """One fused layer out of several that read the same input, given as name: output features.

        With `output_shards`, one for each of them, it is column-parallel. With `input_shard` it is
        row-parallel, and ends in an all_reduce.
        """
        backend = self.backend
        shards = output_shards or [ALL] * len(outputs)
        is_row_parallel = self.ranks.count > 1 and input_shard != ALL

        own_bias = None
        if bias:
            biases = [self.view(f"{name}.bias", size) for name, size in outputs.items()]
            # The all_reduce adds up every rank's result, so only one of them may add the bias.
            if not is_row_parallel or self.ranks.rank == 0:
                own_bias = own_outputs(outputs, shards, torch.cat(biases)).float()

        weight = self.weight(outputs, inputs, shards, input_shard, allow_int8=allow_int8)
        packed = backend.pack(weight, own_bias, activation)

        loras = {}
        for adapter in self.adapters:
            if matrices := adapter.claim(outputs, inputs):
                lora_a, lora_b = matrices
                loras[adapter.name] = (
                    backend.pack(lora_a[:, input_shard]),
                    backend.pack(own_outputs(outputs, shards, lora_b)),
                )
        return Linear(backend, packed, loras, self.ranks.all_reduce if is_row_parallel else None)

    def lm_head(self, name: str, vocab_size: int, inputs: int) -> Linear:
        """Each rank computes the logits of its shard of the vocabulary, and gathers the rest."""
        shard = self.ranks.shard(vocab_size)
        layer = self.linear({name: vocab_size}, inputs, bias=False, output_shards=[shard])
        if self.ranks.count == 1:
            return layer
        return replace(layer, collective=partial(self.ranks.all_gather, total=vocab_size))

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
        """Attach these LoRA adapters to the layers that are loaded inside the block.

        An adapter that still has weights with no layer at the end is refused.
        """
        self.adapters = [LoraAdapter(name, source, max_rank) for name, source in sources.items()]
        yield
        while self.adapters:
            self.adapters.pop().check_all_claimed()


def own_outputs(outputs: Mapping[str, int], shards: Sequence[OutputShard], fused: Tensor) -> Tensor:
    """This rank's part of a tensor whose first axis is the outputs of several layers."""
    parts = fused.split(list(outputs.values()))
    return _stack([part[shard] for part, shard in zip(parts, shards, strict=True)])


def _stack(parts: list[Tensor]) -> Tensor:
    """One part alone stays a view of its file, so the largest tensors are not copied twice."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)
