"""Tool calls in both formats: what the model is told, what it may write, and how that is read."""

import json
import random

import pytest

from tectum.decode.sampling.grammars import GrammarCompiler
from tectum.gateway.api.openai.messages import Chat
from tectum.gateway.output.tools.formats import LLAMA, QWEN, pick_format
from tectum.gateway.output.tools.parser import ToolParser
from tectum.gateway.prompt.chat_template import ChatTemplate
from tectum.gateway.prompt.grammar import build_grammar
from tectum.gateway.prompt.tokenizer import ChatTokenizer
from tectum.gateway.request import StructuredOutputs, Tool, ToolUse
from tectum.models.loading.checkpoint import Checkpoint
from tests.support.published import SHARED_CHECKPOINTS

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER, TIME = Tool(name="weather", parameters=SCHEMA), Tool(name="time")
OSLO, NOW = ("weather", {"city": "Oslo"}), ("time", {})


def qwen(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def llama(name, arguments):
    return json.dumps({"name": name, "parameters": arguments})


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        (QWEN, f"Let me see.\n\n{qwen(*OSLO)}\n{qwen(*NOW)}\n", "Let me see.", [OSLO, NOW]),
        (
            QWEN,
            qwen("weather", {"city": "</tool_call>"}),
            "",
            [("weather", {"city": "</tool_call>"})],
        ),
        (QWEN, qwen(*OSLO).removesuffix("</tool_call>"), "", [OSLO]),
        (QWEN, " a < b <tool \n", None, []),
        (QWEN, "So " + qwen("unknown", {}), None, []),
        (QWEN, qwen(*OSLO)[:30], None, []),
        (LLAMA, llama(*OSLO), "", [OSLO]),
        (LLAMA, f" {llama(*OSLO)}; {llama(*NOW)}", "", [OSLO, NOW]),
        (LLAMA, f"Write {llama(*OSLO)}", None, []),
        (LLAMA, '{"name": "Ann", "age": NaN}', None, []),
    ],
)
def test_calls_are_read_alike_however_the_text_is_cut(format, text, content, calls):
    rng = random.Random(0)
    for _ in range(50):
        cuts = sorted(rng.sample(range(len(text)), rng.randrange(len(text))))
        parser, pieces = (
            ToolParser(format, {"weather", "time"}),
            [*map(slice, [0, *cuts], [*cuts, None])],
        )
        read = [parser.feed(text[piece], last=piece.stop is None) for piece in pieces]
        assert "".join(part for part, _ in read) == (text if content is None else content)
        assert [
            (call.name, json.loads(call.arguments)) for _, made in read for call in made
        ] == calls


STRICT = ToolUse((WEATHER.model_copy(update={"strict": True}),))
REQUIRED, NAMED = ToolUse((WEATHER, TIME), "required"), ToolUse((WEATHER, TIME), "required", "time")
YES = StructuredOutputs(choice=["yes"])


@pytest.mark.parametrize(
    ("family", "format", "write"),
    [("qwen2", QWEN, qwen), ("llama", LLAMA, llama), ("llama", QWEN, qwen)],
)
def test_a_grammar_allows_what_the_choice_of_tool_allows(tiny, family, format, write):
    checkpoint = Checkpoint(tiny(family))
    tokenizer = ChatTokenizer(checkpoint)
    compiler = GrammarCompiler(checkpoint, tokenizer.backend.get_vocab_size())

    def allows(tool_use, text, structure=None):
        matcher = compiler._compile(build_grammar(structure, tool_use, format, tokenizer.backend))
        for token_id in [
            *tokenizer.encode_raw(text, add_special_tokens=False),
            *tokenizer.stop_token_ids,
        ]:
            if not matcher.allowed_tokens()[token_id]:
                return False
            matcher.accept(token_id)
        return True

    wrong, two = write("weather", {"city": 1}), f"{write(*OSLO)}\n{write(*NOW)}"
    texts = [write(*OSLO), write(*NOW), wrong, "yes", two]
    assert [allows(REQUIRED, text) for text in texts] == [True, True, False, False, format is QWEN]
    assert [allows(NAMED, text) for text in texts] == [False, True, False, False, False]
    assert [allows(STRICT, text) for text in texts] == [True, False, False, True, False]
    assert [allows(ToolUse((WEATHER,)), text, YES) for text in [*texts[:4], "no"]] == [
        True,
        False,
        False,
        True,
        False,
    ]
    assert allows(STRICT, "<think>Hm. " + write(*OSLO))
    assert not build_grammar(None, ToolUse((WEATHER,)), format, tokenizer.backend)


@pytest.mark.skipif(not SHARED_CHECKPOINTS.is_dir(), reason="../shared/checkpoints is missing")
@pytest.mark.parametrize(
    ("model", "family", "format", "call"),
    [
        ("Qwen3-VL-4B-Instruct", "qwen2", QWEN, qwen),
        ("Qwen2.5-VL-7B-Instruct", "qwen2", QWEN, qwen),  # Its template knows nothing of tools.
        ("Llama-3.2-11B-Vision-Instruct", "llama", LLAMA, llama),
    ],
)
def test_published_templates_show_tools_calls_and_results_as_text(
    tiny, model, family, format, call
):
    tokenizer = ChatTokenizer(Checkpoint(tiny(family)))
    template = ChatTemplate(Checkpoint(SHARED_CHECKPOINTS / model), None, tokenizer, None)

    def token_ids(words):
        function = {"name": "weather", "arguments": json.dumps({"city": words})}
        messages = [
            {"role": "user", "content": "Rain?"},
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": "1", "function": function}],
            },
            {"role": "tool", "tool_call_id": "1", "content": f"Wet {words}"},
        ]
        tools = [
            {"function": {"name": "weather", "description": f"Asks {words}", "parameters": SCHEMA}}
        ]
        return tokenizer.encode_rendered(
            template.render(Chat(messages=messages, tools=tools).conversation())
        )

    end = tokenizer.hf.eos_token
    text = tokenizer.backend.decode(token_ids(end))
    assert pick_format(None, template.tool_instructions) is format
    assert all(
        part in text for part in (f"Asks {end}", f"Wet {end}", call("weather", {"city": end}))
    )
    assert token_ids(end).count(tokenizer.hf.eos_token_id) == token_ids("x").count(
        tokenizer.hf.eos_token_id
    )
