"""The one validated request that both APIs produce."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, Field, ValidationError

from tectum.models.planner import MediaKind
from tectum.runtime.errors import InvalidRequest, quoted

MAX_TOP_LOGPROBS = 20

Role = Literal["system", "developer", "user", "assistant"]
ROLES: tuple[Role, ...] = get_args(Role)


class Options(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    """Everything in a request but its prompt, named as in the HTTP API."""

    model: str = ""
    max_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1)
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field([], max_length=64)
    ignore_eos: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    use_beam_search: bool = False
    length_penalty: float = Field(1.0, ge=-10, le=10)
    priority: int = Field(0, ge=-1000, le=1000)
    cache_salt: str = Field("", max_length=1024)
    mm_processor_kwargs: dict[str, Any] = {}


@dataclass(frozen=True, slots=True)
class MediaPart:
    kind: MediaKind
    source: str | bytes  # A URL, or the file itself.


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    parts: tuple[str | MediaPart, ...]


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]

    @property
    def media(self) -> list[MediaPart]:
        parts = (part for message in self.messages for part in message.parts)
        return [part for part in parts if isinstance(part, MediaPart)]


@dataclass(frozen=True, slots=True)
class GenerationRequest:
    prompt: Conversation | str | tuple[int, ...]
    options: Options


@contextmanager
def validating(prefix: str = "") -> Iterator[None]:
    """Turn pydantic's report into a short refusal that names the field, its value and the rule."""
    try:
        yield
    except ValidationError as error:
        problems = [_describe(problem, prefix) for problem in error.errors()[:3]]
        raise InvalidRequest("; ".join(problems)) from None


def _describe(problem: Mapping[str, Any], prefix: str) -> str:
    field = ".".join(str(step)[:60] for step in (prefix, *problem["loc"]) if step != "")
    match problem["type"]:
        case "json_invalid":
            return f"the body is not valid JSON: {problem['ctx']['error']}"
        case "missing":
            return f"{field} is required"
        case "extra_forbidden":
            return f"{field} is not supported"
    return f"{field or 'the body'} is {quoted(problem['input'])}: {problem['msg'][:300]}"
