"""Structured outputs, forced tool calls and a budget for thinking as one grammar for llguidance.

Decode knows nothing of thinking: that a schema waits for its end, and the budget, are rules like
any other. So they hold in every choice and after a failover, on decode pods of any version.
"""

import json
from collections.abc import Set

from llguidance import regex_to_lark
from tokenizers import Tokenizer

from tectum.gateway.output.reasoning import Phase, Thinking
from tectum.gateway.output.tools.formats import QWEN_XML, ToolFormat
from tectum.gateway.prompt.grammar_rules import (
    ANY_TEXT,
    Rules,
    check_grammar_length,
    json_rule,
    literal,
    tag_rule,
)
from tectum.gateway.prompt.tokenizer import ChatTokenizer
from tectum.gateway.prompt.xml_grammar import xml_call_rules
from tectum.gateway.request import StructuredOutputs, ToolUse
from tectum.runtime.errors import InvalidRequest

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def constrains_answer(structured: StructuredOutputs | None, tool_use: ToolUse) -> bool:
    tools = tool_use.callable_tools
    must_call = tool_use.choice == "required"
    # The prompt shows the tools that are not allowed too, so only a grammar keeps them uncalled.
    is_restricted = 0 < len(tools) < len(tool_use.tools)
    return bool(structured or must_call or is_restricted or any(tool.strict for tool in tools))


def build_grammar(
    structured: StructuredOutputs | None,
    tool_use: ToolUse,
    format: ToolFormat,
    tokenizer: ChatTokenizer,
    thinking: Thinking | None = None,
    thinking_budget: int | None = None,
) -> str:
    """The grammar that the output must follow, or an empty string if it is unconstrained."""
    if thinking and thinking.phase is Phase.ANSWERING:
        thinking = None
    if constrains_answer(structured, tool_use):
        rules = _answer_rules(structured, tool_use, format, tokenizer.backend, thinking)
        if thinking:
            rules |= _thinking_rules(thinking, thinking_budget, tokenizer.stop_token_ids)
            optional = "?" if thinking.phase is Phase.UNDECIDED else ""
            rules["start"] = f"(thinking {literal(thinking.format.separator)}){optional} answer"
        else:
            rules["start"] = "answer"
    elif thinking and thinking_budget is not None:
        rules = _thinking_rules(thinking, thinking_budget, tokenizer.stop_token_ids)
        rules["start"] = "thinking <[*]>*"
        if thinking.phase is Phase.UNDECIDED:
            rules["start"] += f" | (<[^{thinking.start_token_id}]> <[*]>*)?"
    else:
        return ""
    grammar = "\n".join(f"{name}: {body}" for name, body in rules.items())
    check_grammar_length(len(grammar))
    return grammar


def _thinking_rules(thinking: Thinking, budget: int | None, eos_token_ids: Set[int]) -> Rules:
    """Defines `thinking`, up to and with its end tag. The output cannot end inside it."""
    format = thinking.format
    opening = ""
    if thinking.phase is Phase.UNDECIDED:
        opening = tag_rule(format.start_tag, thinking.start_token_id)
    if budget is not None and None in (thinking.start_token_id, thinking.end_token_id):
        raise InvalidRequest(
            f"thinking_token_budget needs a token for each of {format.start_tag} and "
            f"{format.end_tag}, and this model's vocabulary lacks one"
        )
    if thinking.end_token_id is None:
        return {
            "thinking": f"{opening} thoughts",
            "thoughts[lazy]": f"{ANY_TEXT} {literal(format.end_tag)}",
        }
    # Unlike a pattern, a range of ids is counted in tokens, and takes added tokens too. llguidance
    # nests a counted repetition, so that its rules grow only with the logarithm of the budget.
    excluded = ",".join(map(str, sorted({thinking.end_token_id, *eos_token_ids})))
    repetition = "*" if budget is None else f"{{0,{budget}}}"
    thoughts = "" if budget == 0 else f"<[^{excluded}]>{repetition}"
    return {"thinking": f"{opening} {thoughts} <[{thinking.end_token_id}]>"}


