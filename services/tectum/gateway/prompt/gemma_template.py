"""Makes up for the faults of Gemma 4's chat template, in both of its published revisions.

A conversation that meets none of them is rendered exactly as transformers renders it.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from tectum.gateway.output.tools.formats import GEMMA4
from tectum.gateway.request import Message, ToolCall

_TURN_START = "<|turn>model\n"
_TURN_END = "<turn|>\n"
_RESULT_END = "<tool_response|>"
_THOUGHT = re.compile(r"<\|channel>.*?<channel\|>", re.DOTALL)
# Where the model begins to write: in a new turn, or after a tool's result.
_STEP_START = re.compile(f"({re.escape(_TURN_START)}|{re.escape(_RESULT_END)})")

# For each message, the template searches the others for its neighbour or for its results, and
# goes on to the end when it has found them.
_SEARCH = re.compile(
    r"(\{%- for \w+ in range\([^%]*%\})(?=\s*\{%- if (?:not (\w+\.found)|(\w+\.stopped)) -%\})"
)
# For each result, it searches the calls for a name, which `prepared` gives it instead.
_CALL_SEARCH = re.compile(
    r"\{%- for tc in [^%]*%\}(?=\s*\{%- if tc\.get\('id'\) == follow\.get\('tool_call_id'\))"
)


def is_gemma4(source: str) -> bool:
    return GEMMA4.start_tag in source and "<|turn>" in source


def in_linear_time(source: str) -> str:
    """The template without the searches that make its time grow with the square of the messages."""
    source = _SEARCH.sub(r"\1{%- if \2\3 -%}{%- break -%}{%- endif -%}", source)
    return _CALL_SEARCH.sub("{%- for tc in [] -%}", source)


def prepared(messages: Sequence[Message]) -> tuple[Message, ...]:
    """Each result has its function's name, and the text beside calls has a message of its own.

    The template would put that text after the results, and then end the turn that must go on. The
    reasoning stays with the calls, because the first revision shows it only there.
    """
    result: list[Message] = []
    calls: Sequence[ToolCall] = ()
    names: dict[str, str] = {}
    position = 0  # Of a result among those that follow the calls.
    for message in messages:
        if message.role == "tool":
            in_its_place = calls[position].name if position < len(calls) else "unknown"
            name = names.get(message.tool_call_id) or message.name or in_its_place
            result.append(replace(message, name=name))
            position += 1
            continue
        calls, position = message.tool_calls, 0
        names = {call.id: call.name for call in calls if call.id}
        if calls and any(message.parts):
            result += [replace(message, tool_calls=(), reasoning=""), replace(message, parts=())]
        else:
            result.append(message)
    return tuple(result)


def mended(rendered: str) -> str:
    """Joins again what `prepared` has split, in the model's own order: thought, text, calls.

    A client's text is escaped, so every tag here is the template's.
    """
    pieces = _STEP_START.split(rendered)
    pieces[2::2] = [_mended_step(step) for step in pieces[2::2]]
    return "".join(pieces)


def _mended_step(step: str) -> str:
    before, start_tag, calls = step.partition(GEMMA4.start_tag)
    if not start_tag:
        return step
    thoughts = "".join(_THOUGHT.findall(before))
    # The first revision ends the turn after the text, and starts no other for the calls.
    text = _THOUGHT.sub("", before).removesuffix(_TURN_END)
    return thoughts + text + start_tag + calls
