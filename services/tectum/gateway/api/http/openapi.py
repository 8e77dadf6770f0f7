"""/openapi.json, made from the models that validate each route's body."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from tectum.gateway.request import GenerationOptions, Json

_ERRORS = {
    "400": "It can never be served. The message names the field or the limit.",
    "401": "The API key is missing or wrong.",
    "404": "The model is not served.",
    "429": "The queue is full. Retry-After says when to try again.",
    "503": "No pod is ready, or what the request waits for is stuck.",
}
_KEYS = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


@dataclass(frozen=True)
class Operation:
    path: str
    summary: str
    body: type[BaseModel] | None = None  # With a body it is a POST, and otherwise a GET.


def openapi_document(
    operations: Sequence[Operation], *, version: str, root_path: str, needs_key: bool
) -> Json:
    bodies = [operation.body for operation in operations if operation.body]
    models: list[type[BaseModel]] = [*dict.fromkeys(bodies), GenerationOptions]
    _, definitions = models_json_schema(
        [(model, "validation") for model in models],
        ref_template="#/components/schemas/{model}",
    )
    schemas = definitions["$defs"]
    for schema in schemas.values():
        schema.pop("description", None)  # A class's docstring is written for those who change it.
    options = dict(schemas.pop(GenerationOptions.__name__)["properties"])
    del options["prompt_logprobs"]  # Only gRPC takes it.
    options["stop"] = {"anyOf": [{"type": "string"}, options["stop"]]}
    for body in bodies:
        if body.model_config.get("extra") == "allow":  # It passes the rest to the options.
            schema = schemas[body.__name__]
            schema["properties"] = options | schema["properties"]
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tectum", "version": version},
        "servers": [{"url": root_path or "/"}],
        "paths": {operation.path: _path_item(operation, schemas) for operation in operations},
        "components": {"schemas": schemas, "securitySchemes": _KEYS},
        "security": [{name: []} for name in _KEYS] if needs_key else [],
    }


def _path_item(operation: Operation, schemas: Json) -> Json:
    answer: Json = {"description": "The answer."}
    described: Json = {"summary": operation.summary, "responses": {"200": answer}}
    if "{name}" in operation.path:
        name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
        described["parameters"] = [name]
    if operation.body is None:
        return {"get": described}
    model = operation.body.__name__
    schema = {"$ref": f"#/components/schemas/{model}"}
    answer["content"] = {"application/json": {"schema": {"type": "object"}}}
    if "stream" in schemas[model]["properties"]:
        answer["content"]["text/event-stream"] = {"schema": {"type": "string"}}
    described["requestBody"] = {
        "required": True,
        "content": {"application/json": {"schema": schema}},
    }
    described["responses"] |= {status: {"description": text} for status, text in _ERRORS.items()}
    return {"post": described}
