"""How tokens are chosen, with vLLM's names."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from tectum.client.closed_schemas import schema_of
from tectum.v1 import inference_pb2 as api


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Set exactly one of json, json_object, regex and choice."""

    json: Mapping[str, Any] | str | type[BaseModel] | None = None
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] = ()
    strict: bool | None = None  # False leaves out the keywords that cannot be enforced.


@dataclass(kw_only=True)
class SamplingParams:
    """None leaves a setting to the model's generation config."""

    n: int = 1
    max_tokens: int | None = 16  # None allows all of the context that is left.
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None  # For a chat. After so many, the thinking is ended.

    def message(self) -> api.Sampling:
        fields = dict(vars(self))
        if isinstance(self.stop, str):
            fields["stop"] = [self.stop]
        if self.structured_outputs:
            structure = dict(vars(self.structured_outputs))
            if isinstance(schema := structure["json"], type) and issubclass(schema, BaseModel):
                structure["json"] = schema_of(schema)
            if isinstance(structure["json"], Mapping):
                structure["json"] = json.dumps(structure["json"])
            fields["structured_outputs"] = structure
        return api.Sampling(**fields)
