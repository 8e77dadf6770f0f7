"""Two stacks that attend across all of an image's tile slots, the empty ones included."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tectum.models.families.mllama.spec import MllamaSpec
from tectum.models.layers.norm import Norm
from tectum.models.layers.vision import (
    BlockLayout,
    PixelShape,
    VisionBlock,
    normalized,
    patch_embedding,
    squares,
)
from tectum.models.loading.loader import Loader
from tectum.protocol.plan import Pixels
from tectum.runtime.arithmetic import ceil_div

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

    def __getitem__(self, grid_number: int) -> Tensor:
        return self._table[1 + grid_number].view(self._shape).float() * self.gate


class MllamaTower:
    def __init__(self, loader: Loader, spec: MllamaSpec) -> None:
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
        self._projector = loader.linear({projector: spec.decoder.hidden_size}, features, bias=True)

    def rows_for(self, shape: PixelShape, layout: tuple[int, ...]) -> int | None:
        spec = self._spec
        tile = spec.tile_size
        canvases = [(1, down * tile, across * tile) for down, across in spec.grids]
        return spec.tile_slots * spec.tile_rows if shape in canvases else None

    def encode(self, units: Sequence[Pixels]) -> Sequence[Tensor]:
        return [self._encode(unit) for unit in units]

    def _encode(self, unit: Pixels) -> Tensor:
        spec = self._spec
        tiles = squares(normalized(unit.rgb, spec.tower, self._backend), spec.tile_size)
        grid = spec.grids.index(
            (unit.rgb.shape[1] // spec.tile_size, unit.rgb.shape[2] // spec.tile_size)
        )
        padding = ceil_div(spec.tile_rows, _ROW_MULTIPLE) * _ROW_MULTIPLE - spec.tile_rows
        slots = functional.pad(self._embedded(tiles, grid), (0, 0, 0, padding))

        # transformers' mask lets real rows see everything, and padding see only real rows. With
        # the real rows sorted first, what each row sees is a range of keys, as the kernels need.
        real = torch.zeros(slots.shape[:2], dtype=torch.bool)
        real[: len(tiles), : spec.tile_rows] = True
        order = (~real).flatten().argsort(stable=True)
        lengths = [len(order)]
        visible = torch.where(real.flatten()[order], len(order), real.sum())
        kept = order.argsort().view_as(real)[:, : spec.tile_rows].flatten()

        residual = slots.flatten(0, 1)[order]
        intermediate = {}
        for index, block in enumerate(self._local):
            block.add_to(residual, lengths, visible=visible)
            if index in spec.intermediate_layers:
                intermediate[index] = residual[kept].to(self._backend.dtype)
        residual = self._middle_norm(residual) + self._after[grid][order // real.shape[1], 0]
        for block in self._global:
            block.add_to(residual, lengths, visible=visible)
        earlier = torch.stack(
            [intermediate[index] for index in spec.intermediate_layers], dim=-1
        ).flatten(1)
        return self._projector(torch.cat([residual[kept].to(self._backend.dtype), earlier], dim=1))

    def _embedded(self, tiles: Tensor, grid: int) -> Tensor:
        """[tile slots, rows, features]. The patches of an empty slot embed to zero."""
        spec = self._spec
        slots = self._positions + self._tile_positions[grid]
        slots[:, 0] += self._class_row
        slots[:, 1:] += self._before[grid]
        patches = self._embed(squares(tiles, spec.tower.patch_size).flatten(1), dtype=torch.float32)
        slots[: len(tiles), 1:] += patches.view(len(tiles), spec.tile_rows - 1, -1)
        return self._first_norm(slots.flatten(0, 1)).float().view_as(slots)


load_tower = MllamaTower
