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

# It opens the thinking if that is on, closes it if it is off, and otherwise leaves it to the model.
THINKING_TEMPLATE = (
    "{% if tools %}Call {{ tools | tojson }} with <tool_call><function=NAME>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning }}{{ m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% if enable_thinking is defined %}"
    "{{ '<think>\n' if enable_thinking else '<think>\n\n</think>\n\n' }}{% endif %}{% endif %}"
)


def qwen(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def llama(name, arguments):
    return json.dumps({"name": name, "parameters": arguments})


def xml(name, arguments):
    """As Qwen3.5's template writes it: JSON for objects and arrays, and otherwise as Python."""
    parameters = "".join(
        f"<parameter={key}>\n{json.dumps(value) if isinstance(value, dict | list) else value}\n"
        "</parameter>\n"
        for key, value in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def gemma(name, arguments):
    """As Gemma 4's template writes it, except that the keys keep their order."""
    return f"<|tool_call>call:{name}{_gemma_value(arguments)}<tool_call|>"


def _gemma_value(value):
    match value:
        case str():
            return f'<|"|>{value}<|"|>'
        case list():
            return "[" + ",".join(map(_gemma_value, value)) + "]"
        case dict():
            return "{" + ",".join(f"{key}:{_gemma_value(v)}" for key, v in value.items()) + "}"
    return json.dumps(value)


def every_cutting(text):
    """The text whole, in single characters, and cut once at each place."""
    return [[text], [*text, ""], *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]
