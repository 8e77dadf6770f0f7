"""`start` and `end` choose a part of a video, on the grid of the whole."""

import math
import re

import numpy as np
import pytest
from PIL import Image

from tectum import Client, SamplingParams, Video
from tectum.gateway.media.video.decoder import ForwardDecoder
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.runtime.errors import InvalidRequest, StartupError
from tectum.runtime.settings import Settings
from tests.support.media import clip, data_url, encode, image_part, picture, user, video_part
from tests.support.prompts import Prompts, pixels_of, prompt_for
from tests.support.video_files import panning, recording, text_of

# Forty seconds at 2 frames a second. Each frame's red level is its number.
FRAMES = [Image.new("RGB", (64, 64), (number, 0, 0)) for number in range(80)]
VIDEO = video_part(clip(FRAMES, rate=2, frames_per_scene=1))


@pytest.fixture(scope="module")
def smolvlm(tiny_vlm):
    return RegisteredModel(Checkpoint(tiny_vlm))


@pytest.fixture(scope="module")
def qwen(tiny):
    return RegisteredModel(Checkpoint(tiny("qwen3_vl")))


def part_of(model, start=None, end=None, video=VIDEO, **fields):
    return prompt_for(model, user(video | {"start": start, "end": end}), **fields)


def shown(prompt):
    """The numbers of the frames in each unit."""
    return [pixels.rgb[:, 0, 0, 0].tolist() for pixels in pixels_of(prompt)]


def keys(prompt):
    return [unit.key for unit in prompt.plan.units]


@pytest.mark.parametrize(
    ("start", "end", "frames"),
    [
        (10, 13, [20, 22, 24]),
        (9.3, 12.1, [20, 22, 24]),
        (None, 2, [0, 2]),
        (38, None, [76, 78]),
        (38, 1e300, [76, 78]),
        (10.6, 10.9, [21]),  # No time of the grid lies in it.
        (39.99, None, [79]),
        (0, 1e-9, [0]),
    ],
)
def test_a_range_has_the_frames_of_the_videos_own_grid(smolvlm, start, end, frames):
    prompt = part_of(smolvlm, start, end)
    assert shown(prompt) == [[frame] for frame in frames]
    assert prompt.video_frames == [len(frames)]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_a_range_of_everything_is_the_video_itself(tiny, name):
    model = RegisteredModel(Checkpoint(tiny(name)))
    whole, ranged = part_of(model).plan, part_of(model, 0, 99).plan
    assert ranged.units == whole.units
    assert np.array_equal(ranged.token_ids, whole.token_ids)
    assert np.array_equal(ranged.positions, whole.positions)


def test_pairs_lie_on_the_grid_and_a_lone_frame_at_an_edge_is_doubled(qwen):
    prompt = part_of(qwen, 10.5, 13.5)
    assert shown(prompt) == [[21, 21], [22, 23], [24, 25], [26, 26]]
    assert prompt.video_frames == [6]
    assert keys(prompt)[1:3] == keys(part_of(qwen, 11, 14))[:2]


def test_overlapping_ranges_of_a_lossy_recording_share_their_units(smolvlm):
    video = video_part(recording("mp4", "libx264", panning(120), g="25", bf="2"))
    first, second = part_of(smolvlm, 1.5, 8, video), part_of(smolvlm, 3.7, 11, video)
    assert len(set(keys(first))) == 6
    assert keys(first)[2:] == keys(second)[:4]


def test_ranges_that_the_cap_thins_share_their_units(qwen):
    capped = {"media_io_kwargs": {"video": {"num_frames": 8}}}
    first, second = part_of(qwen, 2.5, 14.5, **capped), part_of(qwen, 7, 19, **capped)
    assert shown(first) == [[6, 9], [12, 15], [18, 21], [24, 27]]
    assert shown(second) == [[15, 15], [18, 21], [24, 27], [30, 33], [36, 36]]


def test_a_range_that_the_context_thins_stays_on_a_grid(smolvlm):
    length = len(part_of(smolvlm, 1, 12).plan.token_ids)
    prompt = part_of(smolvlm, 7, 37, max_model_len=length + 1, max_tokens=1)
    assert shown(prompt) == [[frame] for frame in range(18, 74, 6)]


def test_the_model_is_told_the_videos_own_times(smolvlm, qwen, tiny):
    text = text_of(smolvlm, part_of(smolvlm, 30, 32))
    assert "two frames from a 0:00:40 [H:MM:SS] video" in text
    assert re.findall(r"Frame from (\d+:\d+)", text) == ["00:30", "00:31"]
    text = text_of(qwen, part_of(qwen, 30.5, 32))
    assert re.findall(r"<([\d.]+) seconds>", text) == ["30.5", "31.2"]
    gemma = RegisteredModel(Checkpoint(tiny("gemma4")))
    assert re.findall(r"\d\d:\d\d", text_of(gemma, part_of(gemma, 30, 32))) == ["00:30", "00:31"]


def test_positions_count_from_the_first_frame_of_the_range(tiny):
    model = RegisteredModel(Checkpoint(tiny("qwen2_5_vl")))
    late, early = part_of(model, 30, 34), part_of(model, 0, 4)
    assert np.array_equal(late.plan.positions, early.plan.positions)


def test_only_the_range_is_decoded_from_the_keyframe_before_it(smolvlm, monkeypatch):
    video = video_part(recording("mp4", "libx264", panning(300), g="20", bf="0"))
    decoded = []
    add = ForwardDecoder._add

    def note(decoder, frame):
        decoded.append(round(frame.pts * frame.time_base * 10))
        add(decoder, frame)

    monkeypatch.setattr(ForwardDecoder, "_add", note)
    assert part_of(smolvlm, 15, 18, video).video_frames == [3]
    # The first frame gives the video's size, and frame 171 shows that 170 is on screen at 17 s.
    assert decoded == [0, *range(140, 152), *range(160, 172)]


