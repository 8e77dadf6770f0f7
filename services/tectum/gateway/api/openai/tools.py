"""The tools of a chat body, and the choice among them."""

from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator, model_validator

from tectum.gateway.api.http.objects import NestedObject
from tectum.gateway.request import MAX_TOOLS, Json, Tool, ToolMode, ToolUse


class OfferedFunction(NestedObject, Tool):  # type: ignore[misc]  # Only Tool is frozen.
    def tool(self, strict: bool | None = None) -> Tool:
        """`strict` counts if the function does not say."""
        return Tool(
            name=self.name,
            description=self.description,
            parameters=self.parameters,
            strict=strict if self.strict is None else self.strict,
        )


class OfferedTool(NestedObject):
    type: Literal["function"] = "function"
    function: OfferedFunction
    strict: bool | None = None  # It belongs in the function, but some clients put it here.

    def tool(self) -> Tool:
        return self.function.tool(self.strict)


class NamedTool(NestedObject):
    """Only the name is read, but clients often repeat the whole tool."""

    type: Literal["function"] = "function"
    function: OfferedFunction

    @model_validator(mode="before")
    @classmethod
    def _from_responses_form(cls, given: Any) -> Any:
        """OpenAI's Responses API has the name beside the type."""
        if isinstance(given, dict) and "name" in given and "function" not in given:
            return {**given, "function": {"name": given["name"]}}
        return given


class AllowedTools(NestedObject):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool] = Field(max_length=MAX_TOOLS)


class _AllowedToolsChoice(NestedObject):
    allowed_tools: AllowedTools


def _read_choice(given: Any) -> ToolMode | NamedTool | AllowedTools:
    match given:
        case "auto" | "none" | "required":
            mode: ToolMode = given
            return mode
        case {"type": "allowed_tools", "tools": _}:  # As in OpenAI's Responses API.
            return AllowedTools.model_validate(given)
        case {"type": "allowed_tools"}:
            return _AllowedToolsChoice.model_validate(given).allowed_tools
        case dict():
            return NamedTool.model_validate(given)
    raise ValueError("it must be 'auto', 'none', 'required' or an object")


ChoiceOfTool = Annotated[
    ToolMode | NamedTool | AllowedTools,
    PlainValidator(_read_choice, json_schema_input_type=ToolMode | Json),
]


def tool_use(offered: list[Tool], choice: ChoiceOfTool, *, parallel: bool) -> ToolUse:
    tools = tuple(offered)
    match choice:
        case NamedTool():
            return ToolUse(tools, "required", named=choice.function.name, parallel=parallel)
        case AllowedTools():
            allowed = frozenset(tool.function.name for tool in choice.tools)
            return ToolUse(tools, choice.mode, parallel=parallel, allowed=allowed)
    return ToolUse(tools, choice, parallel=parallel)
