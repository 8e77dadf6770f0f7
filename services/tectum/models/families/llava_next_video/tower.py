"""CLIP on each tile or frame. Tiles are then stitched, and frames pooled."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tectum.models.families.llava_next_video.spec import LlavaSpec
from tectum.models.layers.mlp import Mlp
from tectum.models.layers.norm import Norm
from tectum.models.layers.patches import Indices, normalized, upload
from tectum.models.layers.vision import PixelShape, VisionBlock, patch_embedding, squares
from tectum.models.loading.loader import Loader
from tectum.protocol.plan import Pixels
from tectum_kernels import Activation

_NEWLINE = -1  # Its embedding is put after all the other rows.


class LlavaTower:
    def __init__(self, loader: Loader, spec: LlavaSpec) -> None:
        self.smallest_shape = (1, spec.tile_size, spec.tile_size)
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
            allow_int8=False,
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
        spec, dtype = self._spec, self._backend.dtype
        frames = [unit.rgb for unit in units if not unit.layout]
        images = [unit.rgb for unit in units if unit.layout]
        frame_rows = (spec.side // spec.pool) ** 2
        # The projector takes the frames' pooled rows, and then every patch of the images.
        next_frame, next_image, picks = 0, len(frames) * frame_rows, []
        for unit in units:
            if unit.layout:
                picks.append(self._stitched(next_image, *unit.layout))
                next_image += len(unit.rgb) * spec.side**2
            else:
                picks.append(np.arange(next_frame, next_frame + frame_rows))
                next_frame += frame_rows
        order = upload(np.concatenate(picks), self._backend)

        tiles = self._patches(np.concatenate([*frames, *images]))
        whole = spec.side // spec.pool * spec.pool
        pooled = squares(tiles[: len(frames), :whole, :whole], spec.pool).mean(dim=(1, 2))
        rows = self._projector(torch.cat([pooled, tiles[len(frames) :].flatten(0, 2)]).to(dtype))
        picked = torch.cat([rows, self._newline[None]])[order]
        return picked.split_with_sizes([len(pick) for pick in picks])

    def _stitched(self, first: int, *layout: int) -> Indices:
        """Which rows make an image whose patches begin at `first`: see `LlavaSpec.image_rows`."""
        down, across, trim_down, trim_across = layout
        side = self._spec.side
        rows = first + np.arange((1 + down * across) * side**2)
        tiles = rows[side**2 :].reshape(down, across, side, side)
        stitched = tiles.swapaxes(1, 2).reshape(down * side, across * side)
        shown = stitched[
            trim_down : down * side - trim_down, trim_across : across * side - trim_across
        ]
        lines = np.pad(shown, ((0, 0), (0, 1)), constant_values=_NEWLINE)
        return np.concatenate([rows[: side**2], lines.ravel()])

    def _patches(self, tiles: NDArray[np.uint8]) -> Tensor:
        """float32 [tiles, side, side, features], without the class token."""
        spec = self._spec
        count = len(tiles)
        patches = squares(normalized(tiles, spec.tower, self._backend), spec.tower.patch_size)
        rows = self._positions.repeat(count, 1, 1)
        embedded = self._embed(patches.flatten(1), dtype=torch.float32)
        rows[:, 1:] += embedded.view(count, spec.side**2, -1)
        residual = self._norm(rows.flatten(0, 1)).float()
        for block in self._blocks:
            block.add_to(residual, [len(self._positions)] * count)
        return residual.view_as(rows)[:, 1:].reshape(count, spec.side, spec.side, -1)


load_tower = LlavaTower
