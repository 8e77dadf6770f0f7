"""A field inside a message, a part or a tool is honoured, harmless, or refused by its path.

Most cases reach the validated request both ways: as an HTTP body, and from the Python client.
"""

import copy
import json
import math

import numpy as np
import pytest
from openai.types.chat import ParsedChatCompletionMessage

from tectum.client.requests import chat_request
from tectum.gateway.api.grpc.requests import generation_request
from tectum.gateway.api.openai.requests import ChatBody, DetokenizeBody
from tectum.gateway.request import Message, TimeRange, Tool, ToolCall, validating
from tectum.runtime.errors import InvalidRequest
from tectum.v1 import inference_pb2 as api

URL = "data:,"
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def tool(name):
    return {"type": "function", "function": {"name": name}}


def allowing(mode, *names):
    allowed = {"mode": mode, "tools": [tool(name) for name in names]}
    return {"type": "allowed_tools", "allowed_tools": allowed}


BODY = {
    "messages": [
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "What?"},
                {"type": "image_url", "image_url": {"url": URL}},
                {"type": "video_url", "video_url": {"url": URL}},
            ],
        },
        {
            "role": "assistant",
            "content": [{"type": "refusal", "refusal": "No."}],
            "tool_calls": [CALL],
        },
    ],
    "tools": [tool("look"), tool("wait")],
    "tool_choice": allowing("auto", "look"),
}
TEXT, IMAGE, VIDEO = (f"messages.0.content.{index}" for index in range(3))


def request_over_http(body):
    with validating():
        (request,) = ChatBody.model_validate_json(json.dumps(body)).generation_requests()
    return request


def over_http(body):
    return request_over_http(body).prompt


def from_python(body):
    options = dict(body)
    return generation_request(chat_request(options.pop("messages"), None, options)).prompt


both_ways = pytest.mark.parametrize("read", [over_http, from_python])


def object_paths(value, path=""):
    if isinstance(value, dict) and path:
        yield path
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from object_paths(inner, f"{path}.{key}".removeprefix("."))


def changed(body, path, **fields):
    body = inner = copy.deepcopy(body)
    for step in path.split("."):
        inner = inner[int(step) if step.isdecimal() else step]
    inner.update(fields)
    return body


def refusal(read, body):
    with pytest.raises(InvalidRequest) as raised:
        read(body)
    return str(raised.value)


@both_ways
def test_every_object_refuses_an_unknown_field_by_its_path(read):
    for path in object_paths(BODY):
        for value in ("x", 0, False, ["x"]):
            body = changed(BODY, path, contents=value)
            assert refusal(read, body) == f"{path}.contents is not supported"


@both_ways
def test_every_object_takes_harmless_and_empty_fields(read):
    harmless = {"cache_control": {"type": "ephemeral"}, "uuid": "u", "index": 0, "prefix": False}
    empty = {"audio": None, "images": [], "caption": "", "function_call": {}}
    for path in object_paths(BODY):
        assert read(changed(BODY, path, **harmless, **empty)) == read(BODY), path


@both_ways
@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (TEXT, "image_url", {"url": URL}),
        (IMAGE, "text", "A caption."),
        (IMAGE, "resized_height", 28),
        (VIDEO, "nframes", 4),
        ("messages.0", "images", ["aGk="]),
        ("messages.1", "function_call", CALL["function"]),
        ("messages.1", "prefix", True),
        ("tools.0", "parameters", {"type": "object"}),
    ],
)
def test_a_field_that_holds_content_or_changes_the_answer_is_refused(read, path, name, value):
    assert refusal(read, changed(BODY, path, **{name: value})) == f"{path}.{name} is not supported"


