"""Tells whether a fixed camera's picture has changed, by comparing thumbnails.

Each cell of a thumbnail is the mean of many pixels, which evens out a sensor's noise and a codec's
artifacts. Cells are counted and not averaged, so a small thing is not lost in a large still scene.
"""

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

Thumbnail = NDArray[np.float32]  # [cells, cells, 3], from 0 to 255.

# The part of the picture that must differ. A thing that covers 0.5% passes it with room to spare.
DEFAULT_MIN_CHANGE = 0.002

_GRID = 64
# Lamps flicker, and a camera adjusts its exposure and white balance. Each scales a whole channel.
_MOST_FLICKER = 0.08
_BLACK_LEVEL = 16  # Added to both sides of a ratio, which near black would be all noise.
# How far a cell must differ in some channel: more in a noisy picture, within these bounds.
_LEAST_STEP, _MOST_STEP = 10, 24
_STEP_PER_MEDIAN = 7  # For Gaussian noise, this is 4.7 standard deviations.
_STEP_PER_CONTRAST = 0.05  # A codec's errors gather at edges, and differ after each keyframe.


def thumbnail(image: Image) -> Thumbnail:
    """Its cells overlap by half, so a small thing fills one of them wherever it is."""
    grid = np.asarray(image.resize((_GRID, _GRID), Resampling.BOX), np.float32)
    cells: Thumbnail = _neighbourhoods(grid, 2).mean(axis=0)
    return cells


def changed_part(before: Thumbnail, after: Thumbnail) -> float:
    """From 0 to 1."""
    old, new = before + _BLACK_LEVEL, after + _BLACK_LEVEL
    gain = np.median(new / old, axis=(0, 1)).clip(1 - _MOST_FLICKER, 1 + _MOST_FLICKER)
    without_flicker = abs(new - gain * old)
    # Flicker may leave a lamp or a caption as it was, so a cell may match either way.
    difference = np.minimum(without_flicker, abs(new - old)).max(axis=2)
    for_noise = np.clip(_STEP_PER_MEDIAN * np.median(without_flicker), _LEAST_STEP, _MOST_STEP)
    padded = np.pad(before, ((1, 1), (1, 1), (0, 0)), mode="edge")
    contrast = np.ptp(_neighbourhoods(padded, 3), axis=0).max(axis=2)
    return float(np.mean(difference > for_noise + _STEP_PER_CONTRAST * contrast))


def _neighbourhoods(grid: NDArray[np.float32], side: int) -> NDArray[np.float32]:
    """[side * side, height, width, 3]: the members of each square of `side` by `side`."""
    count = len(grid) - side + 1
    return np.stack([grid[y : y + count, x : x + count] for y, x in np.ndindex(side, side)])
