"""A tower with learned and rotary positions on two axes, whose patches are pooled into tokens."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from tectum.models.families.gemma4.spec import TOKEN_BUDGETS, Gemma4Spec
from tectum.models.layers.attention import CosSin
from tectum.models.layers.mlp import GATED_NAMES, Mlp
from tectum.models.layers.norm import Norm
from tectum.models.layers.padding import PaddedMlp, tower_mlp
from tectum.models.layers.patches import by_squares, gather_patches, joined, patch_grid, upload
from tectum.models.layers.sandwich import USUAL_NAMES
from tectum.models.layers.vision import (
    PixelShape,
    TowerBlock,
    average_pooled,
    encode_at_once,
    grid_rotary,
)
from tectum.models.loading.loader import ALL, Loader, OutputShard
from tectum.protocol.plan import Pixels
from tectum_kernels import Activation


class ClippedLinear:
    """A linear layer whose input and output are clamped, if the model was trained with bounds."""

    def __init__(
        self,
        loader: Loader,
        name: str,
        sizes: tuple[int, int],
        spec: Gemma4Spec,
        order: OutputShard = ALL,
    ) -> None:
        """`sizes` are those of the input and the output. `order` rearranges the outputs."""
        inputs, outputs = sizes
        self._linear = loader.linear(
            {f"{name}.linear": outputs}, inputs, bias=False, output_shards=[order]
        )
        self._bounds = None
        if spec.clipped_linears:
            names = ("input_min", "input_max", "output_min", "output_max")
            self._bounds = [loader.view(f"{name}.{bound}").item() for bound in names]

    def __call__(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if not self._bounds:
            return self._linear(x, dtype=dtype)
        input_min, input_max, output_min, output_max = self._bounds
        out = self._linear(x.clamp(input_min, input_max), dtype=dtype)
        return out.clamp_(output_min, output_max)


class ClippedMlp:
    """The clamps lie between the products and the activation, so the kernels cannot fuse them."""

    def __init__(self, loader: Loader, name: str, spec: Gemma4Spec) -> None:
        sizes = (spec.tower.hidden_size, spec.tower.intermediate_size)
        self._gate_proj = ClippedLinear(loader, f"{name}.gate_proj", sizes, spec)
        self._up_proj = ClippedLinear(loader, f"{name}.up_proj", sizes, spec)
        self._down_proj = ClippedLinear(loader, f"{name}.down_proj", sizes[::-1], spec)

    def __call__(self, x: Tensor, *, dtype: torch.dtype) -> Tensor:
        hidden = _gelu_tanh(self._gate_proj(x, torch.float32)).mul_(self._up_proj(x))
        return self._down_proj(hidden.to(x.dtype), dtype)


def _gelu_tanh(x: Tensor) -> Tensor:
    """The last bit of torch's own depends on how the values are shared among threads."""
    inner = (x * x).mul_(0.044715).add_(1).mul_(x).mul_(math.sqrt(2 / math.pi))
    return inner.tanh_().add_(1).mul_(x).mul_(0.5)


class Gemma4Block(TowerBlock):
    def __init__(self, loader: Loader, name: str, spec: Gemma4Spec) -> None:
        tower, head_size = spec.tower, spec.tower_head_size
        size, width = tower.hidden_size, tower.heads * head_size
        super().__init__(loader, size, head_size)
        self._epsilon = tower.norm_epsilon
        self._before_attention, self._after_attention, self._before_mlp, self._after_mlp = (
            Norm(loader, f"{name}.{norm}", size, tower.norm_epsilon) for norm in USUAL_NAMES
        )
        # The model turns each half of a head by one axis, pairing features within that half. With
        # the middle quarters swapped in queries and keys alike, that is one ordinary rotation.
        order = torch.arange(width).view(tower.heads, 2, 2, -1).transpose(1, 2).flatten()
        attention = f"{name}.self_attn"
        self._q_proj = ClippedLinear(loader, f"{attention}.q_proj", (size, width), spec, order)
        self._k_proj = ClippedLinear(loader, f"{attention}.k_proj", (size, width), spec, order)
        self._v_proj = ClippedLinear(loader, f"{attention}.v_proj", (size, width), spec)
        self._o_proj = ClippedLinear(loader, f"{attention}.o_proj", (width, size), spec)
        q_norm, k_norm = (
            loader.tensor(f"{attention}.{norm}.weight", head_size)[order[:head_size]]
            for norm in ("q_norm", "k_norm")
        )
        # The model does not scale its attention scores, so the queries undo the kernels' scale.
        self._head_norms = (q_norm * head_size**0.5, k_norm, torch.ones_like(k_norm))
        self._mlp: ClippedMlp | Mlp | PaddedMlp
        if spec.clipped_linears:
            self._mlp = ClippedMlp(loader, f"{name}.mlp", spec)
        else:
            names = [f"{layer}.linear" for layer in GATED_NAMES]
            sizes, activation = (size, tower.intermediate_size, size), Activation[tower.activation]
            self._mlp = tower_mlp(loader, f"{name}.mlp", names, sizes, activation, bias=False)

    def _project(self, residual: Tensor, cos_sin: CosSin | None) -> tuple[Tensor, Tensor, Tensor]:
        x = self._before_attention(residual)
        queries, keys, values = self._q_proj(x), self._k_proj(x), self._v_proj(x)
        for heads, weight in zip((queries, keys, values), self._head_norms, strict=True):
            self._backend.norm_heads(heads, weight, self._epsilon)
        if cos_sin:
            self._backend.rotary(queries, *cos_sin)
            self._backend.rotary(keys, *cos_sin)
        return queries, keys, values

    def _finish(self, residual: Tensor, attended: Tensor) -> None:
        self._after_attention.add_to(residual, self._o_proj(attended, torch.float32))
        self._after_mlp.add_to(residual, self._mlp(self._before_mlp(residual), dtype=torch.float32))


