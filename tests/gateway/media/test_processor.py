"""From a request's media to its plan."""

import base64

import numpy as np
import pytest

from tectum.gateway.media.video import files
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.settings import Settings
from tests.stress.inputs import panning_video
from tests.support.in_process import InProcess
from tests.support.media import clip, encode, image_part, picture, user, video_part
from tests.support.prompts import pixels_of, prompt_for
from tests.support.tiny_families import WITH_MEDIA

LONG = video_part(clip([picture(seed, (56, 56)) for seed in range(60)], 1, 1))


@pytest.fixture(scope="module")
def model(tiny):
    return RegisteredModel(Checkpoint(tiny("llava_next_video")))  # A frame is 4 tokens.


@pytest.mark.parametrize("family", ["qwen2_vl", "llava_next_video"])
def test_pixels_are_derived_again_when_the_cache_has_none(tiny, family):
    def all_pixels(cache_bytes, spill_bytes=1):
        settings = Settings(pixel_cache_bytes=cache_bytes, pixel_spill_bytes=spill_bytes)
        prompt = prompt_for(
            RegisteredModel(Checkpoint(tiny(family))),
            user(image_part(picture(0)), LONG),
            settings=settings,
        )
        return np.concatenate([pixels.rgb.ravel() for pixels in pixels_of(prompt)])

    for sizes in [(1, 1), (50_000, 1), (1, 100_000), (1, 2**24)]:
        assert np.array_equal(all_pixels(*sizes), all_pixels(2**24))


@pytest.mark.parametrize(
    ("context", "max_tokens", "videos", "frames"),
    [
        (1000, None, 1, [30]),
        (160, None, 1, [20]),
        (160, 10, 1, [30]),
        (160, 100, 1, [10]),
        (160, None, 2, [12, 12]),
    ],
)
def test_a_long_video_is_thinned_to_leave_room_for_the_answer(
    model, context, max_tokens, videos, frames
):
    prompt = prompt_for(model, user(*[LONG] * videos), max_model_len=context, max_tokens=max_tokens)
    assert prompt.video_frames == frames
    assert len(prompt.plan.token_ids) <= context - (max_tokens or context // 4)


@pytest.mark.parametrize(
    "fixed",
    [{"mm_processor_kwargs": {"fps": 1}}, {"media_io_kwargs": {"video": {"num_frames": 30}}}],
)
def test_a_video_is_refused_instead_if_the_request_fixes_its_sampling(model, fixed):
    with pytest.raises(InvalidRequest, match=r"is 130 tokens \(--max-model-len\).*has \d+ tokens"):
        prompt_for(model, user(LONG), max_model_len=130, **fixed)


@pytest.mark.parametrize("family", WITH_MEDIA)
@pytest.mark.parametrize("size", [(1, 1), (1, 9000), (9000, 2)])
def test_every_family_takes_one_pixel_and_very_thin_media(tiny, family, size):
    parts = [image_part(picture(0, size))]
    if family not in ("mllama", "gemma3", "glm_ocr"):
        frame = base64.b64encode(encode(picture(0, size), "JPEG")).decode()
        parts.append({"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{frame}"}})
    ours = InProcess(RegisteredModel(Checkpoint(tiny(family))))
    prompt = prompt_for(ours.model, user(*parts))
    for unit, pixels in zip(prompt.plan.units, pixels_of(prompt), strict=True):
        assert (
            len(ours.tower.encode([pixels])[0])
            == ours.tower.rows_for(pixels.rgb.shape[:3], pixels.layout)
            == unit.rows
        )
    assert len(prompt.plan.units) == len(parts)


def test_low_detail_takes_fewer_tokens(tiny_vlm):
    def units(detail):
        part = image_part(picture(0))
        part["image_url"]["detail"] = detail
        return len(prompt_for(RegisteredModel(Checkpoint(tiny_vlm)), user(part)).plan.units)

    assert (units("low"), units("high")) == (1, 13)


def test_a_bad_item_is_named_by_its_place(model):
    with pytest.raises(InvalidRequest, match=r"media item 2 \(video\): the file is not a video"):
        prompt_for(model, user(image_part(picture(0)), "and", video_part(b"junk")))


@pytest.mark.parametrize(("spill_bytes", "most_passes"), [(2**30, 1.05), (1, 3.5)])
def test_a_long_video_is_not_decoded_from_its_start_again_and_again(
    tiny, monkeypatch, spill_bytes, most_passes
):
    decoded = []  # Every frame's size is checked once.
    monkeypatch.setattr(files, "check_pixels", lambda *size: decoded.append(size))
    model = RegisteredModel(Checkpoint(tiny("qwen2_vl")))
    settings = Settings(pixel_cache_bytes=2 * 2**20, pixel_spill_bytes=spill_bytes)
    prompt = prompt_for(model, user(video_part(panning_video(1520, (56, 56)))), settings=settings)
    assert len(pixels_of(prompt)) == 380
    assert 1500 < len(decoded) < most_passes * 1520


@pytest.mark.parametrize(
    ("family", "raised", "ceiling"),
    [
        ("qwen2_vl", {"max_pixels": 2**24}, 100),
        ("qwen3_vl", {"min_pixels": 2**20, "size": {"longest_edge": 2**24}}, 100),
        ("smolvlm", {"size": {"longest_edge": 512}}, 40),
        ("smolvlm", {}, 4),
    ],
)
def test_a_request_cannot_raise_the_operators_ceiling(tiny, tiny_vlm, family, raised, ceiling):
    model = RegisteredModel(Checkpoint(tiny_vlm if family == "smolvlm" else tiny(family)))
    message = user(image_part(picture(0, (900, 600))))

    def build(**settings):
        return prompt_for(model, message, settings=Settings(**settings), mm_processor_kwargs=raised)

    free, capped = build(), build(max_image_tokens=ceiling)
    free_tokens, tokens = (sum(u.rows for u in prompt.plan.units) for prompt in (free, capped))
    assert ceiling / 2 < tokens <= ceiling < free_tokens
    assert (free.scaled_media, capped.scaled_media) == ([], [0])
    assert build(max_image_tokens=free_tokens).plan.units == free.plan.units


def test_an_image_that_cannot_be_scaled_to_the_ceiling_is_refused(model):
    with pytest.raises(InvalidRequest, match=r"limit of 4 \(--max-image-tokens\)"):
        prompt_for(model, user(image_part(picture(0))), settings=Settings(max_image_tokens=4))


def test_a_video_is_thinned_to_the_operators_ceiling_or_refused_if_its_frames_were_chosen(model):
    settings = Settings(max_video_frames=10)
    assert prompt_for(model, user(LONG), settings=settings).video_frames == [10]
    with pytest.raises(InvalidRequest, match=r"60 frames.*10 \(--max-video-frames\)"):
        prompt_for(
            model, user(LONG), settings=settings, media_io_kwargs={"video": {"num_frames": -1}}
        )
