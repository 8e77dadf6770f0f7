"""What a model may write when tools are offered, in each format."""

import pytest

from tectum.gateway.output.tools.formats import LLAMA, QWEN, QWEN_XML
from tectum.gateway.prompt.grammar import build_grammar
from tectum.gateway.request import StructuredOutputs, Tool, ToolUse
from tests.support.grammars import Vocabulary
from tests.support.texts import NOW, OSLO, WEATHER_SCHEMA, llama, qwen, xml

WEATHER = Tool(name="weather", parameters=WEATHER_SCHEMA)
TIME = Tool(name="time")
STRICT = ToolUse((WEATHER.model_copy(update={"strict": True}),))
REQUIRED = ToolUse((WEATHER, TIME), "required")
NAMED = ToolUse((WEATHER, TIME), "required", named="time")
ALLOWED = ToolUse((WEATHER, TIME), allowed=frozenset(["time"]))
YES = StructuredOutputs(choice=["yes"])


@pytest.mark.parametrize(
    ("family", "format", "write"),
    [
        ("qwen2", QWEN, qwen),
        ("llama", LLAMA, llama),
        ("llama", QWEN, qwen),
        ("qwen2", QWEN_XML, xml),
        ("llama", QWEN_XML, xml),
    ],
)
def test_a_grammar_allows_what_the_choice_of_tool_allows(tiny, family, format, write):
    vocabulary = Vocabulary(tiny(family))
    tokenizer = vocabulary.tokenizer

    def allows(tool_use, text, structure=None):
        return vocabulary.allows(build_grammar(structure, tool_use, format, tokenizer), text)

    wrong, two = write("weather", {"town": "Oslo"}), f"{write(*OSLO)}\n{write(*NOW)}"
    texts = [write(*OSLO), write(*NOW), wrong, "yes", two]
    assert [allows(REQUIRED, text) for text in texts] == [
        True,
        True,
        False,
        False,
        format is not LLAMA,
    ]
    assert [allows(NAMED, text) for text in texts] == [False, True, False, False, False]
    assert [allows(ALLOWED, text) for text in texts] == [False, True, False, True, False]
    assert [allows(STRICT, text) for text in texts] == [True, False, False, True, False]
    assert [allows(ToolUse((WEATHER,)), text, YES) for text in [*texts[:4], "no"]] == [
        True,
        False,
        False,
        True,
        False,
    ]
    assert allows(STRICT, "<think>Hm. " + write(*OSLO))
    assert not build_grammar(None, ToolUse((WEATHER,)), format, tokenizer)
