"""The SigLIP tower and the connector that folds its patches into tokens."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tectum.models.families.smolvlm.spec import SmolVlmSpec
from tectum.models.layers.norm import Norm
from tectum.models.layers.vision import (
    PixelShape,
    VisionBlock,
    normalized,
    patch_embedding,
    squares,
)
from tectum.models.loading.loader import Loader
from tectum.protocol.plan import Pixels


class SmolVlmTower:
    def __init__(self, loader: Loader, spec: SmolVlmSpec) -> None:
        self._backend = loader.backend
        self._spec = spec
        name = "model.vision_model"
        tower = spec.tower
        size = tower.hidden_size
        self._side = spec.tile_size // tower.patch_size
        self._embed = patch_embedding(
            loader, f"{name}.embeddings.patch_embedding", tower, bias=True
        )
        self._positions = loader.tensor(
            f"{name}.embeddings.position_embedding.weight", self._side**2, size
        )
        blocks = loader.layers(f"{name}.encoder.layers", tower.layers)
        self._blocks = [VisionBlock(loader, block, tower) for block in blocks]
        self._norm = Norm(
            loader, f"{name}.post_layernorm", size, tower.norm_epsilon, layer_norm=True
        )
        connector = {"model.connector.modality_projection.proj": spec.decoder.hidden_size}
        self._connector = loader.linear(connector, size * spec.merge**2, bias=False)

    def rows_for(self, shape: PixelShape, layout: tuple[int, ...]) -> int | None:
        tile = self._spec.tile_size
        return self._spec.tokens_per_side**2 if shape == (1, tile, tile) else None

    def encode(self, units: Sequence[Pixels]) -> Sequence[Tensor]:
        spec = self._spec
        count = len(units)
        pixels = normalized(np.concatenate([unit.rgb for unit in units]), spec.tower, self._backend)
        residual = self._positions.repeat(count, 1)
        self._embed.add_to(residual, squares(pixels, spec.tower.patch_size).flatten(1))
        for block in self._blocks:
            block.add_to(residual, [len(self._positions)] * count)
        grids = self._norm(residual).view(count, self._side, self._side, -1)
        return self._connector(squares(grids, spec.merge).flatten(1)).chunk(count)


load_tower = SmolVlmTower
