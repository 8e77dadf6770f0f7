"""A request to /v1/messages, or to count its tokens."""

from typing import Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tectum.gateway.api.anthropic.blocks import AnthropicMessage, SystemContent, messages_of
from tectum.gateway.api.http.bodies import OneAnswerCall, check_message_count, parse_body
from tectum.gateway.api.http.objects import NestedObject
from tectum.gateway.api.openai.requests import OneAnswerBody
from tectum.gateway.media.options import errors_name
from tectum.gateway.prompt.renderer import MAX_MESSAGES_TO_COUNT, PromptRenderer, RenderedRequest
from tectum.gateway.request import (
    TOOL_NAME,
    GenerationRequest,
    Json,
    Message,
    ReasoningEffort,
    Tool,
    ToolMode,
    ToolUse,
    validating,
)
from tectum.runtime.errors import InvalidRequest, quoted

# Hints for Anthropic's cache, billing and placement, and leave to drop old parts of the input.
_IGNORED = {
    "cache_control",
    "context_management",
    "diagnostics",
    "inference_geo",
    "speed",
    "user_profile_id",
    "workspace_id",
}
_MODES: dict[str, ToolMode] = {
    "auto": "auto",
    "any": "required",
    "tool": "required",
    "none": "none",
}


class CustomTool(NestedObject):
    name: str = Field(pattern=TOOL_NAME)
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None
    defer_loading: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _only_custom(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") not in (None, "custom"):
            raise ValueError(
                f"its type is {quoted(given['type'])}, which only Anthropic's models know; "
                "describe the tool with an input_schema"
            )
        return given

    def tool(self) -> Tool:
        return Tool(
            name=self.name,
            description=self.description,
            parameters=self.input_schema,
            strict=self.strict,
        )


class AnthropicToolChoice(NestedObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def tool_use(self, tools: list[CustomTool]) -> ToolUse:
        if (self.type == "tool") != bool(self.name):
            raise InvalidRequest("tool_choice.name must be set if, and only if, its type is 'tool'")
        return ToolUse(
            tuple(tool.tool() for tool in tools),
            _MODES[self.type],
            named=self.name,
            parallel=not self.disable_parallel_tool_use,
            broken_calls_as_text=True,
        )


class ThinkingSettings(NestedObject):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(NestedObject):
    json_schema: Json = Field(alias="schema")


class OutputConfig(NestedObject):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class MessagesBody(OneAnswerBody):
    messages: list[AnthropicMessage] = Field(min_length=1, fail_fast=True)
    system: SystemContent = Field(default=[])
    stop_sequences: list[str] | None = None
    tools: list[CustomTool] = Field(default=[], fail_fast=True)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: ThinkingSettings | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # The older place of output_config.format.

    @model_validator(mode="before")
    @classmethod
    def _without_hints(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        return {name: value for name, value in body.items() if name not in _IGNORED}

    @field_validator("messages", mode="before")
    @classmethod
    def _not_too_many(cls, messages: Any, info: ValidationInfo) -> Any:
        return check_message_count(messages, info)

    def generation_request(self, *, model_thinks: bool) -> GenerationRequest:
        thinking = self.thinking
        output_format = self.output_config.format or self.output_format
        options = self.options_for_one_answer(
            structure={"json": output_format.json_schema} if output_format else None,
            stop=self.stop_sequences,
            # Clients always send a budget with `enabled`, and a model that never thinks keeps it.
            thinking_token_budget=thinking.budget_tokens if thinking and model_thinks else None,
            include_reasoning=False if thinking and thinking.display == "omitted" else None,
        )
        if options.logprobs is not None:
            raise InvalidRequest("logprobs is not supported here; use /v1/chat/completions")
        variables: Json = {}
        if thinking:
            variables["enable_thinking"] = thinking.type != "disabled"
        if self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        messages = self._messages()
        last = messages[-1]
        conversation = self.conversation_of(
            messages,
            self.tool_choice.tool_use(self.tools),
            variables,
            # In this API, a conversation that ends with the assistant's text goes on from there.
            continues=last.role == "assistant" and any(last.parts) and not last.tool_calls,
        )
        return GenerationRequest(conversation, options)

    def _messages(self) -> list[Message]:
        messages = [*messages_of("system", self.system)] if self.system else []
        messages = [message for message in messages if any(message.parts)]
        for index, message in enumerate(self.messages):
            with errors_name(f"messages.{index}"):
                messages += messages_of(message.role, message.content)
        return messages


def read_message(body: bytearray, renderer: PromptRenderer, max_model_len: int) -> OneAnswerCall:
    parsed = parse_body(MessagesBody, body, max_model_len)
    with validating():
        request = parsed.generation_request(model_thinks=renderer.model_thinks)
    (rendered,) = renderer.render([request], max_model_len)
    return OneAnswerCall(rendered, parsed.stream, parsed.return_token_ids)


def read_count(body: bytearray, renderer: PromptRenderer, max_model_len: int) -> RenderedRequest:
    parsed = parse_body(MessagesBody, body, max(max_model_len, MAX_MESSAGES_TO_COUNT))
    with validating():
        request = parsed.generation_request(model_thinks=renderer.model_thinks)
    return renderer.render_to_count(request)
