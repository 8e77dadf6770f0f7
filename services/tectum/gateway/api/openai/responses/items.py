"""The items of a request's `input`, and the messages that they make."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from tectum.gateway.api.http.objects import NestedObject, any_of_types, in_a_list, model_of
from tectum.gateway.api.openai.parts import (
    CHAT_PARTS,
    AttachedFile,
    TextPart,
    UrlOrText,
    VideoPart,
    WithMediaFields,
    read_by_type,
    upload_url,
)
from tectum.gateway.request import MediaPart, Message, ToolCall
from tectum.models.planner import MediaKind

NOTHING_IS_STORED = (
    "this server stores no responses. Send the whole history in `input` instead: the earlier "
    "input, each response's `output`, and then the new items"
)


class InputImage(WithMediaFields):
    image_url: UrlOrText | None = None
    file_id: str = ""

    def part(self) -> MediaPart:
        if bool(self.image_url) == bool(self.file_id):
            raise ValueError("set exactly one of image_url and file_id")
        url = self.image_url.url if self.image_url else upload_url(self.file_id)
        return self.media_part(MediaKind.IMAGE, url, self.image_url, "image_url")


_PARTS = {
    "input_text": TextPart,
    "output_text": TextPart,
    "input_image": InputImage,
    "input_video": VideoPart,
    "input_file": AttachedFile,
    **CHAT_PARTS,  # vLLM takes these here too.
}
_InputPart = Annotated[str | MediaPart, read_by_type(_PARTS)]
_Content = Annotated[
    list[_InputPart],
    Field(fail_fast=True),
    BeforeValidator(in_a_list, json_schema_input_type=str | list[_InputPart]),
]


class MessageItem(NestedObject):
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content = Field(default=[])

    def message(self) -> Message:
        return Message(self.role, tuple(self.content))


class FunctionCallItem(NestedObject):
    call_id: str = ""
    name: str
    arguments: str = "{}"

    def message(self) -> Message:
        return Message("assistant", (), (ToolCall(self.call_id, self.name, self.arguments),))


class FunctionOutputItem(NestedObject):
    call_id: str = ""
    output: _Content

    def message(self) -> Message:
        return Message("tool", tuple(self.output), tool_call_id=self.call_id)


class ReasoningItem(NestedObject):
    content: list[TextPart] = Field(default=[], fail_fast=True)
    summary: list[TextPart] = Field(default=[], fail_fast=True)
    encrypted_content: str = ""  # Only the provider that wrote it can read it.

    def message(self) -> Message:
        texts = (part.text for part in self.content or self.summary)
        return Message("assistant", (), reasoning="\n\n".join(texts))


_ItemModel = MessageItem | FunctionCallItem | FunctionOutputItem | ReasoningItem
_ITEMS: Mapping[str, type[_ItemModel]] = {
    "message": MessageItem,
    "function_call": FunctionCallItem,
    "function_call_output": FunctionOutputItem,
    "reasoning": ReasoningItem,
}


def _read_item(given: Any) -> Message:
    if isinstance(given, dict) and _is_reference(given):
        raise ValueError(f"it refers to an earlier item, but {NOTHING_IS_STORED}")
    return model_of(given, _ITEMS, default_type="message").model_validate(given).message()


def _is_reference(item: dict[str, Any]) -> bool:
    return item.get("type") == "item_reference" or item.keys() == {"id"}


Item = Annotated[
    Message, PlainValidator(_read_item, json_schema_input_type=any_of_types(_ITEMS, "message"))
]


def as_turns(items: Sequence[Message]) -> Iterator[Message]:
    """One turn of the model's is several items: its reasoning, its text and each of its calls."""
    turn: list[Message] = []
    for item in items:
        is_models = item.role == "assistant"
        if turn and (not is_models or (item.parts and turn[-1].parts)):
            yield _joined(turn)
            turn = []
        if is_models:
            turn.append(item)
        else:
            yield item
    if turn:
        yield _joined(turn)


def _joined(turn: Sequence[Message]) -> Message:
    return Message(
        "assistant",
        parts=tuple(part for item in turn for part in item.parts),
        tool_calls=tuple(call for item in turn for call in item.tool_calls),
        reasoning="".join(item.reasoning for item in turn),
    )
