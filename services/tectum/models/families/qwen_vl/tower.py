"""A tower with two-axis rotary positions, and mergers that fold its patches into tokens."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tectum.models.families.qwen_vl.spec import QwenVlSpec
from tectum.models.layers.attention import rotary_cos_sin
from tectum.models.layers.mlp import GATED_NAMES, Mlp
from tectum.models.layers.norm import Norm
from tectum.models.layers.vision import (
    BlockLayout,
    VisionBlock,
    normalized,
    patch_embedding,
    squares,
)
from tectum.models.loading.loader import Loader
from tectum.models.rotary import RotarySpec, plain_frequencies
from tectum.models.tower import Shape
from tectum.protocol.plan import Pixels
from tectum_kernels import Activation

_FIRST = BlockLayout(norms=("norm1", "norm2"), qkv=("attn.qkv",), output="attn.proj")
_LAYOUTS = {
    "qwen2_vl": _FIRST,
    "qwen2_5_vl": replace(_FIRST, mlp=GATED_NAMES, centred_norms=False),
    "qwen3_vl": replace(_FIRST, mlp=("linear_fc1", "linear_fc2")),
}


class Merger:
    def __init__(
        self, loader: Loader, name: str, spec: QwenVlSpec, *, norm_tokens: bool = False
    ) -> None:
        layout, patch = _LAYOUTS[spec.generation], spec.tower.hidden_size
        norm, names = (
            ("norm", layout.mlp) if spec.generation == "qwen3_vl" else ("ln_q", ("mlp.0", "mlp.2"))
        )
        self._width = patch * spec.merge**2
        self._norm_width = self._width if norm_tokens else patch
        epsilon, centred = spec.tower.norm_epsilon, layout.centred_norms
        self._norm = Norm(loader, f"{name}.{norm}", self._norm_width, epsilon, centred=centred)
        sizes = (self._width, self._width, spec.decoder.hidden_size)
        self._mlp = Mlp(loader, name, names, sizes, Activation.GELU)

    def __call__(self, patches: Tensor) -> Tensor:
        return self._mlp(self._norm(patches.view(-1, self._norm_width)).view(-1, self._width))


class QwenVlTower:
    def __init__(self, loader: Loader, spec: QwenVlSpec) -> None:
        self._backend = loader.backend
        self._spec = spec
        name, tower, side = (
            loader.find("visual", "model.visual"),
            spec.tower,
            spec.position_table_side,
        )
        self._embed = patch_embedding(
            loader,
            f"{name}.patch_embed.proj",
            tower,
            spec.frames_per_patch,
            bias=spec.generation == "qwen3_vl",
        )
        self._position_table = None
        if side:
            table = loader.tensor(f"{name}.pos_embed.weight", side**2, tower.hidden_size)
            self._position_table = table.view(1, side, side, -1).movedim(-1, 1)
        half = plain_frequencies(spec.tower_theta, tower.hidden_size // tower.heads // 2)
        self._rotary = RotarySpec(np.tile(half, 2), np.arange(2).repeat(len(half)))
        blocks = loader.layers(f"{name}.blocks", tower.layers)
        self._blocks = [VisionBlock(loader, b, tower, _LAYOUTS[spec.generation]) for b in blocks]
        self._merger = Merger(loader, f"{name}.merger", spec)
        self._deepstack = {
            block: Merger(loader, f"{name}.deepstack_merger_list.{number}", spec, norm_tokens=True)
            for number, block in enumerate(spec.deepstack_blocks)
        }

    def rows_for(self, shape: Shape, layout: tuple[int, ...]) -> int | None:
        (frames, height, width), side = shape, self._spec.token_size
        if frames not in (1, self._spec.frames_per_patch) or height % side or width % side:
            return None
        return height * width // side**2

    def encode(self, units: Sequence[Pixels]) -> Sequence[Tensor]:
        return [self._encode(unit) for unit in units]

    def _encode(self, unit: Pixels) -> Tensor:
        spec, patch = self._spec, self._spec.tower.patch_size
        height, width = unit.rgb.shape[1] // patch, unit.rgb.shape[2] // patch
        tokens, windows = self._by_window(height // spec.merge, width // spec.merge)
        # Patches go token by token, and tokens window by window.
        numbers = torch.arange(height * width).view(1, height, width, 1)
        order = squares(numbers, spec.merge)[tokens].flatten()

        patches = squares(normalized(unit.rgb, spec.tower, self._backend), patch)
        patches = patches.view(len(unit.rgb), height * width, -1).transpose(0, 1)[order]
        # An image is shown as a still clip.
        residual = self._embed(
            patches.expand(-1, spec.frames_per_patch, -1).flatten(1), dtype=torch.float32
        )
        if self._position_table is not None:
            stretched = functional.interpolate(
                self._position_table, (height, width), mode="bilinear", align_corners=True
            )
            residual += stretched.flatten(2)[0].T[order]
        cos_sin = rotary_cos_sin(
            self._rotary, np.stack(np.divmod(order.int().numpy(), width)), self._backend
        )

        extras = []
        for index, block in enumerate(self._blocks):
            block.add_to(
                residual, windows if index in spec.windowed_blocks else [len(residual)], cos_sin
            )
            if index in self._deepstack:
                extras.append(self._deepstack[index](residual))
        return torch.cat([self._merger(residual), *extras], dim=1)[tokens.argsort()]

    def _by_window(self, height: int, width: int) -> tuple[Tensor, list[int]]:
        """The tokens' numbers, window by window, and the patches in each window."""
        side = self._spec.window_tokens or max(height, width)
        bands = torch.arange(height * width).view(height, width).split(side)
        windows = [window.flatten() for band in bands for window in band.split(side, dim=1)]
        return torch.cat(windows), [len(window) * self._spec.merge**2 for window in windows]


load_tower = QwenVlTower
