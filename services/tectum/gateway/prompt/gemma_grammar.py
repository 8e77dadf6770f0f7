"""The grammar of Gemma 4's calls, such that what is parsed from them follows the schemas.

llguidance compiles a schema only to JSON, so the usual keywords are compiled here. A value whose
schema has any other is left to llguidance, and is written as JSON, which the parser reads too.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from tectum.gateway.output.tools.gemma_calls import NAME_START
from tectum.gateway.output.tools.parameter_types import ToolSchema
from tectum.gateway.prompt.grammar_rules import (
    Rules,
    arguments_schema,
    check_grammar_length,
    json_rule,
    literal,
    standalone_schema,
)
from tectum.gateway.prompt.lenient_schema import without_unenforceable
from tectum.gateway.request import Json, Tool

_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KEYWORDS_OF_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": _NUMBER_KEYWORDS,
    "integer": _NUMBER_KEYWORDS,
    "array": {"items", "minItems", "maxItems", "prefixItems", "additionalItems"},
    "object": {
        *("properties", "required", "additionalProperties"),
        *("patternProperties", "minProperties", "maxProperties"),
    },
    "boolean": set(),
    "null": set(),
}
# llguidance refuses these in a strict tool, by name, and passes over them in any other.
_UNENFORCEABLE = {
    *("not", "if", "then", "else", "uniqueItems", "contains", "minContains", "maxContains"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
# Any other keyword, such as a description, does not narrow what a schema allows.
_ASSERTIONS = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}.union(
    *_KEYWORDS_OF_TYPE.values()
)
_TYPES_OF_CLASS = {
    str: {"string"},
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    type(None): {"null"},
}
_BARE_KEY = r'[^\s:,{}<"]([^:{}<"]*[^\s:{}<"])?'
# A rule's parameter has this many bits, and each says whether one of the members has been written.
_MAX_MEMBERS = 64


class _NeedsJson(Exception):
    """The schema has a keyword, or a value of one, that is left to llguidance."""


def gemma_call_rules(tools: Sequence[Tool], quote_token_id: int | None) -> Rules:
    """Defines `call`: what stands between a call's two tags."""
    rules: Rules = {}
    characters = 0
    calls = []
    for index, tool in enumerate(tools):
        name = f"arguments_{index}"
        if quote_token_id is None:  # Then nothing but JSON's quotes can end a string for certain.
            rules[name] = json_rule(arguments_schema(tool), lenient=not tool.strict)
        else:
            compiler = _ToolCompiler(tool, name, f"<[{quote_token_id}]>", characters)
            rules |= compiler.compile()
            characters = compiler.characters
        calls.append(f"{literal(NAME_START + tool.name)} {name}")
    return rules | {"call": " | ".join(calls)}