def test_a_cached_range_is_not_taken_for_another(smolvlm):
    message = user(VIDEO | {"start": 2, "end": 4}, VIDEO | {"start": 6, "end": 8})
    assert shown(prompt_for(smolvlm, message)) == [[4], [6], [12], [14]]


def test_dropped_pixels_of_a_range_are_decoded_again(qwen):
    forgetful = Settings(pixel_cache_bytes=0, pixel_spill_bytes=0)
    assert shown(part_of(qwen, 10.5, 13, settings=forgetful)) == [[21, 21], [22, 23], [24, 25]]


def test_a_list_of_frames_has_ranges_too(smolvlm):
    files = (data_url(encode(frame)).partition(",")[2] for frame in FRAMES[:8])
    video = {"type": "video_url", "video_url": "data:video/jpeg;base64," + ",".join(files)}
    assert shown(part_of(smolvlm, 2, 4, video)) == [[2], [3]]


def test_a_parts_ends_win_over_the_requests_and_those_over_the_flags(smolvlm):
    flags = Settings(media_io_kwargs={"video": {"start": 1, "end": 4}})
    assert shown(part_of(smolvlm, settings=flags)) == [[2], [4], [6]]
    asked = {"settings": flags, "media_io_kwargs": {"video": {"start": 3}}}
    assert shown(part_of(smolvlm, **asked)) == [[6]]
    assert shown(part_of(smolvlm, 0, 2, **asked)) == [[0], [2]]
    assert prompt_for(smolvlm, user(image_part(picture(0))), **asked).plan.units


def test_the_limit_on_length_is_on_the_part_that_is_used(smolvlm):
    limited = Settings(max_video_seconds=5)
    assert part_of(smolvlm, 35.1, 99, settings=limited).video_frames == [4]
    with pytest.raises(InvalidRequest, match=r"from 10 s to 16 s lasts 6 s, over the limit of 5 "):
        part_of(smolvlm, 10, 16, settings=limited)
    with pytest.raises(InvalidRequest, match=r"it lasts 40 s.*--max-video-seconds.*`start`"):
        part_of(smolvlm, settings=limited)


@pytest.mark.parametrize(
    ("start", "end", "cause"),
    [
        (3, 3, "start is 3.0 and end is 3.0, but end must be after start"),
        (5, 2, "start is 5.0 and end is 2.0"),
        (None, 0, "start is 0.0 and end is 0.0"),
        (40, None, "start is 40.0, but the video ends at 40 s"),
        (1e300, None, "start is 1e+300, but the video ends at 40 s"),
    ],
)
def test_a_range_with_nothing_in_it_is_refused_with_its_values(smolvlm, start, end, cause):
    with pytest.raises(InvalidRequest, match=re.escape(f"media item 1 (video): {cause}")):
        part_of(smolvlm, start, end)


@pytest.mark.parametrize(
    "part",
    [
        image_part(picture(0)),
        {"type": "file", "file": {"file_data": data_url(b"%PDF-1.4", "application/pdf")}},
    ],
)
def test_only_a_video_has_a_range(smolvlm, part):
    with pytest.raises(InvalidRequest, match=r"start is 0\.0, but an image or a document has no"):
        part_of(smolvlm, 0, video=part)


def test_an_attached_file_has_a_range_if_it_is_a_video(smolvlm):
    def attached(url):
        return {"type": "file", "file": {"file_data": url}}

    assert shown(part_of(smolvlm, 2, 4, attached(VIDEO["video_url"]["url"]))) == [[4], [6]]
    with pytest.raises(ValueError, match=r"end is 4\.0, but a text file has no start or end"):
        part_of(smolvlm, None, 4, attached(data_url(b"Hello", "text/plain")))


def test_every_api_gives_the_same_range(tiny_server):
    url, ends = VIDEO["video_url"]["url"], {"start": 10, "end": 13}
    chat = tiny_server.chat(user(VIDEO | ends), max_tokens=1).body["usage"]
    assert chat["prompt_tokens_details"]["video_frames"] == [3]

    with Client(tiny_server.address) as client:
        messages = [{"role": "user", "content": [Video(url, **ends)]}]
        answer = client.chat(messages, SamplingParams(max_tokens=1))
    assert answer.video_frames == [3]

    content = [{"type": "input_video", "video_url": url, **ends}]
    body = {"input": [{"role": "user", "content": content}], "max_output_tokens": 1}
    response = tiny_server.http.post("/v1/responses", json=body).json()
    assert response["usage"]["input_tokens"] == chat["prompt_tokens"]

    def count(block):
        body = {"messages": [{"role": "user", "content": [block | ends]}]}
        return tiny_server.http.post("/v1/messages/count_tokens", json=body).json()

    video = {"type": "video", "source": {"type": "url", "url": url}}
    assert count(video) == {"input_tokens": chat["prompt_tokens"]}
    text = {"type": "document", "source": {"type": "text", "data": "Hello"}}
    assert "start is 10.0, but a document has no" in count(text)["error"]["message"]


@pytest.mark.parametrize("ends", [{"start": 2, "end": 1}, {"start": -1}, {"end": math.inf}])
def test_a_flag_with_a_bad_range_stops_the_start(smolvlm, ends):
    with pytest.raises(StartupError, match="--media-io-kwargs"):
        Prompts(smolvlm, Settings(media_io_kwargs={"video": ends}))