@both_ways
@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (TEXT, {"type": "input_audio", "input_audio": {"data": "aGk="}}, "its type is input_audio"),
        (TEXT, {"type": "audio_url", "audio_url": {"url": URL}}, "its type is audio_url"),
        (TEXT, {"type": "audio"}, "its type is audio"),
        (IMAGE, {"audio_url": URL}, "it has audio_url"),
        ("messages.1", {"audio": {"id": "a"}}, "it has audio"),
    ],
)
def test_audio_is_refused_as_such(read, path, fields, cause):
    body = changed(BODY, path, **fields)
    assert refusal(read, body) == f"{path}: {cause}, but audio is not served"


@both_ways
@pytest.mark.parametrize("inside_url", [False, True])
def test_a_part_sets_its_own_size_rate_and_detail(read, inside_url):
    kwargs = {"min_pixels": 1024, "max_pixels": 4096, "fps": 0.5}
    for index, path in enumerate([f"{IMAGE}.image_url", f"{VIDEO}.video_url"]):
        where = path if inside_url else path.rpartition(".")[0]
        media = read(changed(BODY, where, detail="low", **kwargs)).media
        own, other = media[index], media[1 - index]
        assert (own.processor_kwargs, own.low_detail) == (kwargs, True)
        assert (other.processor_kwargs, other.low_detail) == ({}, False)


@both_ways
def test_a_parts_option_that_is_wrong_or_given_two_values_is_refused(read):
    twice = changed(changed(BODY, VIDEO, fps=1), f"{VIDEO}.video_url", fps=2)
    assert "but video_url.fps is 2" in refusal(read, twice)
    assert "max_pixels is 0" in refusal(read, changed(BODY, IMAGE, max_pixels=0))
    assert "max_pixels" in refusal(read, changed(BODY, IMAGE, max_pixels="many"))
    assert "detail is 'some'" in refusal(read, changed(BODY, IMAGE, detail="some"))


@both_ways
@pytest.mark.parametrize("path", [VIDEO, f"{VIDEO}.video_url"])
@pytest.mark.parametrize("ends", [{"start": 0, "end": 2.5}, {"video_start": 0, "video_end": 2.5}])
def test_a_video_sets_its_own_start_and_end(read, path, ends):
    _, video = read(changed(BODY, path, **ends)).media
    assert (video.time_range, video.processor_kwargs) == (TimeRange(start=0, end=2.5), {})


@both_ways
def test_a_start_or_an_end_that_is_no_time_or_is_given_two_values_is_refused(read):
    assert "start is -1" in refusal(read, changed(BODY, VIDEO, start=-1))
    assert "end is inf" in refusal(read, changed(BODY, VIDEO, end=math.inf))
    assert "start is nan" in refusal(read, changed(BODY, VIDEO, video_start=math.nan))
    assert "but video_end is 2" in refusal(read, changed(BODY, VIDEO, end=1, video_end=2))


def test_the_fps_beside_a_list_of_frames_is_their_rate():
    part = {"type": "video", "video": np.zeros((2, 4, 4, 3), np.uint8), "fps": 5, "max_pixels": 9}
    (video,) = from_python({"messages": [{"role": "user", "content": [part]}]}).media
    assert (video.source.fps, video.processor_kwargs) == (5, {"max_pixels": 9})


def test_an_option_on_a_single_frame_is_refused():
    video = {"frames": {"images": [{"url": URL, "max_pixels": 9}]}}
    request = api.GenerateRequest(messages=[{"role": "user", "parts": [{"video": video}]}])
    assert "max_pixels cannot be set on a frame" in refusal(generation_request, request)


@both_ways
def test_an_answer_can_be_sent_back_as_openais_client_dumps_it(read):
    function = CALL["function"] | {"parsed_arguments": {"a": 1}}
    answer = ParsedChatCompletionMessage[dict](
        role="assistant",
        refusal="No.",
        parsed={"a": 1},
        tool_calls=[CALL | {"function": function}],
        reasoning="Hm.",
        reasoning_content="Hm.",
    )
    assert read({"messages": [answer.model_dump()]}).messages == (
        Message("assistant", ("No.",), (ToolCall("1", "look", "{}"),), reasoning="Hm."),
    )


