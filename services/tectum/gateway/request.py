"""The one validated request that both APIs produce."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, Field, ValidationError, model_validator

from tectum.gateway.media.sampling import MediaIo
from tectum.gateway.media.sources import Source
from tectum.models.planner import MediaKind
from tectum.runtime.errors import InvalidRequest, quoted

MAX_TOP_LOGPROBS = 20
MAX_TOOLS = 128
MAX_JSON_DEPTH = 200  # The parser's own limit.

MessageRole = Literal["system", "developer", "user", "assistant", "tool"]
ROLES: tuple[MessageRole, ...] = get_args(MessageRole)
Json = dict[str, Any]


class StructuredOutputs(BaseModel, extra="forbid", frozen=True):
    json_schema: Json | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        given = [self.json_schema, self.json_object or None, self.regex, self.choice]
        if sum(value is not None for value in given) != 1:
            raise ValueError("set exactly one of json, json_object, regex and choice")
        return self


class GenerationOptions(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """Everything in a request but its prompt, named as in the HTTP API."""

    model: str = ""
    max_tokens: int | None = Field(default=None, ge=0)  # 0 only scores the prompt.
    min_tokens: int = Field(default=0, ge=0, lt=2**31)
    n: int = Field(default=1, ge=1)
    temperature: float = Field(default=1.0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    min_p: float = Field(default=0.0, ge=0, le=1)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, ge=0.001, le=1000)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=4096
    )
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field(
        default=[], max_length=64
    )
    stop_token_ids: list[int] = Field(default=[], max_length=256)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    use_beam_search: bool = False
    length_penalty: float = Field(default=1.0, ge=-10, le=10)
    structured_outputs: StructuredOutputs | None = None
    priority: int = Field(default=0, ge=-1000, le=1000)
    cache_salt: str = Field(default="", max_length=1024)
    mm_processor_kwargs: Json = {}
    media_io_kwargs: MediaIo = MediaIo()


@dataclass(frozen=True, slots=True)
class MediaPart:
    kind: MediaKind
    source: Source
    low_detail: bool = False


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True, slots=True)
class Message:
    role: MessageRole
    parts: tuple[str | MediaPart, ...]
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""


class Tool(BaseModel, extra="forbid", frozen=True):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


@dataclass(frozen=True, slots=True)
class ToolUse:
    """The tools on offer, and whether one, or a named one, must be called."""

    tools: tuple[Tool, ...] = ()
    choice: Literal["auto", "none", "required"] = "auto"
    named: str = ""
    parallel: bool = True

    def __post_init__(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise InvalidRequest(f"{len(self.tools)} tools are over the limit of {MAX_TOOLS}")
        if self.choice == "required" and not self.callable_tools:
            missing = f"tool {quoted(self.named)}" if self.named else "tools"
            raise InvalidRequest(f"tool_choice asks for a call, but the request has no {missing}")

    @property
    def callable_tools(self) -> list[Tool]:
        return [t for t in self.tools if self.choice != "none" and self.named in ("", t.name)]


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    tool_use: ToolUse = ToolUse()
    template_variables: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def media(self) -> list[MediaPart]:
        parts = (part for message in self.messages for part in message.parts)
        return [part for part in parts if isinstance(part, MediaPart)]


@dataclass(frozen=True, slots=True)
class RawPrompt:
    """Text or token ids in which the client writes control tokens and placeholders itself."""

    content: str | tuple[int, ...]
    media: tuple[MediaPart, ...] = ()
    add_special_tokens: bool = True


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    prompt: Conversation | RawPrompt
    options: GenerationOptions


@contextmanager
def validating(prefix: str = "") -> Iterator[None]:
    """Turn pydantic's report into a short refusal that names the field, its value and the rule."""
    try:
        yield
    except ValidationError as error:
        problems = error.errors()[:3]
        refusal = InvalidRequest("; ".join(_describe(problem, prefix) for problem in problems))
        refusal.param = _field(problems[0], prefix) or None
        raise refusal from None


def _field(problem: Mapping[str, Any], prefix: str) -> str:
    return ".".join(str(step)[:60] for step in (prefix, *problem["loc"]) if step != "")


def _describe(problem: Mapping[str, Any], prefix: str) -> str:
    field = _field(problem, prefix)
    match problem["type"]:
        case "json_invalid" if "recursion" in problem["ctx"]["error"]:
            return f"{field or 'the body'} is nested deeper than the limit of {MAX_JSON_DEPTH}"
        case "json_invalid":
            return f"{field or 'the body'} is not valid JSON: {problem['ctx']['error']}"
        case "missing":
            return f"{field} is required"
        case "extra_forbidden":
            return f"{field} is not supported"
    return f"{field or 'the body'} is {quoted(problem['input'])}: {problem['msg'][:300]}"
