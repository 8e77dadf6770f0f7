"""/v1/responses: its items and events, as OpenAI's own types describe them."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support import scripted
from tests.support.texts import NOW, xml

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
THINKING = "<think>\nHm… 你好.\n</think>\n\n"
TOOLS = [
    {"type": "function", "name": "time"},
    {"type": "function", "name": "weather", "parameters": {"properties": {"city": {}}}},
]
FORECAST = xml("weather", {"city": "Tromsø"})


def events_of(response):
    events = []
    for block in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def seen(output):
    return [
        (item["type"], item["status"], item.get("arguments") or item["content"][0]["text"])
        for item in output
    ]


def ask(model, output, **fields):
    """The whole response, once it is known that a stream of valid events adds up to the same."""
    body = {"input": "Is it wet?", "seed": model.seed_for(model.bytes_of(output)), **fields}
    whole = model.gateway.http.post("/v1/responses", json=body)
    assert whole.status_code == 200, whole.text
    Response.model_validate(whole.json(), strict=True)
    events = events_of(model.gateway.http.post("/v1/responses", json=body | {"stream": True}))
    assert [EVENT.validate_python(e).sequence_number for e in events] == [*range(len(events))]
    assert [e["type"] for e in events[:2]] == ["response.created", "response.in_progress"]
    final = events[-1]["response"]
    assert events[-1]["type"] == f"response.{whole.json()['status']}"
    assert seen(final["output"]) == seen(whole.json()["output"])
    for index, item in enumerate(final["output"]):
        added, *middle, done = (e for e in events if e.get("output_index") == index)
        assert (added["type"], done["item"]) == ("response.output_item.added", item)
        assert {event["item_id"] for event in middle} == {item["id"]}
        assert "".join(event.get("delta", "") for event in middle) == seen([item])[0][2]
    return whole.json()


def test_reasoning_text_and_calls_are_items_in_their_order(model):
    response = ask(model, f"{THINKING}Let me look…\n\n{FORECAST}\n{xml(*NOW)}", tools=TOOLS)
    assert seen(response["output"]) == [
        ("reasoning", "completed", "Hm… 你好."),
        ("message", "completed", "Let me look…"),
        ("function_call", "completed", '{"city": "Tromsø"}'),
        ("function_call", "completed", "{}"),
    ]
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] > 0
    assert (response["status"], response["store"]) == ("completed", False)


@pytest.mark.parametrize(
    ("output", "tokens", "last"),
    [
        ("Yes, it is.", 3, ("message", "incomplete", "Yes")),
        (THINKING, 10, ("reasoning", "incomplete", "Hm")),
        (FORECAST, 52, ("function_call", "incomplete", '{"city": "Trom')),
    ],
)
def test_what_max_output_tokens_cuts_is_incomplete(model, output, tokens, last):
    response = ask(model, output, max_output_tokens=tokens, tools=TOOLS)
    assert seen(response["output"]) == [last]
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


@pytest.mark.parametrize("output", ["", THINKING])
def test_a_turn_that_says_nothing_ends_with_an_empty_message(model, output):
    assert seen(ask(model, output)["output"])[-1] == ("message", "completed", "")


def test_a_forced_call_and_the_settings_are_repeated(model):
    choice = {"type": "function", "name": "time"}
    fields = {"tool_choice": choice, "metadata": {"a": "b"}, "temperature": 0, "instructions": "Hi"}
    response = ask(model, xml(*NOW), tools=TOOLS, **fields)
    assert {name: response[name] for name in fields} == fields
    assert response["output"][-1]["name"] == "time"


def test_parse_returns_the_class_and_the_schema_binds(model):
    class Verdict(pydantic.BaseModel):
        wet: bool

    model.will_write(model.bytes_of('{"wet": true}, or not'))
    response = model.openai.responses.parse(model="", input="Is it wet?", text_format=Verdict)
    assert response.output_parsed == Verdict(wet=True)


def test_logprobs_are_those_of_the_messages_tokens(model):
    (message,) = ask(model, "Yes", top_logprobs=2)["output"]
    logprobs = message["content"][0]["logprobs"]
    assert [entry["token"] for entry in logprobs[:3]] == ["Y", "e", "s"]
    assert {len(entry["top_logprobs"]) for entry in logprobs} == {2}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "'resp_1', but .* Send the whole history in `input`"),
        ({"conversation": "conv_1"}, "conversation is 'conv_1', but this server stores no"),
        ({"background": True}, "background is True, but this server stores no"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input.0: .* Send the whole history"),
        ({"input": [{"type": "web_search_call"}]}, "input.0: its type is 'web_search_call'"),
        ({"input": []}, "input is empty"),
        ({"tools": [{"type": "web_search"}]}, "tools.0: its type is 'web_search', but the server"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema must be set"),
        ({"moderation": {"model": "m"}}, "moderation is not supported"),
        ({"n": 2}, "n is 2, but only 1"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "file-1"}]}]},
            "input.0.content.0: file_id is 'file-1', but there is no route for files",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause.replace("'", ".{1,2}")):
        model.openai.responses.create(model="", input="Hi", stream=True, extra_body=fields)


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
def test_a_stream_that_fails_ends_with_its_apis_error(model, route):
    fragile = model.start_decode(FRAGILE="1").wait_until_ready()
    gateway = model.start_gateway([fragile], "--max-failovers=0")
    body = {"seed": model.seed_for([*model.bytes_of("Yes"), scripted.CRASH]), "stream": True}
    body["input" if route == "/v1/responses" else "messages"] = [{"role": "user", "content": "?"}]
    response = gateway.http.post(route, json=body)
    if response.status_code == 503:  # The pod's tokens had not left when it died.
        assert "--max-failovers" in response.json()["error"]["message"]
        return
    events = events_of(response)
    if route == "/v1/responses":
        assert EVENT.validate_python(events.pop()).response.status == "failed"
    assert events[-1]["type"] == "error"
    assert "--max-failovers" in events[-1]["error"]["message"]
