"""The two ways in which the supported models write a tool call."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ToolFormat:
    """A call is a JSON object with a name and arguments, between two tags if the format has any."""

    start_tag: str
    end_tag: str
    arguments_key: str


QWEN = ToolFormat(start_tag="<tool_call>", end_tag="</tool_call>", arguments_key="arguments")
LLAMA = ToolFormat(start_tag="", end_tag="", arguments_key="parameters")
_BY_PARSER_NAME = {"hermes": QWEN, "llama3_json": LLAMA}  # The values of --tool-call-parser.


def pick_format(parser_name: str | None, template_instructions: str) -> ToolFormat:
    """A template that says nothing of tools is told of them in Qwen's format."""
    if not template_instructions:
        return QWEN
    if parser_name:
        return _BY_PARSER_NAME[parser_name]
    return QWEN if QWEN.start_tag in template_instructions else LLAMA