@both_ways
def test_reasoning_has_two_names_but_one_value(read):
    for name in ("reasoning", "reasoning_content"):
        assert read(changed(BODY, "messages.1", **{name: "Hm."})).messages[1].reasoning == "Hm."
    both = changed(BODY, "messages.1", reasoning="Hm.", reasoning_content="Ah.")
    assert "messages.1: reasoning and reasoning_content differ" in refusal(read, both)


@both_ways
def test_a_tool_may_have_its_type_inside_and_its_strictness_outside(read):
    body = changed(changed(BODY, "tools.0.function", type="function"), "tools.0", strict=True)
    assert read(body).tool_use.tools[0] == Tool(name="look", strict=True)


@both_ways
def test_allowed_tools_narrow_what_may_be_called_but_not_what_is_offered(read):
    def names(choice):
        use = read(BODY | {"tool_choice": choice}).tool_use
        assert len(use.tools) == 2
        return use.choice == "required", [tool.name for tool in use.callable_tools]

    assert names(allowing("auto", "wait")) == (False, ["wait"])
    assert names(allowing("required", "wait", "look")) == (True, ["look", "wait"])
    assert names(allowing("auto")) == (False, [])
    assert "'jump', which is not in tools" in refusal(names, allowing("auto", "jump"))
    assert "asks for a call" in refusal(names, allowing("required"))


def test_allowed_tools_may_be_written_as_for_the_responses_api():
    flat = {"type": "allowed_tools", "tools": [{"type": "function", "name": "look"}]}
    assert over_http(BODY | {"tool_choice": flat}) == over_http(BODY)


def test_reasoning_effort_reaches_the_template_unless_its_own_variables_are_set():
    def variables(**fields):
        return over_http(BODY | fields).chat_template_kwargs

    assert variables() == {}
    assert variables(reasoning_effort="low") == {"reasoning_effort": "low", "enable_thinking": True}
    assert variables(reasoning_effort="none")["enable_thinking"] is False
    explicit = {"reasoning_effort": "high", "enable_thinking": False}
    assert variables(reasoning_effort="low", chat_template_kwargs=explicit) == explicit


def test_a_response_format_is_lenient_only_when_it_says_so():
    def structure(beside=None, **named):
        given = {"type": "json_schema", "json_schema": {"name": "n", "description": "d", **named}}
        body = BODY | {"response_format": given | (beside or {})}
        return request_over_http(body).options.structured_outputs

    assert (structure(schema={}).json_schema, structure(schema={}).strict) == ({}, True)
    assert not structure(schema={}, strict=False).strict
    assert not structure({"strict": False}, schema={}).strict


@pytest.mark.parametrize(
    ("response_format", "cause"),
    [
        ({"type": "json_schema"}, ".json_schema.schema is required"),
        ({"type": "json_schema", "json_schema": {"name": "n"}}, ".json_schema.schema is required"),
        ({"type": "json_schema", "json_schema": {"enum": [1]}}, ".json_schema.enum is not supp"),
        ({"type": "json_object", "schema": {"enum": [1]}}, ".schema is not supported"),
        ({"type": "json_object", "json_schema": {"schema": {"enum": [1]}}}, ".json_schema needs"),
    ],
)
def test_a_missing_or_misplaced_schema_does_not_pass_as_any_json(response_format, cause):
    body = BODY | {"response_format": response_format}
    assert refusal(over_http, body).startswith(f"response_format{cause}")


def test_stream_options_and_detokenizing_follow_the_same_rule():
    assert over_http(BODY | {"stream_options": {"include_obfuscation": False}}) == over_http(BODY)
    misspelt = BODY | {"stream_options": {"includeUsage": True}}
    assert refusal(over_http, misspelt) == "stream_options.includeUsage is not supported"
    with pytest.raises(InvalidRequest, match="skip_special_tokens is not supported"), validating():
        DetokenizeBody(tokens=[1], skip_special_tokens=True)
