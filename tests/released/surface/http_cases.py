"""The HTTP requests that a release is recorded with. Add a case for each new route and field.

A case's `fields` are the ones that it tests, and `body` holds what they need to make a difference.
Where the answer's ending matters, a bias or a pattern decides it, and not the random weights.
"""

from tests.released.surface.http_api import IMAGE, LARGE_IMAGE, VIDEO
from tests.support.media import user

_CHAT, _COMPLETIONS = "POST /v1/chat/completions", "POST /v1/completions"
_HELLO = {"messages": [user("Hello")]}
_PROMPT = {"prompt": "Once upon a"}
_GREEDY = {"max_tokens": 3, "temperature": 0}
_SAMPLED = {"temperature": 1, "seed": 1}
_ONE_TOKEN = {"logit_bias": {"100": 100}}
_END_TOKEN = {"logit_bias": {"49279": 100}}
_SPECIAL_TOKEN = {"logit_bias": {"49189": 100}}
_FOUR_IDS = ("100", "101", "102", "103")
_FOUR_TOKENS = _SAMPLED | {"logit_bias": dict.fromkeys(_FOUR_IDS, 100), "max_tokens": 16, "n": 4}
_LETTERS = {"guided_regex": "abcdef", "max_tokens": 9}
_STREAM = {"stream": True}
_LONG_ENOUGH = {"max_tokens": 9}
_SCHEMA = {"const": "a"}

# Pairs of what to send, and what to test.
_OF_BOTH_ROUTES = [
    ({}, {"model": "tiny"}),
    ({}, {"max_tokens": 2}),
    (_END_TOKEN, {"min_tokens": 2}),
    (_END_TOKEN, {"ignore_eos": True}),
    ({}, {"n": 2}),
    ({"seed": 1}, {"temperature": 1.5}),
    ({"temperature": 1}, {"seed": -1}),
    (_SAMPLED, {"top_p": 0.001}),
    (_SAMPLED, {"top_k": 1}),
    (_SAMPLED, {"min_p": 1}),
    ({}, {"top_k": -1}),
    (_FOUR_TOKENS, {"presence_penalty": -2}),
    (_FOUR_TOKENS, {"frequency_penalty": 2}),
    (_FOUR_TOKENS, {"repetition_penalty": 100}),
    ({}, _ONE_TOKEN),
    (_LETTERS, {"stop": "cd"}),
    (_LETTERS, {"stop": ["x", "cd"]}),
    (_LETTERS | {"stop": "cd"}, {"include_stop_str_in_output": True}),
    (_ONE_TOKEN, {"stop_token_ids": [100]}),
    (_SPECIAL_TOKEN, {"skip_special_tokens": False}),
    ({"n": 2}, {"use_beam_search": True}),
    ({"n": 2, "use_beam_search": True}, {"length_penalty": 2}),
    ({}, {"priority": -1, "cache_salt": "salt"}),
    ({}, {"return_token_ids": True}),
    ({}, {"response_format": {"type": "text"}}),
    ({"max_tokens": 1}, {"response_format": {"type": "json_object"}}),
    (
        _LONG_ENOUGH,
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "letter", "strict": True, "schema": _SCHEMA},
            }
        },
    ),
    (_LONG_ENOUGH, {"structured_outputs": {"json": _SCHEMA}}),
    (_LONG_ENOUGH, {"structured_outputs": {"json": '{"const": "a"}'}}),
    ({"max_tokens": 1}, {"structured_outputs": {"json_object": True}}),
    (_LONG_ENOUGH, {"structured_outputs": {"regex": "ab"}}),
    (_LONG_ENOUGH, {"structured_outputs": {"choice": ["a", "b"]}}),
    (_LONG_ENOUGH, {"guided_json": _SCHEMA}),
    (_LONG_ENOUGH, {"guided_regex": "ab"}),
    (_LONG_ENOUGH, {"guided_choice": ["a", "b"]}),
    ({"return_token_ids": True}, _STREAM),
    (_STREAM | _LETTERS, {"stop": "cd"}),
    (_STREAM, {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}),
    # The rest are accepted, and change nothing.
    ({"n": 2, "best_of": 2}, {}),
    ({"best_of": 1, "suffix": "", "modalities": ["text"], "bad_words": []}, {}),
    ({"spaces_between_special_tokens": True, "prompt_logprobs": None, "stop": None}, {}),
    ({"user": "u", "metadata": {"a": "b"}, "store": False, "service_tier": "auto"}, {}),
    ({"prediction": {"type": "content", "content": "a"}, "request_id": "r"}, {}),
    ({"safety_identifier": "s", "prompt_cache_key": "k", "prompt_cache_retention": "24h"}, {}),
    ({"mm_processor_kwargs": {}, "media_io_kwargs": {}}, {}),
]


def _asking(kind, url):
    return {"messages": [user({"type": kind, kind: url}, "What is it?")]}


