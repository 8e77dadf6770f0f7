"""The smallest pieces of a grammar, in llguidance's dialect of Lark."""

import json
from typing import Any

from tectum.gateway.output.tools.parameter_types import ToolSchema
from tectum.gateway.prompt.lenient_schema import without_unenforceable
from tectum.gateway.request import Json, Tool
from tectum.runtime.errors import InvalidRequest

MAX_GRAMMAR_CHARACTERS = 2**20
# The spacing of JSON is fixed, because a model that may write any whitespace can get stuck on it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}

Rules = dict[str, str]  # Each rule's body, by its name.

ANY_TEXT = "/(?s:.*)/"


def check_grammar_length(characters: int) -> None:
    if characters > MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequest(
            f"the schemas come to {characters} characters, over the limit of "
            f"{MAX_GRAMMAR_CHARACTERS}"
        )


def json_rule(schema: Json, *, lenient: bool) -> str:
    if lenient:
        schema = without_unenforceable(schema)
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | {"lenient": lenient}})


def tag_rule(tag: str, token_id: int | None) -> str:
    """The tag as a single token if the vocabulary has it, and otherwise as text."""
    return literal(tag) if token_id is None else f"<[{token_id}]>"


def literal(text: str) -> str:
    # Lark's strings are JSON's, except that DEL must be escaped too.
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def arguments_schema(tool: Tool) -> Json:
    return {"type": "object"} | (tool.parameters or _NO_PARAMETERS)


def standalone_schema(schema: ToolSchema, property_schema: Json) -> Json:
    """A property's schema, with the parts of the tool's that it refers to as its own $defs."""
    names: dict[str, str] = {}  # By reference.
    pending: list[str] = []

    def relinked(node: Any) -> Any:
        if isinstance(node, list):
            return [relinked(item) for item in node]
        if not isinstance(node, dict):
            return node
        copy = {key: relinked(value) for key, value in node.items()}
        # A reference that leads nowhere is left for llguidance to report.
        if schema.target(reference := node.get("$ref")) is not None:
            assert isinstance(reference, str)
            if reference not in names:
                names[reference] = f"part_{len(names)}"
                pending.append(reference)
            copy["$ref"] = f"#/$defs/{names[reference]}"
        return copy

    standalone: Json = relinked(property_schema)
    definitions = {}
    characters = 0
    while pending:
        reference = pending.pop()
        definitions[names[reference]] = definition = relinked(schema.target(reference))
        characters += len(str(definition))
        check_grammar_length(characters)
    return standalone | {"$defs": definitions} if definitions else standalone
