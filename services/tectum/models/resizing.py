"""Resizes images to exactly the bytes that Pillow gives, in a fraction of its time.

Pillow filters across and down, with weights in fixed point, and rounds to bytes after each pass.
Our C++ does the same sums with vector instructions, straight from Pillow's memory into the array.
Pillow itself does them in a checkout that was not built, or if its version rounds in another way.
"""

import functools
import math
import mmap
import random
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from tectum.runtime.pillow_memory import allocate_in_one_piece, sparing_kept_image
from tectum.runtime.shared_arrays import is_worth_sharing, shared_array

Rgb = NDArray[np.uint8]
_Floats = NDArray[np.float64]

# A square of noise, and sizes for it on each side of every choice that Pillow makes.
_PROBE_SIDE = 16
_PROBE_SIZES = ((13, 10), (13, 9), (19, 15), (19, 17))
_BAND_LINES = 128  # Few enough to stay in the processor's cache until they are copied.
_CACHED_FILTERS = 8  # A video's frames share theirs.

allocate_in_one_piece()


def resize(images: Sequence[Image], size: tuple[int, int], resample: Resampling) -> Rgb:
    """RGB images at this width and height, as [images, height, width, 3]. Treat it as read-only."""
    width, height = size
    shape = (len(images), height, width, 3)
    is_ours = all(image.mode == "RGB" for image in images) and is_native(resample)
    if is_ours and is_worth_sharing(shape):
        return shared_array(shape, _bands(images, size, resample))
    pixels = _empty_array(shape)
    for image, target in zip(images, pixels, strict=True):
        if is_ours:
            _line_writer(image, size, resample)(target, 0)
        else:
            target[...] = image if image.size == size else image.resize(size, resample)
    return pixels


def resized_image(image: Image, size: tuple[int, int], resample: Resampling) -> Image:
    """For a family that goes on to crop it, or to resize it again."""
    if image.size == size:
        return image
    return PIL.Image.fromarray(resize([image], size, resample)[0])


@functools.cache
@sparing_kept_image()
def is_native(resample: Resampling) -> bool:
    """Whether our C++ is built, and agrees with the installed Pillow."""
    if resample not in _KERNELS or not find_spec("tectum.models._resize"):
        return False
    noise = random.Random(0).randbytes(3 * _PROBE_SIDE**2)
    probe = PIL.Image.frombytes("RGB", (_PROBE_SIDE, _PROBE_SIDE), noise)
    for width, height in _PROBE_SIZES:
        ours = np.empty((height, width, 3), np.uint8)
        _line_writer(probe, (width, height), resample)(ours, 0)
        if ours.tobytes() != probe.resize((width, height), resample).tobytes():
            return False
    return True


def _empty_array(shape: tuple[int, ...]) -> Rgb:
    """In small pages. numpy would ask for huge ones, which a virtual machine may first have to get
    from its host. That takes longer than the resize."""
    try:
        return np.ndarray(shape, np.uint8, mmap.mmap(-1, math.prod(shape), mmap.MAP_PRIVATE))
    except OSError as error:
        raise MemoryError from error


def _bands(images: Sequence[Image], size: tuple[int, int], resample: Resampling) -> Iterator[Rgb]:
    """The result, some lines at a time. Each band overwrites the one before."""
    width, height = size
    band = np.empty((_BAND_LINES, width, 3), np.uint8)
    for image in images:
        write_lines = _line_writer(image, size, resample)
        for top in range(0, height, _BAND_LINES):
            write_lines(band[: height - top], top)
            yield band[: height - top]


def _line_writer(
    image: Image, size: tuple[int, int], resample: Resampling
) -> Callable[[Rgb, int], None]:
    """A function that fills an array with the resized image's lines, from the given one on."""
    from tectum.models import _resize

    width, height = size
    try:
        _, source = image.__arrow_c_array__()
    except ValueError:  # It is in several pieces, as it was made before this module was imported.
        _, source = image.copy().__arrow_c_array__()
    across = _filter(image.width, width, resample, _resize.WEIGHT_BITS)
    down = _filter(image.height, height, resample, _resize.WEIGHT_BITS)
    # The order changes the rounding. Pillow goes down first if it drops lines, and over twice as
    # many as it drops columns.
    down_first = image.height - height > max(0, 2 * (image.width - width))
    source_size = image.size

    def write_lines(target: Rgb, top: int) -> None:
        rows = None if down is None else down[top : top + len(target)]
        _resize.resize_into(target, source, *source_size, across, rows, down_first, top)

    return write_lines


@functools.lru_cache(_CACHED_FILTERS)
def _filter(
    inputs: int, outputs: int, resample: Resampling, weight_bits: int
) -> NDArray[np.int32] | None:
    """A row for each output: its first input, the number of inputs, and then their weights.

    The order of the operations decides how a weight is rounded, so it must stay as it is.
    """
    if inputs == outputs:
        return None
    kernel, radius = _KERNELS[resample]
    scale = inputs / outputs
    stretch = max(1.0, scale)  # Shrinking widens the kernel, so that it averages.
    centres = (np.arange(outputs) + 0.5) * scale
    first = (centres - radius * stretch + 0.5).astype(np.int32).clip(min=0)
    counts = (centres + radius * stretch + 0.5).astype(np.int32).clip(max=inputs) - first
    taps = np.arange(counts.max())
    distances = (first[:, None] + taps - centres[:, None] + 0.5) * (1 / stretch)
    weights = np.where(taps < counts[:, None], kernel(np.abs(distances)), 0)
    weights = weights / weights.cumsum(axis=1)[:, -1:] * 2**weight_bits
    return np.column_stack([first, counts, weights + np.copysign(0.5, weights)]).astype(np.int32)


def _triangle(x: _Floats) -> _Floats:
    return np.maximum(1 - x, 0)


def _cubic(x: _Floats) -> _Floats:
    """Keys' kernel, with a = -1/2."""
    outer = np.where(x < 2, (((x - 5) * x + 8) * x - 4) * -0.5, 0)
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, outer)


def _lanczos(x: _Floats) -> _Floats:
    return np.where(x < 3, np.sinc(x) * np.sinc(x / 3), 0)


# Each with its radius.
_KERNELS: dict[Resampling, tuple[Callable[[_Floats], _Floats], int]] = {
    Resampling.BILINEAR: (_triangle, 1),
    Resampling.BICUBIC: (_cubic, 2),
    Resampling.LANCZOS: (_lanczos, 3),
}
