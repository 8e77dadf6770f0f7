"""What all objects of a body share: how a null, and a field that we do not know, are read."""

from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, TypeVar, Union

from pydantic import BaseModel, create_model, model_validator

from tectum.protocol.nested_fields import is_harmless
from tectum.runtime.errors import quoted

T = TypeVar("T")


class OpenAIBaseModel(BaseModel):
    """As in OpenAI's API, a field that is null is the same as one that is left out."""

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None}


class NestedObject(BaseModel, extra="forbid", json_schema_extra={"additionalProperties": True}):
    """Leaves out nulls and harmless fields, and refuses any other that it does not declare."""

    @model_validator(mode="before")
    @classmethod
    def _without_harmless_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        declared = _declared_names(cls)
        return {
            name: value
            for name, value in given.items()
            if value is not None and (name in declared or not is_harmless(name, value))
        }


def model_of(given: object, models: Mapping[str, T], default_type: str | None = None) -> T:
    """The one that the object's `type` names."""
    kind = (given.get("type") or default_type) if isinstance(given, dict) else None
    if not isinstance(kind, str) or kind not in models:
        raise ValueError(f"its type is {quoted(kind)}, and must be one of {', '.join(models)}")
    return models[kind]


def any_of_types(models: Mapping[str, type[BaseModel]], default_type: str = "") -> Any:
    """For /openapi.json: what `model_of` takes, with the field `type` that the models leave out."""
    typed = [
        create_model(
            f"{model.__name__}.{kind}",
            __base__=model,
            type=(Literal[kind], kind if kind == default_type else ...),  # type: ignore[arg-type]
        )
        for kind, model in models.items()
    ]
    return Union[(*typed,)]


def in_a_list(content: Any) -> Any:
    """Content may be a string, instead of a list of parts."""
    return [content] if isinstance(content, str) else content


@cache
def _declared_names(model: type[BaseModel]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in model.model_fields.items())
