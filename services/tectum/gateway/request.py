"""The validated requests that every API produces."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from tectum.models.planner import MediaKind
from tectum.protocol.page_ranges import ALL_PAGES, PageRanges
from tectum.runtime.errors import InvalidRequest, quoted

MAX_TOP_LOGPROBS = 20
MAX_TOOLS = 128
MAX_POOLED_PROMPTS = 2048  # The inputs or documents of one call. It is OpenAI's limit too.
TOOL_NAME = r"^[\w.:-]{1,128}$"
MAX_MODEL_NAME_LENGTH = 4096  # A longer name is no model's, so only this much of it is kept.
MAX_JSON_DEPTH = 200  # The limit of pydantic's JSON parser, repeated here for the error message.

MessageRole = Literal["system", "developer", "user", "assistant", "tool"]
ROLES: tuple[MessageRole, ...] = get_args(MessageRole)
ToolMode = Literal["auto", "none", "required"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Json = dict[str, Any]


class StructuredOutputs(BaseModel, extra="forbid", frozen=True):
    json_schema: Json | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(default=None, min_length=1)
    strict: bool = True  # If false, a schema's keywords that cannot be enforced are left out.

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        given = [self.json_schema, self.json_object or None, self.regex, self.choice]
        if sum(value is not None for value in given) != 1:
            raise ValueError("set exactly one of json, json_object, regex and choice")
        return self


class TimeRange(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """The part of a video to use, in seconds from its beginning. By default, all of it."""

    start: float | None = Field(default=None, ge=0)
    end: float | None = Field(default=None, ge=0)


WHOLE_VIDEO = TimeRange()


class VideoIo(TimeRange, frozen=True):
    num_frames: int | None = Field(default=None, ge=-1)  # An upper limit, or -1 for none.
    fps: float | None = Field(default=None, ge=0.001, le=1000)
    # The part of the picture that must differ from the last frame kept. 0 keeps every frame.
    min_change: float | None = Field(default=None, ge=0, le=1)

    @field_validator("num_frames")
    @classmethod
    def _not_zero(cls, count: int | None) -> int | None:
        if count == 0:
            raise ValueError("it must be at least 1, or -1 for no limit")
        return count


class MediaIo(BaseModel, extra="forbid", frozen=True):
    """The value of `media_io_kwargs`, and of the flag with that name."""

    video: VideoIo = VideoIo()


class PartKwargs(BaseModel, extra="forbid", allow_inf_nan=False):
    """The `mm_processor_kwargs` that one image or video may set for itself."""

    min_pixels: int | None = Field(default=None, ge=1, lt=2**63)
    max_pixels: int | None = Field(default=None, ge=1, lt=2**63)
    fps: float | None = Field(default=None, ge=0.001, le=1000)


class GenerationOptions(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """Everything in a request but its prompt, named as in the HTTP API."""

    model: str = ""
    max_tokens: int | None = Field(default=None, ge=0)  # 0 gives only prompt logprobs.
    min_tokens: int = Field(default=0, ge=0, lt=2**31)
    n: int = Field(default=1, ge=1)
    temperature: float = Field(default=1.0, ge=0)
    top_p: float = Field(default=1.0, ge=0, le=1)  # 0 is greedy.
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
    thinking_token_budget: int | None = Field(default=None, ge=-1, lt=2**31)  # -1 is no limit.
    include_reasoning: bool = True
    priority: int = Field(default=0, ge=-1000, le=1000)
    cache_salt: str = Field(default="", max_length=1024)
    mm_processor_kwargs: Json = {}
    media_io_kwargs: MediaIo = MediaIo()

    @classmethod
    def for_pooling(cls, **fields: Any) -> Self:
        """Nothing is generated, so a video that is fitted to the context need leave no room."""
        return cls.model_validate({**fields, "max_tokens": 1})


@dataclass(frozen=True, slots=True)
class RawImage:
    width: int
    height: int
    rgb: bytes


# One image or video file. A string is a URL, and after fetching it can only be a data: URL.
File = str | bytes | RawImage


@dataclass(frozen=True, slots=True)
class Frames:
    """A video that is sent as a list of images."""

    images: tuple[File, ...]
    fps: float | None = None


Source = File | Frames


def source_bytes(source: Source) -> int:
    if isinstance(source, Frames):
        return sum(source_bytes(image) for image in source.images)
    return len(source.rgb if isinstance(source, RawImage) else source)


@dataclass(frozen=True, slots=True)
class MediaPart:
    kind: MediaKind
    source: Source
    low_detail: bool = False
    # The part's own min_pixels, max_pixels and fps, which win over `mm_processor_kwargs`.
    processor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    pages: PageRanges = ALL_PAGES  # An image's file may be a document, whose pages are images.
    time_range: TimeRange = WHOLE_VIDEO

    def __post_init__(self) -> None:
        if self.kind is MediaKind.VIDEO and self.pages != ALL_PAGES:
            raise InvalidRequest(f"pages is {quoted(str(self.pages))}, but a video has no pages")


def refuse_time_range(time_range: TimeRange, subject: str) -> None:
    """For a `subject` that is not a video."""
    if given := time_range.model_dump(exclude_none=True):
        name, seconds = next(iter(given.items()))
        raise InvalidRequest(f"{name} is {seconds}, but {subject} has no start or end")


Parts = tuple[str | MediaPart, ...]


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True, slots=True)
class Message:
    role: MessageRole
    parts: Parts
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""
    reasoning: str = ""  # What the assistant thought before it gave this answer.


class Tool(BaseModel, extra="forbid", frozen=True):
    name: str = Field(pattern=TOOL_NAME)
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


@dataclass(frozen=True, slots=True)
class ToolUse:
    """The tools on offer, and whether one, or a named one, must be called."""

    tools: tuple[Tool, ...] = ()
    choice: ToolMode = "auto"
    named: str = ""  # The one tool that must be called, if the request names one.
    parallel: bool = True
    allowed: frozenset[str] | None = None  # Only these may be called, but the prompt shows all.
    # For an API whose finished calls are promised to hold JSON.
    broken_calls_as_text: bool = False

    def __post_init__(self) -> None:
        if len(self.tools) > MAX_TOOLS:
            raise InvalidRequest(f"{len(self.tools)} tools are over the limit of {MAX_TOOLS}")
        if self.allowed and (unknown := self.allowed - {tool.name for tool in self.tools}):
            raise InvalidRequest(
                f"tool_choice allows the tool {quoted(min(unknown))}, which is not in tools"
            )
        if self.choice == "required" and not self.callable_tools:
            kind = "tool" if self.allowed is None else "allowed tool"
            missing = f"{kind} {quoted(self.named)}" if self.named else f"{kind}s"
            raise InvalidRequest(f"tool_choice asks for a call, but the request has no {missing}")

    @property
    def callable_tools(self) -> list[Tool]:
        if self.choice == "none":
            return []
        tools = [tool for tool in self.tools if self.allowed is None or tool.name in self.allowed]
        return [tool for tool in tools if not self.named or tool.name == self.named]


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    tool_use: ToolUse = ToolUse()
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    # None if the client may be older than the field for reasoning, and so may not read it.
    separate_reasoning: bool | None = True
    add_special_tokens: bool | None = None  # By default, as transformers does for this model.

    @property
    def media(self) -> list[MediaPart]:
        parts = (part for message in self.messages for part in message.parts)
        return [part for part in parts if isinstance(part, MediaPart)]


def variables_for_effort(effort: ReasoningEffort | None) -> Json:
    """As in vLLM, the effort is a template's variable, and most templates do not read it."""
    if effort is None:
        return {}
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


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


