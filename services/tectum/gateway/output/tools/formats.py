"""The ways in which the supported models write a tool call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tectum.gateway.output.detokenizer import TOKEN_MARK
from tectum.gateway.output.text_reader import Reading, TextReader
from tectum.gateway.output.tools import gemma_calls
from tectum.gateway.output.tools.calls import CallInProgress
from tectum.gateway.output.tools.json_calls import read_json_call
from tectum.gateway.output.tools.xml_calls import FUNCTION_START, read_xml_call


@dataclass(frozen=True)
class ToolFormat:
    """A call stands between two tags, if the format has any."""

    start_tag: str
    end_tag: str
    read_call: Callable[[TextReader, CallInProgress], Reading[bool]]
    arguments_key: str = ""  # If a call is a JSON object, the key beside its name.
    layout: str = "\n"  # What stands beside each tag.
    # The special tokens in a call, which must not be skipped, and the text to parse for each.
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    result_tag: str = ""  # With this token the model asks for the results, and so ends its turn.


QWEN = ToolFormat("<tool_call>", "</tool_call>", read_json_call, arguments_key="arguments")
QWEN_XML = ToolFormat("<tool_call>", "</tool_call>", read_xml_call)
LLAMA = ToolFormat("", "", read_json_call, arguments_key="parameters")
GEMMA4 = ToolFormat(
    gemma_calls.CALL_START,
    gemma_calls.CALL_END,
    gemma_calls.read_gemma_call,
    layout="",
    special_tokens={
        gemma_calls.CALL_START: gemma_calls.CALL_START + TOKEN_MARK,
        gemma_calls.QUOTE: gemma_calls.QUOTE + TOKEN_MARK,
        gemma_calls.CALL_END: gemma_calls.CALL_END,
    },
    result_tag="<|tool_response>",
)
_GEMMA4_DECLARATION = "<|tool>declaration:"
# The values of --tool-call-parser.
_BY_PARSER_NAME = {
    "gemma4": GEMMA4,
    "hermes": QWEN,
    "llama3_json": LLAMA,
    "qwen3_coder": QWEN_XML,
    "qwen3_xml": QWEN_XML,
}


def pick_format(parser_name: str | None, template_instructions: str) -> ToolFormat:
    """A template that says nothing of tools is told of them in Qwen's JSON format."""
    if not template_instructions:
        return QWEN
    if parser_name:
        return _BY_PARSER_NAME[parser_name]
    if _GEMMA4_DECLARATION in template_instructions:
        return GEMMA4
    if QWEN.start_tag not in template_instructions:
        return LLAMA
    return QWEN_XML if FUNCTION_START in template_instructions else QWEN
