"""What a vision tower (a ViT) provides, and what towers share: patches and transformer blocks."""

import timeit
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from tectum.models.layers.attention import CosSin, RotaryEmbedding
from tectum.models.layers.linear import Linear
from tectum.models.layers.norm import Norm
from tectum.models.layers.padding import padded_linear, tower_mlp
from tectum.models.loading.loader import Loader
from tectum.models.rotary import RotarySpec, inverse_frequencies
from tectum.models.spec import TowerSpec
from tectum.protocol.plan import Pixels
from tectum_kernels import Activation, Backend

PixelShape = tuple[int, int, int]  # Frames or tiles, height and width.
# With more, full attention keeps a CPU busy for seconds, so small images get turns between heads.
_MOST_PATCHES_AT_ONCE = 4096


class Tower(Protocol):
    """The encoder's half of a family: its vision encoder and multimodal projector.

    --encoder-quantization rounds only the blocks. The patch embedding and the projector are little
    of the arithmetic, and no residual stream dilutes their errors.
    """

    @property
    def smallest_shape(self) -> PixelShape:
        """Of a unit with the fewest rows that the tower takes, and no layout."""

    def rows_for(self, shape: PixelShape, layout: tuple[int, ...]) -> int | None:
        """The rows of a unit with such pixels, or None if the tower cannot take it."""

    def encode(self, units: Sequence[Pixels]) -> Sequence[Tensor]:
        """A [rows, embedding width] tensor for each unit, the same whatever shares its batch.

        It is one pass: the operations that a GPU is given do not grow with the units, and the host
        waits for none of them.
        """


@runtime_checkable
class AnySizeTower(Tower, Protocol):
    """A tower whose unit is a whole image at its own size, and so can take minutes."""

    largest_unit_rows: int

    def encode_in_steps(self, units: Sequence[Pixels]) -> Iterator[Tensor | None]:
        """Yields None after each block at the latest, and at last the rows of all the units."""

    def measure_speed(self) -> Callable[[int], float]:
        """Times a little work. The result estimates the seconds for a unit of so many rows."""


def encode_at_once(tower: AnySizeTower, units: Sequence[Pixels]) -> Sequence[Tensor]:
    """`Tower.encode`, by way of `encode_in_steps`."""
    (rows,) = (rows for rows in tower.encode_in_steps(units) if rows is not None)
    return rows.split_with_sizes([tower.rows_for(u.rgb.shape[:3], u.layout) or 0 for u in units])


@dataclass(frozen=True)
class BlockLayout:
    """The names of a block's parts, and how they differ from CLIP's."""

    norms: tuple[str, str] = ("layer_norm1", "layer_norm2")
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.out_proj"
    mlp: tuple[str, ...] = ("fc1", "fc2")
    gates: tuple[str, ...] = ()  # Scalars whose tanh weighs the attention and the MLP.
    qk_norms: tuple[str, ...] = ()  # An RMSNorm for each head of the queries, and of the keys.
    attention_bias: bool = True
    layer_norms: bool = True  # Otherwise they are RMSNorms.


CLIP_BLOCK = BlockLayout()


