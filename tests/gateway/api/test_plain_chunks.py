"""The short way to a stream's chunk gives the bytes that the long way gives."""

import json

import pytest

from tectum.gateway.api.openai.completions import ChatResponseBuilder, CompletionResponseBuilder
from tectum.gateway.output.choices import Delta
from tectum.gateway.output.tools.calls import ToolCallDelta
from tectum.protocol.sampling import Finish, Token
from tests.support.texts import AWKWARD

MORE = Delta(0, "more", Token(1), None)


def begun(kind=ChatResponseBuilder, *, token_ids=False):
    builder = kind("id", 'a "model" é]}', None, stream=True, logprobs=False, token_ids=False)
    builder.choice(3, [MORE], None)
    builder._with_token_ids = token_ids
    return builder


@pytest.mark.parametrize("kind", [ChatResponseBuilder, CompletionResponseBuilder])
@pytest.mark.parametrize("reasoning", [None, "", 'why\n"é"'])
def test_a_plain_chunk_has_the_same_bytes(kind, reasoning):
    builder, sent = begun(kind), []
    for text in ["", '\\"\n\u2028\x00', *AWKWARD]:
        deltas = [Delta(0, text, Token(1), None, reasoning)] * 2
        assert builder.try_plain_chunk(lambda chunk: not sent.append(chunk), 3, deltas)
        expected = builder.chunk([builder.choice(3, deltas, None)])
        assert sent[-1] == json.dumps(expected, separators=(",", ":"))


def test_a_chunk_with_anything_but_more_text_takes_the_long_way():
    call = MORE._replace(tool_call_deltas=[ToolCallDelta(0, "{")])
    for builder, index, deltas in [
        (begun(), 0, [MORE]),  # This choice's first.
        (begun(), 3, [MORE, MORE._replace(finish=Finish.STOP)]),
        (begun(), 3, [call, MORE]),
        (begun(token_ids=True), 3, [MORE]),
    ]:
        assert not builder.try_plain_chunk(pytest.fail, index, deltas)
