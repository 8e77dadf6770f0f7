"""The messages and tools of a chat body."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationInfo, field_validator, model_validator

from tectum.gateway.request import (
    Conversation,
    Json,
    MediaPart,
    Message,
    MessageRole,
    Tool,
    ToolCall,
    ToolUse,
)
from tectum.models.planner import MediaKind
from tectum.protocol.limits import check_prompt_length


class OpenAIBaseModel(BaseModel):
    """As in OpenAI's API, a field that is null is the same as one that is left out."""

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if value is not None}


class Url(OpenAIBaseModel, extra="forbid"):
    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        return {"url": given} if isinstance(given, str) else given


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: Url


class VideoPart(BaseModel):
    type: Literal["video_url"]
    video_url: Url


Part = Annotated[TextPart | RefusalPart | ImagePart | VideoPart, Field(discriminator="type")]


class CalledFunction(OpenAIBaseModel):
    name: str
    arguments: str = "{}"


class MessageToolCall(OpenAIBaseModel):
    id: str = ""
    function: CalledFunction


class ChatMessage(OpenAIBaseModel):
    role: MessageRole
    content: list[Part] = []
    name: str = ""
    tool_calls: list[MessageToolCall] = []
    tool_call_id: str = ""
    # These are declared so that any value is refused. Otherwise it would be dropped in silence.
    audio: None = None
    function_call: None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        parts = [content] if isinstance(content, str) else content
        if not isinstance(parts, list):
            return content
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]

    def message(self) -> Message:
        return Message(
            role=self.role,
            parts=tuple(_part(part) for part in self.content),
            tool_calls=tuple(
                ToolCall(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls
            ),
            tool_call_id=self.tool_call_id,
            name=self.name,
        )


class OfferedTool(BaseModel):
    type: Literal["function"] = "function"
    function: Tool


class NamedChoice(BaseModel):
    type: Literal["function"] = "function"
    function: CalledFunction


class Chat(OpenAIBaseModel):
    """The fields that make a conversation, for chat and for /tokenize."""

    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[OfferedTool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @field_validator("messages", mode="before")
    @classmethod
    def _not_too_many(cls, messages: Any, info: ValidationInfo) -> Any:
        """Every message takes a token at least, and counting them costs less than validating."""
        if isinstance(messages, list) and info.context:
            check_prompt_length(len(messages), info.context["max_model_len"], counted_all=False)
        return messages

    def conversation(self) -> Conversation:
        add_generation_prompt = self.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not self.continue_final_message
        return Conversation(
            messages=tuple(message.message() for message in self.messages),
            tool_use=self._tool_use(),
            chat_template_kwargs=self.chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )

    def _tool_use(self) -> ToolUse:
        tools = tuple(tool.function for tool in self.tools)
        if isinstance(self.tool_choice, NamedChoice):
            named = self.tool_choice.function.name
            return ToolUse(tools, "required", named=named, parallel=self.parallel_tool_calls)
        return ToolUse(tools, self.tool_choice, parallel=self.parallel_tool_calls)


def _part(part: Part) -> str | MediaPart:
    match part:
        case ImagePart():
            low_detail = part.image_url.detail == "low"
            return MediaPart(MediaKind.IMAGE, part.image_url.url, low_detail=low_detail)
        case VideoPart():
            return MediaPart(MediaKind.VIDEO, part.video_url.url)
    return part.text
