"""Qwen3.5 with experts: its state survives a failover, and follow-ups come from the cache."""

import pytest

from tests.support.media import image_part, picture, user, video_part
from tests.support.two_pods import (
    ask_after,
    assert_same_bits_after_a_failover,
    serving_two_pods,
    shared_length,
)


@pytest.fixture(scope="module")
def gateway(tiny, tmp_path_factory):
    with serving_two_pods(
        tiny("qwen3_5_moe"), tmp_path_factory.mktemp("fault") / "fault"
    ) as gateway:
        yield gateway


def test_the_bits_are_the_same_after_a_failover(gateway):
    assert_same_bits_after_a_failover(gateway)


MEDIA = {
    "text": [],
    "image": [image_part(picture(1, (160, 96)))],
    "video": [video_part([picture(seed, (96, 64)) for seed in range(3)])],
}


@pytest.mark.parametrize("media", MEDIA)
def test_a_follow_up_prefills_nothing_from_before_the_end_of_the_last_user_turn(gateway, media):
    asked = [{"role": "system", "content": "Be brief."}, user(*MEDIA[media], "What is that?")]
    answered = {"role": "assistant", "reasoning": "It looks round.", "content": "A ball."}
    first, second = ask_after(gateway, asked, [*asked, answered, user("Which colour?")])
    end_of_turn = gateway.http.post("/tokenize", json={"prompt": "<|im_end|>"}).json()["tokens"][0]
    last_turn_ends = len(first.prompt_token_ids) - first.prompt_token_ids[::-1].index(end_of_turn)
    assert second.cached_tokens == last_turn_ends
    assert media != "text" or len(first.prompt_token_ids) < 100


@pytest.mark.parametrize("media", ["image", "video"])
def test_a_second_question_prefills_nothing_from_before_the_end_of_the_media(gateway, media):
    first, second = ask_after(gateway, *([user(*MEDIA[media], text)] for text in ("Who?", "1 + 1")))
    assert second.cached_tokens == shared_length(first, second) - 1  # That is <|vision_end|>.


def test_a_follow_up_to_a_turn_with_tool_calls_goes_on_from_the_users_question(gateway):
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    call = {"id": "1", "type": "function", "function": function}
    asked = [user("Hello, are you there?"), {"role": "assistant", "content": "Yes."}, user("Rain?")]
    looked_up = [
        {"role": "assistant", "reasoning": "I must look.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Sun."},
    ]
    followed_up = [{"role": "assistant", "content": "No."}, user("And tomorrow?")]
    _, second = ask_after(gateway, asked + looked_up, asked + looked_up + followed_up)
    question = gateway.http.post(
        "/tokenize", json={"messages": asked, "add_generation_prompt": False}
    )
    assert second.cached_tokens == question.json()["count"] - 1  # That is its last newline.
