"""The weight loader: reads a checkpoint one layer at a time, into the back end's layout."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tectum.models.layers.linear import IDLE_INPUTS, Linear
from tectum.models.layers.ranks import ALONE, LEAST_ALIGNMENT, Ranks
from tectum.models.loading.lora import LoraAdapter
from tectum.models.loading.stored_layer import FLOATS, StoredLayer, checked_view
from tectum.models.loading.unpacking import LayerShard, can_fuse, stacked, unpack
from tectum.models.quantization.method import QuantizationMethod
from tectum.runtime.arithmetic import ceil_div
from tectum_kernels import Activation, Backend, Int8Weight, Weight

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 2
# A tower waits for arithmetic, and in groups of 64 a quarter of that would go to scaling the sums.
TOWER_INT8_GROUP = 256
ALL = slice(None)
# The outputs of a layer that this rank keeps: a run of them, or their indices in a new order.
OutputShard = slice | Tensor


class Loader:
    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        backend: Backend,
        method: QuantizationMethod | None = None,
        ranks: Ranks = ALONE,
        *,
        int8: bool = False,
        int8_group_size: int = Int8Weight.group_size,
    ) -> None:
        self.backend = backend
        self.ranks = ranks
        self.tensors = tensors
        self.adapters: list[LoraAdapter] = []
        self._method = method
        self.int8 = int8
        self._int8_group_size = int8_group_size
        self._least_alignment = int8_group_size if int8 else LEAST_ALIGNMENT
        group_sizes = [inputs for _, inputs in method.blocks] if method else []
        self._alignment = max([self._least_alignment, *group_sizes])

    def shard(self, features: int) -> slice:
        """This rank's part of an MLP's intermediate features.

        It is whole quantized groups if there are enough, because a cut group needs more scales.
        """
        has_enough = ceil_div(features, self._alignment) >= self.ranks.count
        return self.ranks.shard(features, self._alignment if has_enough else self._least_alignment)

    def has(self, name: str) -> bool:
        return name in self.tensors

    def has_layer(self, name: str) -> bool:
        """Whether the checkpoint has this linear layer, quantized or not."""
        return self.has(f"{name}.weight") or self.is_quantized(name)

    def is_quantized(self, name: str) -> bool:
        """Whether the checkpoint stores it so. A quantized model leaves some layers as floats."""
        parts = self._method.packed_parts if self._method else ()
        return any(self.has(f"{name}.{part}") for part in parts)

    def find(self, *spellings: str) -> str:
        """The name that this checkpoint gives a module: transformers has renamed most of them."""
        for spelling in spellings:
            if any(f"{name}.".startswith(f"{spelling}.") for name in self.tensors):
                return spelling
        return spellings[0]

    def tensor(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.view(name, *shape).to(self.backend.device, dtype, copy=True)

    def view(self, name: str, *shape: int) -> Tensor:
        """A tensor of plain floats, as it lies in its file."""
        return checked_view(self.tensors, name, FLOATS, *shape)

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return tuple(self.tensors[name].shape) if self.has(name) else None

    def layer_shard(self, layer: StoredLayer, outputs: OutputShard) -> LayerShard:
        """These outputs of a layer, and how it is stored."""
        if self._method and any(map(layer.has, self._method.packed_parts)):
            return LayerShard(layer, self._method.layout(layer), outputs)
        return LayerShard(layer, None, outputs)

    def rounded(self, weight: Weight) -> Weight:
        """A weight as --quantization or --encoder-quantization asks for it."""
        if self.int8 and isinstance(weight, Tensor):
            return Int8Weight.of(weight, self._int8_group_size)
        return weight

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

        layers = [
            self.layer_shard(StoredLayer(self.tensors, name, size, inputs), shard)
            for (name, size), shard in zip(outputs.items(), shards, strict=True)
        ]
        if can_fuse(layers):
            product = self._product(layers, input_shard, own_bias, activation, allow_int8)
        else:
            idle = torch.zeros(sum(len(layer.rows) for layer in layers), IDLE_INPUTS)
            product = Linear(
                backend,
                backend.pack(idle, own_bias, activation),
                features=torch.zeros(IDLE_INPUTS, dtype=torch.int32, device=backend.device),
                parts=[
                    self._product([layer], input_shard, allow_int8=allow_int8) for layer in layers
                ],
            )

        claimed = [adapter.claim(outputs, inputs) for adapter in self.adapters]
        factors = [
            pair and (pair[0][:, input_shard], own_outputs(outputs, shards, pair[1]))
            for pair in claimed
        ]
        loras = backend.pack_loras(factors) if any(factors) else None
        collective = self.ranks.all_reduce if is_row_parallel else None
        return replace(product, loras=loras, collective=collective)

    def _product(
        self,
        layers: Sequence[LayerShard],
        input_shard: slice,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
        allow_int8: bool = True,
    ) -> Linear:
        backend = self.backend
        unpacked = unpack([layers], input_shard)
        (weight,) = unpacked.weights
        packed = backend.pack(self.rounded(weight) if allow_int8 else weight, bias, activation)
        if unpacked.features is None:
            return Linear(backend, packed)
        return Linear(backend, packed, features=unpacked.features[0].to(backend.device).int())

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
    return stacked([part[shard] for part, shard in zip(parts, shards, strict=True)])
