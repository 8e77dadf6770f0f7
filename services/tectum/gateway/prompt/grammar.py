"""Structured outputs, forced tool calls and a budget for thinking as one grammar for llguidance.

Decode knows nothing of thinking: that a schema waits for its end, and the budget, are rules like
any other. So they hold in every choice and after a failover, on decode pods of any version.
"""

import json
from collections.abc import Iterable, Set

from llguidance import regex_to_lark
from tokenizers import Tokenizer

from tectum.gateway.output.reasoning import Phase, Thinking
from tectum.gateway.output.tools.formats import GEMMA4, QWEN_XML, ToolFormat
from tectum.gateway.output.tools.gemma_calls import QUOTE
from tectum.gateway.prompt.gemma_grammar import gemma_call_rules
from tectum.gateway.prompt.grammar_rules import (
    ANY_TEXT,
    Rules,
    arguments_schema,
    check_grammar_length,
    json_rule,
    literal,
    tag_rule,
)
from tectum.gateway.prompt.tokenizer import ChatTokenizer
from tectum.gateway.prompt.xml_grammar import xml_call_rules
from tectum.gateway.request import StructuredOutputs, ToolUse
from tectum.runtime.errors import InvalidRequest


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
    is_answering = thinking is None or thinking.phase is Phase.ANSWERING
    if constrains_answer(structured, tool_use):
        thinking = None if is_answering else thinking
        rules = _answer_rules(structured, tool_use, format, tokenizer.backend, thinking)
        if thinking:
            rules |= _thinking_rules(thinking, thinking_budget, tokenizer.stop_token_ids)
            optional = "?" if thinking.phase is Phase.UNDECIDED else ""
            rules["start"] = f"(thinking {literal(thinking.format.separator)}){optional} answer"
        else:
            rules["start"] = "answer"
    elif thinking and thinking_budget is not None:
        if is_answering and not thinking.format.may_reopen:
            return ""
        rules = _budget_rules(thinking, thinking_budget, tokenizer.stop_token_ids)
    else:
        return ""
    grammar = "\n".join(f"{name}: {body}" for name, body in rules.items())
    check_grammar_length(len(grammar))
    return grammar


def _budget_rules(thinking: Thinking, budget: int, eos_token_ids: Set[int]) -> Rules:
    """The answer is free, except that it cannot open the thinking again."""
    rules = _thinking_rules(thinking, budget, eos_token_ids)
    not_start = f"<[^{thinking.start_token_id}]>"
    answer = f"{not_start}*" if thinking.format.may_reopen else "<[*]>*"
    starts = {
        Phase.UNDECIDED: f"thinking {answer} | ({not_start} {answer})?",
        Phase.THINKING: f"thinking {answer}",
        Phase.ANSWERING: answer,
    }
    return rules | {"start": starts[thinking.phase]}


def _thinking_rules(thinking: Thinking, budget: int | None, eos_token_ids: Set[int]) -> Rules:
    """Defines `thinking`, up to and with its end tag. The output cannot end inside it."""
    format = thinking.format
    opening = ""
    if thinking.phase is Phase.UNDECIDED:
        opening = tag_rule(format.start_tag, thinking.start_token_id)
        if format.label:
            opening += f" {literal(format.label)}"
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
    elif format is GEMMA4:
        rules = gemma_call_rules(tool_use.callable_tools, tokenizer.token_to_id(QUOTE))
    else:
        rules = _json_call_rules(tool_use, format)
    if not format.start_tag:
        return rules | {"calls": "call"}
    start_tag = tag_rule(format.start_tag, tokenizer.token_to_id(format.start_tag))
    end_tag = tag_rule(format.end_tag, tokenizer.token_to_id(format.end_tag))
    allows_several = tool_use.parallel and not tool_use.named
    layout = literal(format.layout) if format.layout else ""
    return rules | {
        "opened": f"{layout} call {layout} {end_tag}",
        "rest": f"opened ({layout} {start_tag} opened)*" if allows_several else "opened",
        "calls": f"{start_tag} rest",
    }


def _json_call_rules(tool_use: ToolUse, format: ToolFormat) -> Rules:
    rules = {}
    objects = []
    for index, tool in enumerate(tool_use.callable_tools):
        # Only a strict tool is refused for a keyword that llguidance cannot enforce.
        rules[f"arguments_{index}"] = json_rule(arguments_schema(tool), lenient=not tool.strict)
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
        token_id
        for token_id, token in tokenizer.get_added_tokens_decoder().items()
        if not token.special and token.content not in reserved
    ]
    text = f"TEXT | <[{_as_ranges(other_tags)}]>" if other_tags else "TEXT"
    return {"answer": f"({text})* calls?", "TEXT": "/(?s:.+)/"}


def _as_ranges(token_ids: Iterable[int]) -> str:
    """A vocabulary may have thousands of added tokens, too many to be alternatives of a rule."""
    ids = set(token_ids)
    firsts = sorted(token_id for token_id in ids if token_id - 1 not in ids)
    lasts = sorted(token_id for token_id in ids if token_id + 1 not in ids)
    return ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
