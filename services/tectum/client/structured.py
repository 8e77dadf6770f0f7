"""A pydantic class as the schema of an answer, and the answer as an object of that class."""

from dataclasses import replace
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from tectum.client.outputs import CompletionOutput, RequestOutput
from tectum.client.sampling_params import SamplingParams, StructuredOutputsParams
from tectum.runtime.errors import InvalidRequest

Parsed = TypeVar("Parsed", bound=BaseModel)


class UnparsedAnswer(ValueError):
    """The model answered, but not with an object of the class. `output` is what it wrote."""

    def __init__(self, message: str, output: CompletionOutput | None = None) -> None:
        super().__init__(message)
        self.output = output


class TruncatedAnswer(UnparsedAnswer):
    """max_tokens, or the end of the context, cut the JSON."""


def with_schema(sampling: SamplingParams | None, schema: type[BaseModel]) -> SamplingParams:
    sampling = sampling or SamplingParams(max_tokens=None)
    if sampling.n != 1 or sampling.structured_outputs:
        raise InvalidRequest("parse gives one object, so it takes neither n nor structured_outputs")
    # What a grammar cannot enforce, such as a set's unique items, pydantic checks afterwards.
    structure = StructuredOutputsParams(json=schema, strict=False)
    return replace(sampling, structured_outputs=structure)


def parsed(result: RequestOutput, schema: type[Parsed]) -> Parsed:
    (output,) = result.outputs
    try:
        return schema.model_validate_json(output.text)
    except ValidationError as error:
        if output.finish_reason == "length":
            raise TruncatedAnswer(
                f"max_tokens cut the JSON after {len(output.token_ids)} tokens; raise it, or set "
                "it to None for all of the context that is left",
                output,
            ) from None
        raise UnparsedAnswer(f"the answer is not a {schema.__name__}: {error}", output) from error
