"""Our resize against Pillow's, which is its reference."""

import numpy as np
import pytest
from PIL import Image
from PIL.Image import Resampling

from tectum.models import _resize, resizing
from tectum.models.resizing import is_native, resize
from tectum.runtime.shared_arrays import is_worth_sharing

FILTERS = [Resampling.BILINEAR, Resampling.BICUBIC, Resampling.LANCZOS]


def noise(width, height, seed=0):
    """Half of it is black or white, so that the filters overshoot."""
    levels = np.random.default_rng(seed).integers(-128, 384, (height, width, 3))
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def assert_as_pillow(image, size, resample):
    expected = np.asarray(image.resize(size, resample))
    assert np.array_equal(resize([image], size, resample)[0], expected), (image.size, size)


@pytest.mark.parametrize("resample", FILTERS)
def test_any_size_gets_pillows_bytes(resample):
    assert is_native(resample)
    sides = np.exp(np.random.default_rng(resample).uniform(0, 6, (150, 4))).astype(int).tolist()
    for width, height, new_width, new_height in sides:
        image = noise(width, height)
        for size in (new_width, new_height), (width, new_height), (new_width, height), image.size:
            assert_as_pillow(image, size, resample)


@pytest.mark.parametrize("size", [(1004, 748), (996, 752), (280, 196)])
def test_a_photo_gets_pillows_bytes_whichever_pass_is_first(size):
    assert_as_pillow(noise(1000, 750), size, Resampling.BICUBIC)


@pytest.mark.parametrize(
    "size", [(1000, 750), (1004, 748), (996, 752), (1000, 801), (1100, 750), (2000, 370)]
)
def test_frames_that_are_resized_in_bands_get_pillows_bytes(size):
    frames = [noise(1000, 750, seed) for seed in range(2)]
    resized = resize(frames, size, Resampling.LANCZOS)
    assert is_worth_sharing(resized.shape)
    assert np.array_equal(resized, [frame.resize(size, Resampling.LANCZOS) for frame in frames])


def test_an_image_that_pillow_holds_in_several_pieces_is_resized():
    block_size = Image.core.get_block_size()
    Image.core.set_block_size(2**20)
    try:
        image = noise(64, 64).resize((2100, 2100), Resampling.NEAREST)
    finally:
        Image.core.set_block_size(block_size)
    assert_as_pillow(image, (28, 28), Resampling.BILINEAR)


def test_frames_are_stacked_and_other_filters_are_left_to_pillow():
    frames = [noise(40, 30, seed) for seed in range(2)]
    expected = [np.asarray(frame.resize((28, 14), Resampling.HAMMING)) for frame in frames]
    assert np.array_equal(resize(frames, (28, 14), Resampling.HAMMING), expected)


def test_a_pillow_that_always_filters_across_first_is_used_instead(monkeypatch):
    """Pillow 12 does."""
    plain = Image.Image.resize

    def across_first(image, size, resample):
        return plain(plain(image, (size[0], image.height), resample), size, resample)

    monkeypatch.setattr(Image.Image, "resize", across_first)
    monkeypatch.setattr(resizing, "is_native", is_native.__wrapped__)
    assert_as_pillow(noise(40, 300), (38, 30), Resampling.BICUBIC)


@pytest.mark.parametrize(
    ("source_size", "across", "message"),
    [
        ((4, 2), [[3, 2, 1, 1]], "reads outside"),
        ((4, 2), [[0, 3, 1, 1]], "reads outside"),
        ((4, 2), None, "a row for each output"),
        ((5, 2), [[0, 2, 1, 1]], "not so many pixels"),
    ],
)
def test_the_kernel_refuses_to_read_outside_its_arguments(source_size, across, message):
    _, source = noise(4, 2).__arrow_c_array__()
    table = across and np.array(across, np.int32)
    with pytest.raises(ValueError, match=message):
        _resize.resize_into(np.empty((2, 1, 3), np.uint8), source, *source_size, table, None, False)
