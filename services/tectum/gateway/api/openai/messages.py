"""The messages of a chat body, and the conversation that they make."""

from collections.abc import Iterable
from typing import Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tectum.gateway.api.http.bodies import check_message_count
from tectum.gateway.api.http.objects import NestedObject, OpenAIBaseModel, in_a_list
from tectum.gateway.api.openai.parts import Part
from tectum.gateway.api.openai.tools import ChoiceOfTool, OfferedTool, tool_use
from tectum.gateway.request import (
    Conversation,
    Json,
    Message,
    MessageRole,
    ReasoningEffort,
    ToolCall,
    ToolUse,
    variables_for_effort,
)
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

    @field_validator("content", mode="before", json_schema_input_type=str | list[Part] | None)
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        return in_a_list(content)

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


class TemplateOptions(OpenAIBaseModel):
    """vLLM's fields for how a conversation is rendered, which every API with messages takes."""

    chat_template_kwargs: Json = Field(default={})
    enable_thinking: bool | None = None  # Where Qwen's own API has it.
    separate_reasoning: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    def conversation_of(
        self,
        messages: Iterable[Message],
        tool_use: ToolUse,
        variables: Json,
        *,
        continues: bool = False,
    ) -> Conversation:
        """The template's `variables`, and `continues`, count where these fields say nothing."""
        if self.continue_final_message is not None:
            continues = self.continue_final_message
        add_generation_prompt = self.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not continues
        if self.enable_thinking is not None:
            variables = variables | {"enable_thinking": self.enable_thinking}
        return Conversation(
            messages=tuple(messages),
            tool_use=tool_use,
            chat_template_kwargs=variables | self.chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continues,
            separate_reasoning=self.separate_reasoning,
        )


class Chat(TemplateOptions):
    """The fields that make a conversation, for chat and for /tokenize."""

    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    tools: list[OfferedTool] = Field(default=[], fail_fast=True)
    tool_choice: ChoiceOfTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None

    @field_validator("messages", mode="before")
    @classmethod
    def _not_too_many(cls, messages: Any, info: ValidationInfo) -> Any:
        return check_message_count(messages, info)

    def conversation(self) -> Conversation:
        tools = [tool.tool() for tool in self.tools]
        return self.conversation_of(
            (message.message() for message in self.messages),
            tool_use(tools, self.tool_choice, parallel=self.parallel_tool_calls),
            variables_for_effort(self.reasoning_effort),
        )