class TowerBlock(ABC):
    """A transformer block in which all the patches of a sequence attend to each other."""

    def __init__(self, loader: Loader, size: int, head_size: int) -> None:
        backend = self._backend = loader.backend
        self._attend = backend.int8_varlen_attention if loader.int8 else backend.varlen_attention
        self._size = size
        self._head_size = head_size

    def add_to(
        self,
        residual: Tensor,
        lengths: Sequence[int],
        cos_sin: CosSin | None = None,
        visible: Tensor | None = None,
    ) -> None:
        queries, keys, values = self._project(residual, cos_sin)
        attended = self._attend(queries, keys, values, lengths, self._head_size, visible)
        self._finish(residual, attended)

    def add_in_steps(
        self, residual: Tensor, lengths: Sequence[int], cos_sin: CosSin
    ) -> Iterator[None]:
        """`add_to`. If that is slow, it yields after each head's attention."""
        if max(lengths) <= _MOST_PATCHES_AT_ONCE or self._backend.device.type != "cpu":
            self.add_to(residual, lengths, cos_sin)
            return
        size = self._head_size
        by_head = (tensor.split(size, dim=1) for tensor in self._project(residual, cos_sin))
        attended = []
        for queries, keys, values in zip(*by_head, strict=True):
            attended.append(self._attend(queries, keys, values, lengths, size, None))
            yield None
        self._finish(residual, torch.cat(attended, dim=1))

    def measure_speed(self) -> tuple[float, float]:
        """On a CPU: its seconds for each patch, and for each pair of patches in attention."""
        # These are enough to keep every core busy, and take little even in a large tower.
        residual = torch.ones(256, self._size)
        heads = torch.ones(1024, self._size, dtype=self._backend.dtype)

        def all_but_attention() -> None:
            self.add_to(residual.clone(), [32] * (len(residual) // 32))

        def attention() -> None:
            self._attend(heads, heads, heads, [len(heads)], self._head_size, None)

        per_patch = min(timeit.repeat(all_but_attention, number=1, repeat=3)) / len(residual)
        return per_patch, min(timeit.repeat(attention, number=1, repeat=3)) / len(heads) ** 2

    @abstractmethod
    def _project(self, residual: Tensor, cos_sin: CosSin | None) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, keys and values."""

    @abstractmethod
    def _finish(self, residual: Tensor, attended: Tensor) -> None:
        """Add the attention's output to the residual stream, and then the MLP's."""


class VisionBlock(TowerBlock):
    def __init__(
        self, loader: Loader, name: str, spec: TowerSpec, layout: BlockLayout = CLIP_BLOCK
    ) -> None:
        size = spec.hidden_size
        bias = layout.attention_bias
        super().__init__(loader, size, size // spec.heads)
        self._attention_norm, self._mlp_norm = (
            Norm(loader, f"{name}.{norm}", size, spec.norm_epsilon, layer_norm=layout.layer_norms)
            for norm in layout.norms
        )
        projections = {f"{name}.{part}": 3 * size // len(layout.qkv) for part in layout.qkv}
        self._qkv_proj = loader.linear(projections, size, bias=bias)
        self._qk_norms = [
            Norm(loader, f"{name}.{norm}", self._head_size, spec.norm_epsilon)
            for norm in layout.qk_norms
        ]
        self._o_proj = loader.linear({f"{name}.{layout.output}": size}, size, bias=bias)
        sizes = (size, spec.intermediate_size, size)
        self._mlp = tower_mlp(loader, f"{name}.mlp", layout.mlp, sizes, Activation[spec.activation])
        self._gates = [loader.tensor(f"{name}.{gate}", 1).tanh() for gate in layout.gates]

    def _project(self, residual: Tensor, cos_sin: CosSin | None) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = self._qkv_proj(self._attention_norm(residual)).chunk(3, 1)
        for norm, heads in zip(self._qk_norms, (queries, keys), strict=False):
            norm.per_head(heads)
        if cos_sin:
            self._backend.rotary(queries, *cos_sin)
            self._backend.rotary(keys, *cos_sin)
        return queries, keys, values

    def _finish(self, residual: Tensor, attended: Tensor) -> None:
        if self._gates:
            attention_gate, mlp_gate = self._gates
            residual += self._o_proj(attended, dtype=torch.float32) * attention_gate
            residual += self._mlp(self._mlp_norm(residual), dtype=torch.float32) * mlp_gate
        else:
            self._o_proj.add_to(residual, attended)
            self._mlp.add_to(residual, self._mlp_norm(residual))


def patch_embedding(loader: Loader, name: str, spec: TowerSpec, *frames: int, bias: bool) -> Linear:
    """A convolution whose stride is its size is a linear layer on patches, with channels last."""
    size, patch = spec.hidden_size, spec.patch_size
    kernel = loader.tensor(f"{name}.weight", size, 3, *frames, patch, patch)
    bias_tensor = loader.tensor(f"{name}.bias", size) if bias else None
    return padded_linear(loader.backend, kernel.movedim(1, -1).flatten(1), bias_tensor)


def grid_rotary(
    backend: Backend, theta: float, head_size: int, *, columns_first: bool
) -> RotaryEmbedding:
    """For `Patches.positions`. Half of the frequencies turn with each of the two axes."""
    half = inverse_frequencies(theta, head_size // 2)
    axes = np.repeat([1, 0] if columns_first else [0, 1], len(half))
    return RotaryEmbedding(RotarySpec(np.tile(half, 2), axes), backend)


def squares(grids: Tensor, size: int) -> Tensor:
    """Patchify: [grids, height, width, features] as [squares, size, size, features].

    The squares are in reading order. On a grid of patches, this is the pixel shuffle.
    """
    count, height, width, features = grids.shape
    cut = grids.reshape(count, height // size, size, width // size, size, features)
    return cut.transpose(2, 3).reshape(-1, size, size, features)


def average_pooled(grids: Tensor, size: int) -> Tensor:
    """The mean of each of the `squares` of float32 grids, as [squares, features]."""
    # Adding in a fixed order gives a square the same bits whatever shares its batch.
    first, *rest = squares(grids, size).flatten(1, 2).unbind(1)
    return sum(rest, first) / size**2
