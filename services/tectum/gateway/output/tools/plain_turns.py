"""Tools, calls and results as ordinary text, for a chat template that would drop them."""

import json
from collections.abc import Sequence
from dataclasses import replace

from tectum.gateway.output.tools.formats import QWEN
from tectum.gateway.request import Message, ToolUse

_INSTRUCTIONS = """\
These functions are available:
<tools>
{tools}
</tools>
To call one, write:
<tool_call>
{{"name": <its name>, "arguments": <its arguments, as a JSON object>}}
</tool_call>"""


def as_plain_turns(messages: Sequence[Message], tool_use: ToolUse) -> tuple[Message, ...]:
    turns = [_plain(message) for message in messages]
    if tool_use.tools:
        functions = (
            {"type": "function", "function": t.model_dump(exclude_none=True)}
            for t in tool_use.tools
        )
        text = _INSTRUCTIONS.format(
            tools="\n".join(json.dumps(f, ensure_ascii=False) for f in functions)
        )
        if turns[0].role in ("system", "developer"):
            turns[0] = replace(turns[0], parts=(*turns[0].parts, f"\n{text}"))
        else:
            turns.insert(0, Message("system", (text,)))
    return tuple(turns)


def _plain(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", ("<tool_response>\n", *message.parts, "\n</tool_response>"))
    if not message.tool_calls:
        return message
    objects = (
        f'{{"name": {json.dumps(call.name)}, "arguments": {call.arguments or "{}"}}}'
        for call in message.tool_calls
    )
    calls = (f"{QWEN.opening}\n{text}\n{QWEN.closing}" for text in objects)
    return Message(message.role, (*filter(None, message.parts), "\n".join(calls)))
