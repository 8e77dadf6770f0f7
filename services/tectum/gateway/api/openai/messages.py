"""The messages and tools of a chat body."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_validator, model_validator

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


class OpenAIBaseModel(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, body: Any) -> Any:
        return {k: v for k, v in body.items() if v is not None} if isinstance(body, dict) else body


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
    # These would be dropped in silence if they were let through.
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
        calls = tuple(
            ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls
        )
        return Message(
            self.role, tuple(map(_part, self.content)), calls, self.tool_call_id, self.name
        )


class OfferedTool(BaseModel):
    type: Literal["function"] = "function"
    function: Tool


class NamedChoice(BaseModel):
    type: Literal["function"] = "function"
    function: CalledFunction


class Chat(OpenAIBaseModel):
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[OfferedTool] = []
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        tools, choice = tuple(tool.function for tool in self.tools), self.tool_choice
        if isinstance(choice, NamedChoice):
            tool_use = ToolUse(tools, "required", choice.function.name, self.parallel_tool_calls)
        else:
            tool_use = ToolUse(tools, choice, parallel=self.parallel_tool_calls)
        prompting = self.add_generation_prompt
        return Conversation(
            tuple(message.message() for message in self.messages),
            tool_use,
            self.chat_template_kwargs,
            not self.continue_final_message if prompting is None else prompting,
            self.continue_final_message,
        )


def _part(part: Part) -> str | MediaPart:
    match part:
        case ImagePart():
            return MediaPart(MediaKind.IMAGE, part.image_url.url, part.image_url.detail == "low")
        case VideoPart():
            return MediaPart(MediaKind.VIDEO, part.video_url.url)
    return part.text
