"""Remembers what decoding media produced, and has the workers decode it on a miss."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Self, TypeVar

from cachetools import LRUCache

from tectum.gateway.media import jobs, pages
from tectum.gateway.media.change import Thumbnail
from tectum.gateway.media.images import frame_thumbnail, memory_for_photo
from tectum.gateway.media.items import (
    FetchedMedia,
    ImageItem,
    ItemUnits,
    MediaItem,
    UnitOrigin,
    VideoItem,
    VideoMetadata,
)
from tectum.gateway.media.pages import ImageFile, PageLimits
from tectum.gateway.media.pixel_store import PixelStore
from tectum.gateway.media.video.memory import memory_to_decode
from tectum.gateway.media.video.stills import ChangedFrames
from tectum.gateway.request import File, source_bytes
from tectum.gateway.workers.job import Job, Link
from tectum.gateway.workers.pool import WorkerPool
from tectum.gateway.workers.zygote import Zygote
from tectum.models.planner import Planner
from tectum.protocol.page_ranges import ALL_PAGES, PageRanges
from tectum.protocol.place import Place
from tectum.protocol.plan import Pixels
from tectum.runtime.errors import Unavailable
from tectum.runtime.settings import Settings

V = TypeVar("V")
_Message = jobs.NewPixels | jobs.KnownFrames | jobs.NotStuck
# Told the index and the pixel hash of each unit of a video whose frames were not seen lately.
OnNewPixels = Callable[[int, bytes], None]

_MAX_FRAME_HASHES = 2**17
_MAX_LAYOUT_PIECES = 2**17
_MAX_KEYFRAMES = 2**18
_MAX_CHANGED_FRAMES = 2**18
# What an entry counts for beside its keyframes or its frames, so that short videos are bounded too.
_METADATA_OVERHEAD = 64
_KEEP_SECONDS = 30  # A worker that has had no photo for so long gives back the last one's memory.


class _ThreadSafeLru(Generic[V]):
    def __init__(self, capacity: int, size_of: Callable[[V], int] | None = None) -> None:
        self._entries: LRUCache[bytes, V] = LRUCache(capacity, size_of)
        self._lock = threading.Lock()

    def get(self, key: bytes) -> V | None:
        with self._lock:
            return self._entries.get(key)

    def put(self, key: bytes, value: V) -> None:
        """A value that is larger than the whole cache is not kept."""
        if self._entries.getsizeof(value) <= self._entries.maxsize:
            with self._lock:
                self._entries[key] = value

    def discard(self, key: bytes) -> None:
        with self._lock:
            self._entries.pop(key, None)


@dataclass(frozen=True, slots=True)
class CachedImageUnit:
    """Where the caches have it. Unlike its origin, this does not hold the file."""

    file_key: bytes
    pixel_hash: bytes

    @classmethod
    def of(cls, origin: UnitOrigin) -> Self:
        assert isinstance(origin.item, ImageItem)
        return cls(_image_key(origin.item, ALL_PAGES), origin.pixel_hash)


class ProcessorCache:
    """A miss costs only time: every entry can be computed again from the item that it came from."""

    def __init__(self, planner: Planner[Any], settings: Settings, pool: WorkerPool) -> None:
        self.pool = pool
        self.zygote = Zygote([jobs.__name__, pages.__name__, type(planner).__module__])
        # Thanks to these four, a file that was seen lately is not even decoded.
        self._image_files = _ThreadSafeLru[ImageFile](
            _MAX_LAYOUT_PIECES, lambda file: sum(_count_pieces(p) for p in file.pages.values())
        )
        self._video_units = _ThreadSafeLru[ItemUnits](_MAX_LAYOUT_PIECES, _count_pieces)
        self._metadata = _ThreadSafeLru[VideoMetadata](
            _MAX_KEYFRAMES, lambda metadata: _METADATA_OVERHEAD + len(metadata.keyframe_pts)
        )
        self._changed_frames = _ThreadSafeLru[ChangedFrames](
            _MAX_CHANGED_FRAMES, lambda changed: _METADATA_OVERHEAD + changed.clip.count
        )
        # By the hash of a unit's decoded frames, so that an overlapping clip is not resized again.
        self._pixel_hashes = _ThreadSafeLru[bytes](_MAX_FRAME_HASHES)
        self._pixels = PixelStore(settings.pixel_cache_bytes, settings.pixel_spill_bytes)
        self._pixel_room = max(settings.pixel_cache_bytes, settings.pixel_spill_bytes)

    async def image_file(
        self, item: ImageItem, chosen: PageRanges, limits: PageLimits, place: Place
    ) -> ImageFile:
        key = _image_key(item, chosen)
        cut = partial(pages.cut_pages, item, chosen, limits)
        return await self._get_or_compute(self._image_files, key, cut, item, place)

    async def video_metadata(
        self, media: FetchedMedia, default_fps: float, place: Place
    ) -> VideoMetadata:
        probe = partial(jobs.video_metadata, media, default_fps)
        key = media.cache_key(default_fps)
        return await self._get_or_compute(self._metadata, key, probe, media, place)

    async def changed_frames(
        self, item: VideoItem, min_change: float, place: Place
    ) -> ChangedFrames:
        key = item.media.cache_key(item.clip, item.metadata.frame_rate, min_change)
        find = partial(jobs.changed_frames, item, min_change)
        return await self._get_or_compute(self._changed_frames, key, find, item, place)

    def known_video_units(self, item: VideoItem) -> ItemUnits | None:
        return self._video_units.get(_video_key(item))

    async def video_units(self, item: VideoItem, place: Place, on_new: OnNewPixels) -> ItemUnits:
        """`on_new` is called on the event loop, while the rest of the video is being decoded."""
        loop, variables = asyncio.get_running_loop(), contextvars.copy_context()

        def answer(message: _Message) -> bytes:
            reply = self._answer(message)
            if isinstance(message, jobs.NewPixels):
                new = message.index, message.pixel_hash
                loop.call_soon_threadsafe(on_new, *new, context=variables)
            return reply

        key, cut = _video_key(item), partial(jobs.video_units, item)
        return await self._get_or_compute(self._video_units, key, cut, item, place, answer)

    async def pixels(self, origin: UnitOrigin, place: Place) -> Pixels:
        pixels = await self._stored(origin.pixel_hash)
        in_memory = partial(self._pixels.get, origin.pixel_hash)
        decode = partial(jobs.pixels_again, origin, self._pixel_room)
        return pixels or await self._run(decode, in_memory, origin.item, place, self._answer)

    async def stored_pixels(self, pixel_hash: bytes) -> Pixels:
        """Unlike `pixels`, this never waits for a worker."""
        if pixels := await self._stored(pixel_hash):
            return pixels
        raise Unavailable("its pixels were dropped (--pixel-cache-bytes, --pixel-spill-bytes)")

    async def thumbnail(self, frame: File, max_pixels: int, place: Place) -> Thumbnail:
        nbytes = source_bytes(frame)
        job = Job("decoding it", partial(frame_thumbnail, frame, max_pixels), nbytes, 2 * nbytes)
        return await self.pool.run(job, self.zygote, place)

    def forget(self, unit: CachedImageUnit) -> None:
        """For an image that will not be sent again."""
        self._image_files.discard(unit.file_key)
        self._pixels.discard(unit.pixel_hash)

    async def _stored(self, pixel_hash: bytes) -> Pixels | None:
        in_memory = self._pixels.get(pixel_hash)
        return in_memory or await asyncio.to_thread(self._pixels.spill.get, pixel_hash)

    async def _get_or_compute(
        self,
        cache: _ThreadSafeLru[V],
        key: bytes,
        compute: Callable[[Link], V],
        subject: MediaItem | FetchedMedia,
        place: Place,
        answer: Callable[[_Message], bytes] | None = None,
    ) -> V:
        value = cache.get(key)
        if value is None:
            cached = partial(cache.get, key)
            value = await self._run(compute, cached, subject, place, answer or self._answer)
            cache.put(key, value)
        return value

    async def _run(
        self,
        function: Callable[[Link], V],
        cached: Callable[[], V | None],
        subject: MediaItem | FetchedMedia,
        place: Place,
        answer: Callable[[_Message], bytes],
    ) -> V:
        media = subject if isinstance(subject, FetchedMedia) else subject.media
        nbytes = source_bytes(media.source)
        # Until its header has been read, only the size of a file is known.
        frame_size = subject.metadata.size if isinstance(subject, VideoItem) else (0, 0)
        memory = memory_to_decode(frame_size, nbytes)
        for_photo = memory_for_photo(media.source) if isinstance(subject, ImageItem) else 0
        job = Job(
            "decoding it",
            function,
            nbytes,
            memory + for_photo,
            answer=answer,
            cached=cached,
            keep_seconds=_KEEP_SECONDS if for_photo else 0,
        )
        return await self.pool.run(job, self.zygote, place)

    def _answer(self, message: _Message) -> bytes:
        """It runs on the thread that talks to the worker."""
        if isinstance(message, jobs.NotStuck):
            return b""
        if isinstance(message, jobs.KnownFrames):
            return self._pixel_hashes.get(message.frames_hash) or b""
        self._pixels.put(message.pixel_hash, message.pixels)
        if message.frames_hash:
            self._pixel_hashes.put(message.frames_hash, message.pixel_hash)
        return b""


def _image_key(item: ImageItem, chosen: PageRanges) -> bytes:
    return item.media.cache_key("image", item.low_detail, item.planner.token_limits, chosen)


def _video_key(item: VideoItem) -> bytes:
    return item.media.cache_key(item.clip, item.metadata.frame_rate, item.planner.token_limits)


def _count_pieces(units: ItemUnits) -> int:
    return len(units.layout) + len(units.pixel_hashes)
