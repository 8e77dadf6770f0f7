"""The MLP of a transformer block, gated or plain: a column-parallel layer, then a row-parallel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tectum.models.layers.linear import AdapterRows
from tectum.models.loading.loader import Loader, OutputShard
from tectum.models.spec import DecoderSpec
from tectum_kernels import Activation

GATED_NAMES = ("gate_proj", "up_proj", "down_proj")


class Mlp:
    def __init__(
        self,
        loader: Loader,
        prefix: str,
        names: Sequence[str],
        sizes: tuple[int, int, int],
        activation: Activation,
        *,
        bias: bool = True,
        allow_int8: bool = True,
    ) -> None:
        """`names` ends with the output layer. `sizes` are those of input, intermediate, output."""
        *up, down = [f"{prefix}.{name}" for name in names]
        inputs, intermediate, outputs = sizes
        shard = loader.shard(intermediate)
        up_outputs = dict.fromkeys(up, intermediate)
        up_shards: list[OutputShard] = [shard] * len(up)
        if activation.is_gated and len(up) == 1:  # The checkpoint has fused the gate and the rest.
            up_outputs = dict.fromkeys(up, 2 * intermediate)
            up_shards = [torch.arange(2 * intermediate).view(2, -1)[:, shard].flatten()]
        self._up_proj = loader.linear(
            up_outputs,
            inputs,
            bias=bias,
            activation=activation,
            output_shards=up_shards,
            allow_int8=allow_int8,
        )
        self._down_proj = loader.linear(
            {down: outputs}, intermediate, bias=bias, input_shard=shard, allow_int8=allow_int8
        )

    def __call__(
        self, x: Tensor, adapters: AdapterRows = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        return self._down_proj(self._up_proj(x, adapters), adapters, dtype)

    def add_to(self, residual: Tensor, x: Tensor, adapters: AdapterRows = None) -> None:
        self._down_proj.add_to(residual, self._up_proj(x, adapters), adapters)


def gated_mlp(
    loader: Loader, name: str, spec: DecoderSpec, activation: Activation = Activation.GATED_SILU
) -> Mlp:
    sizes = (spec.hidden_size, spec.intermediate_size, spec.hidden_size)
    return Mlp(loader, name, GATED_NAMES, sizes, activation, bias=spec.mlp_bias)
