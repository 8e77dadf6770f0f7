"""Lays a layer's weights out in panels, as csrc/ops.h describes them."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tectum_kernels import _native
from tectum_kernels.arithmetic import ceil_div, padding_to
from tectum_kernels.interface import Activation, LinearWeights
from tectum_kernels.quantized import Fp8Weight, Int4Weight, Int8Weight, Weight

# Weights are rearranged about this many at a time, so that a large layer is not held twice more.
_WEIGHTS_AT_ONCE = 2**20
_LINE = 8  # Inputs. Groups of 4-bit and FP8 weights are made of whole lines.
_INT8_LINE = 64  # The same for 8-bit integers. Each of these lines has a copy of the scale.


@dataclass(frozen=True)
class PanelPacker:
    dtype: torch.dtype
    build: _native.Build

    @property
    def panel_width(self) -> int:
        return self.build.panel_width

    @property
    def _looks_up(self) -> bool:
        """Whether the kernels decode quantized weights with tables, which has its own layouts."""
        return self.build.has_table_lookup and self.dtype is torch.bfloat16

    def plan(self, weight: Weight, activation: Activation) -> LinearWeights:
        """The packed layer, with a meta tensor of [panels, elements] for its weight."""
        halves = 2 if activation.is_gated else 1
        outputs = len(weight) // halves
        bits = group_size = 0
        if isinstance(weight, Tensor):
            dtype, per_output = self.dtype, weight.shape[1]
        else:
            bits, group_size, inputs = weight.bits, _group_size(weight), _inputs(weight)
            lines = ceil_div(inputs, _LINE)
            scales = ceil_div(inputs, _INT8_LINE if isinstance(weight, Int8Weight) else group_size)
            dtype, per_output = torch.int32, scales + lines * bits // 4
        shape = ceil_div(outputs, self.panel_width // halves), per_output * self.panel_width
        planned = torch.empty(shape, dtype=dtype, device="meta")
        is_fp8 = isinstance(weight, Fp8Weight)
        return LinearWeights(planned, None, outputs, activation, bits, group_size, is_fp8)

    def fill(self, packed: Tensor, weight: Weight, activation: Activation) -> None:
        """Write the weight into a tensor that is shaped as `plan` says."""
        if packed.is_meta:
            return
        at_once = ceil_div(_WEIGHTS_AT_ONCE, self.panel_width * _inputs(weight))
        outputs = self._outputs_of_panels(len(weight), activation)
        for panels, rows in zip(packed.split(at_once), outputs.split(at_once), strict=True):
            if isinstance(weight, Fp8Weight):
                self._fill_with_fp8(panels, weight, rows)
                continue
            values = self._by_output(weight, rows.flatten())
            depth = 4 // packed.dtype.itemsize  # This many values of an output fill a lane.
            lanes = values[:, : packed.shape[1] // self.panel_width].view(*rows.shape, -1, depth)
            panels.view(len(rows), -1, self.panel_width, depth).copy_(lanes.transpose(1, 2))

    def bias(self, bias: Tensor, activation: Activation) -> Tensor:
        """float32 [panels, panel width]."""
        return bias.float()[self._outputs_of_panels(len(bias), activation).to(bias.device)]

    def _outputs_of_panels(self, count: int, activation: Activation) -> Tensor:
        """[panels, panel width]. A gated panel takes equally from the gate's and from up's.

        The last panel is filled up with repeats of an output, whose results nobody reads.
        """
        halves = 2 if activation.is_gated else 1
        width, half = self.panel_width // halves, count // halves
        within = torch.arange(half + padding_to(half, width), device="cpu").clamp(max=half - 1)
        return torch.cat([within.view(-1, width) + half * each for each in range(halves)], dim=1)

    def _by_output(self, weight: Tensor | Int4Weight | Int8Weight, rows: Tensor) -> Tensor:
        """The values or the words of each of these outputs, perhaps with padding at the end."""
        if isinstance(weight, Tensor):
            return weight.index_select(0, rows)
        if isinstance(weight, Int8Weight):
            levels = weight.levels[rows].view(len(rows), -1, _INT8_LINE)
            scales = weight.scales[rows].repeat_interleave(
                weight.features_per_scale // _INT8_LINE, dim=1
            )
            return Int8Weight(levels, scales).words(self.build.int8_offset)
        groups = _stored_groups(weight)
        levels = _in_whole_groups(weight.levels.index_select(0, rows), _group_size(weight))
        if self._looks_up:
            # Even inputs go in a word's low half and odd ones in its high half, like bfloat16's.
            pairs = levels.view(torch.int16).view(len(rows), -1, _LINE // 2)
            halves = [pairs.byte().view(torch.int32), (pairs >> 8).byte().view(torch.int32)]
            levels = torch.cat(halves, dim=2).view(torch.uint8).flatten(1)
        zeros, scales = weight.zeros[rows][:, groups], weight.scales[rows][:, groups]
        return Int4Weight(levels, zeros, scales).words()

    def _fill_with_fp8(self, panels: Tensor, weight: Fp8Weight, rows: Tensor) -> None:
        size, (count, width) = _group_size(weight), rows.shape
        codes = weight.values.view(torch.uint8).index_select(0, rows.flatten())
        codes = _in_whole_groups(codes, size).view(count, width, -1, size)
        # The kernels take NaN's code for a number, which is quicker. So its scale carries the NaN.
        has_nan = (codes & 0x7F).amax(3) == 0x7F
        scales = weight.scales[rows][:, :, _stored_groups(weight)].masked_fill(has_nan, math.nan)
        headers = scales.float().transpose(1, 2).flatten().view(torch.uint8)
        if self._looks_up:
            pairs = codes.view(torch.int16).view(count, width // 4, 4, -1, 2)
            lines = pairs.permute(0, 3, 1, 4, 2).flatten().view(torch.uint8)
        else:
            lines = codes.permute(0, 2, 3, 1).flatten()
        groups = [headers.view(count, -1, 4 * width), lines.view(count, -1, size * width)]
        panels.copy_(torch.cat(groups, dim=2).flatten(1).view(torch.int32)[:, : panels.shape[1]])


def _inputs(weight: Weight) -> int:
    if isinstance(weight, Tensor):
        return weight.shape[1]
    return math.prod((weight.values if isinstance(weight, Fp8Weight) else weight.levels).shape[1:])


def _group_size(weight: Int4Weight | Int8Weight | Fp8Weight) -> int:
    """The kernels' group. A longer one is cut into several, each with a copy of its scale."""
    if isinstance(weight, Int8Weight):
        return weight.features_per_scale
    size, inputs, most = weight.group_size, _inputs(weight), int(_native.MAX_SCALE_GROUP)
    groups = ceil_div(inputs, size)
    if weight.scales.shape != (len(weight), groups):
        raise ValueError(
            f"groups of {size} need {len(weight)} by {groups} scales, "
            f"not {list(weight.scales.shape)}"
        )
    if groups == 1:
        return most
    if size % _LINE:
        raise ValueError(f"a group of inputs must be a multiple of {_LINE}, not {size}")
    return max(part for part in range(_LINE, most + 1, _LINE) if size % part == 0)


def _stored_groups(weight: Int4Weight | Fp8Weight) -> Tensor:
    """For each of the kernels' groups, the weight's own group that it is a part of."""
    return torch.arange(0, _inputs(weight), _group_size(weight)) // weight.group_size


def _in_whole_groups(codes: Tensor, group_size: int) -> Tensor:
    return functional.pad(codes, (0, padding_to(codes.shape[1], group_size)))
