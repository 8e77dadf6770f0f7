"""Request bodies. A field that could change the answer is either honoured or refused."""

from abc import abstractmethod
from typing import Any, Literal

from pydantic import BaseModel, Field, StrictInt, field_validator

from tectum.gateway.api.openai.messages import Chat, ChatMessage, OpenAIBaseModel
from tectum.gateway.request import (
    MAX_TOP_LOGPROBS,
    GenerationOptions,
    GenerationRequest,
    Json,
    RawPrompt,
)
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
_WITHOUT_EFFECT = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
}
_WITHOUT_EFFECT |= {"safety_identifier", "service_tier", "store", "user"}
_GUIDED = {"guided_json": "json", "guided_regex": "regex", "guided_choice": "choice"}


class StreamOptions(OpenAIBaseModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(OpenAIBaseModel):
    json_schema: Json = Field(default={}, alias="schema")


class ResponseFormat(OpenAIBaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def structure(self) -> Json | None:
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else None
        if self.json_schema is None:
            raise InvalidRequest("response_format.json_schema is required")
        return {"json": self.json_schema.json_schema}


class WithOptions(OpenAIBaseModel, extra="allow"):
    """The fields that are not declared are `GenerationOptions`, which checks them."""

    response_format: ResponseFormat = ResponseFormat(type="text")

    def options(self, defaults: Json, **overrides: Any) -> GenerationOptions:
        fields, structures = dict(defaults), [self.response_format.structure()]
        for name, value in (self.model_extra or {}).items():
            if name == "best_of" and value == (self.model_extra or {}).get("n"):
                continue
            if name in _NEUTRAL and value != _NEUTRAL[name]:
                raise InvalidRequest(
                    f"{name} is {quoted(value)}, but only {_NEUTRAL[name]!r} is supported"
                )
            if name in _GUIDED or name == "structured_outputs":
                structures.append({_GUIDED[name]: value} if name in _GUIDED else value)
            elif name not in _NEUTRAL and name not in _WITHOUT_EFFECT:
                fields[name] = value
        if len(given := [structure for structure in structures if structure is not None]) > 1:
            raise InvalidRequest("set only one of response_format, structured_outputs and guided_*")
        if isinstance(stop := fields.get("stop"), str):
            fields["stop"] = [stop] if stop else []
        overrides["structured_outputs"] = given[0] if given else None
        return GenerationOptions.model_validate(
            fields | {k: v for k, v in overrides.items() if v is not None}
        )


class Body(WithOptions):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @abstractmethod
    def generation_requests(self) -> list[GenerationRequest]: ...

    @property
    def echoes(self) -> bool:
        return False


class ChatBody(Body, Chat):
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)

    def generation_requests(self) -> list[GenerationRequest]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest(f"top_logprobs is {self.top_logprobs}, so logprobs must be true")
        options = self.options(
            {},
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        return [GenerationRequest(self.conversation(), options)]


class CompletionBody(Body):
    prompt: list[str | list[StrictInt]] = Field(min_length=1, max_length=MAX_PROMPTS)
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_several(cls, prompt: Any) -> Any:
        is_token_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
        return [prompt] if isinstance(prompt, str) or is_token_ids else prompt

    @property
    def echoes(self) -> bool:
        return self.echo

    def generation_requests(self) -> list[GenerationRequest]:
        options = self.options({"max_tokens": 16})
        if self.echo:
            options = options.model_copy(update={"prompt_logprobs": options.logprobs})
        contents = (prompt if isinstance(prompt, str) else tuple(prompt) for prompt in self.prompt)
        return [
            GenerationRequest(RawPrompt(c, (), self.add_special_tokens), options) for c in contents
        ]


class TokenizeBody(Chat, WithOptions):
    messages: list[ChatMessage] = Field(default=[])
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False

    def generation_request(self) -> GenerationRequest:
        if bool(self.messages) == (self.prompt is not None):
            raise InvalidRequest("set exactly one of messages and prompt")
        if self.prompt is None:
            return GenerationRequest(self.conversation(), self.options({}))
        return GenerationRequest(
            RawPrompt(self.prompt, (), self.add_special_tokens), self.options({})
        )


class DetokenizeBody(BaseModel):
    model: str | None = None
    tokens: list[StrictInt]
