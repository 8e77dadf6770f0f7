"""A fixed camera with a noisy sensor, in front of which a small thing sometimes moves."""

from collections.abc import Iterator
from itertools import count

import numpy as np
from PIL import Image

_NOISE = 4  # The standard deviation, of 255.
_THING_EDGE = 48  # It covers a hundredth of 640x360.
_THING_STEP = 37


def camera_frames(scene: Image.Image, *, still: int, moving: int) -> Iterator[Image.Image]:
    """Without end: `still` frames that differ only by noise, and then `moving` that differ more."""
    generator = np.random.default_rng()
    # The scene is dim, so that the white thing stands out wherever it is.
    background = np.asarray(scene, np.float32) * 0.7
    top, left = (scene.height - _THING_EDGE) // 2, 0
    for number in count():
        if number % (still + moving) >= still:
            left = (left + _THING_STEP) % (scene.width - _THING_EDGE)
        pixels = background.copy()
        pixels[top : top + _THING_EDGE, left : left + _THING_EDGE] = 255
        pixels += _NOISE * generator.standard_normal(pixels.shape, np.float32)
        yield Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
