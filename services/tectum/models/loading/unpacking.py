"""Reads one rank's part of linear layers, in any layout, into weights that a back end can pack."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tectum.models.loading.input_groups import PADDING, line_up
from tectum.models.loading.stored_layer import FLOATS, StoredLayer
from tectum.models.quantization.method import Fp8Layout, Int4Layout, WeightLayout, ZeroOffset
from tectum.runtime.arithmetic import ceil_div
from tectum.runtime.errors import StartupError
from tectum_kernels import Fp8Weight, Int4Weight, Weight

# Levels are unpacked this many at a time, so that a large layer is held only once.
_LEVELS_AT_ONCE = 2**21


@dataclass(frozen=True)
class LayerShard:
    layer: StoredLayer
    layout: WeightLayout | None  # None if it is stored as floats.
    outputs: slice | Tensor  # Those that this rank keeps.

    @property
    def kind(self) -> tuple[type, int] | None:
        """Layers can be one weight, or one stack of experts, only if they agree in this."""
        return (type(self.layout), self.layout.group_size) if self.layout else None

    @property
    def rows(self) -> Tensor:
        return torch.arange(self.layer.outputs)[self.outputs]

    @cached_property
    def g_idx(self) -> Tensor | None:
        """Each input's group, or None if the groups are runs of inputs."""
        layer, layout = self.layer, self.layout
        if not (isinstance(layout, Int4Layout) and layout.g_idx):
            return None
        g_idx = layer.view(layout.g_idx, (torch.int32, torch.int64), layer.inputs).clone()
        runs = torch.arange(layer.inputs) // layout.group_size
        # compressed-tensors leaves it at -1 in a layer that was not reordered.
        if (g_idx == runs).all() or (g_idx == -1).all():
            return None
        if g_idx.min() < 0 or g_idx.max() > runs[-1]:
            raise StartupError(
                f"{layer.name_of(layout.g_idx)} names groups from {g_idx.min()} to {g_idx.max()}, "
                f"but the layer has {runs[-1] + 1}"
            )
        return g_idx


@dataclass(frozen=True)
class UnpackedWeights:
    """The weights of one product: one for a dense layer, or one for each expert."""

    weights: Iterator[Weight]  # Each is read when it is asked for.
    features: Tensor | None = None  # [weights, columns]: the input that each column multiplies.


def can_fuse(shards: Sequence[LayerShard]) -> bool:
    first, *rest = shards
    return all(each.kind == first.kind and _same(each.g_idx, first.g_idx) for each in rest)


def unpack(fused: Sequence[Sequence[LayerShard]], input_shard: slice) -> UnpackedWeights:
    """Each item of `fused` becomes one weight, with its layers stacked. All are of one kind."""
    first = fused[0][0]
    inputs = range(first.layer.inputs)[input_shard]
    if first.layout is None:
        return UnpackedWeights(_floats(shards, input_shard) for shards in fused)
    if isinstance(first.layout, Fp8Layout):
        return UnpackedWeights(_fp8(shards, inputs) for shards in fused)
    groups = line_up([shards[0].g_idx for shards in fused], first.layout.group_size, inputs)
    orders = [None] * len(fused) if groups.features is None else groups.features
    return UnpackedWeights(
        (
            _int4(shards, inputs, stored_groups, order)
            for shards, stored_groups, order in zip(
                fused, groups.stored_groups, orders, strict=True
            )
        ),
        # The weights of padding are zero, so it may read any input.
        None if groups.features is None else groups.features.clamp(min=0),
    )


