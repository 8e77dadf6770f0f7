"""Lines up a rank's inputs of a 4-bit layer so that its groups are runs of one length.

The kernels need that. A checkpoint's groups are otherwise when they follow the activation order,
when the last is short, or when tensor parallelism cuts through them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

PADDING = -1
_GATHERED_GROUP_SIZES = (128, 64, 32, 16)
# A group's scale and zero point take as much memory as this many levels.
_LEVELS_PER_HEADER = 8


@dataclass(frozen=True)
class InputGroups:
    """For each of several weights of one shape, such as a layer's experts."""

    stored_groups: Tensor  # [weights, groups]: the checkpoint's group that each is a part of.
    # [weights, columns]: which of the rank's inputs each column reads, or PADDING. It is None if
    # they are read as they come.
    features: Tensor | None = None


def line_up(g_idx: Sequence[Tensor | None], group_size: int, inputs: range) -> InputGroups:
    """`g_idx` has each weight's group for every input, or None if its groups are runs."""
    runs = torch.arange(inputs.start, inputs.stop) // group_size
    if all(each is None for each in g_idx):
        size = len(inputs) if runs[0] == runs[-1] else math.gcd(group_size, inputs.start, len(runs))
        if size % 16 == 0 or (size == group_size and size % 8 == 0):
            return InputGroups(runs[::size].expand(len(g_idx), -1))
    own = [runs if each is None else each[inputs.start : inputs.stop] for each in g_idx]
    return _gathered(torch.stack(own).long())


def _gathered(groups: Tensor) -> InputGroups:
    """Sorts the inputs by group, and pads each group to a multiple of the most compact size."""
    counts = groups.new_zeros(len(groups), int(groups.max()) + 1)
    counts.scatter_add_(1, groups, torch.ones_like(groups))

    def padded(size: int) -> Tensor:
        return counts + (-counts) % size

    def width(size: int) -> int:
        return int(padded(size).sum(1).max())

    size = min(_GATHERED_GROUP_SIZES, key=lambda n: width(n) // n * (n + _LEVELS_PER_HEADER))
    padding_before = functional.pad((padded(size) - counts).cumsum(1), (1, 0))
    sorted_groups, order = groups.sort(dim=1, stable=True)
    columns = torch.arange(groups.shape[1]) + padding_before.gather(1, sorted_groups)
    features = groups.new_full((len(groups), width(size)), PADDING).scatter_(1, columns, order)
    return InputGroups(groups.gather(1, features[:, ::size].clamp(min=0)), features)
