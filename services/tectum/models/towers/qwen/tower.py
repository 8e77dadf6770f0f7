"""A tower with two-axis rotary positions, and mergers that fold its patches into tokens."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tectum.models.layers.attention import rotary_cos_sin
from tectum.models.layers.mlp import Mlp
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
from tectum.models.rotary import RotarySpec, inverse_frequencies
from tectum.models.towers.qwen.spec import MAX_FRAME_PIXELS, QwenVlSpec
from tectum.protocol.plan import Pixels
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
        self._mlp = Mlp(loader, name, traits.merger_mlp, sizes, Activation.GELU)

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
            table = loader.tensor(f"{name}.pos_embed.weight", side**2, tower.hidden_size)
            self._position_table = table.view(1, side, side, -1).movedim(-1, 1)
        half = inverse_frequencies(spec.tower_theta, tower.hidden_size // tower.heads // 2)
        self._rotary = RotarySpec(np.tile(half, 2), np.arange(2).repeat(len(half)))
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
        return [rows for unit in units for rows in self.encode_in_steps(unit) if rows is not None]

    def measure_speed(self) -> Callable[[int], float]:
        spec = self._spec
        per_patch, per_pair = self._blocks[0].measure_speed()
        full_blocks = len(self._blocks) - len(spec.windowed_blocks)

        def estimate_seconds(rows: int) -> float:
            patches = rows * spec.merge**2
            return len(self._blocks) * patches * per_patch + full_blocks * patches**2 * per_pair

        return estimate_seconds

    def encode_in_steps(self, unit: Pixels) -> Iterator[Tensor | None]:
        spec = self._spec
        patch = spec.tower.patch_size
        height, width = unit.rgb.shape[1] // patch, unit.rgb.shape[2] // patch
        tokens, windows = self._by_window(height // spec.merge, width // spec.merge)
        # Reorder the patches so that those of a token, and the tokens of a window, lie together.
        numbers = torch.arange(height * width).view(1, height, width, 1)
        order = squares(numbers, spec.merge)[tokens].flatten()

        patches = squares(normalized(unit.rgb, spec.tower, self._backend), patch)
        patches = patches.view(len(unit.rgb), height * width, -1).transpose(0, 1)[order]
        # The patch embedding spans several frames, so an image is repeated to fill them.
        residual = self._embed(
            patches.expand(-1, spec.frames_per_patch, -1).flatten(1), dtype=torch.float32
        )
        if self._position_table is not None:
            stretched = functional.interpolate(
                self._position_table, (height, width), mode="bilinear", align_corners=True
            )
            residual += stretched.flatten(2)[0].T[order]
        positions = np.stack(np.divmod(order.int().numpy(), width))  # Line, and column.
        cos_sin = rotary_cos_sin(self._rotary, positions, self._backend)

        deepstack_features = []
        for index, block in enumerate(self._blocks):
            if index in spec.windowed_blocks:
                block.add_to(residual, windows, cos_sin)
            else:
                yield from block.add_in_steps(residual, cos_sin)
            if index in self._deepstack:
                deepstack_features.append(self._deepstack[index](residual))
            yield None
        yield torch.cat([self._merger(residual), *deepstack_features], dim=1)[tokens.argsort()]

    def _by_window(self, height: int, width: int) -> tuple[Tensor, list[int]]:
        """The tokens' numbers, window by window, and the patches in each window."""
        side = self._spec.window_tokens or max(height, width)
        bands = torch.arange(height * width).view(height, width).split(side)
        windows = [window.flatten() for band in bands for window in band.split(side, dim=1)]
        return torch.cat(windows), [len(window) * self._spec.merge**2 for window in windows]