def _answer_rules(
    structured: StructuredOutputs | None,
    tool_use: ToolUse,
    format: ToolFormat,
    tokenizer: Tokenizer,
    thinking: Thinking | None,
) -> Rules:
    """Defines `answer`: all that follows the thinking."""
    rules = _tool_call_rules(tool_use, format, tokenizer) if tool_use.callable_tools else {}
    if tool_use.choice == "required":
        return rules | {"answer": "calls"}
    if structured:
        answer = "calls | structured" if rules else "structured"
        return rules | {"answer": answer, "structured": _structured_rule(structured)}
    return rules | _free_text_rules(format, tokenizer, thinking)


def _structured_rule(structured: StructuredOutputs) -> str:
    if structured.choice:
        return " | ".join(literal(choice) for choice in structured.choice)
    if structured.regex is not None:
        return f"/{regex_to_lark(structured.regex, '')}/" if structured.regex else '""'
    schema = {"type": "object"} if structured.json_object else structured.json_schema
    try:
        if isinstance(schema, str):
            schema = json.loads(schema)
        if not isinstance(schema, dict):
            raise ValueError("it is not an object")
        return json_rule(schema, lenient=not structured.strict)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the JSON schema cannot be read: {error}") from None


def _tool_call_rules(tool_use: ToolUse, format: ToolFormat, tokenizer: Tokenizer) -> Rules:
    """Defines `calls`, and for a format with tags `rest`: all that follows the first start tag."""
    if format is QWEN_XML:
        rules = xml_call_rules(tool_use.callable_tools)
    else:
        rules = _json_call_rules(tool_use, format)
    if not format.start_tag:
        return rules | {"calls": "call"}
    start_tag = tag_rule(format.start_tag, tokenizer.token_to_id(format.start_tag))
    end_tag = tag_rule(format.end_tag, tokenizer.token_to_id(format.end_tag))
    allows_several = tool_use.parallel and not tool_use.named
    return rules | {
        "opened": f'"\\n" call "\\n" {end_tag}',
        "rest": f'opened ("\\n" {start_tag} opened)*' if allows_several else "opened",
        "calls": f"{start_tag} rest",
    }


def _json_call_rules(tool_use: ToolUse, format: ToolFormat) -> Rules:
    rules = {}
    objects = []
    for index, tool in enumerate(tool_use.callable_tools):
        schema = {"type": "object"} | (tool.parameters or _NO_PARAMETERS)
        # Only a strict tool is refused for a keyword that llguidance cannot enforce.
        rules[f"arguments_{index}"] = json_rule(schema, lenient=not tool.strict)
        name = json.dumps(tool.name, ensure_ascii=False)
        head = f'{{"name": {name}, "{format.arguments_key}": '
        objects.append(f'{literal(head)} arguments_{index} "}}"')
    return rules | {"call": " | ".join(objects)}


def _free_text_rules(format: ToolFormat, tokenizer: Tokenizer, thinking: Thinking | None) -> Rules:
    """Any text is allowed, but a tool call that is begun must be well formed."""
    if not format.start_tag:  # An answer that begins with a brace is a call.
        return {"answer": r"calls | /[^{\s](?s:.*)/"}
    if tokenizer.token_to_id(format.start_tag) is None:  # The tag is ordinary text.
        lead = f"TEXT {literal(format.start_tag)}"
        return {"answer": "TEXT | lead rest", "lead[lazy]": lead, "TEXT": ANY_TEXT}
    reserved = [format.start_tag, format.end_tag]
    if thinking:  # Otherwise the model could think in its answer, past the budget.
        reserved.append(thinking.format.start_tag)
    # Other tags are tokens too. No pattern matches those, so each is allowed by its id.
    other_tags = [
        f"<[{token_id}]>"
        for token_id, token in tokenizer.get_added_tokens_decoder().items()
        if not token.special and token.content not in reserved
    ]
    text = " | ".join(["TEXT", *other_tags])
    return {"answer": f"({text})* calls?", "TEXT": "/(?s:.+)/"}
