"""/v1/messages: its blocks, events and errors, as Anthropic's own types describe them."""

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message

from tests.support.texts import NOW, xml

THINKING = "<think>\nHm… 你好.\n</think>\n\n"
QUESTION = [{"role": "user", "content": "Is it wet?"}]
TOOLS = [
    {"name": "time", "input_schema": {"type": "object"}},
    {"name": "weather", "input_schema": {"type": "object", "properties": {"city": {}}}},
]
FORECAST = xml("weather", {"city": "Tromsø"})


def seen(message):
    fields = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    blocks = [getattr(block, fields[block.type]) for block in message.content]
    return blocks, message.stop_reason


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def ask(model, output, **fields):
    """The whole message, once it is known that a stream adds up to the same."""
    model.will_write(model.bytes_of(output) if isinstance(output, str) else output)
    request = {"model": "", "max_tokens": 400, "messages": QUESTION} | fields
    raw = model.anthropic.messages.with_raw_response.create(**request)
    whole = Message.model_validate(raw.http_response.json(), strict=True)
    with model.anthropic.messages.stream(**request) as events:
        joined = events.get_final_message()
    assert (seen(joined), joined.stop_sequence) == (seen(whole), whole.stop_sequence)
    assert joined.usage.output_tokens == whole.usage.output_tokens
    del request["max_tokens"]
    request.pop("stop_sequences", None)
    counted = model.anthropic.messages.count_tokens(**request).input_tokens
    assert counted == prompt_tokens(whole) == prompt_tokens(joined)
    return whole


def test_thinking_text_and_calls_are_blocks_in_their_order(model):
    message = ask(model, f"{THINKING}Let me look…\n\n{FORECAST}\n{xml(*NOW)}", tools=TOOLS)
    assert seen(message) == (["Hm… 你好.", "Let me look…", {"city": "Tromsø"}, {}], "tool_use")


def test_a_call_that_is_cut_off_comes_as_text(model):
    message = ask(model, FORECAST, tools=TOOLS, max_tokens=52)
    assert seen(message) == ([FORECAST[:52]], "max_tokens")


def test_each_way_to_stop_has_its_reason(model):
    assert seen(ask(model, "")) == ([""], "end_turn")
    stopped = ask(model, "Yes. No.", stop_sequences=["."])
    assert (seen(stopped), stopped.stop_sequence) == ((["Yes"], "stop_sequence"), ".")


def test_the_choice_of_tools_binds(model):
    both = f"{xml(*NOW)}\n{xml(*NOW)}"
    one = {"type": "any", "disable_parallel_tool_use": True}
    # A grammar takes a tag only as one token, and where it forbids the script, the draw is random.
    tokens = model.vocabulary.ids(both)
    assert seen(ask(model, tokens, tools=TOOLS, tool_choice=one)) == ([{}], "tool_use")
    assert seen(ask(model, both, tools=TOOLS, tool_choice={"type": "none"})) == ([both], "end_turn")


def test_thinking_has_a_budget_and_may_be_left_out(model):
    enabled = {"type": "enabled", "budget_tokens": 2}
    cut = ask(model, "Hmmm, well", thinking=enabled, max_tokens=3)
    assert (cut.content[0].thinking, cut.usage.output_tokens_details.thinking_tokens) == ("Hm", 2)
    omitted = {"type": "adaptive", "display": "omitted"}
    assert seen(ask(model, "Hm\n</think>\n\nYes", thinking=omitted)) == (["Yes"], "end_turn")


def test_a_model_that_never_thinks_keeps_any_budget(tiny_server):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    body = {"messages": QUESTION, "max_tokens": 1, "thinking": thinking}
    assert tiny_server.http.post("/v1/messages", json=body).status_code == 200


def test_parse_returns_the_class_and_the_schema_binds(model):
    class Verdict(pydantic.BaseModel):
        wet: bool

    model.will_write(model.bytes_of('{"wet": true}, or not'))
    message = model.anthropic.messages.parse(
        model="", max_tokens=99, messages=QUESTION, output_format=Verdict
    )
    assert message.parsed_output == Verdict(wet=True)


def said(*blocks, role="user"):
    return {"messages": [{"role": role, "content": list(blocks)}]}


TEXT_DOCUMENT = {"type": "document", "source": {"type": "text", "data": "Hi"}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools.0: its type is 'bash_2"),
        ({"container": "c"}, "container is not supported"),
        ({"max_tokens": 10**6}, "maximum context length is 4096 tokens"),
        (said({"type": "search_result"}), "messages.0.content.0: its type is 'search_result'"),
        (said(TEXT_DOCUMENT | {"citations": {"enabled": True}}), "citations.enabled is True"),
        (said({"type": "image", "source": {"type": "file", "file_id": "f"}}), "no route for files"),
        (said({"type": "tool_use", "id": "1", "name": "a"}), "'user' cannot have a tool_use"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(model, fields, cause):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        model.anthropic.messages.create(
            model="", max_tokens=9, messages=QUESTION, stream=True, extra_body=fields
        )
    error = ErrorResponse.model_validate(refusal.value.body).error
    assert (error.type, cause in error.message) == ("invalid_request_error", True), error


@pytest.mark.parametrize(
    ("path", "headers", "status", "kind"),
    [
        ("/v1/messages", {}, 401, "authentication_error"),
        ("/v1/messages", {"x-api-key": "wrong"}, 401, "authentication_error"),
        ("/v1/messages", {"x-api-key": "wrong", "authorization": "Bearer a-key"}, 404, "not_found"),
        ("/v1/messages/count_tokens", {"x-api-key": "a-key"}, 404, "not_found"),
        ("/v1/messages/batches", {"x-api-key": "a-key"}, 404, "not_found"),
    ],
)
def test_every_error_has_anthropics_shape(agent_model, path, headers, status, kind):
    body = {"model": "claude", "messages": QUESTION}
    response = agent_model.gateway.http.post(path, json=body, headers=headers)
    assert response.status_code == status
    assert ErrorResponse.model_validate(response.json()).error.type.startswith(kind)
