"""Takes a request's images and videos to units: checks, fetches, fits and cuts them."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from tectum.gateway.context import CountBytes
from tectum.gateway.media.caches import ProcessorCache
from tectum.gateway.media.fitting import CountPromptTokens, UnfittedVideo, max_frames_that_fit
from tectum.gateway.media.items import (
    FetchedMedia,
    ImageItem,
    ItemUnits,
    MediaItem,
    VideoItem,
    hash_source,
    unit_shapes,
)
from tectum.gateway.media.sources.fetcher import SourceFetcher
from tectum.gateway.media.video.sampling import as_rate, sample_frames
from tectum.gateway.request import Frames, GenerationOptions, GenerationRequest, MediaIo, validating
from tectum.models.planner import MediaKind, Planner, VideoPlanner
from tectum.protocol.limits import DecodeLimits
from tectum.runtime.errors import InvalidRequest, StartupError
from tectum.runtime.settings import Settings

_DEFAULT_LIMIT_PER_PROMPT = 999


@dataclass(frozen=True, slots=True)
class ProcessedItem:
    item: MediaItem
    units: ItemUnits


class MultiModalProcessor:
    def __init__(self, planner: Planner[Any], settings: Settings, fetcher: SourceFetcher) -> None:
        self.planner = planner
        self.cache = ProcessorCache(settings)
        self._fetcher = fetcher
        self._max_pixels = settings.max_media_pixels
        self._limit_per_prompt = settings.limit_mm_per_prompt or {}
        try:
            with validating("--mm-processor-kwargs"):
                self._default_kwargs = _overridden(
                    planner.default_options, settings.mm_processor_kwargs or {}
                )
            with validating("--media-io-kwargs"):
                self._video_io = MediaIo.model_validate(settings.media_io_kwargs or {}).video
        except InvalidRequest as error:
            raise StartupError(str(error)) from None

    def check(self, request: GenerationRequest) -> None:
        """Refuse what can be refused before anything is fetched."""
        self._processor_kwargs(request.options)
        for kind, count in Counter(part.kind for part in request.prompt.media).items():
            if kind not in self.planner.unit_tokens:
                raise InvalidRequest(f"this model does not take {kind}")
            limit = self._limit_per_prompt.get(kind, _DEFAULT_LIMIT_PER_PROMPT)
            if count > limit:
                raise InvalidRequest(
                    f"the request has {count} {kind}s, over the limit of {limit} "
                    "(--limit-mm-per-prompt)"
                )

    async def process(
        self,
        request: GenerationRequest,
        limits: DecodeLimits,
        count_bytes: CountBytes,
        count_prompt_tokens: CountPromptTokens,
    ) -> list[ProcessedItem]:
        """Videos are cut last, since they share whatever room the text and the images leave."""
        opened = await self._cut_images_and_probe_videos(request, limits, count_bytes)
        max_frames = 0
        if any(isinstance(item, UnfittedVideo) for item in opened):
            max_frames = await asyncio.to_thread(
                max_frames_that_fit,
                [item if isinstance(item, UnfittedVideo) else item.units.layout for item in opened],
                count_prompt_tokens,
                limits,
                request.options.max_tokens,
            )
        processed = []
        for number, item in enumerate(opened, start=1):
            if isinstance(item, UnfittedVideo):
                video = item.thinned_to(max_frames)
                with _errors_name_item(number, MediaKind.VIDEO):
                    item = ProcessedItem(video, await self.cache.video_units(video))
            processed.append(item)
        return processed

    async def _cut_images_and_probe_videos(
        self, request: GenerationRequest, limits: DecodeLimits, count_bytes: CountBytes
    ) -> list[ProcessedItem | UnfittedVideo]:
        """One item at a time, so that the work stops as soon as the prompt is surely too long."""
        processor_kwargs = self._processor_kwargs(request.options)
        opened: list[ProcessedItem | UnfittedVideo] = []
        min_tokens = 0
        for number, part in enumerate(request.prompt.media, start=1):
            with _errors_name_item(number, part.kind):
                source = await self._fetcher.fetch(part.source, count_bytes)
                media = FetchedMedia(
                    source=source,
                    source_hash=await asyncio.to_thread(hash_source, source),
                    processor_kwargs=processor_kwargs,
                    cache_salt=request.options.cache_salt.encode(),
                    max_pixels=self._max_pixels,
                )
                if part.kind is MediaKind.IMAGE:
                    image = ImageItem(self.planner, media, low_detail=part.low_detail)
                    units = await self.cache.image_units(image)
                    opened.append(ProcessedItem(image, units))
                    shapes = unit_shapes(units.layout)
                    min_tokens += sum(self.planner.tokens_for(shape) for shape in shapes)
                else:
                    video = await self._probe_video(media, request.options)
                    opened.append(video)
                    if not video.may_thin:  # Each of its units takes a token at least.
                        min_tokens += video.item.clip.count // video.item.planner.frames_per_unit
            limits.check_prompt(min_tokens, counted_all=False)
        return opened

    async def _probe_video(self, media: FetchedMedia, options: GenerationOptions) -> UnfittedVideo:
        """Sample it as the request says, or else as the flags say, or else as the family does."""
        planner = self.planner
        assert isinstance(planner, VideoPlanner)
        requested = options.media_io_kwargs.video
        requested_fps = requested.fps
        if not requested_fps and "fps" in options.mm_processor_kwargs:
            requested_fps = media.processor_kwargs.fps
        default_fps = self._video_io.fps or media.processor_kwargs.fps or planner.default_fps
        fps = requested_fps or default_fps
        max_frames = requested.num_frames or self._video_io.num_frames or planner.default_max_frames

        metadata = await self.cache.video_metadata(media, fps)
        rate = as_rate(fps)
        if metadata.frame_rate and not requested_fps:
            rate = metadata.frame_rate  # The client has sampled a list of frames itself.
        chose_frames = requested_fps or requested.num_frames or isinstance(media.source, Frames)
        item = VideoItem(planner, media, metadata, sample_frames(metadata, rate, max_frames))
        return UnfittedVideo(item, rate, may_thin=not chose_frames)

    def _processor_kwargs(self, options: GenerationOptions) -> BaseModel:
        with validating("mm_processor_kwargs"):
            return _overridden(self._default_kwargs, options.mm_processor_kwargs)


def _overridden(defaults: BaseModel, overrides: Mapping[str, Any]) -> BaseModel:
    return defaults.model_validate({**defaults.model_dump(), **overrides})


@contextmanager
def _errors_name_item(number: int, kind: MediaKind) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"media item {number} ({kind}): {error}") from None
