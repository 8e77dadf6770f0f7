"""Gemma's mm_processor_kwargs against transformers' processors, and the limits that bind them."""

import random

import numpy as np
import pytest

from tectum.gateway.prompt.placeholders import split_raw
from tectum.gateway.request import RawPrompt
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.settings import Settings
from tests.support.media import image_part, picture, user, video_part
from tests.support.prompts import Prompts, pixels_of, prompt_for
from tests.support.reference import Case, Reference

PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
STRIP = user(image_part(picture(0, (200, 50))))
SQUARE = image_part(picture(0, (60, 60)))


@pytest.fixture(scope="module")
def gemma3(tiny):
    return Reference(tiny("gemma3"))


@pytest.fixture(scope="module")
def gemma4(tiny):
    return Reference(tiny("gemma4"))


def both_sides(reference, case):
    theirs = reference.inputs(case)
    ours = prompt_for(reference.ours, case.message, mm_processor_kwargs=case.processor_kwargs)
    assert ours.plan.token_ids.tolist() == theirs["input_ids"][0].tolist()
    return ours, theirs


def rows_of(prompt):
    return [unit.rows for unit in prompt.plan.units]


def test_pan_and_scan_gives_transformers_crops_and_words(gemma3):
    rng, counts = random.Random(0), set()
    for _ in range(30):
        kwargs = PAN_AND_SCAN | {
            "pan_and_scan_max_num_crops": rng.randint(1, 6),
            "pan_and_scan_min_ratio_to_activate": rng.choice([1.0, 1.2, 2.0]),
        }
        size = rng.sample([rng.randint(15, 60), rng.randint(15, 200)], 2)
        ours, theirs = both_sides(gemma3, Case((picture(0, size), "What is it?"), kwargs))
        expected = np.rint((theirs["pixel_values"].permute(0, 2, 3, 1).numpy() + 1) * 127.5)
        assert np.array_equal(np.concatenate([each.rgb for each in pixels_of(ours)]), expected)
        counts.add(len(expected))
    assert counts >= {1, 2, 3, 4, 6}


@pytest.mark.parametrize(("limit", "units"), [(80, 5), (79, 4), (48, 3), (47, 1), (16, 1)])
def test_the_operators_limit_leaves_fewer_crops_and_says_so(gemma3, limit, units):
    settings = Settings(max_image_tokens=limit)
    prompt = prompt_for(gemma3.ours, STRIP, settings=settings, mm_processor_kwargs=PAN_AND_SCAN)
    assert (rows_of(prompt), list(prompt.scaled_media)) == ([16] * units, [0] * (units < 5))


@pytest.mark.parametrize("text", ["a#b", "a\n#\n\nb", "##", "#\n#", "\n#\n", "a\n\nb #"])
def test_newlines_around_an_image_merge_in_token_ids_as_in_text(gemma3, text):
    renderer = Prompts(gemma3.ours).renderer
    tokenizer, planner = renderer.tokenizer, renderer.planner
    image = "\n\n<start_of_image><image_soft_token><end_of_image>\n\n"
    prompt = RawPrompt(tuple(tokenizer.encode_raw(text.replace("#", "<start_of_image>"))))
    split = split_raw(
        prompt, planner.placeholders, tokenizer, merges_newlines=planner.merges_newlines
    )
    expected = gemma3.processor.tokenizer(text.replace("#", image)).input_ids
    assert split.tokenize(tokenizer, [image] * text.count("#")) == expected


def test_a_row_token_in_a_users_text_stays_text(gemma3):
    plain, spelled = (
        prompt_for(gemma3.ours, user(text, SQUARE)).plan for text in ("x", "<image_soft_token>")
    )
    row_token = plain.token_ids[plain.spans[0].start]
    assert np.flatnonzero(spelled.token_ids == row_token)[0] == spelled.spans[0].start


@pytest.mark.parametrize("budget", [70, 140, 280, 560, 1120])
def test_max_soft_tokens_gives_transformers_sizes(gemma4, budget):
    for size in [(150, 90), (64, 64), (33, 217), (1, 1), (3000, 2), (2, 400)]:
        case = Case((picture(0, size),), {"max_soft_tokens": budget})
        ours, theirs = both_sides(gemma4, case)
        (pixels,) = pixels_of(ours)
        columns, lines = (theirs["image_position_ids"][0].amax(0) + 1).tolist()
        assert pixels.rgb.shape == (1, 4 * lines, 4 * columns, 3)


@pytest.mark.parametrize(
    ("limits", "rows"),
    [({"settings": Settings(max_image_tokens=30)}, 25), ({"max_unit_rows": 256}, 256)],
)
def test_a_limit_scales_an_image_and_a_frame_down_and_says_so(gemma4, limits, rows):
    message = user(SQUARE, video_part([picture(0, (64, 64))]))
    prompt = prompt_for(
        gemma4.ours, message, mm_processor_kwargs={"max_soft_tokens": 560}, **limits
    )
    assert (set(rows_of(prompt)), list(prompt.scaled_media)) == ({rows}, [0, 1])


def test_frames_take_the_budget_too_until_the_video_does_not_fit(gemma4):
    message = user(video_part([picture(seed, (64, 64)) for seed in range(3)]))
    asked = {"mm_processor_kwargs": {"max_soft_tokens": 280}}
    roomy = rows_of(prompt_for(gemma4.ours, message, **asked))
    tight = rows_of(prompt_for(gemma4.ours, message, max_model_len=400, **asked))
    assert (set(roomy), set(tight), len(tight)) == ({256}, {64}, len(roomy))


def test_low_detail_is_the_fewest_tokens(gemma3, gemma4):
    part = image_part(picture(0, (200, 50)))
    part["image_url"]["detail"] = "low"
    asked = [(gemma3, PAN_AND_SCAN), (gemma4, {"max_soft_tokens": 560})]
    prompts = [prompt_for(each.ours, user(part), mm_processor_kwargs=own) for each, own in asked]
    assert [*map(rows_of, prompts)] == [[16], [64]]


def test_a_value_out_of_range_is_refused_with_those_in_range(gemma3, gemma4):
    with pytest.raises(InvalidRequest, match=r"max_soft_tokens.*70, 140, 280, 560 or 1120"):
        prompt_for(gemma4.ours, STRIP, mm_processor_kwargs={"max_soft_tokens": 100})
    with pytest.raises(InvalidRequest, match=r"pan_and_scan_max_num_crops.*32"):
        prompt_for(gemma3.ours, STRIP, mm_processor_kwargs={"pan_and_scan_max_num_crops": 33})
