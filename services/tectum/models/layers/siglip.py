"""The SigLIP vision transformer, on square images of one size."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tectum.models.layers.norm import Norm
from tectum.models.layers.patches import normalized
from tectum.models.layers.vision import VisionBlock, patch_embedding, squares
from tectum.models.loading.loader import Loader
from tectum.models.spec import TowerSpec
from tectum.protocol.plan import Pixels


class Siglip:
    def __init__(self, loader: Loader, name: str, spec: TowerSpec, image_size: int) -> None:
        self._backend = loader.backend
        self._spec = spec
        size = spec.hidden_size
        self._side = image_size // spec.patch_size
        self._embed = patch_embedding(loader, f"{name}.embeddings.patch_embedding", spec, bias=True)
        self._positions = loader.tensor(
            f"{name}.embeddings.position_embedding.weight", self._side**2, size
        )
        blocks = loader.layers(f"{name}.encoder.layers", spec.layers)
        self._blocks = [VisionBlock(loader, block, spec) for block in blocks]
        self._norm = Norm(
            loader, f"{name}.post_layernorm", size, spec.norm_epsilon, layer_norm=True
        )

    def __call__(self, images: Sequence[Pixels]) -> Tensor:
        """Each image's grid of patches: [images, height, width, features]."""
        count = len(images)
        pixels = normalized(
            np.concatenate([each.rgb for each in images]), self._spec, self._backend
        )
        residual = self._positions.repeat(count, 1)
        self._embed.add_to(residual, squares(pixels, self._spec.patch_size).flatten(1))
        for block in self._blocks:
            block.add_to(residual, [len(self._positions)] * count)
        return self._norm(residual).view(count, self._side, self._side, -1)
