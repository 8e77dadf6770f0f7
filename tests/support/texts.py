"""Texts and tool calls that the tests of both the prompt and the output use."""

import json

AWKWARD = [
    "plain",
    "a  12 <b> <",
    "naïve 你好 👩‍👩‍👧",
    "  padded \n\n",
    "",
    "x <ima",
    "\ue000 \ue001",
]

WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
OSLO = ("weather", {"city": "Oslo"})
NOW = ("time", {})


def qwen(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def llama(name, arguments):
    return json.dumps({"name": name, "parameters": arguments})
