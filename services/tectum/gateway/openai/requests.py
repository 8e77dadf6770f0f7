"""Request bodies. A field that could change the answer is either honoured or refused."""

from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictInt, field_validator, model_validator

from tectum.gateway.request import (
    MAX_TOP_LOGPROBS,
    Conversation,
    GenerationRequest,
    MediaPart,
    Message,
    Options,
    Role,
)
from tectum.models.planner import MediaKind
from tectum.runtime.errors import InvalidRequest, quoted

MAX_PROMPTS = 256

# Clients send these by habit. They are accepted at the one value that changes nothing.
_NEUTRAL: dict[str, object] = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "logit_bias": {},
    "min_p": 0,
    "min_tokens": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "skip_special_tokens": True,
    "stop_token_ids": [],
    "tool_choice": "none",
    "tools": [],
}
_WITHOUT_EFFECT = {"metadata", "parallel_tool_calls", "prompt_cache_key", "service_tier", "store"}
_WITHOUT_EFFECT |= {"safety_identifier", "user"}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    """The fields that shape the response. All others are `Options`, which checks them."""

    model_config = {"extra": "allow"}

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, body: Any) -> Any:
        return {k: v for k, v in body.items() if v is not None} if isinstance(body, dict) else body

    @abstractmethod
    def generation_requests(self) -> list[GenerationRequest]: ...

    def _options(self, defaults: dict[str, Any], **overrides: Any) -> Options:
        fields = dict(defaults)
        for name, value in (self.model_extra or {}).items():
            if name in _NEUTRAL and value != _NEUTRAL[name]:
                raise InvalidRequest(
                    f"{name} is {quoted(value)}, but only {_NEUTRAL[name]!r} is supported"
                )
            if name not in _NEUTRAL and name not in _WITHOUT_EFFECT:
                fields[name] = value
        if isinstance(stop := fields.get("stop"), str):
            fields["stop"] = [stop] if stop else []
        return Options.model_validate(
            fields | {k: v for k, v in overrides.items() if v is not None}
        )


class Url(BaseModel):
    url: str
    detail: Literal["auto", "high"] | None = None


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: Url


class VideoPart(BaseModel):
    type: Literal["video_url"]
    video_url: Url


Part = Annotated[TextPart | ImagePart | VideoPart, Field(discriminator="type")]


class ChatMessage(BaseModel):
    role: Role
    content: list[Part] = []
    tool_calls: list[Any] | None = Field(None, max_length=0)

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if content is None or isinstance(content, str):
            return [{"type": "text", "text": content or ""}]
        return content


class ChatBody(Body):
    messages: list[ChatMessage] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    def generation_requests(self) -> list[GenerationRequest]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest(f"top_logprobs is {self.top_logprobs}, so logprobs must be true")
        options = self._options(
            {},
            max_tokens=self.max_completion_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        messages = (Message(m.role, tuple(map(_part, m.content))) for m in self.messages)
        return [GenerationRequest(Conversation(tuple(messages)), options)]


class CompletionBody(Body):
    prompt: list[str | list[StrictInt]] = Field(min_length=1, max_length=MAX_PROMPTS)

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_several(cls, prompt: Any) -> Any:
        is_token_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
        return [prompt] if isinstance(prompt, str) or is_token_ids else prompt

    def generation_requests(self) -> list[GenerationRequest]:
        options = self._options({"max_tokens": 16})
        prompts = (prompt if isinstance(prompt, str) else tuple(prompt) for prompt in self.prompt)
        return [GenerationRequest(prompt, options) for prompt in prompts]


def _part(part: Part) -> str | MediaPart:
    match part:
        case TextPart():
            return part.text
        case ImagePart():
            return MediaPart(MediaKind.IMAGE, part.image_url.url)
        case VideoPart():
            return MediaPart(MediaKind.VIDEO, part.video_url.url)
