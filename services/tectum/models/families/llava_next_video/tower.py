"""CLIP on each tile or frame. Tiles are then stitched, and frames pooled."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tectum.models.families.llava_next_video.spec import LlavaSpec
from tectum.models.layers.mlp import Mlp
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
from tectum_kernels import Activation


class LlavaTower:
    def __init__(self, loader: Loader, spec: LlavaSpec) -> None:
        self._backend = loader.backend
        self._spec = spec
        root = "model." if loader.has("model.image_newline") else ""
        name = loader.find(f"{root}vision_tower.vision_model", f"{root}vision_tower")
        tower = spec.tower
        size = tower.hidden_size
        width = spec.decoder.hidden_size
        self._embed = patch_embedding(
            loader, f"{name}.embeddings.patch_embedding", tower, bias=False
        )
        self._positions = loader.tensor(
            f"{name}.embeddings.position_embedding.weight", 1 + spec.side**2, size
        )
        self._positions[0] += loader.tensor(f"{name}.embeddings.class_embedding", size)
        self._norm = Norm(loader, f"{name}.pre_layrnorm", size, tower.norm_epsilon, layer_norm=True)
        blocks = loader.layers(f"{name}.encoder.layers", tower.layers)
        self._blocks = [VisionBlock(loader, block, tower) for block in blocks]
        self._projector = Mlp(
            loader,
            f"{root}multi_modal_projector",
            ("linear_1", "linear_2"),
            (size, width, width),
            Activation[spec.projector_activation],
            bias=spec.projector_bias,
        )
        self._newline = loader.tensor(f"{root}image_newline", width, dtype=self._backend.dtype)

    def rows_for(self, shape: PixelShape, layout: tuple[int, ...]) -> int | None:
        spec = self._spec
        tile = spec.tile_size
        if not layout:
            return (spec.side // spec.pool) ** 2 if shape == (1, tile, tile) else None
        if len(layout) != 4 or layout[:2] not in spec.grids:
            return None
        down, across = layout[:2]
        return spec.image_rows(*layout) if shape == (1 + down * across, tile, tile) else None

    def encode(self, units: Sequence[Pixels]) -> Sequence[Tensor]:
        return [self._image(unit) if unit.layout else self._frame(unit) for unit in units]

    def _frame(self, unit: Pixels) -> Tensor:
        whole = self._spec.side // self._spec.pool * self._spec.pool
        pooled = squares(self._patches(unit)[:, :whole, :whole], self._spec.pool).mean(dim=(1, 2))
        return self._projector(pooled.to(self._backend.dtype))

    def _image(self, unit: Pixels) -> Tensor:
        down, across, trim_down, trim_across = unit.layout
        side = self._spec.side
        rows = self._projector(self._patches(unit).flatten(0, 2).to(self._backend.dtype))
        tiles = rows[side**2 :].view(down, across, side, side, -1)
        stitched = tiles.transpose(1, 2).reshape(down * side, across * side, -1)
        shown = stitched[
            trim_down : down * side - trim_down, trim_across : across * side - trim_across
        ]
        lines = torch.cat([shown, self._newline.expand(len(shown), 1, -1)], dim=1)
        return torch.cat([rows[: side**2], lines.flatten(0, 1)])

    def _patches(self, unit: Pixels) -> Tensor:
        """float32 [tiles, side, side, features], without the class token."""
        spec = self._spec
        count = len(unit.rgb)
        patches = squares(normalized(unit.rgb, spec.tower, self._backend), spec.tower.patch_size)
        rows = self._positions.repeat(count, 1, 1)
        embedded = self._embed(patches.flatten(1), dtype=torch.float32)
        rows[:, 1:] += embedded.view(count, spec.side**2, -1)
        residual = self._norm(rows.flatten(0, 1)).float()
        for block in self._blocks:
            block.add_to(residual, [len(self._positions)] * count)
        return residual.view_as(rows)[:, 1:].reshape(count, spec.side, spec.side, -1)


load_tower = LlavaTower
