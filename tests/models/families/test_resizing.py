"""Pillow's resampling, which Tectum uses, against torchvision's, which transformers uses."""

import numpy as np
import pytest
from PIL import Image
from skimage import data

from tectum.runtime.settings import DEFAULT_MODEL
from tests.support.media import picture
from tests.support.prompts import pixels_of, prompt_for
from tests.support.reference import Case, Reference
from tests.support.tiny_families import WITH_MEDIA

# Out of 255. They use different fixed-point weights, and SmolVLM resizes three times in a row.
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


def assert_within_tolerance(difference):
    assert difference.max() <= LARGEST_DIFFERENCE
    assert difference.mean() <= MEAN_DIFFERENCE


@pytest.fixture(scope="module")
def reference():
    return Reference(DEFAULT_MODEL)


@pytest.mark.parametrize("name", CASES)
def test_the_default_models_tiles_are_within_the_stated_tolerance(reference, name):
    case = CASES[name]
    theirs = reference.processed(case)["pixel_values"][0].permute(0, 2, 3, 1).numpy()
    prompt = prompt_for(reference.ours, case.message, mm_processor_kwargs=case.processor_kwargs)
    ours = np.concatenate([pixels.rgb for pixels in pixels_of(prompt)])
    assert ours.shape == theirs.shape
    assert_within_tolerance(np.abs(ours - np.rint((theirs + 1) * 127.5)))


@pytest.mark.parametrize("family", WITH_MEDIA)
def test_the_other_families_resampling_is_within_it_too(tiny, family):
    reference = Reference(tiny(family))
    pillow, own = (
        side(CASES["wide"])["pixel_values"] for side in (reference.inputs, reference.processed)
    )
    std = max(reference.processor.image_processor.image_std)
    assert_within_tolerance((255 * std * (pillow - own)).abs().round())
