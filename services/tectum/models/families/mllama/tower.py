"""Two stacks that attend across all of an image's tile slots, the empty ones included."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tectum.models.families.mllama.spec import MllamaSpec
from tectum.models.layers.norm import Norm
from tectum.models.layers.patches import (
    Indices,
    by_squares,
    gather_patches,
    joined,
    patch_grid,
    upload,
)
from tectum.models.layers.vision import BlockLayout, PixelShape, VisionBlock, patch_embedding
from tectum.models.loading.loader import Loader
from tectum.protocol.plan import Pixels
from tectum.runtime.arithmetic import round_up

_LOCAL = BlockLayout(
    norms=("input_layernorm", "post_attention_layernorm"),
    output="self_attn.o_proj",
    attention_bias=False,
)
_GLOBAL = replace(_LOCAL, gates=("gate_attn", "gate_ffn"))
_ROW_MULTIPLE = 8  # A tile is padded to this with zero rows, which real rows attend to.


class GridEmbedding:
    """A gated table with an entry for each arrangement of tiles."""

    def __init__(self, loader: Loader, name: str, table: str, spec: MllamaSpec, rows: int) -> None:
        self._shape = (spec.tile_slots, rows, spec.tower.hidden_size)
        entries = 1 + len(spec.grids)  # The first is for padding.
        width = spec.tile_slots * rows * spec.tower.hidden_size
        self._table = loader.tensor(
            f"{name}.{table}.weight", entries, width, dtype=loader.backend.dtype
        )
        self.gate = loader.tensor(f"{name}.gate", 1).tanh()

    def __getitem__(self, grid_numbers: Tensor) -> Tensor:
        """[units, tile slots, rows, features]"""
        return self._table[1 + grid_numbers].view(-1, *self._shape).float() * self.gate


class MllamaTower:
    def __init__(self, loader: Loader, spec: MllamaSpec) -> None:
        self.smallest_shape = (1, spec.tile_size, spec.tile_size)
        self._backend = loader.backend
        self._spec = spec
        name = loader.find("vision_model", "model.vision_model")
        tower = spec.tower
        size = tower.hidden_size
        self._embed = patch_embedding(loader, f"{name}.patch_embedding", tower, bias=False)
        self._class_row = loader.tensor(f"{name}.class_embedding", size)
        self._before, self._after = (
            GridEmbedding(loader, f"{name}.{when}_tile_positional_embedding", "embedding", spec, 1)
            for when in ("pre", "post")
        )
        positions = f"{name}.gated_positional_embedding"
        self._tile_positions = GridEmbedding(
            loader, positions, "tile_embedding", spec, spec.tile_rows
        )
        self._positions = loader.tensor(f"{positions}.embedding", spec.tile_rows, size)
        self._positions *= 1 - self._tile_positions.gate
        self._first_norm, self._middle_norm = (
            Norm(loader, f"{name}.layernorm_{when}", size, 1e-5, layer_norm=True)
            for when in ("pre", "post")
        )
        local = loader.layers(f"{name}.transformer.layers", tower.layers)
        self._local = [VisionBlock(loader, block, tower, _LOCAL) for block in local]
        blocks = loader.layers(f"{name}.global_transformer.layers", spec.global_layers)
        self._global = [VisionBlock(loader, block, tower, _GLOBAL) for block in blocks]
        projector = loader.find("multi_modal_projector", "model.multi_modal_projector")
        features = size * (1 + len(spec.intermediate_layers))
        self._projector = loader.linear(
            {projector: spec.decoder.hidden_size}, features, bias=True, allow_int8=False
        )

    def rows_for(self, shape: PixelShape, layout: tuple[int, ...]) -> int | None:
        spec = self._spec
        tile = spec.tile_size
        canvases = [(1, down * tile, across * tile) for down, across in spec.grids]
        return spec.tile_slots * spec.tile_rows if shape in canvases else None

    def encode(self, units: Sequence[Pixels]) -> Sequence[Tensor]:
        spec, backend = self._spec, self._backend
        tile_grids = [
            (unit.rgb.shape[1] // spec.tile_size, unit.rgb.shape[2] // spec.tile_size)
            for unit in units
        ]
        grids = upload(np.array([spec.grids.index(grid) for grid in tile_grids]), backend)
        tile_counts = np.array([down * across for down, across in tile_grids])
        is_filled = np.arange(spec.tile_slots) < tile_counts[:, None]
        slot_rows = round_up(spec.tile_rows, _ROW_MULTIPLE)
        order, visible, kept = (
            upload(indices, backend) for indices in self._real_rows_first(is_filled, slot_rows)
        )
        lengths = [spec.tile_slots * slot_rows] * len(units)

        slots = self._embedded(units, grids, upload(np.flatnonzero(is_filled), backend))
        residual = functional.pad(slots, (0, 0, 0, slot_rows - spec.tile_rows)).flatten(0, 1)[order]
        intermediate = {}
        for index, block in enumerate(self._local):
            block.add_to(residual, lengths, visible=visible)
            if index in spec.intermediate_layers:
                intermediate[index] = residual[kept].to(backend.dtype)
        residual = (
            self._middle_norm(residual) + self._after[grids].flatten(0, 2)[order // slot_rows]
        )
        for block in self._global:
            block.add_to(residual, lengths, visible=visible)
        earlier = torch.stack(
            [intermediate[index] for index in spec.intermediate_layers], dim=-1
        ).flatten(1)
        features = torch.cat([residual[kept].to(backend.dtype), earlier], dim=1)
        return self._projector(features).chunk(len(units))

    def _real_rows_first(
        self, is_filled: NDArray[np.bool_], slot_rows: int
    ) -> tuple[Indices, Indices, Indices]:
        """An order for the padded slots' rows, the keys that each then sees, and the way back.

        transformers' mask lets real rows see everything, and padding see only real rows. With a
        unit's real rows first, what each row sees is a range of keys, as the kernels need. The way
        back leaves out the rows that pad a tile.
        """
        tile_rows = self._spec.tile_rows
        real = (is_filled[..., None] & (np.arange(slot_rows) < tile_rows)).reshape(
            len(is_filled), -1
        )
        order = joined(list((~real).argsort(axis=1, kind="stable")))
        visible = np.where(real, real.shape[1], real.sum(1, keepdims=True)).ravel()[order]
        return order, visible, order.argsort().reshape(-1, slot_rows)[:, :tile_rows].ravel()

    def _embedded(self, units: Sequence[Pixels], grids: Tensor, filled_slots: Tensor) -> Tensor:
        """[all tile slots, rows, features]. The patches of an empty slot embed to zero."""
        spec, tower = self._spec, self._spec.tower
        side = spec.tile_size // tower.patch_size
        by_tile = [by_squares(*patch_grid(unit, tower), side).ravel() for unit in units]
        patches = gather_patches(units, by_tile, tower, self._backend)
        embedded = self._embed(patches.pixels, dtype=torch.float32)
        slots = (self._positions + self._tile_positions[grids]).flatten(0, 1)
        slots[:, 0] += self._class_row
        slots[:, 1:] += self._before[grids].flatten(0, 1)
        slots[filled_slots, 1:] += embedded.view(len(filled_slots), spec.tile_rows - 1, -1)
        return self._first_norm(slots.flatten(0, 1)).float().view_as(slots)


load_tower = MllamaTower
