import torch
from torch import Tensor
from torch.nn import functional

from tectum.models.layers.linear import Linear
from tectum.models.layers.mlp import GATED_NAMES, Mlp
from tectum.models.layers.norm import Norm
from tectum.models.loading.loader import Loader
from tectum.models.towers.qwen.spec import QwenVlSpec
from tectum.models.towers.qwen.tower import QwenVlTower
from tectum_kernels import Activation

_LAYER_NORM_EPSILON = 1e-5  # torch's default, which the config does not change.


class GlmOcrMerger:
    """A convolution folds a token's patches into one row, and a gated MLP projects it."""

    def __init__(self, loader: Loader, tower: str, spec: QwenVlSpec) -> None:
        patch, size, merge = spec.tower.hidden_size, spec.decoder.hidden_size, spec.merge
        self._width = patch * merge**2
        self._patch_norm = Norm(loader, f"{tower}.post_layernorm", patch, spec.tower.norm_epsilon)
        kernel = loader.tensor(f"{tower}.downsample.weight", size, patch, merge, merge)
        bias = loader.tensor(f"{tower}.downsample.bias", size)
        packed = loader.backend.pack(kernel.movedim(1, -1).flatten(1), bias)
        self._downsample = Linear(loader.backend, packed)
        name = f"{tower}.merger"
        self._proj = loader.linear({f"{name}.proj": size}, size, bias=False, allow_int8=False)
        self._norm = Norm(
            loader, f"{name}.post_projection_norm", size, _LAYER_NORM_EPSILON, layer_norm=True
        )
        sizes = (size, 3 * size, size)
        self._mlp = Mlp(
            loader, name, GATED_NAMES, sizes, Activation.GATED_SILU, bias=False, allow_int8=False
        )

    def __call__(self, patches: Tensor) -> Tensor:
        tokens = self._downsample(self._patch_norm(patches).view(-1, self._width))
        return self._mlp(functional.gelu(self._norm(self._proj(tokens, dtype=torch.float32))))


def load_tower(loader: Loader, spec: QwenVlSpec) -> QwenVlTower:
    return QwenVlTower(loader, spec, GlmOcrMerger)
