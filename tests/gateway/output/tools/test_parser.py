"""Tool calls are read from streamed text, in both formats."""

import json
import random

import pytest

from tectum.gateway.output.tools.formats import LLAMA, QWEN
from tectum.gateway.output.tools.parser import ToolParser
from tests.support.texts import NOW, OSLO, llama, qwen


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
        parser = ToolParser(format, {"weather", "time"})
        pieces = [slice(*ends) for ends in zip([0, *cuts], [*cuts, None], strict=True)]
        read = [parser.feed(text[piece], last=piece.stop is None) for piece in pieces]
        assert "".join(part for part, _ in read) == (text if content is None else content)
        assert [
            (call.name, json.loads(call.arguments)) for _, made in read for call in made
        ] == calls
