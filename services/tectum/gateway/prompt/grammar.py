"""Structured outputs and forced tool calls as one grammar, in llguidance's dialect of Lark."""

import json

from llguidance import regex_to_lark
from tokenizers import Tokenizer

from tectum.gateway.output.tools.formats import ToolFormat
from tectum.gateway.request import Json, StructuredOutputs, Tool, ToolUse
from tectum.runtime.errors import InvalidRequest

MAX_GRAMMAR_CHARACTERS = 2**20
# A model that may write any whitespace sometimes writes nothing else.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def build_grammar(
    structure: StructuredOutputs | None, tool_use: ToolUse, format: ToolFormat, tokenizer: Tokenizer
) -> str:
    """Empty if the answer is free."""
    tools, required = tool_use.callable_tools, tool_use.choice == "required"
    if not (structure or required or any(tool.strict for tool in tools)):
        return ""
    rules = _call_rules(tool_use, format, tokenizer) if tools else {}
    if required:
        rules["start"] = "calls"
    elif structure:
        rules |= {"start": "calls | answer" if tools else "answer", "answer": _answer(structure)}
    else:
        rules |= _free_text_rules(format, tokenizer)
    grammar = "\n".join(f"{name}: {body}" for name, body in rules.items())
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequest(
            f"the schemas come to {len(grammar)} characters, over the limit of "
            f"{MAX_GRAMMAR_CHARACTERS}"
        )
    return grammar


def _answer(structure: StructuredOutputs) -> str:
    if structure.choice:
        return " | ".join(map(_literal, structure.choice))
    if structure.regex is not None:
        return f"/{regex_to_lark(structure.regex, '')}/" if structure.regex else '""'
    schema = {"type": "object"} if structure.json_object else structure.json_schema
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(schema, dict):
            raise ValueError("it is not an object")
        return _json(schema)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the JSON schema cannot be read: {error}") from None


def _call_rules(tool_use: ToolUse, format: ToolFormat, tokenizer: Tokenizer) -> dict[str, str]:
    rules = {f"arguments_{i}": _arguments(tool) for i, tool in enumerate(tool_use.callable_tools)}
    heads = (
        f'{{"name": {json.dumps(t.name, ensure_ascii=False)}, "{format.arguments_key}": '
        for t in tool_use.callable_tools
    )
    rules["object"] = " | ".join(
        f'{_literal(head)} arguments_{i} "}}"' for i, head in enumerate(heads)
    )
    if not format.opening:
        return rules | {"calls": "object"}
    opening, closing = (_tag(tag, tokenizer) for tag in (format.opening, format.closing))
    more = f' ("\\n" {opening} opened)*' if tool_use.parallel and not tool_use.named else ""
    return rules | {
        "opened": f'"\\n" object "\\n" {closing}',
        "rest": f"opened{more}",
        "calls": f"{opening} rest",
    }


def _free_text_rules(format: ToolFormat, tokenizer: Tokenizer) -> dict[str, str]:
    """Any text, but a call that is begun must be well formed."""
    if not format.opening:
        return {"start": r"calls | /[^{\s](?s:.*)/"}
    if tokenizer.token_to_id(format.opening) is None:
        lead = f"TEXT {_literal(format.opening)}"
        return {"start": "TEXT | lead rest", "lead[lazy]": lead, "TEXT": "/(?s:.*)/"}
    # Tags such as <think> are tokens of their own, which no pattern matches.
    added = tokenizer.get_added_tokens_decoder().items()
    tags = [
        f"<[{i}]>"
        for i, t in added
        if not t.special and t.content not in (format.opening, format.closing)
    ]
    return {"start": f"({' | '.join(['TEXT', *tags])})* calls?", "TEXT": "/(?s:.+)/"}


def _arguments(tool: Tool) -> str:
    # Only a strict tool is refused for a keyword that cannot be enforced.
    return _json({"type": "object"} | (tool.parameters or _NO_PARAMETERS), lenient=not tool.strict)


def _json(schema: Json, *, lenient: bool = False) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | {"lenient": lenient}})


def _tag(tag: str, tokenizer: Tokenizer) -> str:
    token_id = tokenizer.token_to_id(tag)
    return _literal(tag) if token_id is None else f"<[{token_id}]>"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
