"""The content blocks of a request, and the messages that they make."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from tectum.gateway.api.http.objects import NestedObject, any_of_types, in_a_list, model_of
from tectum.gateway.api.openai.parts import WithMediaFields, upload_url
from tectum.gateway.request import (
    Json,
    MediaPart,
    Message,
    MessageRole,
    ToolCall,
    refuse_time_range,
)
from tectum.models.planner import MediaKind
from tectum.runtime.audio import audio_refusal
from tectum.runtime.errors import InvalidRequest, quoted

# What a block stands for. A message is a tool's result, or an assistant's thinking or call.
_Piece = str | MediaPart | Message


class _Block(NestedObject):
    def pieces(self) -> Sequence[_Piece]:
        raise NotImplementedError


def _content_of(models: Mapping[str, type[_Block]]) -> Any:
    """The type of a field that is a string, or a list of these kinds of block."""

    def read_block(given: Any) -> Sequence[_Piece]:
        if isinstance(given, str):
            return [given]
        if refusal := audio_refusal(given):
            raise ValueError(refusal)
        try:
            return model_of(given, models).model_validate(given).pieces()
        except InvalidRequest as error:
            raise ValueError(str(error)) from None  # pydantic then adds the block's path.

    any_model = any_of_types(models)
    block = Annotated[Any, PlainValidator(read_block, json_schema_input_type=any_model)]
    return Annotated[
        list[block],
        Field(fail_fast=True),
        BeforeValidator(in_a_list, json_schema_input_type=str | list[block]),
    ]


def _flat(content: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    return tuple(piece for pieces in content for piece in pieces)


class TextBlock(_Block):
    text: str

    def pieces(self) -> Sequence[_Piece]:
        return [self.text]


class MediaSource(NestedObject):
    type: Literal["base64", "url", "file"]
    data: str = ""
    url: str = ""
    file_id: str = ""

    def as_url(self) -> str:
        needed = {"base64": "data", "url": "url", "file": "file_id"}[self.type]
        given = [name for name in ("data", "url", "file_id") if vars(self)[name]]
        if given != [needed]:
            raise ValueError(f"a source of the type {self.type!r} must have only {needed}")
        if self.type == "file":
            return upload_url(self.file_id)
        return self.url or f"data:;base64,{self.data}"


class ImageBlock(_Block, WithMediaFields):
    source: MediaSource

    def pieces(self) -> Sequence[_Piece]:
        return [self.media_part(MediaKind.IMAGE, self.source.as_url())]


class VideoBlock(ImageBlock):
    """Anthropic has none. It is written like an image."""

    def pieces(self) -> Sequence[_Piece]:
        return [self.media_part(MediaKind.VIDEO, self.source.as_url())]


_TextAndImages = _content_of({"text": TextBlock, "image": ImageBlock})


class DocumentSource(MediaSource):
    type: Literal["base64", "url", "file", "text", "content"]  # type: ignore[assignment]
    content: _TextAndImages = Field(default=[])  # type: ignore[valid-type]


class Citations(NestedObject):
    enabled: Literal[False] = False


class DocumentBlock(_Block, WithMediaFields):
    source: DocumentSource
    title: str = ""
    context: str = ""
    citations: Citations = Citations()

    def pieces(self) -> Sequence[_Piece]:
        source = self.source
        about = [f"{text}\n" for text in (self.title, self.context) if text]
        if source.type not in ("text", "content") and not source.content:
            return [*about, self.media_part(MediaKind.IMAGE, source.as_url())]
        if self.pages is not None or source.url or source.file_id:
            raise ValueError(f"a document of the type {source.type!r} has no pages, URL or file")
        refuse_time_range(self.media_part(MediaKind.IMAGE, "").time_range, "a document")
        return [*about, *([source.data] if source.data else []), *_flat(source.content)]


_SHOWN: Mapping[str, type[_Block]] = {
    "text": TextBlock,
    "image": ImageBlock,
    "video": VideoBlock,
    "document": DocumentBlock,
}
_ResultContent = _content_of(_SHOWN)


class ToolResultBlock(_Block):
    tool_use_id: str
    content: _ResultContent = Field(default=[])  # type: ignore[valid-type]

    def pieces(self) -> Sequence[_Piece]:
        return [Message("tool", _flat(self.content), tool_call_id=self.tool_use_id)]


class ToolUseBlock(_Block):
    id: str
    name: str
    input: Json = Field(default={})

    def pieces(self) -> Sequence[_Piece]:
        call = ToolCall(self.id, self.name, json.dumps(self.input, ensure_ascii=False))
        return [Message("assistant", (), (call,))]


class ThinkingBlock(_Block):
    thinking: str

    def pieces(self) -> Sequence[_Piece]:
        return [Message("assistant", (), reasoning=self.thinking)]


class RedactedThinkingBlock(_Block):
    data: str  # Only the provider that wrote it can read it.

    def pieces(self) -> Sequence[_Piece]:
        return []


SystemContent = _content_of({"text": TextBlock})
_AnyContent = _content_of(
    {
        **_SHOWN,
        "tool_use": ToolUseBlock,
        "tool_result": ToolResultBlock,
        "thinking": ThinkingBlock,
        "redacted_thinking": RedactedThinkingBlock,
    }
)


class AnthropicMessage(NestedObject):
    role: Literal["user", "assistant", "system"]
    content: _AnyContent  # type: ignore[valid-type]


def messages_of(role: MessageRole, content: Sequence[Sequence[_Piece]]) -> Iterator[Message]:
    """A user's message holds the results of tools too, each of which is a message of its own."""
    pieces = _flat(content)
    inner = [piece for piece in pieces if isinstance(piece, Message)]
    allowed = {"assistant": "assistant", "user": "tool"}.get(role)
    if misplaced := [message for message in inner if message.role != allowed]:
        what = "tool_result" if misplaced[0].role == "tool" else "tool_use or thinking"
        raise InvalidRequest(f"a message with the role {quoted(role)} cannot have a {what} block")
    if role == "assistant" or not inner:
        yield Message(
            role,
            parts=tuple(piece for piece in pieces if not isinstance(piece, Message)),
            tool_calls=tuple(call for message in inner for call in message.tool_calls),
            reasoning="".join(message.reasoning for message in inner),
        )
        return
    for is_result, run in groupby(pieces, key=lambda piece: isinstance(piece, Message)):
        if is_result:
            yield from run
        else:
            yield Message(role, tuple(run))
