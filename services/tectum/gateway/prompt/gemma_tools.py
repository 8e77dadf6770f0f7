"""Tools in a form of which Gemma 4's template leaves nothing out.

Of a schema, that template shows only types, descriptions, strings' enums, items, properties and
what is required. Every other keyword is added to the nearest description, as JSON.
"""

import json
from collections.abc import Callable
from typing import Any

from tectum.gateway.request import Json, Tool

# These tell the model nothing that it does not see anyway.
_IDLE_KEYWORDS = ("title", "$schema", "$comment")
_NULL = {"type": "null"}
# The template's first revision skips a property with one of these names.
_KEYWORD_NAMES = ("description", "type", "properties", "required", "nullable")

Disguise = Callable[[str], str]  # Makes a word differ for the template, but not for the model.


def fully_shown(tool: Tool, disguise: Disguise) -> Tool:
    if not tool.parameters:
        return tool
    # Without a type, the template leaves the brace of the parameters open.
    rest = _informative(tool.parameters)
    if rest.get("type") == "object":
        del rest["type"]
    parameters = {"type": "object"} | _take_members(rest, disguise)
    description = _described(tool.description or "", rest, "Its parameters also follow")
    return tool.model_copy(update={"parameters": parameters, "description": description})


def _property(schema: Any, disguise: Disguise) -> Json:
    if not isinstance(schema, dict):
        schema = {} if schema is True else {"allOf": [schema]}
    rest = _informative(_with_nullable(schema))
    shown = _take(rest, type=str, description=str, nullable=bool)
    if "type" not in shown and rest.keys() & {"properties", "items"}:
        shown["type"] = "object" if "properties" in rest else "array"
    match shown.get("type", "").lower():
        case "string":
            shown |= _take(rest, enum=list)
        case "object":
            shown |= _take_members(rest, disguise)
        case "array" if isinstance(items := rest.get("items"), dict) and _is_printable(items):
            shown["items"] = _items(rest.pop("items"), disguise)
    if rest:
        shown["description"] = _described(shown.get("description", ""), rest, "It follows")
    return shown


def _items(schema: Json, disguise: Disguise) -> Json:
    """The template prints all keywords of an array's items, but not all of their properties'."""
    if "properties" not in schema:
        return schema
    return schema | _take_members({"properties": schema["properties"]}, disguise)


def _is_printable(items: Json) -> bool:
    kinds = {"properties": (dict,), "required": (list,), "type": (str, list)}
    return all(isinstance(items[key], kind) for key, kind in kinds.items() if key in items)


def _take_members(rest: Json, disguise: Disguise) -> Json:
    members = _take(rest, properties=dict, required=list)
    members["properties"] = {
        disguise(name) if name in _KEYWORD_NAMES else name: _property(schema, disguise)
        for name, schema in members.get("properties", {}).items()
    }
    return members


def _take(rest: Json, **kinds: type) -> Json:
    """Moves out the keywords whose values are of the kind that the template expects."""
    return {key: rest.pop(key) for key, kind in kinds.items() if isinstance(rest.get(key), kind)}


def _with_nullable(schema: Json) -> Json:
    """An optional value as OpenAPI writes it, which is the form that the template knows."""
    types, branches = schema.get("type"), schema.get("anyOf")
    if isinstance(types, list) and len(others := [name for name in types if name != "null"]) == 1:
        return schema | {"type": others[0]} | ({"nullable": True} if "null" in types else {})
    if isinstance(branches, list) and len(branches) == 2 and _NULL in branches:
        other = branches[1 - branches.index(_NULL)]
        outer = _informative({key: value for key, value in schema.items() if key != "anyOf"})
        if isinstance(other, dict) and not other.keys() & outer.keys():
            return other | outer | {"nullable": True}
    return schema


def _informative(schema: Json) -> Json:
    kept = {key: value for key, value in schema.items() if key not in _IDLE_KEYWORDS}
    if kept.get("additionalProperties") is False:
        del kept["additionalProperties"]
    return kept


def _described(description: str, keywords: Json, lead: str) -> str:
    if not keywords:
        return description
    return f"{description}\n{lead} this schema: {json.dumps(keywords, ensure_ascii=False)}".lstrip()
