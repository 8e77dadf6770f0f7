"""Our tiles against those of transformers' processor, which resizes with torchvision."""

import numpy as np
import pytest
from PIL import Image
from skimage import data

from tectum.runtime.settings import DEFAULT_MODEL
from tests.support.media import picture
from tests.support.reference import Case, Reference

# Out of 255. Both use Lanczos, with different fixed-point weights, up to three times in a row.
LARGEST_DIFFERENCE, MEAN_DIFFERENCE = 4, 0.1

COFFEE, ROCKET = Image.fromarray(data.coffee()), Image.fromarray(data.rocket())
CASES = {
    "wide": Case((COFFEE,)),
    "tall": Case((ROCKET.rotate(90, expand=True),)),
    "not split": Case((COFFEE,), {"do_image_splitting": False}),
    "odd size": Case((ROCKET,), {"size": {"longest_edge": 701}}),
    "under a tile": Case((COFFEE,), {"size": {"longest_edge": 300}}),
    "thin": Case((picture(0, (3000, 7)),)),
    "one pixel": Case((picture(0, (1, 1)),), {"size": {"longest_edge": 1024}}),
    "video": Case(([COFFEE, COFFEE.rotate(180)],)),
}


@pytest.fixture(scope="module")
def reference():
    return Reference(DEFAULT_MODEL)


@pytest.mark.parametrize("name", CASES)
def test_tiles_are_within_the_stated_tolerance(reference, name):
    theirs = reference.processed(CASES[name])["pixel_values"][0].permute(0, 2, 3, 1).numpy()
    ours = np.concatenate(reference.our_tiles(CASES[name]))
    assert ours.shape == theirs.shape
    difference = np.abs(ours - np.rint((theirs + 1) * 127.5))
    assert difference.max() <= LARGEST_DIFFERENCE
    assert difference.mean() <= MEAN_DIFFERENCE
