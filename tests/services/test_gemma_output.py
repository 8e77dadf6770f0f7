"""Gemma 4's thinking and calls, whose tags are special tokens, from a scripted model."""

import contextlib

import pytest

from tectum import Client, SamplingParams
from tests.support.scripted_model import QUESTION, ScriptedModel, parsed, reasoning_tokens, seen
from tests.support.texts import NOW, gemma

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "time"}},
]
FORECAST = ("weather", {"city": 'Tromsø\n"北", {a:b} 🌧', "days": 2})
OPEN, CLOSE = "<|channel>thought\n", "<channel|>"


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        scripts = tmp_path_factory.mktemp("scripts")
        yield ScriptedModel(tiny("gemma4"), scripts, stack)


def test_reasoning_text_and_calls_end_where_the_model_asks_for_results(model):
    calls = gemma(*FORECAST) + gemma(*NOW)
    output = f"{OPEN}Hm… 你好.\n{CLOSE}Let me look.{calls}<|tool_response>made up"
    whole = seen(model.ask(output, tools=TOOLS, enable_thinking=True).choices[0])
    reasoning, content, functions, finish = whole
    assert (reasoning, content, finish) == ("Hm… 你好.", "Let me look.", "tool_calls")
    assert parsed(functions) == [FORECAST, NOW]

    with Client(model.gateway.address) as client:
        sampling = SamplingParams(seed=model.seed_for(output), max_tokens=None)
        (choice,) = client.chat(QUESTION, sampling, tools=TOOLS, reasoning_effort="low").outputs
    calls = [(call.name, call.arguments) for call in choice.tool_calls]
    assert (choice.reasoning, choice.text, calls, choice.finish_reason) == whole


@pytest.mark.parametrize(
    ("output", "fields", "reasoning", "content", "finish", "tokens"),
    [
        (f"{OPEN}12{CLOSE} No.", {}, "12", " No.", "stop", 2),
        ("No.", {}, None, "No.", "stop", 0),
        (f"{OPEN}{CLOSE}No.", {"enable_thinking": False}, None, "No.", "stop", 0),
        (f"N{OPEN}1{CLOSE}o.", {"enable_thinking": False}, "1", "No.", "stop", 1),
        (f"{OPEN}1{CLOSE}2", {"separate_reasoning": False}, None, f"{OPEN}1{CLOSE}2", "stop", 0),
        (f"{OPEN}1234No.", {"thinking_token_budget": 3}, "123", "No.", "stop", 3),
        (f"{OPEN}12{CLOSE}7", {"guided_choice": ["8"]}, "12", "8", "stop", 2),
    ],
)
def test_reasoning_is_separated_and_counted(
    model, output, fields, reasoning, content, finish, tokens
):
    response = model.ask(output, **{"enable_thinking": True} | fields)
    assert seen(response.choices[0]) == (reasoning, content, [], finish)
    assert reasoning_tokens(response) == tokens


def test_a_call_in_thinking_is_a_draft_unless_the_turn_ends_with_it(model):
    outputs = (f"{OPEN}1{gemma(*NOW)}{CLOSE}2", f"{OPEN}1{gemma(*NOW)}<|tool_response>")
    draft, made = map(seen, model.ask(*outputs, tools=TOOLS, enable_thinking=True).choices)
    assert draft == (f"1{gemma(*NOW)}", "2", [], "stop")
    assert made == ("1", "", [("time", "{}")], "tool_calls")


def test_a_forced_call_follows_the_budget(model):
    output = f"{OPEN}1234{gemma('weather', {'days': 2})}"
    fields = {"tool_choice": "required", "thinking_token_budget": 3, "enable_thinking": True}
    (choice,) = model.ask(output, tools=TOOLS, **fields).choices
    assert seen(choice) == ("123", "", [("weather", '{"days": 2}')], "tool_calls")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
        ),
        ("chat/completions", {"messages": QUESTION, "modalities": ["text", "audio"]}),
        ("completions", {"prompt": "<|audio|>What is said?"}),
        ("audio/transcriptions", {}),
    ],
)
def test_audio_gets_a_400_that_says_so(model, path, body):
    response = model.gateway.http.post(f"/v1/{path}", json=body)
    assert (response.status_code, "audio is not served" in response.text) == (400, True)