class _ToolCompiler:
    """Each subschema becomes one rule, however often it is referred to."""

    def __init__(self, tool: Tool, name: str, quote: str, characters: int) -> None:
        self.characters = characters  # Of the whole grammar so far.
        self._name = name
        self._quote = quote
        self._lenient = not tool.strict
        root = arguments_schema(tool) | {"type": "object", "nullable": False}
        self._root = without_unenforceable(root) if self._lenient else root
        self._schema = ToolSchema(self._root)
        self._rules: Rules = {}
        self._names = {id(self._root): name}  # By the id of a subschema.
        self._pending: list[Any] = [self._root]

    def compile(self) -> Rules:
        while self._pending:
            schema = self._pending.pop()
            name = self._names[id(schema)]
            try:
                body = " | ".join(self._alternatives(name, schema))
            except _NeedsJson:
                whole = schema if isinstance(schema, dict) else {"allOf": [schema]}
                body = json_rule(standalone_schema(self._schema, whole), lenient=self._lenient)
            if isinstance(schema, dict) and schema.get("nullable") is True:  # OpenAPI's way.
                self._define(f"{name}_not_null", body)
                body = f'{name}_not_null | "null"'
            self._define(name, body)
        return self._rules

    def _define(self, name: str, body: str) -> None:
        self.characters += len(name) + len(body)
        check_grammar_length(self.characters)
        self._rules[name] = body

    def _rule_for(self, schema: Any) -> str:
        if id(schema) not in self._names:
            self._names[id(schema)] = f"{self._name}_{len(self._names)}"
            self._pending.append(schema)
        return self._names[id(schema)]

    def _alternatives(self, name: str, schema: Any) -> list[str]:
        if schema is True:
            schema = {}
        if not isinstance(schema, dict) or (schema.keys() & _UNENFORCEABLE and not self._lenient):
            raise _NeedsJson
        given = {keyword: value for keyword, value in schema.items() if keyword in _ASSERTIONS}
        if given.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:
            return [self._rule_for(branch) for branch in self._branches(given)]
        types = _types(given)
        if given.keys() & {"enum", "const"}:
            return self._listed(given, types)
        return [self._of_type(name, type_name, given) for type_name in types]

    def _branches(self, schema: Json) -> list[Any]:
        (keyword, value), *others = schema.items()
        if others:
            raise _NeedsJson
        if keyword == "$ref" and (target := self._schema.target(value)) is not None:
            return [target]
        is_choice = keyword == "anyOf" or (keyword == "oneOf" and self._lenient)
        if isinstance(value, list) and keyword != "$ref" and (is_choice or len(value) == 1):
            return _not_empty([branch for branch in value if branch is not False])
        raise _NeedsJson

    def _listed(self, schema: Json, types: Sequence[str]) -> list[str]:
        values = [schema["const"]] if "const" in schema else schema["enum"]
        is_plain = len(schema.keys() - {"type"}) == 1 and isinstance(values, list)
        if not is_plain or any(isinstance(value, dict | list) for value in values):
            raise _NeedsJson
        return _not_empty(
            [
                self._quoted(value) if isinstance(value, str) else literal(json.dumps(value))
                for value in values
                if _TYPES_OF_CLASS[type(value)].intersection(types)
            ]
        )

    def _of_type(self, name: str, type_name: str, schema: Json) -> str:
        own = {key: value for key, value in schema.items() if key in _KEYWORDS_OF_TYPE[type_name]}
        match type_name:
            case "string":
                return self._string(own)
            case "array":
                return self._array(own)
            case "object":
                return self._object(name, own)
            case "boolean":
                return '"true" | "false"'
            case "null":
                return '"null"'
        # A number is written as in JSON.
        rule = f"{name}_{type_name}"
        self._define(rule, json_rule(own | {"type": type_name}, lenient=self._lenient))
        return rule

    def _string(self, schema: Json) -> str:
        """No pattern matches a special token, so the text cannot hold the quote that ends it."""
        _require_only(schema, "minLength", "maxLength")
        least, most = _bounds(schema, "minLength", "maxLength")
        if most == 0:
            return self._quoted("")
        text = f"/(?s:.{{{max(least, 1)},{most or ''}}})/"
        return f"{self._quote} {text}{'' if least else '?'} {self._quote}"

    def _array(self, schema: Json) -> str:
        _require_only(schema, "items", "minItems", "maxItems")
        least, most = _bounds(schema, "minItems", "maxItems")
        if isinstance(schema.get("items"), list) or schema.get("items") is False:
            raise _NeedsJson
        if most == 0:
            return '"[" "]"'
        items = item = self._rule_for(schema.get("items", True))
        if most != 1:
            items += f' ("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _object(self, name: str, schema: Json) -> str:
        _require_only(schema, "properties", "required", "additionalProperties")
        properties, required = schema.get("properties", {}), schema.get("required", [])
        additional = schema.get("additionalProperties", True)
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise _NeedsJson
        if not all(isinstance(key, str) for key in required):
            raise _NeedsJson
        if not (properties or required):
            if additional is False:
                return '"{" "}"'
            member = f"/{_BARE_KEY}:/ {self._rule_for(additional)}"
            return f'"{{" ({member} ("," {member})*)? "}}"'
        members = {key: properties.get(key, additional) for key in required}
        num_required = len(members)
        members |= {key: value for key, value in properties.items() if value is not False}
        # Beside declared members, others are written only if the schema asks for them.
        wants_others = schema.get("additionalProperties", False) is not False
        if wants_others or not 0 < len(members) <= _MAX_MEMBERS:
            raise _NeedsJson
        return self._members_in_any_order(name, members, num_required)

    def _members_in_any_order(self, name: str, members: Json, num_required: int) -> str:
        """Each at most once, and the first `num_required` for certain.

        The template sorts keys, so in the schema's order the model would skip those that it meant
        to write later.
        """
        member, more = f"{name}_member", f"{name}_more"
        choices = [
            f"{self._key(key)} {self._rule_for(schema)} {more}::set_bit({bit}) %if bit_clear({bit})"
            for bit, (key, schema) in enumerate(members.items())
        ]
        self._define(f"{member}::_", " | ".join(choices))
        has_required = f" %if is_ones([0:{num_required}])" if num_required else ""
        has_unwritten = f"not(is_ones([0:{len(members)}]))"
        self._define(f"{more}::_", f'"}}"{has_required} | "," {member}::_ %if {has_unwritten}')
        return f'"{{" {member}::0x0' + ("" if num_required else ' | "{" "}"')

    def _key(self, key: str) -> str:
        return literal(f"{key}:") if re.fullmatch(_BARE_KEY, key) else f'{self._quoted(key)} ":"'

    def _quoted(self, text: str) -> str:
        return f"{self._quote} {literal(text) if text else ''} {self._quote}"


def _types(schema: Json) -> list[str]:
    """A schema with no type is narrowed to those that its keywords speak of, if there are any."""
    if "type" not in schema:
        spoken_of = [name for name, own in _KEYWORDS_OF_TYPE.items() if own & schema.keys()]
        return [name for name in spoken_of or _KEYWORDS_OF_TYPE if name != "integer"]
    names = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
    if not all(isinstance(name, str) and name in _KEYWORDS_OF_TYPE for name in names):
        raise _NeedsJson
    return _not_empty(list(dict.fromkeys(names)))


def _bounds(schema: Json, lower: str, upper: str) -> tuple[int, int | None]:
    least, most = schema.get(lower, 0), schema.get(upper)
    if type(least) is not int or least < 0:
        raise _NeedsJson
    if most is not None and (type(most) is not int or most < least):
        raise _NeedsJson
    return least, most


def _require_only(schema: Json, *keywords: str) -> None:
    if schema.keys() - set(keywords):
        raise _NeedsJson


def _not_empty(alternatives: list[Any]) -> list[Any]:
    if not alternatives:
        raise _NeedsJson
    return alternatives
