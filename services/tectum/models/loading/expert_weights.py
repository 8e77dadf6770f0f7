"""Reads a layer's experts one at a time, from any layout that checkpoints store them in.

One layout has modules, as in `experts.7.up_proj.weight`. In the others all experts are stacked:
as transformers' parameters, `experts.gate_up_proj` and `experts.down_proj`, or as modules of the
same names, whose tensors have one more axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tectum.models.layers.linear import IDLE_INPUTS, GroupedLinear
from tectum.models.loading.loader import ALL, Loader, own_outputs
from tectum.models.loading.stored_layer import StackedModule, StackedParameter, StoredLayer
from tectum.models.loading.unpacking import LayerShard, can_fuse, unpack
from tectum.models.spec import ExpertsSpec
from tectum.runtime.errors import StartupError
from tectum_kernels import Activation


@dataclass(frozen=True)
class _Projection:
    """One of an expert's two products."""

    stack: str  # The name of the tensor that stacks it.
    outputs: dict[str, int]  # The modules that it fuses, with their output features.
    inputs: int
    output_shards: list[slice]
    input_shard: slice
    activation: Activation

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.outputs.values()), self.inputs

    def own_rows(self, matrix: Tensor) -> Tensor:
        return own_outputs(self.outputs, self.output_shards, matrix)


def load_experts(
    loader: Loader,
    name: str,
    hidden_size: int,
    spec: ExpertsSpec,
    *,
    activation: Activation = Activation.GATED_SILU,
) -> tuple[GroupedLinear, GroupedLinear]:
    """gate_up_proj and down_proj, with this rank's shard of the intermediate features."""
    size = spec.intermediate_size
    shard = loader.shard(size)
    gate_up = _Projection(
        "gate_up_proj",
        {"gate_proj": size, "up_proj": size},
        hidden_size,
        [shard, shard],
        ALL,
        activation,
    )
    down = _Projection("down_proj", {"down_proj": hidden_size}, size, [ALL], shard, Activation.NONE)
    # transformers saves a family that was published transposed in the usual order. One stack alone
    # may be square, and look the same either way, but both cannot be.
    is_usual = all(
        loader.shape_of(f"{name}.{each.stack}") == (spec.count, *each.shape)
        for each in (gate_up, down)
    )
    transposed = spec.stored_transposed and not is_usual

    def load(projection: _Projection) -> GroupedLinear:
        experts = [
            _layers_of(loader, name, expert, spec.count, projection, transposed=transposed)
            for expert in range(spec.count)
        ]
        if len({tuple(layer.kind for layer in layers) for layers in experts}) > 1:
            raise StartupError(
                f"only some of {name} are quantized, or not all alike; a layer's experts must "
                "have one format and one group size"
            )
        backend = loader.backend
        product = _fused_product(loader, experts, projection)
        loras = {}
        for adapter_id, adapter in enumerate(loader.adapters):
            if matrices := adapter.claim_experts(
                name, spec.count, projection.stack, projection.outputs, projection.inputs
            ):
                lora_a, lora_b = matrices
                loras[adapter_id] = (
                    backend.pack_experts(lora_a[..., projection.input_shard], spec.count),
                    backend.pack_experts(map(projection.own_rows, lora_b), spec.count),
                )
        return replace(product, loras=loras)

    return load(gate_up), load(down)


def _layers_of(
    loader: Loader, name: str, expert: int, count: int, projection: _Projection, *, transposed: bool
) -> list[LayerShard]:
    """The stored layers that one expert's product fuses."""
    tensors, stack = loader.tensors, f"{name}.{projection.stack}"
    outputs, inputs = projection.shape
    if loader.has(stack):
        # Its blocks of scales run across gate and up, so it is read as one layer.
        whole = StackedParameter(tensors, stack, outputs, inputs, expert, count, transposed)
        is_whole = loader.ranks.count == 1 or len(projection.outputs) == 1
        rows = ALL if is_whole else projection.own_rows(torch.arange(outputs))
        return [loader.layer_shard(whole, rows)]
    layers: list[StoredLayer] = []
    fused = len(projection.outputs)
    for position, (module, size) in enumerate(projection.outputs.items()):
        if loader.has_layer(stack):
            layers += [StackedModule(tensors, stack, size, inputs, expert, count, position, fused)]
        elif loader.has_layer(unfused := f"{name}.{module}"):
            layers += [StackedModule(tensors, unfused, size, inputs, expert, count, 0, 1)]
        else:
            layers += [StoredLayer(tensors, f"{name}.{expert}.{module}", size, inputs)]
    return list(map(loader.layer_shard, layers, projection.output_shards))


def _fused_product(
    loader: Loader, experts: Sequence[Sequence[LayerShard]], projection: _Projection
) -> GroupedLinear:
    backend, count = loader.backend, len(experts)
    if all(map(can_fuse, experts)):
        return _product(loader, experts, projection.input_shard, projection.activation)
    idle = torch.zeros(sum(len(layer.rows) for layer in experts[0]), IDLE_INPUTS)
    return GroupedLinear(
        backend,
        backend.pack_experts([idle] * count, count, projection.activation),
        features=torch.zeros(count, IDLE_INPUTS, dtype=torch.int64, device=backend.device),
        parts=[
            _product(loader, [[layer] for layer in part], projection.input_shard, Activation.NONE)
            for part in zip(*experts, strict=True)
        ],
    )


def _product(
    loader: Loader,
    experts: Sequence[Sequence[LayerShard]],
    input_shard: slice,
    activation: Activation,
) -> GroupedLinear:
    backend = loader.backend
    unpacked = unpack(experts, input_shard)
    packed = backend.pack_experts(map(loader.rounded, unpacked.weights), len(experts), activation)
    features = None if unpacked.features is None else unpacked.features.to(backend.device)
    return GroupedLinear(backend, packed, features=features)
