"""The types of a tool's parameters, for a format whose values do not show their own.

A schema is the client's input, so any keyword may have a value of any type, and references may go
in circles. What cannot be understood is taken to allow anything.
"""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from tectum.gateway.request import Json


class Kind(enum.Enum):
    STRING = enum.auto()
    NUMBER = enum.auto()
    BOOLEAN = enum.auto()
    NULL = enum.auto()
    OBJECT = enum.auto()
    ARRAY = enum.auto()


ALL_KINDS = frozenset(Kind)
# Hand-written schemas often have Python's names for types.
_KIND_BY_NAME = {
    **dict.fromkeys(("string", "str"), Kind.STRING),
    **dict.fromkeys(("number", "integer", "int", "float"), Kind.NUMBER),
    **dict.fromkeys(("boolean", "bool"), Kind.BOOLEAN),
    **dict.fromkeys(("object", "dict"), Kind.OBJECT),
    **dict.fromkeys(("array", "list", "tuple"), Kind.ARRAY),
    "null": Kind.NULL,
}
_KIND_BY_CLASS = {
    str: Kind.STRING,
    int: Kind.NUMBER,
    float: Kind.NUMBER,
    bool: Kind.BOOLEAN,
    dict: Kind.OBJECT,
    list: Kind.ARRAY,
    type(None): Kind.NULL,
}

_COMBINERS = ("$ref", "allOf", "anyOf", "oneOf")
# Of keywords like these, llguidance alone knows what they allow, and only in JSON.
HARD_KEYWORDS = (
    *("pattern", "format", "not", "if", "minProperties", "maxProperties", "patternProperties"),
    *("propertyNames", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
)
_KEYWORDS = (
    *_COMBINERS,
    *HARD_KEYWORDS,
    *("type", "nullable", "enum", "const", "minLength", "maxLength"),
    *("properties", "required", "additionalProperties", "items"),
)
# Marks a branch that was merged from two schemas with one keyword, and so has lost a value of it.
CONFLICT = "a keyword that is given twice"
_MAX_SCHEMAS_VISITED = 256
_INDEX = re.compile(r"[0-9]{1,9}")


@dataclass(frozen=True, slots=True)
class ValueType:
    kinds: frozenset[Kind] = ALL_KINDS
    # An enum's strings are strings, even if they look like a value of another of the kinds.
    # There is a set for each enum, shared by all the parameters that refer to it.
    listed_strings: tuple[frozenset[str], ...] = ()
    # A grammar has the model put these strings in quotes, as JSON: either it could not otherwise
    # enforce their schema, or they could not be told from the numbers or objects beside them.
    quotes_strings: bool = False


@dataclass(frozen=True, slots=True)
class ParameterTypes:
    declared: Mapping[str, ValueType] = field(default_factory=dict)
    others: ValueType = ValueType()

    def of(self, name: str) -> ValueType:
        return self.declared.get(name, self.others)


class ToolSchema:
    """A tool's `parameters`. The work for one property is bounded, whatever that refers to."""

    def __init__(self, parameters: Json | None) -> None:
        self._root = parameters or {}
        self._enums: dict[int, ValueType] = {}  # By the id of the list, which many may refer to.
        self.root_branches = self.branches(self._root)
        self.properties: Json = {}
        self.additional: Any = None  # The schema of the parameters that are not declared.
        for branch in self.root_branches:
            if isinstance(declared := branch.get("properties"), dict):
                for name, schema in declared.items():
                    earlier = self.properties.get(name, schema)
                    is_same = earlier is schema
                    self.properties[name] = schema if is_same else {"anyOf": [earlier, schema]}
            self.additional = branch.get("additionalProperties", self.additional)

    def parameter_types(self) -> ParameterTypes:
        declared = {name: self.value_type(schema) for name, schema in self.properties.items()}
        if self.properties and not self.additional:  # The model has made the parameter up.
            return ParameterTypes(declared, ValueType(frozenset([Kind.STRING])))
        return ParameterTypes(declared, self.value_type(self.additional))

    def value_type(self, schema: Any) -> ValueType:
        kinds: frozenset[Kind] = frozenset()
        listed_strings: tuple[frozenset[str], ...] = ()
        has_hard_strings = False
        for branch in self.branches(schema):
            of_branch = self.branch_type(branch)
            is_hard = any(keyword in branch for keyword in (*HARD_KEYWORDS, CONFLICT))
            if of_branch.kinds == ALL_KINDS and not is_hard:
                return ValueType()
            kinds |= of_branch.kinds
            listed_strings += of_branch.listed_strings
            has_hard_strings |= is_hard and Kind.STRING in of_branch.kinds
        is_mixed = Kind.STRING in kinds and bool(kinds & {Kind.NUMBER, Kind.OBJECT, Kind.ARRAY})
        return ValueType(kinds or ALL_KINDS, listed_strings, has_hard_strings or is_mixed)

    def branch_type(self, branch: Json) -> ValueType:
        if "const" in branch:
            return _type_of_values([branch["const"]])
        if isinstance(values := branch.get("enum"), list):
            if id(values) not in self._enums:
                self._enums[id(values)] = _type_of_values(values)
            return self._enums[id(values)]
        names = branch.get("type")
        names = names[: len(_KIND_BY_NAME)] if isinstance(names, list) else [names]
        if kinds := {kind for name, kind in _KIND_BY_NAME.items() if name in names}:
            return ValueType(frozenset(kinds))
        if "properties" in branch or "items" in branch:
            return ValueType(frozenset([Kind.OBJECT if "properties" in branch else Kind.ARRAY]))
        return ValueType()

    def branches(self, schema: Any) -> list[Json]:
        """Schemas without references or combiners, one of which a value must match."""
        found: list[Json] = []
        pending = [_combined({}, schema)]
        num_visited = 0
        while pending:
            branch = pending.pop()
            if branch.pop("nullable", None) is True:  # OpenAPI's way.
                found.append({"type": "null"})
            combiner = next((keyword for keyword in _COMBINERS if keyword in branch), None)
            if combiner is None:
                found.append(branch)
                continue
            value = branch.pop(combiner)
            parts = [self.target(value)] if combiner == "$ref" else value
            parts = parts if isinstance(parts, list) else [parts]
            num_visited += len(parts)
            if num_visited > _MAX_SCHEMAS_VISITED:
                return [{CONFLICT: True}]
            if combiner == "allOf":
                for part in parts:
                    branch = _combined(branch, part)
                pending.append(branch)
            else:
                pending += [_combined(branch, part) for part in reversed(parts)]
        return found

    def target(self, reference: Any) -> Any:
        """The schema that a JSON pointer such as #/$defs/City names, or None."""
        if not isinstance(reference, str) or reference.partition("/")[0] != "#":
            return None
        node: Any = self._root
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            if isinstance(node, list) and _INDEX.fullmatch(key) and int(key) < len(node):
                node = node[int(key)]
            else:
                node = node.get(key) if isinstance(node, dict) else None
        return node


def kind_of(value: Any) -> Kind:
    return _KIND_BY_CLASS[type(value)]


def _type_of_values(values: list[Any]) -> ValueType:
    strings = frozenset(value for value in values if isinstance(value, str))
    return ValueType(frozenset(map(kind_of, values)), (strings,))


def _combined(branch: Json, schema: Any) -> Json:
    """A new branch, with the keywords of both that matter here."""
    if not isinstance(schema, dict):
        return dict(branch)
    added = {keyword: schema[keyword] for keyword in _KEYWORDS if keyword in schema}
    if any(branch[keyword] != added[keyword] for keyword in branch.keys() & added.keys()):
        added[CONFLICT] = True
    return branch | added
