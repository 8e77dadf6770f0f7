"""What the operator and a request ask for their media, and what can be refused unseen."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from tectum.gateway.request import (
    GenerationOptions,
    GenerationRequest,
    Json,
    MediaIo,
    MediaPart,
    TimeRange,
    VideoIo,
    refuse_time_range,
    validating,
)
from tectum.models.planner import MediaKind, Planner
from tectum.runtime.errors import ContextLengthExceeded, InvalidRequest, StartupError
from tectum.runtime.settings import Settings

_DEFAULT_LIMIT_PER_PROMPT = 999


@dataclass(frozen=True, slots=True)
class ItemOptions:
    """The part's own options, over the request's, over the flags'."""

    processor_kwargs: Any  # Of the family's own type.
    requested: VideoIo  # The sampling that the part or the request chose, without the flags'.
    time_range: TimeRange


class MediaOptions:
    def __init__(self, planner: Planner[Any], settings: Settings) -> None:
        self.planner = planner
        self._limit_per_prompt = settings.limit_mm_per_prompt or {}
        try:
            with validating("--mm-processor-kwargs"):
                self._default_kwargs = _overridden(
                    planner.default_options, settings.mm_processor_kwargs or {}
                )
            with validating("--media-io-kwargs"):
                self.video_io = MediaIo.model_validate(settings.media_io_kwargs or {}).video
            with errors_name("--media-io-kwargs"):
                _time_range(self.video_io)
        except InvalidRequest as error:
            raise StartupError(str(error)) from None

    def check(self, request: GenerationRequest) -> None:
        """Refuse what can be refused before anything is fetched."""
        for kind, count in Counter(part.kind for part in request.prompt.media).items():
            if kind not in self.planner.unit_tokens:
                raise InvalidRequest(f"this model does not take {kind}")
            self.check_count(kind, count)
        self.for_items(request.prompt.media, request.options)

    def limit_per_prompt(self, kind: MediaKind) -> int:
        return self._limit_per_prompt.get(kind, _DEFAULT_LIMIT_PER_PROMPT)

    def check_count(self, kind: MediaKind, count: int, detail: str = "") -> None:
        limit = self.limit_per_prompt(kind)
        if count > limit:
            raise InvalidRequest(
                f"the request has {count} {kind}s{detail}, over the limit of {limit} "
                "(--limit-mm-per-prompt)"
            )

    def for_items(
        self, parts: Sequence[MediaPart], options: GenerationOptions
    ) -> list[ItemOptions]:
        asked = dict(options.mm_processor_kwargs)
        fps_list = asked.pop("fps") if isinstance(asked.get("fps"), list) else []
        with validating("mm_processor_kwargs"):
            for_all = _overridden(self._default_kwargs, asked)
        videos = sum(part.kind is MediaKind.VIDEO for part in parts)
        for_videos = iter(_one_for_each_video(fps_list, videos))

        items = []
        for number, part in enumerate(parts, start=1):
            listed = next(for_videos) if part.kind is MediaKind.VIDEO else {}
            requested = options.media_io_kwargs.video
            time_range = part.time_range
            with errors_name_item(number, part.kind), validating():
                kwargs: Any = _overridden(for_all, {**listed, **part.processor_kwargs})
                if part.kind is MediaKind.VIDEO:
                    time_range = _time_range(time_range, requested, self.video_io)
                else:
                    refuse_time_range(time_range, "an image or a document")
            in_kwargs = "fps" in asked or "fps" in listed
            if "fps" in part.processor_kwargs or (in_kwargs and not requested.fps):
                requested = requested.model_copy(update={"fps": kwargs.fps})
            items.append(ItemOptions(kwargs, requested, time_range))
        return items


def errors_name_item(number: int, kind: MediaKind) -> AbstractContextManager[None]:
    return errors_name(f"media item {number} ({kind})")


@contextmanager
def errors_name(subject: str) -> Iterator[None]:
    try:
        yield
    except ContextLengthExceeded:
        raise  # It is about the whole prompt, and clients know it by its first words.
    except InvalidRequest as error:
        raise InvalidRequest(f"{subject}: {error}") from None


def _time_range(*choices: TimeRange) -> TimeRange:
    """Each end is taken from the first of `choices` that sets it."""
    start = next((choice.start for choice in choices if choice.start is not None), 0.0)
    end = next((choice.end for choice in choices if choice.end is not None), None)
    if end is not None and end <= start:
        raise InvalidRequest(f"start is {start} and end is {end}, but end must be after start")
    return TimeRange(start=start, end=end)


def _one_for_each_video(fps_list: Sequence[object], videos: int) -> list[Json]:
    """Qwen's own tools give `fps` as a list, with a rate for each video."""
    if not fps_list:
        return [{}] * videos
    if len(fps_list) == 1:
        return [{"fps": fps_list[0]}] * videos
    if len(fps_list) != videos:
        raise InvalidRequest(
            f"mm_processor_kwargs.fps lists {len(fps_list)} rates, "
            f"but the number of videos is {videos}"
        )
    return [{"fps": fps} for fps in fps_list]


def _overridden(defaults: BaseModel, overrides: Mapping[str, Any]) -> BaseModel:
    if not overrides:
        return defaults
    return defaults.model_validate({**defaults.model_dump(), **overrides})
