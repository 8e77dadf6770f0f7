"""The two ways in which the supported models write a call."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolFormat:
    """A call is a JSON object with a name and arguments, between two tags if the format has any."""

    opening: str
    closing: str
    arguments_key: str


QWEN = ToolFormat("<tool_call>", "</tool_call>", "arguments")
LLAMA = ToolFormat("", "", "parameters")
_BY_PARSER_NAME = {"hermes": QWEN, "llama3_json": LLAMA}


def pick_format(parser_name: str | None, template_instructions: str) -> ToolFormat:
    """A template that says nothing of tools is told of them in Qwen's format."""
    if not template_instructions:
        return QWEN
    if parser_name:
        return _BY_PARSER_NAME[parser_name]
    return QWEN if QWEN.opening in template_instructions else LLAMA
