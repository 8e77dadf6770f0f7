"""A tower's layers with odd widths, padded as they load for a GPU's matrix units.

cuBLAS has its fast kernels only for rows that are aligned to 16 bytes, and Triton vectorizes only
rows of a multiple of 16 features. Qwen2.5-VL's MLP has 3,420, and a patch of 14 pixels has 588.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tectum.models.layers.linear import Linear
from tectum.models.layers.mlp import Mlp
from tectum.models.loading.loader import Loader
from tectum.runtime.arithmetic import round_up
from tectum_kernels import Activation, Backend

_LEAST_MULTIPLE = 16
_PADDED_MULTIPLE = 64  # 128 bytes, which is a line of a GPU's cache.


def padded_width(width: int, backend: Backend) -> int:
    if not backend.is_asynchronous or width % _LEAST_MULTIPLE == 0:
        return width
    return round_up(width, _PADDED_MULTIPLE)


def padded_linear(backend: Backend, weight: Tensor, bias: Tensor | None) -> Linear:
    """A layer that pads its own input. The weights of padding are zero, so it reads any feature."""
    inputs = weight.shape[1]
    width = padded_width(inputs, backend)
    if width == inputs:
        return Linear(backend, backend.pack(weight, bias))
    features = _with_first_repeated(inputs, width).to(backend.device, torch.int32)
    packed = backend.pack(functional.pad(weight, (0, width - inputs)), bias)
    return Linear(backend, packed, features=features)


class PaddedMlp:
    """An `Mlp` whose first layer repeats an output as padding, which works in any format."""

    def __init__(
        self,
        loader: Loader,
        prefix: str,
        names: Sequence[str],
        sizes: tuple[int, int, int],
        activation: Activation,
        *,
        bias: bool,
    ) -> None:
        backend = loader.backend
        *up, down = [f"{prefix}.{name}" for name in names]
        inputs, intermediate, outputs = sizes
        width = padded_width(intermediate, backend)
        self._up_proj = loader.linear(
            dict.fromkeys(up, intermediate),
            inputs,
            bias=bias,
            activation=activation,
            output_shards=[_with_first_repeated(intermediate, width)] * len(up),
        )
        if loader.is_quantized(down):
            # Padding would not fit its groups. It reads the real features of the aligned rows.
            self._down_inputs = intermediate
            self._down_proj = loader.linear({down: outputs}, intermediate, bias=bias)
        else:
            self._down_inputs = width
            weight = loader.view(f"{down}.weight", outputs, intermediate)
            down_bias = loader.view(f"{down}.bias", outputs) if bias else None
            packed = backend.pack(functional.pad(weight, (0, width - intermediate)), down_bias)
            self._down_proj = Linear(backend, packed)

    def __call__(self, x: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
        return self._down_proj(self._intermediate(x), dtype=dtype)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        self._down_proj.add_to(residual, self._intermediate(x))

    def _intermediate(self, x: Tensor) -> Tensor:
        return self._up_proj(x)[:, : self._down_inputs]


def tower_mlp(
    loader: Loader,
    prefix: str,
    names: Sequence[str],
    sizes: tuple[int, int, int],
    activation: Activation,
    *,
    bias: bool = True,
) -> Mlp | PaddedMlp:
    """It takes the arguments of `Mlp`."""
    if padded_width(sizes[1], loader.backend) == sizes[1]:
        return Mlp(loader, prefix, names, sizes, activation, bias=bias)
    return PaddedMlp(loader, prefix, names, sizes, activation, bias=bias)


def _with_first_repeated(count: int, width: int) -> Tensor:
    return functional.pad(torch.arange(count), (0, width - count))
