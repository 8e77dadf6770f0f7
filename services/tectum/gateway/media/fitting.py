"""Takes a request's media to items: checks them, fetches them, and fits videos to the context."""

import asyncio
from bisect import bisect_right
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from pydantic import BaseModel

from tectum.gateway.media.library import Item, Layout, Media, MediaLibrary
from tectum.gateway.media.sampling import MediaIo, sample
from tectum.gateway.media.sources import Frames, Source, content_name
from tectum.gateway.media.videos import VideoInfo, as_rate
from tectum.gateway.request import GenerationOptions, GenerationRequest, validating
from tectum.models.planner import Clip, MediaKind, Planner, UnitShape, VideoPlanner
from tectum.protocol.limits import DecodeLimits
from tectum.runtime.errors import InvalidRequest, StartupError
from tectum.runtime.settings import Settings

DEFAULT_ITEMS_PER_PROMPT = 999
# What a thinned video leaves for an answer with no max_tokens, if the context is four times that.
ANSWER_ROOM = 512


@dataclass(frozen=True)
class _Video:
    planner: VideoPlanner[Any]
    media: Media
    info: VideoInfo
    rate: Fraction
    wanted: Clip  # If the context had no limit.
    fixed: bool  # The request chose its frames.

    def clip(self, max_frames: int) -> Clip:
        thinned = not self.fixed and max_frames < self.wanted.count
        return sample(self.info, self.rate, max_frames) if thinned else self.wanted

    def layout(self, max_frames: int) -> Layout:
        return tuple(self.planner.lay_out_video(self.clip(max_frames), self.media.options))


class MediaCutter:
    def __init__(self, planner: Planner[Any], settings: Settings) -> None:
        self.planner = planner
        self.library = MediaLibrary(settings)
        self._item_limits = settings.limit_mm_per_prompt or {}
        self._defaults: BaseModel = planner.default_options
        try:
            self._defaults = self._options(
                settings.mm_processor_kwargs or {}, "--mm-processor-kwargs"
            )
            with validating("--media-io-kwargs"):
                self._video_io = MediaIo.model_validate(settings.media_io_kwargs or {}).video
        except InvalidRequest as error:
            raise StartupError(str(error)) from None

    def check(self, request: GenerationRequest) -> None:
        """Refuse what can be refused before anything is fetched."""
        self._options(request.options.mm_processor_kwargs)
        for kind, count in Counter(part.kind for part in request.prompt.media).items():
            if kind not in self.planner.unit_tokens:
                raise InvalidRequest(f"this model does not take {kind}")
            if count > (limit := self._item_limits.get(kind, DEFAULT_ITEMS_PER_PROMPT)):
                raise InvalidRequest(
                    f"the request has {count} {kind}s, over the limit of {limit} "
                    "(--limit-mm-per-prompt)"
                )

    async def cut(
        self,
        request: GenerationRequest,
        limits: DecodeLimits,
        fetch: Callable[[Source], Awaitable[Source]],
        prompt_length: Callable[[Sequence[Layout]], int],
    ) -> tuple[list[Item], list[int]]:
        """The items, and how many frames of each video they hold."""
        options = self._options(request.options.mm_processor_kwargs)
        opened: list[Item | _Video] = []
        tokens = 0
        for number, part in enumerate(request.prompt.media, start=1):
            with _naming(number, part.kind):
                source = await fetch(part.source)
                media = Media(
                    source, await content_name(source), options, request.options.cache_salt.encode()
                )
                if part.kind is MediaKind.IMAGE:
                    image = await self.library.image(
                        self.planner, media, low_detail=part.low_detail
                    )
                    opened.append(image)
                    tokens += sum(
                        self.planner.tokens_for(p) for p in image.layout if isinstance(p, UnitShape)
                    )
                else:
                    opened.append(video := await self._open_video(media, request.options))
                    tokens += (
                        video.wanted.count // video.planner.frames_per_unit if video.fixed else 0
                    )
            limits.check_prompt(tokens, counted_all=False)

        def length(max_frames: int) -> int:
            return prompt_length(
                [o.layout if isinstance(o, Item) else o.layout(max_frames) for o in opened]
            )

        videos = [video for video in opened if isinstance(video, _Video)]
        max_frames = (
            await asyncio.to_thread(_fit, videos, length, limits, request.options) if videos else 0
        )
        items = []
        for number, item in enumerate(opened, start=1):
            if isinstance(item, _Video):
                with _naming(number, MediaKind.VIDEO):
                    item = await self.library.video(
                        item.planner, item.media, item.info, item.clip(max_frames)
                    )
            items.append(item)
        return items, [video.clip(max_frames).count for video in videos]

    async def _open_video(self, media: Media, request: GenerationOptions) -> _Video:
        planner = self.planner
        assert isinstance(planner, VideoPlanner)
        asked, ours = request.media_io_kwargs.video, self._video_io
        asked_fps = asked.fps or (
            media.options.fps if "fps" in request.mm_processor_kwargs else None
        )
        fps = asked_fps or ours.fps or media.options.fps or planner.default_fps
        info = await self.library.probe(media, fps)
        # Bare frames were chosen already, so they are all used unless the request gives a rate.
        rate = as_rate(fps) if asked_fps else info.frame_rate or as_rate(fps)
        wanted = sample(
            info, rate, asked.num_frames or ours.num_frames or planner.default_max_frames
        )
        fixed = bool(asked_fps or asked.num_frames) or isinstance(media.source, Frames)
        return _Video(planner, media, info, rate, wanted, fixed)

    def _options(
        self, overrides: Mapping[str, Any], name: str = "mm_processor_kwargs"
    ) -> BaseModel:
        with validating(name):
            return self._defaults.model_validate({**self._defaults.model_dump(), **overrides})


def _fit(
    videos: list[_Video],
    length: Callable[[int], int],
    limits: DecodeLimits,
    options: GenerationOptions,
) -> int:
    """The most frames that each video may have. Refuses, before any decoding, what cannot fit."""
    context = limits.max_model_len
    room = context - (options.max_tokens or min(ANSWER_ROOM, context // 4))
    most = max(min(v.wanted.count, context * v.planner.frames_per_unit) for v in videos)
    if length(most) <= room:
        return most
    fitting = max(1, bisect_right(range(1, most), room, key=length))
    limits.check_prompt(length(fitting))
    return fitting


@contextmanager
def _naming(number: int, kind: MediaKind) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"media item {number} ({kind}): {error}") from None
