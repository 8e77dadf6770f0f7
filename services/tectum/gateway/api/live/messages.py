"""What a session's client sends, once the WebSocket or gRPC has validated it."""

from dataclasses import dataclass

from pydantic import BaseModel, Field

from tectum.gateway.media.change import DEFAULT_MIN_CHANGE
from tectum.gateway.request import GenerationOptions, Json, RawImage
from tectum.runtime.errors import InvalidRequest, RequestError

# For any message but a frame. It is parsed on the event loop, and this takes a few milliseconds.
MAX_MESSAGE_BYTES = 256 * 2**10
MAX_ID_LENGTH = 256


class WindowOptions(BaseModel, frozen=True, allow_inf_nan=False):
    window_frames: int = Field(default=16, ge=1)
    min_change: float = Field(default=DEFAULT_MIN_CHANGE, ge=0, le=1)
    system: str = ""


@dataclass(frozen=True, slots=True)
class Start:
    window: WindowOptions
    options: GenerationOptions  # Those that it has set hold for every question.
    chat_template_kwargs: Json
    low_detail: bool | None
    nbytes: int

    @property
    def in_low_detail(self) -> bool:
        """By default, since a frame is otherwise as costly as a photo: 17 tiles, for SmolVLM."""
        if self.low_detail is None:
            return not self.options.mm_processor_kwargs
        return self.low_detail


@dataclass(frozen=True, slots=True)
class Frame:
    source: bytes | RawImage
    time: float | None = None
    keep: bool = False


class QuestionFields(BaseModel, frozen=True, allow_inf_nan=False):
    id: str = Field(default="", max_length=MAX_ID_LENGTH)
    text: str = Field(min_length=1)
    wait_for_frames: bool = True
    every: float | None = Field(default=None, ge=0.01, le=10**6)
    on_change: bool = False
    only_changes: bool = False

    @property
    def is_standing(self) -> bool:
        return self.every is not None or self.on_change


@dataclass(frozen=True, slots=True)
class Ask:
    question: QuestionFields
    options: GenerationOptions
    chat_template_kwargs: Json
    nbytes: int

    def __post_init__(self) -> None:
        if self.question.only_changes and not self.question.is_standing:
            raise InvalidRequest("only_changes needs a standing question: set every or on_change")
        if self.options.n != 1:
            raise InvalidRequest(f"n is {self.options.n}, but only 1 is supported in a session")
        if self.options.prompt_logprobs is not None:
            raise InvalidRequest("prompt_logprobs is not supported in a session")


@dataclass(frozen=True, slots=True)
class Cancel:
    id: str


@dataclass(frozen=True, slots=True)
class End:
    """The client has no more to send, and waits for its open questions."""


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A message that was refused as it was read."""

    error: RequestError
    id: str | None = None  # Of its question, if that much could be read.


ClientMessage = Start | Frame | Ask | Cancel | End | Unreadable


def question_id_of(message: ClientMessage) -> str | None:
    if isinstance(message, Unreadable):
        return message.id
    return message.question.id if isinstance(message, Ask) else None


def check_message_size(nbytes: int) -> None:
    if nbytes > MAX_MESSAGE_BYTES:
        raise InvalidRequest(
            f"the message has {nbytes} bytes, over the limit of {MAX_MESSAGE_BYTES} for anything "
            "but a frame"
        )
