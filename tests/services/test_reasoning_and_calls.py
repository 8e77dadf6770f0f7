"""A scripted model's reasoning, text and tool calls, through each API, streamed or not."""

import contextlib
import json
import secrets
import subprocess

import grpc
import openai
import pytest

from tectum import Client, SamplingParams
from tectum.v1 import inference_pb2 as api
from tests.support import scripted
from tests.support.scripted_model import QUESTION, ScriptedModel, parsed, reasoning_tokens, seen
from tests.support.server import TECTUM, eventually
from tests.support.texts import NOW, THINKING_TEMPLATE, llama, qwen, xml

THOUGHTS = f"Hm… 你好.\n\nI could write {xml(*NOW)} or {qwen(*NOW)}."
THINKING = f"<think>\n{THOUGHTS}\n</think>\n\n"
TYPES = {"city": "string", "zip": "string", "days": "integer", "hourly": "boolean", "at": "array"}
SCHEMA = {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "time"}},
]
FORECAST = (
    "weather",
    {
        "city": 'Tromsø\n"北" </parameter> 🌧' + " and beyond" * 4,
        "zip": "9008",
        "days": 2,
        "hourly": True,
        "at": [None],
    },
)
WRITERS = {None: xml, "hermes": qwen, "llama3_json": llama}
# Each further format needs a gateway of its own. tests/gateway/output reads all of them.
each_parser = pytest.mark.parametrize(
    "parser",
    [None, *(pytest.param(n, marks=pytest.mark.slow) for n in ("hermes", "llama3_json"))],
)


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        scripts, template = (
            tmp_path_factory.mktemp("scripts"),
            f"--chat-template={THINKING_TEMPLATE}",
        )
        yield ScriptedModel(tiny("qwen3_5"), scripts, stack, template)


@each_parser
def test_reasoning_text_and_calls_are_alike_streamed_or_not_and_split_at_every_byte(model, parser):
    write = WRITERS[parser]
    text = "" if write is llama else "Let me look… "
    output = f"{THINKING}{text}\n\n{write(*FORECAST)}\n{write(*NOW)}"
    gateway = model.gateway_with(parser)
    in_tokens, in_bytes = (
        seen(model.ask(script, gateway=gateway, tools=TOOLS).choices[0])
        for script in (output, model.bytes_of(output))
    )
    assert in_bytes == in_tokens
    reasoning, content, functions, finish = in_bytes
    assert (reasoning, content, finish) == (THOUGHTS, text.rstrip(), "tool_calls")
    assert parsed(functions) == [FORECAST, NOW]
    # However slowly it is read, a chunk holds at most 128 tokens, and the arguments take more.
    deltas = [c.delta for chunk in model.chunks for c in chunk.choices]
    pieces = [call for delta in deltas for call in delta.tool_calls or [] if call.index == 0]
    assert len(pieces) > 1

    with Client(gateway.address) as client:
        sampling = SamplingParams(seed=model.seed_for(model.bytes_of(output)), max_tokens=None)
        (choice,) = client.chat(QUESTION, sampling, tools=TOOLS).outputs
        responses = list(client.stream_chat(QUESTION, sampling, tools=TOOLS))
    calls = [(call.name, call.arguments) for call in choice.tool_calls]
    assert (choice.reasoning, choice.text, calls, choice.finish_reason) == in_bytes
    pieces = [d.arguments for r in responses for d in r.tool_call_deltas if d.index == 0]
    assert "".join(pieces) == functions[0][1]
    assert len(pieces) > len(FORECAST[1]["city"]) // 2


@each_parser
def test_a_call_that_max_tokens_cuts_off_stays_unfinished(model, parser):
    call = WRITERS[parser]("weather", {"city": "Oslo"})
    begun = call.partition("lo")[0]
    gateway, ids = model.gateway_with(parser), model.bytes_of(call)
    fields = {"max_tokens": len(begun), "parallel_tool_calls": False}
    (choice,) = model.ask(ids, gateway=gateway, tools=TOOLS, **fields).choices
    assert seen(choice) == (None, "", [("weather", '{"city": "Os')], "length")
    with Client(gateway.address) as client:
        sampling = SamplingParams(seed=model.seed_for(ids), max_tokens=len(begun))
        (output,) = client.chat(QUESTION, sampling, tools=TOOLS).outputs
    assert (output.text, output.tool_calls, output.finish_reason) == (begun, [], "length")


@pytest.mark.parametrize(
    ("output", "fields", "reasoning", "content", "finish", "tokens"),
    [
        ("12</think>\n\nNo.", {"enable_thinking": True}, "12", "No.", "stop", 2),
        ("12</think>\n\nNo.", {"reasoning_effort": "none"}, None, "12</think>\n\nNo.", "stop", 0),
        ("No.", {}, None, "No.", "stop", 0),
        ("<think>1234</think>No.", {"max_tokens": 3}, "12", "", "length", 2),
        ("<think>1\n2</think>\n\nNo.\nYes.", {"stop": "\n"}, "1\n2", "No.", "stop", 3),
        ("<think>12</think>No.", {"stop": "</think>"}, "12", "", "stop", 2),
        ("<think>12</think>No.", {"include_reasoning": False}, None, "No.", "stop", 2),
        ("<think>1</think>", {"separate_reasoning": False}, None, "<think>1</think>", "stop", 0),
        ("<think>1234No.", {"thinking_token_budget": 3}, "123", "No.", "stop", 3),
        ("1No.", {"thinking_token_budget": 0, "enable_thinking": True}, None, "No.", "stop", 0),
        ("<think>12</think>\n\nNo.", {"guided_choice": ["Yes"]}, "12", "Yes", "stop", 2),
    ],
)
def test_reasoning_is_separated_and_counted(
    model, output, fields, reasoning, content, finish, tokens
):
    response = model.ask(output, **fields)
    assert seen(response.choices[0]) == (reasoning, content, [], finish)
    if "separate_reasoning" not in fields:
        assert response.choices[0].message.reasoning == reasoning  # A null is sent too.
    assert reasoning_tokens(response) == tokens


