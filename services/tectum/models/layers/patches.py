"""The patches of a batch of units, whatever their sizes, as the rows of one tensor.

The host works out where each patch lies, and the device gathers them all at once. So the
operations that a device is given do not grow with the units, and none makes the host wait.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tectum.models.spec import TowerSpec
from tectum.protocol.plan import Pixels
from tectum_kernels import Backend

Indices = NDArray[np.intp]


@dataclass(frozen=True, slots=True)
class Patches:
    pixels: Tensor  # [patches, frames * patch size * patch size * 3], normalized.
    positions: Tensor  # int32 [2, patches]: each one's line and column in its unit.


def patch_grid(unit: Pixels, spec: TowerSpec) -> tuple[int, int]:
    """The patches down and across."""
    return unit.rgb.shape[1] // spec.patch_size, unit.rgb.shape[2] // spec.patch_size


def by_squares(height: int, width: int, size: int) -> Indices:
    """The cells of a grid, numbered in reading order, as [squares, size * size]."""
    cells = np.arange(height * width).reshape(height // size, size, width // size, size)
    return cells.swapaxes(1, 2).reshape(-1, size * size)


def joined(orders: Sequence[Indices]) -> Indices:
    """One order for the rows of a batch, from a permutation of each unit's own rows."""
    starts = np.cumsum([0, *map(len, orders[:-1])])
    return np.concatenate([order + start for order, start in zip(orders, starts, strict=True)])


def upload(array: NDArray[np.generic], backend: Backend) -> Tensor:
    return backend.transfers.upload(torch.from_numpy(array))


def gather_patches(
    units: Sequence[Pixels],
    orders: Sequence[Indices],
    spec: TowerSpec,
    backend: Backend,
    frames: int = 1,
) -> Patches:
    """`orders` has each unit's patches, by their numbers in reading order, as they should come.

    A patch spans `frames` frames, and a unit that has only one is repeated to fill them.
    """
    size = spec.patch_size
    # A strip is one line of a patch's pixels. All the units' pixels together are a list of strips.
    places, first_strip = [], 0
    for unit, order in zip(units, orders, strict=True):
        height, width = patch_grid(unit, spec)
        lines, columns = np.divmod(order, width)
        frame_strips = height * size * width
        starts = first_strip + lines * size * width + columns
        next_frame = frame_strips if len(unit.rgb) > 1 else 0
        places.append(np.stack(np.broadcast_arrays(lines, columns, starts, width, next_frame)))
        first_strip += len(unit.rgb) * frame_strips
    uploaded = upload(np.concatenate(places, axis=1, dtype=np.int32), backend)

    top_strips, line_strides, frame_strides = uploaded[2:, :, None, None]
    in_patch = line_strides * torch.arange(size, device=backend.device)
    in_patch = in_patch + frame_strides * torch.arange(frames, device=backend.device)[:, None]
    rgb = np.concatenate([unit.rgb.reshape(-1, 3) for unit in units])
    strips = normalized(rgb, spec, backend).view(-1, size * 3)
    pixels = strips.index_select(0, (top_strips + in_patch).flatten())
    return Patches(pixels.view(len(top_strips), -1), uploaded[:2])


def normalized(rgb: NDArray[np.uint8], spec: TowerSpec, backend: Backend) -> Tensor:
    """The pixels go to the device as bytes, which is a quarter of their size as floats."""
    # A CPU would be slow to broadcast over only three channels, so it takes many pixels at a time.
    at_a_time = math.gcd(rgb.size // 3, 256)
    constants = np.array([spec.pixel_mean, spec.pixel_std], np.float32)
    mean, std = upload(np.tile(constants, at_a_time), backend)
    pixels = upload(rgb, backend).reshape(-1, len(mean)) * spec.pixel_scale
    return pixels.sub_(mean).div_(std).to(backend.dtype).view(rgb.shape)
