"""Reads a layer's experts one at a time, from either layout that checkpoints store them in.

One layout has modules, as in `experts.7.up_proj.weight`. The other stacks all experts in two
tensors, `experts.gate_up_proj` and `experts.down_proj`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from tectum.models.layers.linear import GroupedLinear
from tectum.models.loading.loader import ALL, Loader, own_outputs
from tectum.models.spec import ExpertsSpec
from tectum.runtime.errors import StartupError
from tectum_kernels import Activation, Weight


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

    def modules_of(self, expert: str) -> dict[str, int]:
        return {f"{expert}.{module}": size for module, size in self.outputs.items()}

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
    shard = loader.ranks.shard(size, loader.alignment)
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
        if loader.has(f"{name}.{projection.stack}"):
            weights = _from_stack(loader, name, spec.count, projection, transposed=transposed)
        else:
            weights = _from_modules(loader, name, spec.count, projection)
        backend = loader.backend
        packed = backend.pack_experts(weights, spec.count, projection.activation)
        loras = {}
        for adapter in loader.adapters:
            if matrices := adapter.claim_experts(
                name, spec.count, projection.stack, projection.outputs, projection.inputs
            ):
                lora_a, lora_b = matrices
                loras[adapter.name] = (
                    backend.pack_experts(lora_a[..., projection.input_shard], spec.count),
                    backend.pack_experts(map(projection.own_rows, lora_b), spec.count),
                )
        return GroupedLinear(backend, packed, loras)

    return load(gate_up), load(down)


def _from_stack(
    loader: Loader, name: str, count: int, projection: _Projection, *, transposed: bool
) -> Iterator[Weight]:
    shape = projection.shape[::-1] if transposed else projection.shape
    for expert in range(count):
        # A stack can take gigabytes. With a new view for each expert, only one is ever resident.
        weight = loader.view(f"{name}.{projection.stack}", count, *shape)[expert]
        if transposed:
            weight = weight.T.contiguous()
        yield loader.rounded(projection.own_rows(weight[:, projection.input_shard]))


def _from_modules(
    loader: Loader, name: str, count: int, projection: _Projection
) -> Iterator[Weight]:
    experts = [projection.modules_of(f"{name}.{expert}") for expert in range(count)]
    if len({loader.is_quantized(module) for modules in experts for module in modules}) > 1:
        raise StartupError(f"only some of {name} are quantized; it must be all of them or none")
    for modules in experts:
        yield loader.weight(
            modules, projection.inputs, projection.output_shards, projection.input_shard
        )