class Gemma4Tower:
    largest_unit_rows = max(TOKEN_BUDGETS)

    def __init__(self, loader: Loader, spec: Gemma4Spec) -> None:
        self.smallest_shape = (1, spec.token_size, spec.token_size)
        self._backend = loader.backend
        self._spec = spec
        name, size = "model.vision_tower", spec.tower.hidden_size
        self._embed = loader.linear(
            {f"{name}.patch_embedder.input_proj": size},
            3 * spec.tower.patch_size**2,
            bias=False,
            allow_int8=False,
        )
        self._position_table = loader.tensor(
            f"{name}.patch_embedder.position_embedding_table",
            *(2, spec.position_table_size, size),
            dtype=loader.backend.dtype,
        )
        self._rotary = grid_rotary(
            loader.backend, spec.tower_theta, spec.tower_head_size, columns_first=True
        )
        blocks = loader.layers(f"{name}.encoder.layers", spec.tower.layers)
        self._blocks = [Gemma4Block(loader, block, spec) for block in blocks]
        self._bias_and_scale = None
        if spec.standardize:
            parts = ("std_bias", "std_scale")
            self._bias_and_scale = [loader.tensor(f"{name}.{part}", size) for part in parts]
        self._norm_weight = torch.ones(size, device=loader.backend.device)
        projection = {"model.embed_vision.embedding_projection": spec.decoder.hidden_size}
        self._projection = loader.linear(projection, size, bias=False, allow_int8=False)

    def rows_for(self, shape: PixelShape, layout: tuple[int, ...]) -> int | None:
        spec = self._spec
        frames, height, width = shape
        side, longest = spec.token_size, spec.position_table_size * spec.tower.patch_size
        if frames != 1 or height % side or width % side or max(height, width) > longest:
            return None
        rows = height * width // side**2
        return rows if rows <= self.largest_unit_rows else None

    def encode(self, units: Sequence[Pixels]) -> Sequence[Tensor]:
        return encode_at_once(self, units)

    def measure_speed(self) -> Callable[[int], float]:
        per_patch, per_pair = self._blocks[0].measure_speed()

        def estimate_seconds(rows: int) -> float:
            patches = rows * self._spec.pool**2
            return len(self._blocks) * patches * (per_patch + patches * per_pair)

        return estimate_seconds

    def encode_in_steps(self, units: Sequence[Pixels]) -> Iterator[Tensor | None]:
        spec, tower = self._spec, self._spec.tower
        grids = [patch_grid(unit, tower) for unit in units]
        lengths = [height * width for height, width in grids]
        by_token = joined([by_squares(*grid, spec.pool).ravel() for grid in grids])
        pooling_order = upload(by_token, self._backend)
        patches = gather_patches(units, [np.arange(n) for n in lengths], tower, self._backend)
        lines, columns = patches.positions
        of_columns, of_lines = self._position_table
        residual = of_lines[lines].float() + of_columns[columns].float()
        self._embed.add_to(residual, patches.pixels)
        cos_sin = self._rotary(patches.positions)
        for block in self._blocks:
            yield from block.add_in_steps(residual, lengths, cos_sin)
            yield None
        tokens = residual[pooling_order].view(-1, spec.pool, spec.pool, tower.hidden_size)
        pooled = average_pooled(tokens, spec.pool)
        pooled *= tower.hidden_size**0.5
        if self._bias_and_scale:
            bias, scale = self._bias_and_scale
            pooled.sub_(bias).mul_(scale)
        normed = self._backend.norm(pooled, self._norm_weight, None, tower.norm_epsilon)
        yield self._projection(normed)


load_tower = Gemma4Tower