@dataclass(frozen=True, slots=True)
class EmbeddingRequest:
    prompts: Sequence[Conversation | RawPrompt]
    options: GenerationOptions
    dimensions: int | None = None
    normalize: bool | None = None  # None leaves it to the checkpoint.


@dataclass(frozen=True, slots=True)
class RerankRequest:
    query: Parts
    documents: Sequence[Parts]
    options: GenerationOptions
    instruction: str = ""
    top_n: int | None = None


def check_pooled_count(count: int, field: str) -> None:
    if not 1 <= count <= MAX_POOLED_PROMPTS:
        raise InvalidRequest(
            f"{field} has {count} entries, and must have from 1 to {MAX_POOLED_PROMPTS}"
        )


@contextmanager
def validating(prefix: str = "") -> Iterator[None]:
    """Turn pydantic's report into a short refusal that names the field, its value and the rule."""
    try:
        yield
    except ValidationError as error:
        problems = error.errors()[:3]
        refusal = InvalidRequest("; ".join(_describe(problem, prefix) for problem in problems))
        refusal.param = _field_path(problems[0], prefix) or None
        raise refusal from None


def _field_path(problem: Mapping[str, Any], prefix: str) -> str:
    return ".".join(str(step)[:60] for step in (prefix, *problem["loc"]) if step != "")


def _describe(problem: Mapping[str, Any], prefix: str) -> str:
    path = _field_path(problem, prefix)
    match problem["type"]:
        case "json_invalid" if "recursion" in problem["ctx"]["error"]:
            return f"{path or 'the body'} is nested deeper than the limit of {MAX_JSON_DEPTH}"
        case "json_invalid":
            return f"{path or 'the body'} is not valid JSON: {problem['ctx']['error']}"
        case "missing":
            return f"{path} is required"
        case "extra_forbidden":
            return f"{path} is not supported"
        case "value_error" if isinstance(problem["input"], dict):  # The rule says what is wrong.
            return f"{path or 'the body'}: {str(problem['ctx']['error'])[:300]}"
    return f"{path or 'the body'} is {quoted(problem['input'])}: {problem['msg'][:300]}"
