"""The messages of a live session: Python's values to requests, and events to Python's values."""

from dataclasses import dataclass
from typing import Any, Self, TypedDict

from tectum.client.media import Image, ImageSource
from tectum.client.messages import Json
from tectum.client.outputs import FINISH_REASONS, Logprob, logprobs_by_token
from tectum.client.requests import refusing_bad_values
from tectum.client.sampling_params import SamplingParams
from tectum.runtime.errors import InvalidRequest
from tectum.v1 import inference_pb2 as api


class WatchOptions(TypedDict, total=False):
    """The fields of `WatchRequest.Start`. None leaves one to the server."""

    window_frames: int | None
    min_change: float | None
    system: str | None
    low_detail: bool | None
    model: str | None
    cache_salt: str | None
    priority: int | None
    mm_processor_kwargs: Json | None
    chat_template_kwargs: Json | None


class AskOptions(TypedDict, total=False):
    reasoning_effort: str | None
    wait_for_frames: bool  # If false, the answer is about the frames that are prefilled already.


class StandingOptions(AskOptions, total=False):
    every: float | None  # In seconds.
    on_change: bool
    only_changes: bool


@dataclass(frozen=True)
class FrameEvent:
    """What became of a frame. One that was overtaken has no time, change or window_start."""

    index: int
    kept: bool
    reason: str | None  # Why it was not kept: "still" or "overtaken".
    time: float | None
    change: float | None
    window_start: int | None

    @classmethod
    def of(cls, frame: api.WatchResponse.Frame) -> Self:
        return cls(
            frame.index,
            frame.kept,
            frame.reason or None,
            frame.time if frame.HasField("time") else None,
            frame.change if frame.HasField("change") else None,
            frame.window_start if frame.HasField("window_start") else None,
        )


@dataclass(frozen=True)
class WatchDelta:
    text: str
    reasoning: str


@dataclass(frozen=True)
class WatchAnswer:
    text: str
    reasoning: str
    frames: list[int]  # The index of each frame that it is about.
    times: list[float]
    finish_reason: str | None
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    usage: api.Usage
    time_to_first_token: float  # In seconds, as the gateway measured it.

    @classmethod
    def of(cls, answer: api.WatchResponse.Answer) -> Self:
        return cls(
            answer.text,
            answer.reasoning,
            list(answer.frames),
            list(answer.times),
            FINISH_REASONS.get(answer.finish_reason),
            list(answer.token_ids),
            [logprobs_by_token(entry) for entry in answer.logprobs] or None,
            answer.usage,
            answer.time_to_first_token,
        )


def start_request(options: WatchOptions) -> api.WatchRequest:
    fields: dict[str, Any] = {**options}
    with refusing_bad_values("the session's options"):
        return api.WatchRequest(start=api.WatchRequest.Start(**fields))


def frame_request(image: ImageSource, time: float | None, keep: bool) -> api.WatchRequest:
    media = Image(image).part().image
    if media.HasField("url"):
        raise InvalidRequest("a frame cannot be a URL; read it first, as with fetch_image")
    frame = api.WatchRequest.Frame(time=time, keep=keep)
    if media.HasField("pixels"):
        frame.pixels.CopyFrom(media.pixels)
    else:
        frame.data = media.data
    return api.WatchRequest(frame=frame)


def ask_request(text: str, sampling: SamplingParams | None, **options: Any) -> api.WatchRequest:
    with refusing_bad_values("the question"):
        settings = (sampling or SamplingParams(max_tokens=None)).message()
        return api.WatchRequest(ask=api.WatchRequest.Ask(text=text, sampling=settings, **options))


def is_standing(request: api.WatchRequest) -> bool:
    return request.ask.HasField("every") or request.ask.on_change
