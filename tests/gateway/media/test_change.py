"""What counts as a change in a fixed camera's picture."""

import numpy as np
import pytest
from PIL import Image

from tectum.gateway.media.change import DEFAULT_MIN_CHANGE, changed_part, thumbnail
from tests.support.noisy_camera import EVENTS, exposures, played, recording, scene

SMALL = (320, 180)


def differs(before, after):
    thumbnails = (thumbnail(Image.fromarray(np.uint8(np.clip(p, 0, 255)))) for p in (before, after))
    return changed_part(*thumbnails) >= DEFAULT_MIN_CHANGE


def kept_of(images):
    kept, last = [], None
    for index, image in enumerate(images):
        if last is None or changed_part(last, thumbnail(image)) >= DEFAULT_MIN_CHANGE:
            kept.append(index)
            last = thumbnail(image)
    return kept


@pytest.mark.parametrize("photo", ["astronaut", "rocket"])
def test_a_poor_camera_under_heavy_compression_keeps_a_fifth_at_most_and_every_event(photo):
    frames = exposures(background=scene(SMALL, photo), noise=12, flicker=0.04)
    kept = kept_of(played(recording(frames, crf=35)))
    assert len(kept) <= 300 / 5
    assert all(event.frames[0] in kept for event in EVENTS)


@pytest.mark.parametrize("photo", ["coffee", "astronaut"])
def test_a_faint_thing_of_half_a_percent_is_seen_wherever_it_is(photo):
    before = scene(SMALL, photo).astype(int)
    side = 17
    for top in np.linspace(0, SMALL[1] - side, 8, dtype=int):
        for left in np.linspace(0, SMALL[0] - side, 12, dtype=int):
            after = before.copy()
            spot = after[top : top + side, left : left + side]
            spot += 30 if spot.mean() < 128 else -30
            assert differs(before, after), (top, left)


def test_a_light_that_changes_its_colour_and_not_its_brightness_is_a_change():
    red, green = scene(SMALL).copy(), scene(SMALL).copy()
    red[:17, :17], green[:17, :17] = (200, 40, 40), (40, 122, 40)
    assert differs(red, green)


def test_flicker_is_no_change_but_dimming_the_lamp_is():
    before = scene(SMALL).astype(float)
    assert not any(differs(before, gain * before) for gain in (0.94, 1.06))
    assert not differs(before, before + 5)
    assert differs(before, 0.7 * before)


def test_slow_change_adds_up():
    before = scene(SMALL).astype(float)
    fading = [before.copy() for _ in range(40)]
    for step, picture in enumerate(fading):
        picture[60:100, 100:140] *= 1 - step / 100
    assert not any(map(differs, fading, fading[1:]))
    assert 1 < len(kept_of(Image.fromarray(np.uint8(picture)) for picture in fading)) < 10
