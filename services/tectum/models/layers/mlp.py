"""The two-layer perceptron of a transformer block, gated or plain."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tectum.models.layers.linear import AdapterRows
from tectum.models.loading.loader import Loader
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
    ) -> None:
        """`names` ends with the output layer. `sizes` are those of input, middle and output."""
        (*up, down), (inputs, inner, outputs) = (f"{prefix}.{name}" for name in names), sizes
        share = loader.ranks.share(inner, loader.granule)
        self.up = loader.linear(
            dict.fromkeys(up, inner),
            inputs,
            bias=bias,
            activation=activation,
            shares=[share] * len(up),
        )
        self.down = loader.linear({down: outputs}, inner, bias=bias, input_share=share)

    def __call__(
        self, x: Tensor, adapters: AdapterRows = (), dtype: torch.dtype | None = None
    ) -> Tensor:
        return self.down(self.up(x, adapters), adapters, dtype)

    def add_to(self, residual: Tensor, x: Tensor, adapters: AdapterRows = ()) -> None:
        self.down.add_to(residual, self.up(x, adapters), adapters)


def gated_mlp(loader: Loader, name: str, spec: DecoderSpec) -> Mlp:
    sizes = (spec.hidden_size, spec.intermediate_size, spec.hidden_size)
    return Mlp(loader, name, GATED_NAMES, sizes, Activation.GATED_SILU, bias=spec.mlp_bias)
