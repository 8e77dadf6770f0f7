"""Request bodies. A field that could change the answer is either honoured or refused."""

from abc import abstractmethod
from typing import Any, Literal

from pydantic import ConfigDict, Field, StrictInt, field_validator

from tectum.gateway.api.http.objects import NestedObject, OpenAIBaseModel
from tectum.gateway.api.openai.messages import Chat, ChatMessage, TemplateOptions
from tectum.gateway.request import (
    MAX_TOP_LOGPROBS,
    GenerationOptions,
    GenerationRequest,
    Json,
    RawPrompt,
)
from tectum.runtime.audio import AUDIO_IS_NOT_SERVED, audio_refusal
from tectum.runtime.errors import InvalidRequest, quoted

MAX_PROMPTS = 256

# Clients send these by habit. They are accepted at the one value that changes nothing.
_NEUTRAL: Json = {
    "add_special_tokens": False,
    "bad_words": [],
    "best_of": 1,
    "echo": False,
    "modalities": ["text"],
    "prompt_logprobs": None,
    "spaces_between_special_tokens": True,
    "suffix": "",
}
# These are hints or labels that no model here reads, so any value is accepted.
_IGNORED = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
    "verbosity",
}
# vLLM's older names for the fields of structured_outputs.
_GUIDED = {"guided_json": "json", "guided_regex": "regex", "guided_choice": "choice"}
# For each request, pydantic would make a deep copy of a default that is not frozen.
_FROZEN = ConfigDict(frozen=True)


class StreamOptions(NestedObject):
    model_config = _FROZEN

    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(NestedObject):
    model_config = _FROZEN

    json_schema: Json | None = Field(default=None, alias="schema")
    description: str = ""  # The model is shown neither this nor the schema.
    strict: bool | None = None


class ResponseFormat(NestedObject):
    model_config = _FROZEN

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema = NamedSchema()
    strict: bool = True  # It belongs in json_schema, but some clients put it here.

    def structured_outputs(self) -> Json | None:
        named = self.json_schema
        if self.type == "json_schema":
            if named.json_schema is None:
                raise InvalidRequest("response_format.json_schema.schema is required")
            strict = self.strict if named.strict is None else named.strict
            return {"json": named.json_schema, "strict": strict}
        if named.json_schema:
            raise InvalidRequest(
                f"response_format.json_schema needs the type 'json_schema', not {self.type!r}"
            )
        return {"json_object": True} if self.type == "json_object" else None


class WithOptions(OpenAIBaseModel, extra="allow"):
    """A body whose undeclared fields go to `GenerationOptions`, which checks them."""

    response_format: ResponseFormat = ResponseFormat(type="text")

    def options(
        self, defaults: Json | None = None, structure: Json | None = None, **overrides: Any
    ) -> GenerationOptions:
        """`structure` is the API's own field for a schema. An override of None is left out."""
        extra = self.model_extra or {}
        if refusal := audio_refusal(extra):
            raise InvalidRequest(f"the body: {refusal}")
        if isinstance(modalities := extra.get("modalities"), list) and "audio" in modalities:
            raise InvalidRequest(f"modalities is {quoted(modalities)}, but {AUDIO_IS_NOT_SERVED}")
        fields = dict(defaults or {})
        constraints = [structure, self.response_format.structured_outputs()]
        for name, value in extra.items():
            if name in _IGNORED or (name == "best_of" and value == extra.get("n")):
                continue
            if name in _NEUTRAL:
                if value != _NEUTRAL[name]:
                    raise InvalidRequest(
                        f"{name} is {quoted(value)}, but only {_NEUTRAL[name]!r} is supported"
                    )
            elif name in _GUIDED:
                constraints.append({_GUIDED[name]: value})
            elif name == "structured_outputs":
                constraints.append(value)
            else:
                fields[name] = value

        given = [constraint for constraint in constraints if constraint is not None]
        if len(given) > 1:
            raise InvalidRequest(
                "set only one of response_format, structured_outputs, guided_* and the like"
            )
        if given:
            fields["structured_outputs"] = given[0]
        stop = fields.get("stop")
        if isinstance(stop, str):
            fields["stop"] = [stop] if stop else []
        fields |= {name: value for name, value in overrides.items() if value is not None}
        return GenerationOptions.model_validate(fields)


class OneAnswerBody(WithOptions, TemplateOptions):
    """For an API whose response has no room for several choices."""

    stream: bool = False
    return_token_ids: bool = False

    def options_for_one_answer(self, **own_fields: Any) -> GenerationOptions:
        options = self.options(**own_fields)
        if options.n != 1:
            raise InvalidRequest(f"n is {options.n}, but only 1 is supported on this route")
        return options


class GenerationBody(WithOptions):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @abstractmethod
    def generation_requests(self) -> list[GenerationRequest]: ...


class ChatSampling(WithOptions):
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)

    def chat_options(self) -> GenerationOptions:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest(f"top_logprobs is {self.top_logprobs}, so logprobs must be true")
        return self.options(
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )


class ChatBody(GenerationBody, ChatSampling, Chat):
    def generation_requests(self) -> list[GenerationRequest]:
        options = self.chat_options()
        return [GenerationRequest(self.conversation(), options)]


class CompletionBody(GenerationBody):
    prompt: list[str | list[StrictInt]] = Field(min_length=1, max_length=MAX_PROMPTS)
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator(
        "prompt", mode="before", json_schema_input_type=str | list[str | int | list[int]]
    )
    @classmethod
    def _as_list_of_prompts(cls, prompt: Any) -> Any:
        is_token_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
        return [prompt] if isinstance(prompt, str) or is_token_ids else prompt

    def generation_requests(self) -> list[GenerationRequest]:
        options = self.options(defaults={"max_tokens": 16})
        if self.echo:
            options = options.model_copy(update={"prompt_logprobs": options.logprobs})
        requests = []
        for prompt in self.prompt:
            content = prompt if isinstance(prompt, str) else tuple(prompt)
            raw = RawPrompt(content, add_special_tokens=self.add_special_tokens)
            requests.append(GenerationRequest(raw, options))
        return requests


class TokenizeBody(Chat, WithOptions):
    messages: list[ChatMessage] = Field(default=[], fail_fast=True)
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False

    def generation_request(self) -> GenerationRequest:
        if bool(self.messages) == (self.prompt is not None):
            raise InvalidRequest("set exactly one of messages and prompt")
        if self.prompt is None:
            return GenerationRequest(self.conversation(), self.options())
        raw = RawPrompt(self.prompt, add_special_tokens=self.add_special_tokens)
        return GenerationRequest(raw, self.options())


class DetokenizeBody(NestedObject):
    model: str | None = None
    tokens: list[StrictInt] = Field(fail_fast=True)
