"""Takes a request's images and videos to units: fetches, fits and cuts them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tectum.gateway.context import RequestContext
from tectum.gateway.media.caches import ProcessorCache
from tectum.gateway.media.fitting import UnfittedVideo
from tectum.gateway.media.items import (
    FetchedMedia,
    ImageItem,
    ItemUnits,
    Layout,
    MediaItem,
    VideoItem,
    hash_source,
    unit_shapes,
)
from tectum.gateway.media.options import MediaOptions, errors_name_item
from tectum.gateway.media.sources.fetcher import SourceFetcher
from tectum.gateway.media.video.sampling import as_rate, sample_frames
from tectum.gateway.request import Frames, GenerationOptions, MediaPart
from tectum.gateway.workers.pool import WorkerPool
from tectum.models.planner import MediaKind, Planner, TokenLimits, VideoPlanner
from tectum.protocol.limits import check_prompt_length
from tectum.protocol.place import Place
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.settings import Settings

# The most frames that each video may have, given each image's layout and each video.
FitVideos = Callable[[Sequence[Layout | UnfittedVideo]], Awaitable[int]]


@dataclass(frozen=True, slots=True)
class ProcessedItem:
    item: MediaItem
    units: ItemUnits

    @property
    def was_scaled(self) -> bool:
        return any(shape.was_scaled for shape in unit_shapes(self.units.layout))


class MultiModalProcessor:
    def __init__(
        self, options: MediaOptions, settings: Settings, fetcher: SourceFetcher, pool: WorkerPool
    ) -> None:
        self.planner = options.planner
        self.cache = ProcessorCache(self.planner, settings, pool)
        self._options = options
        self._settings = settings
        self._fetcher = fetcher

    async def process(
        self,
        parts: Sequence[MediaPart],
        options: GenerationOptions,
        context: RequestContext,
        *,
        max_model_len: int,
        max_unit_rows: int | None,
        fit_videos: FitVideos,
    ) -> list[ProcessedItem]:
        """Videos are cut last, since they share whatever room the text and the images leave."""
        unlimited = TokenLimits()
        limits = TokenLimits(
            per_image=self._settings.max_image_tokens or unlimited.per_image,
            per_unit=max_unit_rows or unlimited.per_unit,
        )
        planner = self.planner.limited_to(limits)
        opened = await self._cut_images_and_probe_videos(
            parts, planner, options, max_model_len, context
        )
        max_frames = 0
        if any(isinstance(item, UnfittedVideo) for item in opened):
            max_frames = await fit_videos(
                [
                    i.without_file() if isinstance(i, UnfittedVideo) else i.units.layout
                    for i in opened
                ]
            )
        processed = []
        for number, item in enumerate(opened, start=1):
            if isinstance(item, UnfittedVideo):
                video = item.thinned_to(max_frames)
                with errors_name_item(number, MediaKind.VIDEO):
                    item = ProcessedItem(video, await self.cache.video_units(video, context.place))
            processed.append(item)
        return processed

    async def _cut_images_and_probe_videos(
        self,
        parts: Sequence[MediaPart],
        planner: Planner[Any],
        options: GenerationOptions,
        max_model_len: int,
        context: RequestContext,
    ) -> list[ProcessedItem | UnfittedVideo]:
        """One item at a time, so that the work stops as soon as the prompt is surely too long."""
        processor_kwargs = self._options.processor_kwargs(options)
        opened: list[ProcessedItem | UnfittedVideo] = []
        min_tokens = 0
        for number, part in enumerate(parts, start=1):
            with errors_name_item(number, part.kind):
                source = await self._fetcher.fetch(part.source, context.account.count_input)
                media = FetchedMedia(
                    source=source,
                    source_hash=await asyncio.to_thread(hash_source, source),
                    processor_kwargs=processor_kwargs,
                    cache_salt=options.cache_salt.encode(),
                    max_pixels=self._settings.max_media_pixels,
                )
                if part.kind is MediaKind.IMAGE:
                    image = ImageItem(planner, media, low_detail=part.low_detail)
                    units = await self.cache.image_units(image, context.place)
                    opened.append(ProcessedItem(image, units))
                    min_tokens += _count_image_tokens(planner, units)
                else:
                    assert isinstance(planner, VideoPlanner)
                    video = await self._probe_video(planner, media, options, context.place)
                    opened.append(video)
                    if not video.may_thin:  # Each of its units takes a token at least.
                        min_tokens += video.item.clip.count // planner.frames_per_unit
            check_prompt_length(min_tokens, max_model_len, counted_all=False)
        return opened

    async def _probe_video(
        self,
        planner: VideoPlanner[Any],
        media: FetchedMedia,
        options: GenerationOptions,
        place: Place,
    ) -> UnfittedVideo:
        """Sample it as the request says, or else as the flags say, or else as the family does."""
        requested = options.media_io_kwargs.video
        by_flag = self._options.video_io
        requested_fps = requested.fps
        if not requested_fps and "fps" in options.mm_processor_kwargs:
            requested_fps = media.processor_kwargs.fps
        fps = requested_fps or by_flag.fps or media.processor_kwargs.fps or planner.default_fps
        max_frames = requested.num_frames or by_flag.num_frames or planner.default_max_frames

        metadata = await self.cache.video_metadata(media, fps, place)
        rate = as_rate(fps)
        if metadata.frame_rate and not requested_fps:
            rate = metadata.frame_rate  # The client has sampled a list of frames itself.
        chose_frames = requested_fps or requested.num_frames or isinstance(media.source, Frames)
        clip = sample_frames(metadata, rate, max_frames)
        ceiling = self._settings.max_video_frames
        if ceiling and clip.count > ceiling:
            if chose_frames:
                raise InvalidRequest(
                    f"the request asks for {clip.count} frames, over the limit of {ceiling} "
                    "(--max-video-frames)"
                )
            clip = sample_frames(metadata, rate, ceiling)
        item = VideoItem(planner, media, metadata, clip)
        return UnfittedVideo(item, rate, may_thin=not chose_frames)


def _count_image_tokens(planner: Planner[Any], units: ItemUnits) -> int:
    tokens = sum(planner.tokens_for(shape) for shape in unit_shapes(units.layout))
    if tokens > planner.token_limits.per_image:
        raise InvalidRequest(
            f"it takes {tokens} tokens, over the limit of {planner.token_limits.per_image} "
            "(--max-image-tokens), and this model cannot scale it further"
        )
    return tokens