def stacked(parts: list[Tensor]) -> Tensor:
    """One part alone stays a view of its file, so the largest tensors are not copied twice."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _floats(shards: Sequence[LayerShard], inputs: slice, *dtypes: torch.dtype) -> Tensor:
    parts = []
    for shard in shards:
        layer = shard.layer
        whole = layer.view("weight", dtypes or FLOATS, layer.outputs, layer.inputs)
        part = whole[shard.outputs, inputs]
        # Packing a transposed view would read it with a stride, which is several times slower.
        parts.append(part if part.stride(1) == 1 else part.contiguous())
    return stacked(parts)


def _fp8(shards: Sequence[LayerShard], inputs: range) -> Fp8Weight:
    values = _floats(shards, slice(inputs.start, inputs.stop), torch.float8_e4m3fn)
    scales, fp8_activations = [], True
    for shard in shards:
        layer, layout = shard.layer, shard.layout
        assert isinstance(layout, Fp8Layout)
        fp8_activations &= layout.fp8_activations
        height, width = layout.block
        is_one_group = inputs[0] // width == inputs[-1] // width
        # A shard that starts inside a block gets smaller groups, of which none crosses an edge.
        group_size = len(inputs) if is_one_group else math.gcd(width, inputs.start)
        if not is_one_group and group_size % 16:
            raise StartupError(
                f"--tensor-parallel-size cuts {layer.name} at input {inputs.start}, and a layer in "
                "blocks of FP8 can be cut only at a multiple of 16"
            )
        stored = layer.view(layout.scales, FLOATS, *layer.shape_of(layout.scales))
        blocks = stored.reshape(ceil_div(layer.outputs, height), -1)
        columns = torch.arange(inputs.start, inputs.stop, group_size) // width
        scales.append(blocks[:, columns].float()[shard.rows // height])
    return Fp8Weight(values, stacked(scales), group_size, fp8_activations)


def _int4(
    shards: Sequence[LayerShard], inputs: range, groups: Tensor, features: Tensor | None
) -> Int4Weight:
    zeros = stacked([_zero_points(shard)[:, groups] for shard in shards])
    scales = stacked([_scales(shard)[:, groups] for shard in shards])
    levels = zeros.new_empty(len(zeros), len(inputs if features is None else features))
    done = 0
    for shard in shards:
        for chunk in _levels(shard, inputs):
            rows = slice(done, done + len(chunk))
            if features is None:
                levels[rows] = chunk
            else:
                # A level that equals its zero point is a weight of zero.
                neutral = zeros[rows].repeat_interleave(len(features) // len(groups), dim=1)
                levels[rows] = torch.where(features == PADDING, neutral, chunk[:, features])
            done = rows.stop
    return Int4Weight(levels, zeros.contiguous(), scales.contiguous())


def _levels(shard: LayerShard, inputs: range) -> Iterator[Tensor]:
    """uint8 [some outputs, inputs]. Only the words that hold this rank's levels are read."""
    layer, layout = shard.layer, _int4_layout(shard)
    chunks = shard.rows.split(ceil_div(_LEVELS_AT_ONCE, len(inputs)))
    if layout.packs_outputs:
        words = _by_output(shard, layout.levels, ceil_div(layer.outputs, 8), layer.inputs)
        for rows in chunks:
            yield _unpack_outputs(words[:, inputs.start : inputs.stop], rows, layout)
        return
    words = _by_output(shard, layout.levels, layer.outputs, ceil_div(layer.inputs, 8))
    first_word, skipped = divmod(inputs.start, 8)
    for rows in chunks:
        pairs = words[rows, first_word : ceil_div(inputs.stop, 8)].contiguous().view(torch.uint8)
        nibbles = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)
        yield nibbles[:, skipped : skipped + len(inputs)]


def _zero_points(shard: LayerShard) -> Tensor:
    """uint8 [this rank's outputs, the checkpoint's groups]."""
    layer, layout = shard.layer, _int4_layout(shard)
    if layout.zeros is None:
        return torch.full_like(_scales(shard), 8, dtype=torch.uint8)
    groups = ceil_div(layer.inputs, layout.group_size)
    words = _by_output(shard, layout.zeros, ceil_div(layer.outputs, 8), groups)
    if layout.zero_offset is ZeroOffset.LESS_ONE_WITH_BORROW:
        words = words + 0x11111111
    zeros = _unpack_outputs(words, shard.rows, layout)
    return (zeros + 1) & 15 if layout.zero_offset is ZeroOffset.LESS_ONE else zeros


def _scales(shard: LayerShard) -> Tensor:
    """float32 [this rank's outputs, the checkpoint's groups]."""
    layer, layout = shard.layer, _int4_layout(shard)
    stored = layer.view(layout.scales, FLOATS, *layer.shape_of(layout.scales))
    by_output = stored.t() if layout.transposed else stored
    return by_output.reshape(layer.outputs, -1)[shard.outputs].float()


def _by_output(shard: LayerShard, part: str, rows: int, columns: int) -> Tensor:
    """A view of packed words whose first axis runs along the outputs."""
    if _int4_layout(shard).transposed:
        return shard.layer.view(part, (torch.int32,), columns, rows).T
    return shard.layer.view(part, (torch.int32,), rows, columns)


def _unpack_outputs(words: Tensor, rows: Tensor, layout: Int4Layout) -> Tensor:
    """These rows, as uint8, of a matrix whose columns are packed eight rows to a word."""
    needed, word_of_row = (rows // 8).unique(return_inverse=True)
    own = words[needed].contiguous()
    nibbles = [((own >> (4 * nibble)) & 15).to(torch.uint8) for nibble in layout.nibble_of_output]
    return torch.stack(nibbles)[rows % 8, word_of_row]


def _int4_layout(shard: LayerShard) -> Int4Layout:
    assert isinstance(shard.layout, Int4Layout)
    return shard.layout


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.equal(first, second)
