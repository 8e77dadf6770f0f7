"""`min_change` leaves out a video's still frames, and spends the cap on those that changed."""

import re
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from tectum.gateway.media.video import stills
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.planner import Clip
from tectum.models.registry import RegisteredModel
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.settings import Settings
from tectum.runtime.video_frames import FrameConverter
from tests.support import noisy_camera
from tests.support.media import clip, data_url, encode, picture, user, video_part
from tests.support.prompts import pixels_of, prompt_for
from tests.support.video_files import overwritten, recording, text_of


@pytest.fixture(scope="module")
def model(tiny):
    return lambda name: RegisteredModel(Checkpoint(tiny(name)))


@pytest.fixture(scope="module")
def smolvlm(tiny_vlm):
    return RegisteredModel(Checkpoint(tiny_vlm))


def scenes_video(scenes, rate=1):
    """A frame for each of `scenes`, which are the seeds of pictures."""
    return video_part(clip([picture(seed, (64, 64)) for seed in scenes], rate, 1))


def changes(model, video, settings=None, max_model_len=10**5, **options):
    asked = {"video": {"min_change": 0.002} | options}
    return prompt_for(
        model, user(video), settings=settings, max_model_len=max_model_len, media_io_kwargs=asked
    )


def seconds_shown(prompt):
    (video,) = {id(origin.item): origin.item for origin in prompt.origins.values()}.values()
    return [video.clip.time_of(frame) for frame in range(video.clip.count)]


# It is still but for a flash at 70 s, and a change at 101 s that stays.
SPARSE = scenes_video([0] * 70 + [1] + [0] * 30 + [2] * 20)
# Everything changes for 40 s. Long after, something is there for one second.
BUSY_THEN_FLASH = scenes_video([*range(40), *[39] * 61, 99, *[39] * 20])


def test_no_event_of_a_noisy_camera_is_missed_and_few_other_frames_are_kept(smolvlm):
    prompt = changes(smolvlm, video_part(noisy_camera.recording()), fps=10)
    kept = {round(seconds * 10) for seconds in seconds_shown(prompt)}
    assert prompt.video_frames == [len(kept)]
    assert len(kept) <= 300 / 5
    for event in noisy_camera.EVENTS:
        assert kept & set(event.frames), event


def test_slow_change_adds_up(smolvlm):
    """Each frame has one more white line, which is a 64th of the picture."""
    frames = [np.zeros((64, 64, 3), np.uint8) for _ in range(13)]
    for lines, frame in enumerate(frames):
        frame[:lines] = 255
    video = video_part(clip([Image.fromarray(frame) for frame in frames], 1, 1))
    gaps = np.diff(seconds_shown(changes(smolvlm, video, min_change=4 / 64)))
    assert len(gaps) >= 3
    assert gaps.min() >= 3


def test_it_is_off_unless_a_request_or_the_flag_sets_it(smolvlm):
    video = scenes_video([0, 0, 0, 1])
    flag = Settings(media_io_kwargs={"video": {"min_change": 0.002}})
    assert prompt_for(smolvlm, user(video)).video_frames == [4]
    assert prompt_for(smolvlm, user(video), settings=flag).video_frames == [2]
    assert changes(smolvlm, video, flag, min_change=0).video_frames == [4]


def test_a_list_of_frames_loses_its_still_ones_only_if_the_request_asks(smolvlm):
    files = (data_url(encode(picture(seed))).partition(",")[2] for seed in [0, 0, 0, 1])
    video = {"type": "video_url", "video_url": "data:video/jpeg;base64," + ",".join(files)}
    flag = Settings(media_io_kwargs={"video": {"min_change": 0.002}})
    assert prompt_for(smolvlm, user(video), settings=flag).video_frames == [4]
    assert seconds_shown(changes(smolvlm, video)) == [0, 3]


def test_a_video_in_which_everything_changes_is_left_as_it_is(model):
    qwen, video = model("qwen3_vl"), scenes_video(range(20), rate=2)
    with_it = changes(qwen, video, num_frames=7).plan
    without = changes(qwen, video, num_frames=7, min_change=0).plan
    assert (with_it.units, with_it.token_ids.tolist()) == (
        without.units,
        without.token_ids.tolist(),
    )


def test_each_kept_frame_has_its_true_time_in_the_prompt(smolvlm, model):
    times = ["00:00", "01:10", "01:11", "01:41"]
    assert re.findall(r"from (\d\d:\d\d)", text_of(smolvlm, changes(smolvlm, SPARSE))) == times
    gemma = model("gemma4")
    assert re.findall(r"\d\d:\d\d", text_of(gemma, changes(gemma, SPARSE))) == times


