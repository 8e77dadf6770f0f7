"""Requests to /v1/embeddings, as at OpenAI and vLLM; and to /v1/rerank, as at Cohere and Jina."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt, ValidationInfo, field_validator

from tectum.gateway.api.http.bodies import check_message_count, parse_body
from tectum.gateway.api.http.objects import NestedObject, OpenAIBaseModel, in_a_list
from tectum.gateway.api.openai.messages import ChatMessage, TemplateOptions
from tectum.gateway.api.openai.parts import Part
from tectum.gateway.prompt.pooling import (
    RenderedEmbedding,
    RenderedRerank,
    render_embedding,
    render_rerank,
)
from tectum.gateway.prompt.renderer import PromptRenderer
from tectum.gateway.request import (
    Conversation,
    EmbeddingRequest,
    GenerationOptions,
    Json,
    MediaIo,
    RawPrompt,
    RerankRequest,
    ToolUse,
    check_pooled_count,
    validating,
)
from tectum.runtime.errors import InvalidRequest

_Messages = Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]


@dataclass(frozen=True)
class EmbeddingCall:
    rendered: RenderedEmbedding
    as_base64: bool


@dataclass(frozen=True)
class RerankCall:
    rendered: RenderedRerank
    texts: Sequence[str] | None  # Of each document, if the response is to repeat them.


class PoolingBody(OpenAIBaseModel, extra="forbid"):
    model: str = ""
    priority: int = 0
    cache_salt: str = ""
    mm_processor_kwargs: Json = Field(default={})
    media_io_kwargs: MediaIo = MediaIo()
    user: Any = None  # These two are labels that nothing here reads.
    request_id: Any = None

    def options(self) -> GenerationOptions:
        shared = PoolingBody.model_fields.keys() & GenerationOptions.model_fields.keys()
        return GenerationOptions.for_pooling(**{name: vars(self)[name] for name in shared})


class EmbeddingBody(PoolingBody, TemplateOptions):
    input: list[str | list[StrictInt]] | None = None
    messages: list[_Messages] | None = None
    add_special_tokens: bool | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    use_activation: bool | None = None  # vLLM's newer name for `normalize`.

    @field_validator(
        "input", mode="before", json_schema_input_type=str | list[str | int | list[int]]
    )
    @classmethod
    def _as_list_of_inputs(cls, given: Any) -> Any:
        is_token_ids = isinstance(given, list) and given and isinstance(given[0], int)
        return _counted([given] if isinstance(given, str) or is_token_ids else given, "input")

    @field_validator("messages", mode="before", json_schema_input_type=_Messages | list[_Messages])
    @classmethod
    def _as_list_of_conversations(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, list):
            return given
        conversations = given if given and isinstance(given[0], list) else [given]
        return [check_message_count(one, info) for one in _counted(conversations, "messages")]

    def embedding_request(self) -> EmbeddingRequest:
        if (self.input is None) == (self.messages is None):
            raise InvalidRequest("set exactly one of input and messages")
        for_messages = self.model_fields_set & TemplateOptions.model_fields.keys()
        if self.input is not None and for_messages:
            raise InvalidRequest(f"{min(for_messages)} cannot be used without messages")
        prompts = [
            *map(self._raw_prompt, self.input or ()),
            *map(self._conversation, self.messages or ()),
        ]
        normalize = self.normalize if self.use_activation is None else self.use_activation
        return EmbeddingRequest(prompts, self.options(), self.dimensions, normalize)

    def _raw_prompt(self, given: str | list[int]) -> Conversation | RawPrompt:
        content = given if isinstance(given, str) else tuple(given)
        return RawPrompt(content, add_special_tokens=self.add_special_tokens is not False)

    def _conversation(self, messages: list[ChatMessage]) -> Conversation | RawPrompt:
        conversation = self.conversation_of((m.message() for m in messages), ToolUse(), {})
        return replace(conversation, add_special_tokens=self.add_special_tokens)


def _counted(prompts: Any, field: str) -> Any:
    """Counting them costs less than validating them."""
    if isinstance(prompts, list):
        check_pooled_count(len(prompts), field)
    return prompts


class RerankContent(NestedObject):
    content: list[Part] = Field(fail_fast=True)


def _as_content(given: Any) -> Any:
    """A query or a document is text, a part, a list of parts, or an object with `content`."""
    if not isinstance(given, dict):
        return {"content": in_a_list(given)}
    if "content" in given:
        return given | {"content": in_a_list(given["content"])}
    if "type" in given:
        return {"content": [given]}
    # Cohere's {"text": ...} and Jina's {"image": URL}. Qwen's recipe puts the text last.
    others = dict(given)
    parts = [
        {"type": kind, kind: others.pop(name)}
        for name, kind in (("video", "video_url"), ("image", "image_url"), ("text", "text"))
        if others.get(name) is not None
    ]
    return others | {"content": parts}


_Content = Annotated[
    RerankContent,
    BeforeValidator(_as_content, json_schema_input_type=RerankContent | Part | list[Part] | Json),
]


class RerankBody(PoolingBody):
    query: _Content
    documents: list[_Content] = Field(fail_fast=True)
    instruction: str = ""
    top_n: int = Field(default=0, ge=0)  # 0 is all, as in vLLM.
    return_documents: bool = True

    @field_validator("documents", mode="before", json_schema_input_type=list[_Content] | _Content)
    @classmethod
    def _as_list_of_documents(cls, given: Any) -> Any:
        # vLLM also takes one object, each part of whose content is a document.
        if isinstance(given, dict) and given.keys() == {"content"}:
            given = given["content"]
        return _counted(in_a_list(given), "documents")

    def rerank_request(self) -> RerankRequest:
        return RerankRequest(
            query=tuple(self.query.content),
            documents=[tuple(document.content) for document in self.documents],
            options=self.options(),
            instruction=self.instruction,
            top_n=self.top_n or None,
        )


def read_embedding(body: bytearray, renderer: PromptRenderer, max_model_len: int) -> EmbeddingCall:
    parsed = parse_body(EmbeddingBody, body, max_model_len)
    with validating():
        request = parsed.embedding_request()
    rendered = render_embedding(request, renderer, max_model_len)
    return EmbeddingCall(rendered, as_base64=parsed.encoding_format == "base64")


def read_rerank(body: bytearray, renderer: PromptRenderer, max_model_len: int) -> RerankCall:
    parsed = parse_body(RerankBody, body, max_model_len)
    with validating():
        request = parsed.rerank_request()
    texts = ["".join(p for p in parts if isinstance(p, str)) for parts in request.documents]
    rendered = render_rerank(request, renderer, max_model_len)
    return RerankCall(rendered, texts if parsed.return_documents else None)
