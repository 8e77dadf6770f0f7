"""A tower with two-axis rotary positions, and mergers that fold its patches into tokens."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tectum.models.layers.mlp import Mlp
from tectum.models.layers.norm import Norm
from tectum.models.layers.patches import (
    Indices,
    by_squares,
    gather_patches,
    joined,
    patch_grid,
    upload,
)
from tectum.models.layers.vision import (
    BlockLayout,
    PixelShape,
    VisionBlock,
    encode_at_once,
    grid_rotary,
    patch_embedding,
)
from tectum.models.loading.loader import Loader
from tectum.models.towers.qwen.position_table import PositionTable
from tectum.models.towers.qwen.spec import MAX_FRAME_PIXELS, QwenVlSpec
from tectum.protocol.plan import Pixels
from tectum.runtime.arithmetic import ceil_div
from tectum_kernels import Activation


class PatchMerger:
    def __init__(
        self, loader: Loader, name: str, spec: QwenVlSpec, *, norm_after_merge: bool = False
    ) -> None:
        traits = spec.traits
        patch = spec.tower.hidden_size
        self._width = patch * spec.merge**2
        self._norm_width = self._width if norm_after_merge else patch
        self._norm = Norm(
            loader,
            f"{name}.{traits.merger_norm}",
            self._norm_width,
            spec.tower.norm_epsilon,
            layer_norm=traits.layer_norms,
        )
        sizes = (self._width, self._width, spec.decoder.hidden_size)
        self._mlp = Mlp(loader, name, traits.merger_mlp, sizes, Activation.GELU, allow_int8=False)

    def __call__(self, patches: Tensor) -> Tensor:
        return self._mlp(self._norm(patches.view(-1, self._norm_width)).view(-1, self._width))


# Given the tower's name, it loads what makes tokens of the last block's patches.
LoadMerger = Callable[[Loader, str, QwenVlSpec], Callable[[Tensor], Tensor]]


def _load_merger(loader: Loader, tower: str, spec: QwenVlSpec) -> PatchMerger:
    return PatchMerger(loader, f"{tower}.merger", spec)


class QwenVlTower:
    def __init__(
        self, loader: Loader, spec: QwenVlSpec, load_merger: LoadMerger = _load_merger
    ) -> None:
        self.largest_unit_rows = MAX_FRAME_PIXELS // spec.token_size**2
        self.smallest_shape = (1, spec.token_size, spec.token_size)
        self._backend = loader.backend
        self._spec = spec
        name = loader.find("visual", "model.visual")
        tower = spec.tower
        side = spec.position_table_side
        self._embed = patch_embedding(
            loader,
            f"{name}.patch_embed.proj",
            tower,
            spec.frames_per_patch,
            bias=spec.traits.patch_bias,
        )
        self._position_table = None
        if side:
            self._position_table = PositionTable(
                loader, f"{name}.pos_embed", side, tower.hidden_size
            )
        self._rotary = grid_rotary(
            loader.backend, spec.tower_theta, tower.hidden_size // tower.heads, columns_first=False
        )
        layout = BlockLayout(
            norms=("norm1", "norm2"),
            qkv=("attn.qkv",),
            output="attn.proj",
            mlp=spec.traits.mlp,
            qk_norms=("attn.q_norm", "attn.k_norm") if spec.traits.qk_norms else (),
            layer_norms=spec.traits.layer_norms,
        )
        blocks = loader.layers(f"{name}.blocks", tower.layers)
        self._blocks = [VisionBlock(loader, block, tower, layout) for block in blocks]
        self._merger = load_merger(loader, name, spec)
        self._deepstack = {
            block: PatchMerger(
                loader, f"{name}.deepstack_merger_list.{number}", spec, norm_after_merge=True
            )
            for number, block in enumerate(spec.deepstack_blocks)
        }

    def rows_for(self, shape: PixelShape, layout: tuple[int, ...]) -> int | None:
        frames, height, width = shape
        side = self._spec.token_size
        if frames not in (1, self._spec.frames_per_patch) or height % side or width % side:
            return None
        return height * width // side**2

    def encode(self, units: Sequence[Pixels]) -> Sequence[Tensor]:
        return encode_at_once(self, units)

    def measure_speed(self) -> Callable[[int], float]:
        spec = self._spec
        per_patch, per_pair = self._blocks[0].measure_speed()
        full_blocks = len(self._blocks) - len(spec.windowed_blocks)

        def estimate_seconds(rows: int) -> float:
            patches = rows * spec.merge**2
            return len(self._blocks) * patches * per_patch + full_blocks * patches**2 * per_pair

        return estimate_seconds

    def encode_in_steps(self, units: Sequence[Pixels]) -> Iterator[Tensor | None]:
        spec = self._spec
        grids = [patch_grid(unit, spec.tower) for unit in units]
        # The patches of a token, and the tokens of a window, are put together.
        token_orders, orders, windows = [], [], []
        for height, width in grids:
            tokens, own_windows = self._by_window(height // spec.merge, width // spec.merge)
            token_orders.append(tokens)
            orders.append(by_squares(height, width, spec.merge)[tokens].ravel())
            windows += own_windows
        reading_order = upload(joined(token_orders).argsort(), self._backend)
        lengths = [len(order) for order in orders]

        patches = gather_patches(units, orders, spec.tower, self._backend, spec.frames_per_patch)
        residual = self._embed(patches.pixels, dtype=torch.float32)
        cos_sin = self._rotary(patches.positions)
        del patches
        if self._position_table:
            self._position_table.add_to(residual, grids, orders)

        deepstack_features = []
        for index, block in enumerate(self._blocks):
            if index in spec.windowed_blocks:
                block.add_to(residual, windows, cos_sin)
            else:
                yield from block.add_in_steps(residual, lengths, cos_sin)
            if index in self._deepstack:
                deepstack_features.append(self._deepstack[index](residual))
            yield None
        yield torch.cat([self._merger(residual), *deepstack_features], dim=1)[reading_order]

    def _by_window(self, height: int, width: int) -> tuple[Indices, list[int]]:
        """The tokens' numbers, window by window, and the patches in each window."""
        side = self._spec.window_tokens or max(height, width)
        lines, columns = np.indices((height, width)).reshape(2, -1)
        window_of_token = lines // side * ceil_div(width, side) + columns // side
        patches = np.bincount(window_of_token) * self._spec.merge**2
        return window_of_token.argsort(kind="stable"), patches.tolist()