def test_a_pair_of_frames_is_kept_whole_if_either_has_changed(model):
    qwen = model("qwen3_vl")
    prompt = changes(qwen, SPARSE, fps=1)
    assert seconds_shown(prompt) == [0, 1, 70, 71, 100, 101]
    assert re.findall(r"<([\d.]+) seconds>", text_of(qwen, prompt)) == ["0.5", "70.5", "100.5"]


def test_time_positions_keep_the_gaps_between_the_frames(model):
    def times_of_units(min_change):
        plan = changes(model("qwen2_5_vl"), SPARSE, fps=1, min_change=min_change).plan
        return [plan.positions[0, span.start] for span in plan.spans]

    every = times_of_units(0)
    assert times_of_units(0.002) == [every[0], every[35], every[50]]


def test_a_family_with_no_times_gets_the_kept_frames_in_order(model):
    llava = model("llava_next_video")
    units = changes(llava, SPARSE).plan.units
    assert units == changes(llava, scenes_video([0, 1, 0, 2]), min_change=0).plan.units


@pytest.mark.parametrize(
    "limit",
    [{"num_frames": 8}, {"settings": Settings(max_video_frames=8)}, {"max_model_len": 600}],
)
def test_a_short_event_survives_thinning(smolvlm, limit):
    shown = seconds_shown(changes(smolvlm, BUSY_THEN_FLASH, **limit))
    assert 5 <= len(shown) < 40
    assert {0, 101} <= set(shown)
    assert any(20 < seconds < 40 for seconds in shown)


@pytest.mark.parametrize("frames_per_unit", [1, 2])
def test_thinning_keeps_to_any_cap_with_whole_units_and_the_first_frame(frames_per_unit):
    places = np.flatnonzero(np.random.default_rng(0).random(200) < 0.3).tolist()
    ticks = [place * frames_per_unit + i for place in places for i in range(frames_per_unit)]
    changed = Clip(tuple(ticks), Fraction(1), 400, (64, 64))
    for cap in range(1, len(ticks)):
        thinned = stills.thin_changes(changed, cap, frames_per_unit)
        assert (thinned.ticks[0], set(thinned.ticks) <= set(ticks)) == (ticks[0], True)
        assert cap // 2 <= thinned.count <= cap
        units = thinned.units(frames_per_unit)
        assert {len(unit) for unit in units} == {min(cap, frames_per_unit)}


def test_only_the_range_is_compared(smolvlm):
    assert seconds_shown(changes(smolvlm, SPARSE, start=80.5, end=110)) == [81, 101]


def test_dropped_pixels_are_decoded_again(model):
    qwen = model("qwen3_vl")
    again = changes(qwen, SPARSE, Settings(pixel_cache_bytes=0, pixel_spill_bytes=0))
    for decoded, kept in zip(pixels_of(again), pixels_of(changes(qwen, SPARSE)), strict=True):
        assert np.array_equal(decoded.rgb, kept.rgb)


def test_damage_in_a_still_stretch_is_reported(smolvlm):
    frames = [np.asarray(picture(0))] * 60 + [np.asarray(picture(1))] * 10
    video = video_part(overwritten(recording("mov", "png", frames, pixel_format="rgb24"), [30]))
    prompt = changes(smolvlm, video)
    assert (prompt.video_frames, prompt.unreadable_video_frames) == ([2], [1])


def test_a_picture_that_stays_on_screen_is_converted_once(smolvlm, monkeypatch):
    video, converted = scenes_video([0, 1], rate=Fraction(1, 1000)), []
    to_image = FrameConverter.to_image

    def counted(converter, frame):
        converted.append(frame.pts)
        return to_image(converter, frame)

    monkeypatch.setattr(FrameConverter, "to_image", counted)
    assert seconds_shown(changes(smolvlm, video)) == [0, 1000]
    assert len(converted) == 1 + 2 + 2  # For the size, to compare, and to resize.


def test_too_many_frames_to_compare_are_refused(smolvlm):
    video = scenes_video([0, 1], rate=Fraction(1, 100))
    with pytest.raises(InvalidRequest, match="compare 200000 frames, over the limit of 131072"):
        changes(smolvlm, video, fps=1000)


def test_the_response_says_how_many_frames_were_used(tiny_server):
    def answer(min_change):
        asked = {"video": {"min_change": min_change}}
        return tiny_server.post(user(SPARSE), media_io_kwargs=asked, max_tokens=1).json()

    assert answer(0.002)["usage"]["prompt_tokens_details"]["video_frames"] == [4]
    assert "media_io_kwargs.video.min_change is 2" in answer(2)["error"]["message"]