def test_each_choice_has_its_own_budget_and_then_makes_the_forced_call(model):
    call = f"\n\n{xml('weather', {'days': 2})}"
    fields = {"tool_choice": "required", "thinking_token_budget": 3, "enable_thinking": True}
    response = model.ask(f"1</think>{call}", f"1234{call}", tools=TOOLS, **fields)
    rest = ("", [("weather", '{"days": 2}')], "tool_calls")
    assert [seen(choice) for choice in response.choices] == [("1", *rest), ("123", *rest)]
    assert reasoning_tokens(response) == 4


def test_logprobs_cover_the_thinking_too(model):
    (choice,) = model.ask("<think>1</think>2", logprobs=True).choices
    tokens = [entry.token for entry in choice.logprobs.content]
    assert tokens == ["<think>", "1", "</think>", "2", "<|im_end|>"]


def test_a_budget_does_not_override_ignore_eos(model):
    fields = {"thinking_token_budget": 1, "ignore_eos": True, "max_tokens": 6}
    (choice,) = model.ask("<think>12<|im_end|>345", **fields).choices
    assert seen(choice) == ("1", "34", [], "length")


def test_beams_are_separated_but_take_no_budget(model):
    (choice,) = model.ask("<think>1</think>2", use_beam_search=True, max_tokens=4).choices
    assert seen(choice)[:2] == ("1", "2")
    with pytest.raises(openai.BadRequestError, match="thinking_token_budget cannot be used with"):
        model.ask("1", use_beam_search=True, thinking_token_budget=1)


def test_a_raw_completion_is_left_as_it_is(model):
    output = "<think>1</think>2"
    body = {"prompt": "?", "seed": model.seed_for(output)}
    (choice,) = model.gateway.http.post("/v1/completions", json=body).json()["choices"]
    assert choice["text"] == output


def test_grpc_counts_reasoning_and_takes_a_budget(model):
    sampling = SamplingParams(seed=model.seed_for("1234No."), thinking_token_budget=3)
    with Client(model.gateway.address) as client:
        answer = client.chat(QUESTION, sampling, reasoning_effort="low")
    (choice,) = answer.outputs
    assert (choice.reasoning, choice.text, answer.num_reasoning_tokens) == ("123", "No.", 3)
    message = api.Message(role="user", parts=[api.Part(text="?")])
    with pytest.raises(grpc.RpcError, match="reasoning_effort is 'some'"):
        next(
            model.gateway.stub.Generate(
                api.GenerateRequest(messages=[message], reasoning_effort="some")
            )
        )


def test_the_command_line_keeps_reasoning_apart(model, tmp_path):
    def run(*arguments):
        return subprocess.run([TECTUM, *arguments], capture_output=True, text=True, check=True)

    model.write_script("default", "1234No.")
    body = {"messages": QUESTION, "thinking_token_budget": 3, "enable_thinking": True}
    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    run("batch", tmp_path / "in.jsonl", tmp_path / "out.jsonl", f"--port={model.gateway.port}")
    (choice,) = json.loads((tmp_path / "out.jsonl").read_text())["response"]["body"]["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("123", "No.")

    flags = ["--reasoning-effort=low", "--thinking-token-budget=3"]
    chat = run("chat", "?", *flags, f"--grpc-port={model.gateway.grpc_port}")
    assert (chat.stderr, chat.stdout) == ("123\n", "No.\n")


def test_the_chat_command_prints_nothing_that_a_terminal_would_obey(model):
    model.write_script("default", "</think>a\x1b[2J\x07\r\n\tb")
    command = [TECTUM, "chat", "?", "--reasoning-effort=low"]
    printed = subprocess.check_output([*command, f"--grpc-port={model.gateway.grpc_port}"])
    assert printed == b"a[2J\n\tb\n"


@pytest.mark.slow
def test_the_budget_and_the_schema_survive_a_failover(model):
    fragile = model.start_decode(FRAGILE="1").wait_until_ready()
    gateway = model.start_gateway([fragile, model.decode])
    ids = model.vocabulary.ids
    script = [*ids("<think>12"), scripted.CRASH, *ids("345\n\nNo.")]
    fields = {"thinking_token_budget": 4, "guided_choice": ["Yes"]}

    def ask_until_it_has_crashed():  # Each salt may be routed to either pod.
        response = model.ask(script, gateway=gateway, cache_salt=secrets.token_hex(), **fields)
        assert seen(response.choices[0]) == ("1234", "Yes", [], "stop")
        return fragile.process.poll() is not None

    eventually(ask_until_it_has_crashed)
    assert gateway.metrics()["tectum_failovers_total"] == 1
