import http.client
import json
from importlib.metadata import version

import openai
import pytest

from tests.support.media import image_part, picture, user, video_part
from tests.support.media_variants import LOSSLESS_IMAGES, LOSSLESS_VIDEOS, SCENES
from tests.support.server import eventually

HELLO = user("Hello")
GREEDY = {"model": "tiny", "max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def client(tiny_server):
    return openai.OpenAI(base_url=f"{tiny_server.url}/v1", api_key="unused", max_retries=0)


def test_the_model_is_listed(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("tiny", 2048)]


def test_a_streamed_chat_equals_the_whole_one(client):
    messages = [
        {"role": "system", "content": "Be brief."},
        user(image_part(picture(0)), "and", video_part([picture(1), picture(2)])),
        {"role": "assistant", "content": None},
        user("Well?"),
    ]
    request = GREEDY | {"messages": messages, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    (choice,), deltas = whole.choices, [chunk.choices[0] for chunk in chunks]
    assert "".join(delta.delta.content for delta in deltas) == choice.message.content != ""
    assert [
        entry for delta in deltas for entry in delta.logprobs.content
    ] == choice.logprobs.content
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * 12
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["length"]
    assert deltas[0].delta.role == choice.message.role == "assistant"
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.prompt_tokens + 12)
    assert (
        last.usage.prompt_tokens_details.cached_tokens == (whole.usage.prompt_tokens - 1) // 16 * 16
    )


def test_a_chat_has_its_prompt_token_ids_beside_the_choices_too(tiny_server, client):
    whole = tiny_server.chat(HELLO)
    first, *later = client.chat.completions.create(
        **GREEDY, messages=[HELLO], n=2, stream=True, extra_body={"return_token_ids": True}
    )
    assert first.prompt_token_ids == whole.body["prompt_token_ids"] == whole.prompt_token_ids
    assert {"prompt_token_ids" in chunk.model_extra for chunk in later} == {False}
    assert "prompt_token_ids" not in tiny_server.post(HELLO, max_tokens=1).json()


def test_completions_take_text_token_ids_and_several_prompts(client):
    request = GREEDY | {"logprobs": 1, "extra_body": {"return_token_ids": True}}
    (text,) = client.completions.create(prompt="Once upon a", **request).choices
    (ids,) = client.completions.create(prompt=text.prompt_token_ids, **request).choices
    several = client.completions.create(prompt=["Other", "Once upon a"], n=2, **request)
    streamed = client.completions.create(prompt="Once upon a", stream=True, **request)

    assert ids == text
    assert [choice.index for choice in several.choices] == [0, 1, 2, 3]
    assert [choice.text == text.text for choice in several.choices] == [False, False, True, True]
    assert several.usage.completion_tokens == 4 * 12
    assert "".join(chunk.choices[0].text for chunk in streamed) == text.text
    logprobs = text.logprobs
    assert logprobs.top_logprobs[0] == {logprobs.tokens[0]: logprobs.token_logprobs[0]}
    assert logprobs.text_offset[:2] == [0, len(logprobs.tokens[0])]


def test_a_seed_repeats_its_choices_and_no_seed_does_not(tiny_server):
    def sample(**options):
        choices = tiny_server.chat(HELLO, temperature=1, n=3, **options).choices
        return [tuple(choice["token_ids"]) for choice in choices]

    assert sample(seed=-5) == sample(seed=-5) != sample(seed=6)
    assert len({*sample(), *sample()}) == 6
    greedy = [tuple(tiny_server.chat(HELLO).token_ids)] * 3
    assert sample(top_k=1) == sample(top_p=1e-9) == sample(top_p=0) == greedy


def test_a_stop_string_ends_only_the_choice_that_meets_it(tiny_server):
    options = {"temperature": 1, "seed": 1, "n": 2, "max_tokens": 300}
    first, second = (c["message"]["content"] for c in tiny_server.chat(HELLO, **options).choices)
    stop = first[20:32]
    choices = tiny_server.chat(HELLO, stop=stop, **options).choices
    assert [choice["message"]["content"] for choice in choices] == [first[:20], second]
    assert [choice["finish_reason"] for choice in choices] == ["stop", "length"]
    tiny_server.wait_until_nothing_is_held()


def test_an_omitted_max_tokens_is_the_context_left_after_the_media(tiny_server):
    usage = tiny_server.chat(user(image_part(picture(0)), "a " * 700), max_tokens=None).body[
        "usage"
    ]
    assert usage["completion_tokens"] > 1024  # More than decode sends without an acknowledgement.
    assert usage["total_tokens"] == 2048


def test_processor_options_apply_per_request(tiny_server):
    def tiles(**kwargs):
        answer = tiny_server.chat(user(image_part(picture(0))), mm_processor_kwargs=kwargs)
        return answer.prompt_token_ids.count(49190) // 4

    assert [tiles(), tiles(do_image_splitting=False), tiles(size={"longest_edge": 64})] == [
        13,
        1,
        5,
    ]


def test_nulls_and_neutral_values_are_accepted(tiny_server):
    habits = {"stop": None, "n": None, "stream": None, "presence_penalty": 0.0, "user": "someone"}
    habits |= {"prompt_cache_options": {"ttl": "30m"}, "verbosity": "low"}
    habits |= {"reasoning_effort": "low"}
    assert tiny_server.chat(HELLO, **habits).choices == tiny_server.chat(HELLO).choices


def test_a_body_saved_with_a_byte_order_mark_is_read(tiny_server):
    body = json.dumps(GREEDY | {"messages": [HELLO]}).encode("utf-8-sig")
    assert tiny_server.http.post("/v1/chat/completions", content=body).status_code == 200


def test_the_small_routes_answer(tiny_server, client):
    post, question = tiny_server.http.post, user(image_part(picture(0)), "Hello")
    chat = post("/tokenize", json={"model": "tiny", "messages": [question]}).json()
    assert (chat["tokens"], chat["max_model_len"]) == (
        tiny_server.chat(question).prompt_token_ids,
        2048,
    )
    text = "naïve <|im_start|> " * 1000  # Longer than the context.
    plain = post("/tokenize", json={"prompt": text}).json()
    assert plain["count"] == len(plain["tokens"]) > 2048
    assert post("/detokenize", json={"tokens": plain["tokens"]}).json() == {"prompt": text}
    assert tiny_server.status_of("/health") == 200
    assert tiny_server.http.get("/version").json() == {"version": version("tectum")}
    assert client.models.retrieve("tiny").id == "tiny"


@pytest.mark.parametrize("name", LOSSLESS_IMAGES)
def test_a_lossless_image_gives_the_clean_files_logprobs_whatever_its_declared_type(
    tiny_server, name
):
    variant, clean = LOSSLESS_IMAGES[name]
    ours, theirs = (
        tiny_server.chat(user(image_part(file))) for file in (variant, clean.convert("RGB"))
    )
    assert ours.choices == theirs.choices


def test_every_lossless_video_gives_the_clean_files_logprobs(tiny_server):
    clean = tiny_server.chat(user(video_part(SCENES)))
    assert clean.body["usage"]["prompt_tokens_details"]["video_frames"] == [4]
    for name, data in LOSSLESS_VIDEOS.items():
        assert tiny_server.chat(user(video_part(data))).choices == clean.choices, name


@pytest.mark.parametrize("role", ["system", "developer", "assistant", "tool"])
def test_media_is_seen_in_any_role_beside_empty_turns(tiny_server, role):
    def answer(seed):
        turn = {"role": role, "content": [image_part(picture(seed))]}
        return tiny_server.chat(
            turn, {"role": "user", "content": []}, {"role": "user", "content": ""}
        )

    assert answer(0).logprobs != answer(1).logprobs


BROKEN = image_part(b"not a picture")
REFUSALS = [
    ({"messages": [user(image_part(picture(0)), BROKEN)]}, 400, "item 2 (image): the file is not"),
    ({"messages": [user(video_part(b"junk"))]}, 400, "item 1 (video): the file is not a video"),
    ({"messages": [user("a " * 3000)]}, 400, "length is 2048 tokens (--max-model-len)"),
    ({"messages": [user("a " * 2_000_000)]}, 400, "has at least"),
    ({"messages": [user(*[image_part(picture(0))] * 50)]}, 400, "at least 2080 tokens"),
    ({"max_tokens": 2048}, 400, "max_tokens=2048"),
    ({"model": "gpt-x"}, 404, "'gpt-x' is not served here; these are: 'tiny'"),
    ({"messages": []}, 400, "messages is []"),
    ({"messages": [{"role": "king", "content": "x"}]}, 400, "messages.0.role is 'king'"),
    ({"messages": [user({"type": "input_audio"})]}, 400, "input_audio"),
    ({"temperature": -1}, 400, "temperature is -1: Input should be greater than or equal to 0"),
    ({"temperature": float("nan")}, 400, "finite"),
    ({"max_tokens": 0}, 400, "max_tokens is 0"),
    ({"max_tokens": 10**30}, 400, "--max-model-len"),
    ({"n": 257}, 400, "--max-num-seqs"),
    ({"logprobs": True, "top_logprobs": 21}, 400, "less than or equal to 20"),
    ({"presence_penalty": 3}, 400, "presence_penalty is 3"),
    ({"logit_bias": {"49280": 1}}, 400, "49280 in logit_bias is outside the vocabulary"),
    ({"logit_bias": {"1": float("inf")}}, 400, "logit_bias.1 is inf"),
    ({"stop_token_ids": [-1]}, 400, "-1 in stop_token_ids is outside"),
    ({"min_tokens": 9, "max_tokens": 8}, 400, "min_tokens is 9, over max_tokens of 8"),
    ({"bad_words": ["x"]}, 400, "bad_words is ['x'], but only [] is supported"),
    ({"reasoning_effort": "some"}, 400, "reasoning_effort is 'some'"),
    ({"guided_regex": "a(+"}, 400, "cannot be followed"),
    ({"guided_json": {"type": "array", "uniqueItems": True}}, 400, "uniqueItems"),
    ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, 400, "nsatisfiable"),
    ({"guided_regex": "a", "guided_choice": ["a"]}, 400, "set only one of"),
    ({"tool_choice": "required"}, 400, "has no tools"),
    ({"chat_template_kwargs": {"chat_template": "x"}}, 400, "cannot set 'chat_template'"),
    ({"mm_processor_kwargs": {"crop": 2}}, 400, "mm_processor_kwargs.crop is not supported"),
    ({"use_beam_search": True, "stop": "x"}, 400, "stop cannot be used"),
    ({"cache_salt": "\ud800"}, 400, "not valid JSON"),
    ({"cache_salt": "x" * 2**24}, 400, "limit of 16777216 (--max-request-bytes)"),
]


