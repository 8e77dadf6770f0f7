"""Schemas that allow only the properties that they name.

JSON Schema allows others unless it is told not to, and a small model may then invent them until its
context ends. An answer that follows the closed schema also follows the one that was given.
"""

from typing import Any

from pydantic import BaseModel

# With any of these, an object may want or need further properties.
_OPENING = {"additionalProperties", "patternProperties", "unevaluatedProperties", "minProperties"}
_OPENING |= {"dependencies", "dependentRequired", "dependentSchemas", "propertyNames"}
_OPENING |= {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const"}


def closed(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    if "items" in schema:
        schema["items"] = closed(schema["items"])
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (properties and isinstance(properties, dict) and isinstance(required, list)):
        return schema
    if _OPENING.isdisjoint(schema) and all(name in list(properties) for name in required):
        schema["additionalProperties"] = False
    if schema.get("additionalProperties") is False:
        schema["properties"] = {name: closed(value) for name, value in properties.items()}
    return schema


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    """pydantic never combines two of its definitions, so each can be closed by itself."""
    schema: dict[str, Any] = closed(model.model_json_schema())
    if "$defs" in schema:
        schema["$defs"] = {name: closed(value) for name, value in schema["$defs"].items()}
    return schema
