"""The messages of a chat body, and the conversation that they make."""

from typing import Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tectum.gateway.api.http.objects import NestedObject, OpenAIBaseModel
from tectum.gateway.api.openai.parts import Part
from tectum.gateway.api.openai.tools import ChoiceOfTool, OfferedTool, tool_use
from tectum.gateway.request import (
    Conversation,
    Json,
    Message,
    MessageRole,
    ReasoningEffort,
    ToolCall,
    variables_for_effort,
)
from tectum.protocol.limits import check_prompt_length
from tectum.runtime.audio import audio_refusal


class CalledFunction(NestedObject):
    name: str
    arguments: str = "{}"


class MessageToolCall(NestedObject):
    id: str = ""
    function: CalledFunction


class ChatMessage(NestedObject):
    role: MessageRole
    content: list[Part] = Field(default=[], fail_fast=True)
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""  # The older name, which vLLM sends beside the newer.
    name: str = ""
    tool_calls: list[MessageToolCall] = Field(default=[], fail_fast=True)
    tool_call_id: str = ""

    @model_validator(mode="before")
    @classmethod
    def _without_audio(cls, given: Any) -> Any:
        if refusal := audio_refusal(given):
            raise ValueError(refusal)
        return given

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return [content] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _one_reasoning(self) -> Self:
        if self.reasoning and self.reasoning_content not in ("", self.reasoning):
            raise ValueError("reasoning and reasoning_content differ, so set only one")
        return self

    def message(self) -> Message:
        parts = self.content
        if self.refusal:
            parts = [*(part for part in parts if part not in ("", self.refusal)), self.refusal]
        return Message(
            role=self.role,
            parts=tuple(parts),
            tool_calls=tuple(
                ToolCall(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls
            ),
            tool_call_id=self.tool_call_id,
            name=self.name,
            reasoning=self.reasoning or self.reasoning_content,
        )


class Chat(OpenAIBaseModel):
    """The fields that make a conversation, for chat and for /tokenize."""

    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    tools: list[OfferedTool] = Field(default=[], fail_fast=True)
    tool_choice: ChoiceOfTool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field(default={})
    reasoning_effort: ReasoningEffort | None = None
    enable_thinking: bool | None = None  # Where Qwen's own API has it.
    separate_reasoning: bool = True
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
            tool_use=tool_use(self.tools, self.tool_choice, parallel=self.parallel_tool_calls),
            chat_template_kwargs=self._template_kwargs(),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=self.continue_final_message,
            separate_reasoning=self.separate_reasoning,
        )

    def _template_kwargs(self) -> Json:
        variables = variables_for_effort(self.reasoning_effort)
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        return variables | self.chat_template_kwargs