@pytest.mark.parametrize(("change", "status", "cause"), REFUSALS, ids=[r[2] for r in REFUSALS])
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_a_status_and_its_cause(tiny_server, change, status, cause, stream):
    body = json.dumps({"messages": [HELLO], "stream": stream} | change)
    response = tiny_server.http.post("/v1/chat/completions", content=body)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]
    assert len(tiny_server.chat(HELLO).token_ids) == 8


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/completions", '{"prompt": [49280]}', 400, "49280 in the prompt is outside"),
        ("/v1/completions", '{"prompt": ""}', 400, "no tokens"),
        ("/v1/completions", "[" * 10000, 400, "deeper than the limit of 200"),
        ("/v1/completions", "7", 400, "the body is 7"),
        ("/v1/files", "{}", 404, "'/v1/files'; the routes are: POST /v1/chat/completions, POST"),
    ],
    ids=["vocabulary", "empty", "deep", "number", "route"],
)
def test_other_bad_bodies_get_openais_error_shape(tiny_server, path, body, status, cause):
    response = tiny_server.http.post(path, content=body)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_disconnecting_frees_everything(tiny_server, stream):
    body = {"messages": [user(image_part(picture(5)))], "n": 32, "ignore_eos": True}
    with tiny_server.counting() as rise:
        connection = http.client.HTTPConnection("127.0.0.1", tiny_server.port)
        connection.request("POST", "/v1/chat/completions", json.dumps(body | {"stream": stream}))
        eventually(lambda: tiny_server.metrics()["tectum_kv_blocks_in_use"] > 32)
        connection.close()
        tiny_server.wait_until_nothing_is_held()
    assert rise["tectum_requests_ended_total:CANCELLED"] == 1
    assert rise["tectum_step_tokens_sum"] < 32 * 1900
