"""What the model did not see as it was sent reaches every kind of client."""

from dataclasses import replace

from tectum.client.outputs import collect
from tectum.gateway.api.http.usage import media_headers
from tectum.gateway.api.openai.completions import ChatResponseBuilder
from tectum.gateway.generation.usage import Usage
from tectum.v1 import inference_pb2 as api

SOUND = Usage(9, [4, 4], unreadable_video_frames=[0, 0], scaled_media=[], animated_images=[])
DAMAGED = replace(SOUND, unreadable_video_frames=[0, 3])
ANIMATED = replace(SOUND, animated_images=[2])


def over_http(usage):
    builder = ChatResponseBuilder("1", "m", None, stream=False, logprobs=False, token_ids=False)
    return builder.full_response([], [usage])["usage"]["prompt_tokens_details"]


def in_python(usage):
    return collect(api.GenerateRequest(), [api.GenerateResponse(usage=vars(usage))])


def test_usage_has_a_count_for_each_video():
    assert over_http(DAMAGED)["unreadable_video_frames"] == [0, 3]
    assert in_python(DAMAGED).unreadable_video_frames == [0, 3]


def test_usage_names_the_images_that_were_animations():
    assert over_http(ANIMATED)["animated_images"] == in_python(ANIMATED).animated_images == [2]
    assert media_headers(ANIMATED) == {"tectum-animated-images": "2"}


def test_the_header_is_sent_only_if_a_frame_was_unreadable():
    assert media_headers(DAMAGED) == {"tectum-unreadable-video-frames": "0,3"}
    assert media_headers(SOUND) == {}