_TOOL = {
    "type": "function",
    "function": {
        "name": "look",
        "description": "Looks.",
        "parameters": {"type": "object", "properties": {}, "additionalProperties": False},
        "strict": True,
    },
}
_CALLING = {"tools": [_TOOL], "max_tokens": 90, "logit_bias": {"49279": -100, "2": -100}}
_NAMED = {"tool_choice": {"type": "function", "function": {"name": "look"}}}
_CALL = {"id": "call_1", "type": "function", "function": {"name": "look", "arguments": '{"a": 1}'}}
_REPLYING = {"messages": [user("Hello"), {"role": "assistant", "content": "Hi"}]}
_CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "developer", "content": ["Be kind."]},
    {"role": "user", "content": [{"type": "text", "text": "Hello"}], "name": "Ann"},
    {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "content": "Nothing.", "tool_call_id": "call_1"},
]
_WITH_IMAGE = _asking("image_url", {"url": IMAGE})
_WITH_VIDEO = _asking("video_url", {"url": VIDEO})

# These change the prompt, so /tokenize takes them too.
_OF_CONVERSATIONS = [
    ({}, {"messages": _CONVERSATION}),
    ({}, _WITH_IMAGE),
    ({}, _WITH_VIDEO),
    (_asking("image_url", IMAGE), {}),
    (_asking("video_url", VIDEO), {}),
    (_WITH_IMAGE, {"mm_processor_kwargs": {"do_image_splitting": False}}),
    (_WITH_IMAGE, {"mm_processor_kwargs": {"size": {"longest_edge": 64}}}),
    (_WITH_VIDEO, {"media_io_kwargs": {"video": {"num_frames": 2}}}),
    (_WITH_VIDEO, {"media_io_kwargs": {"video": {"fps": 2}}}),
    ({}, {"tools": [_TOOL]}),
    ({}, {"chat_template_kwargs": {"greeting": "Good day."}}),
    ({}, {"add_generation_prompt": False}),
    (_REPLYING, {"continue_final_message": True}),
]
_OF_CHAT = [
    ({}, {"max_completion_tokens": 2}),
    ({}, {"logprobs": True, "top_logprobs": 2}),
    (_STREAM | {"logprobs": True}, {"top_logprobs": 2}),
    (_STREAM | _WITH_VIDEO, {"stream_options": {"include_usage": True}}),
    ({"logprobs": True}, _asking("image_url", {"url": LARGE_IMAGE, "detail": "low"})),
    *(
        (_asking("image_url", {"url": IMAGE, "detail": detail}), {})
        for detail in ("auto", "high", "original")
    ),
    ({"tools": [_TOOL], "tool_choice": "auto"}, {}),
    ({"tools": [_TOOL], "tool_choice": "none"}, {}),
    (_CALLING, _NAMED),
    (_CALLING | _STREAM, _NAMED),
    (_CALLING | {"parallel_tool_calls": False}, {"tool_choice": "required"}),
    (_CALLING | {"tool_choice": "required"}, {"parallel_tool_calls": False}),
    ({"echo": False, "add_special_tokens": False}, {}),
]
_OF_COMPLETIONS = [
    ({"prompt": [100, 101]}, {}),
    ({"prompt": ["One", "Two"]}, {}),
    ({"prompt": [[100], [101]]}, {}),
    ({}, {"logprobs": 2}),
    (_STREAM, {"logprobs": 2}),
    ({"logprobs": 1}, {"echo": True}),
    ({"echo": True, "logprobs": 1, "max_tokens": 0}, {}),
    ({}, {"add_special_tokens": False}),
]


def _cases(route, base, pairs):
    return [{"route": route, "body": base | body, "fields": fields} for body, fields in pairs]


CASES = [
    *_cases(_CHAT, _HELLO | _GREEDY, [*_OF_BOTH_ROUTES, *_OF_CONVERSATIONS, *_OF_CHAT]),
    *_cases(_COMPLETIONS, _PROMPT | _GREEDY, [*_OF_BOTH_ROUTES, *_OF_COMPLETIONS]),
    *_cases("POST /tokenize", _HELLO, _OF_CONVERSATIONS),
    *_cases(
        "POST /tokenize",
        _PROMPT,
        [({"model": "tiny"}, {"return_token_strs": True, "add_special_tokens": False})],
    ),
    {"route": "POST /detokenize", "body": {"model": "tiny", "tokens": [100, 101]}},
    *({"route": f"GET {path}"} for path in ("/v1/models", "/v1/models/tiny", "/version")),
    # Errors.
    {"route": _CHAT, "body": _HELLO | {"no_such_field": 1}},
    {"route": _CHAT, "body": _HELLO | _STREAM | {"temperature": -1}},
    {"route": _CHAT, "body": _HELLO | {"model": "other"}},
    {"route": _CHAT, "body": _HELLO, "headers": {"authorization": "Bearer wrong"}},
    {"route": "POST /tokenize", "body": _PROMPT | {"model": "other"}},
    {"route": "POST /detokenize", "body": {"model": "other", "tokens": [100]}},
    {"route": "GET /v1/models/other"},
    {"route": "GET /no/such/route"},
]
