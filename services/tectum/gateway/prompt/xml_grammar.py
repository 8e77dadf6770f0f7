"""The grammar of calls in Qwen's XML, such that what is parsed from them follows the schemas.

Parameters come in the order of the schema, as the keys of structured JSON do.
"""

from collections.abc import Sequence
from typing import Any

from tectum.gateway.output.tools import xml_calls as xml
from tectum.gateway.output.tools.parameter_types import (
    CONFLICT,
    HARD_KEYWORDS,
    Kind,
    ToolSchema,
    ValueType,
)
from tectum.gateway.prompt.grammar_rules import (
    ANY_TEXT,
    Rules,
    check_grammar_length,
    json_rule,
    literal,
    standalone_schema,
)
from tectum.gateway.request import Json, Tool
from tectum.runtime.errors import InvalidRequest, quoted

_VALUE_END = literal(f"\n{xml.PARAMETER_END}\n")
_NEXT_TAG = " | ".join(map(literal, xml.AFTER_PARAMETER))
# An unquoted string is any text at which the parser would not take the value to have ended.
_SHARED_RULES = {
    "ENDS_VALUE": (
        rf"{literal(xml.PARAMETER_END)} /\s*/ ({_NEXT_TAG}) | {literal(xml.FUNCTION_AND_CALL_END)}"
    ),
    "UNQUOTED": f"{ANY_TEXT} & ~({ANY_TEXT} ENDS_VALUE {ANY_TEXT})",
    "any_value[lazy]": f"UNQUOTED {_VALUE_END}",
}
_WORDS = {Kind.BOOLEAN: (True, False), Kind.NULL: (None,)}


def xml_call_rules(tools: Sequence[Tool]) -> Rules:
    """Defines `call`: what stands between a call's two tags."""
    rules = dict(_SHARED_RULES)
    characters = 0
    functions = []
    for tool in tools:
        schema = ToolSchema(tool.parameters)
        if tool.strict:
            _check_enforceable(tool, schema)
        required = _required(schema)
        undeclared = {name: schema.additional for name in required if name not in schema.properties}
        body = [literal(f"{xml.FUNCTION_START}{tool.name}>\n")]
        for name, property_schema in (schema.properties | undeclared).items():
            if property_schema is False:
                continue
            value, new_rules = _value(f"value_{len(rules)}", tool, schema, property_schema)
            rules |= new_rules
            # A definition is repeated for each parameter that uses it, so this can grow fast.
            characters += sum(map(len, new_rules.values()))
            check_grammar_length(characters)
            parameter = literal(f"{xml.PARAMETER_START}{name}>\n") + f" {value}"
            body.append(parameter if name in required else f"({parameter})?")
        is_free_form = tool.parameters and not schema.properties and not required
        if is_free_form and schema.additional is not False:
            value, new_rules = _value(f"value_{len(rules)}", tool, schema, schema.additional)
            rules |= new_rules
            body.append(rf"({literal(xml.PARAMETER_START)} /[^>\n]+>\n/ {value})*")
        functions.append(" ".join([*body, literal(xml.FUNCTION_END)]))
    return rules | {"call": " | ".join(functions)}


def _check_enforceable(tool: Tool, schema: ToolSchema) -> None:
    """Each parameter is constrained by itself, so nothing that ties them together can be."""
    branches = schema.root_branches
    unenforceable = [key for key in (*HARD_KEYWORDS, CONFLICT) if any(key in b for b in branches)]
    if len(branches) > 1:
        unenforceable.append("anyOf or oneOf")
    if unenforceable:
        raise InvalidRequest(
            f"the parameters of the tool {quoted(tool.name)} have {unenforceable[0]} at their top, "
            'which cannot be enforced in XML calls; with "strict": false it is left out'
        )


def _required(schema: ToolSchema) -> dict[str, None]:
    """The names that every branch requires, in order."""
    lists = [branch.get("required") for branch in schema.root_branches]
    names = [[*map(str, given)] if isinstance(given, list) else [] for given in lists] or [[]]
    in_all = set(names[0]).intersection(*names)
    return dict.fromkeys(name for name in names[0] if name in in_all)


def _value(name: str, tool: Tool, schema: ToolSchema, property_schema: Any) -> tuple[str, Rules]:
    """The name of the rule for a value and its closing tag, and the new rules that it needs."""
    value_type = schema.value_type(property_schema)
    if value_type == ValueType():
        return "any_value", {}
    branches = schema.branches(property_schema)
    is_unquoted = Kind.STRING in value_type.kinds and not value_type.quotes_strings
    unlisted = [branch for branch in branches if _listed(branch) is None]
    if is_unquoted and any(_unquoted_strings(schema, b) == ["UNQUOTED"] for b in unlisted):
        return "any_value", {}
    words = [literal(str(word)) for branch in branches for word in _words(schema, branch)]
    if is_unquoted:
        strings = [text for branch in branches for text in _unquoted_strings(schema, branch)]
        return name, {f"{name}[lazy]": f"({' | '.join([*strings, *words])}) {_VALUE_END}"}
    as_json = json_rule(standalone_schema(schema, property_schema), lenient=not tool.strict)
    either = " | ".join([f"{name}_json", *words])
    return name, {f"{name}_json": as_json, name: f"({either}) {_VALUE_END}"}


def _listed(branch: Json) -> list[Any] | None:
    if "const" in branch:
        return [branch["const"]]
    return branch["enum"] if isinstance(branch.get("enum"), list) else None


def _words(schema: ToolSchema, branch: Json) -> list[bool | None]:
    """The booleans and nulls that a branch allows. The model writes them as Python does."""
    if (listed := _listed(branch)) is not None:
        return [value for value in listed if value is None or isinstance(value, bool)]
    kinds = schema.branch_type(branch).kinds
    return [word for kind, words in _WORDS.items() if kind in kinds for word in words]


def _unquoted_strings(schema: ToolSchema, branch: Json) -> list[str]:
    if (listed := _listed(branch)) is not None:
        return [literal(value) for value in listed if isinstance(value, str)]
    if Kind.STRING not in schema.branch_type(branch).kinds:
        return []
    least, most = branch.get("minLength", 0), branch.get("maxLength", "")
    if (least, most) == (0, ""):
        return ["UNQUOTED"]
    if not (isinstance(least, int) and (most == "" or isinstance(most, int))):
        raise InvalidRequest(
            f"minLength and maxLength are {quoted(least)} and {quoted(most)}, but must be integers"
        )
    return [f"(UNQUOTED & /(?s:.{{{least:d},{most}}})/)"]
