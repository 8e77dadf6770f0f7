"""A request to /v1/responses."""

from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tectum.gateway.api.http.bodies import OneAnswerCall, check_message_count, parse_body
from tectum.gateway.api.http.objects import NestedObject
from tectum.gateway.api.openai.requests import NamedSchema, OneAnswerBody, ResponseFormat
from tectum.gateway.api.openai.responses.items import NOTHING_IS_STORED, Item, as_turns
from tectum.gateway.api.openai.tools import ChoiceOfTool, OfferedFunction, tool_use
from tectum.gateway.prompt.renderer import PromptRenderer
from tectum.gateway.request import (
    MAX_TOP_LOGPROBS,
    Conversation,
    GenerationRequest,
    Json,
    Message,
    ReasoningEffort,
    ToolUse,
    validating,
    variables_for_effort,
)
from tectum.runtime.errors import InvalidRequest, quoted

_LOGPROBS = "message.output_text.logprobs"
_NEED_STORAGE = ("previous_response_id", "conversation", "prompt", "background")
_Label = Annotated[str, Field(max_length=512)]


class FunctionTool(OfferedFunction):  # type: ignore[misc]  # Only Tool is frozen.
    type: Literal["function"] = "function"
    defer_loading: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _only_functions(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") not in (None, "function"):
            raise ValueError(
                f"its type is {quoted(given['type'])}, but the server runs no tools of its own; "
                "offer a function, and call it in the client"
            )
        return given


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]
    name: _Label = ""

    def structured_outputs(self) -> Json | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InvalidRequest(
                "text.format.schema must be set if, and only if, the type is 'json_schema'"
            )
        return ResponseFormat(type=self.type, json_schema=self).structured_outputs()


class TextSettings(NestedObject):
    format: TextFormat = TextFormat(type="text")
    verbosity: str = ""  # No model here reads it.


class ReasoningSettings(NestedObject):
    effort: ReasoningEffort | None = None
    # The reasoning is sent whole, so there is no summary to choose.
    summary: str = ""
    generate_summary: str = ""
    context: Literal["auto"] = "auto"
    mode: Literal["standard"] = "standard"


class ResponsesBody(OneAnswerBody):
    input: list[Item] = Field(fail_fast=True)
    instructions: str = ""
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: list[FunctionTool] = Field(default=[], fail_fast=True)
    tool_choice: ChoiceOfTool = "auto"
    parallel_tool_calls: bool = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    include: list[str] = Field(default=[], fail_fast=True)  # Only logprobs are there to include.
    top_logprobs: int = Field(default=0, ge=0, le=MAX_TOP_LOGPROBS)
    metadata: dict[_Label, _Label] = Field(default={}, max_length=64)
    # These three allow the server to do less than it does. It shortens no input, and runs no tool.
    truncation: Literal["auto", "disabled"] = "disabled"
    context_management: Any = None
    max_tool_calls: int | None = None
    stream_options: NestedObject = NestedObject()

    @model_validator(mode="before")
    @classmethod
    def _stateless(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        for name in _NEED_STORAGE:
            if body.get(name):
                refusal = InvalidRequest(f"{name} is {quoted(body[name])}, but {NOTHING_IS_STORED}")
                refusal.param = name
                raise refusal
        return {name: value for name, value in body.items() if name not in _NEED_STORAGE}

    @field_validator("input", mode="before", json_schema_input_type=str | list[Item])
    @classmethod
    def _as_items(cls, items: Any, info: ValidationInfo) -> Any:
        if isinstance(items, str):
            return [{"role": "user", "content": items}]
        return check_message_count(items, info)

    def generation_request(self) -> GenerationRequest:
        wants_logprobs = self.top_logprobs or _LOGPROBS in self.include
        options = self.options_for_one_answer(
            structure=self.text.format.structured_outputs(),
            max_tokens=self.max_output_tokens,
            logprobs=self.top_logprobs if wants_logprobs else None,
        )
        system = [Message("system", (self.instructions,))] if self.instructions else []
        messages = [*system, *as_turns(self.input)]
        if not messages:
            raise InvalidRequest("input is empty")
        tools = [tool.tool() for tool in self.tools]
        conversation = self.conversation_of(
            messages,
            tool_use(tools, self.tool_choice, parallel=self.parallel_tool_calls),
            variables_for_effort(self.reasoning.effort),
        )
        return GenerationRequest(conversation, options)

    def repeated_fields(self, request: GenerationRequest) -> Json:
        """What a response repeats of its request. The limits on a prompt bound all of it."""
        assert isinstance(request.prompt, Conversation)
        use, options = request.prompt.tool_use, request.options
        given = options.model_dump(include={"temperature", "top_p"}, exclude_unset=True)
        text_format = self.text.format.model_dump(
            by_alias=True, exclude_unset=True, exclude={"description"}
        )
        return {
            "instructions": self.instructions or None,
            "max_output_tokens": options.max_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": use.parallel,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "temperature": given.get("temperature"),
            "text": {"format": text_format},
            "tool_choice": _choice_as_sent(use),
            "tools": [{"type": "function", **tool.model_dump()} for tool in use.tools],
            "top_logprobs": self.top_logprobs,
            "top_p": given.get("top_p"),
        }


def _choice_as_sent(use: ToolUse) -> Json | str:
    if use.named:
        return {"type": "function", "name": use.named}
    if use.allowed is not None:
        tools = [{"type": "function", "name": name} for name in sorted(use.allowed)]
        return {"type": "allowed_tools", "mode": use.choice, "tools": tools}
    return use.choice


def read_response(body: bytearray, renderer: PromptRenderer, max_model_len: int) -> OneAnswerCall:
    parsed = parse_body(ResponsesBody, body, max_model_len)
    with validating():
        request = parsed.generation_request()
    (rendered,) = renderer.render([request], max_model_len)
    repeated = parsed.repeated_fields(request)
    return OneAnswerCall(rendered, parsed.stream, parsed.return_token_ids, repeated)
