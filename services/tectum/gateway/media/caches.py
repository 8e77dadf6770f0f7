"""Remembers what decoding media produced, and has the workers decode it on a miss."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Generic, TypeVar

from cachetools import LRUCache
from PIL.Image import Image

from tectum.gateway.media.images import cut_image, image_pixels
from tectum.gateway.media.items import (
    FetchedMedia,
    ImageItem,
    ItemUnits,
    UnitOrigin,
    VideoItem,
    VideoMetadata,
    hash_pixels,
)
from tectum.gateway.media.video.decoding import probe_video
from tectum.gateway.media.video.units import (
    frames_by_unit,
    hash_frames,
    resize_frames,
    video_layout,
)
from tectum.gateway.media.workers import CancellationToken, MediaWorkers
from tectum.models.planner import Cut
from tectum.protocol.plan import Pixels
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.settings import Settings

V = TypeVar("V")

_MAX_FRAME_HASHES = 2**17
_MAX_LAYOUT_PIECES = 2**17
_MAX_KEYFRAMES = 2**18
# What a video's metadata counts for beside its keyframes, so that short videos are bounded too.
_METADATA_OVERHEAD = 64
# To reach a late frame, the video is decoded up to it. So the units after it are cached as well.
_READ_AHEAD_UNITS = 16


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


class ProcessorCache:
    """A miss costs only time: every entry can be computed again from the item that it came from."""

    def __init__(self, settings: Settings) -> None:
        self._workers = MediaWorkers(settings.max_wait)
        self._max_video_seconds = settings.max_video_seconds
        # Thanks to these two, a file that was seen lately is not even decoded.
        self._units = _ThreadSafeLru[ItemUnits](
            _MAX_LAYOUT_PIECES, lambda units: len(units.layout) + len(units.pixel_hashes)
        )
        self._metadata = _ThreadSafeLru[VideoMetadata](
            _MAX_KEYFRAMES, lambda metadata: _METADATA_OVERHEAD + len(metadata.keyframe_pts)
        )
        # By the hash of a unit's decoded frames, so that an overlapping clip is not resized again.
        self._pixel_hashes = _ThreadSafeLru[bytes](_MAX_FRAME_HASHES)
        # By their own hash, until an encoder asks for them.
        self._pixels = _ThreadSafeLru[Pixels](
            settings.pixel_cache_bytes, lambda pixels: pixels.rgb.nbytes
        )

    async def image_units(self, item: ImageItem) -> ItemUnits:
        key = item.media.cache_key("image", item.low_detail)
        return await self._get_or_compute(self._units, key, partial(self._cut_image, item))

    async def video_metadata(self, media: FetchedMedia, default_fps: float) -> VideoMetadata:
        probe = partial(probe_video, media, default_fps, self._max_video_seconds)
        return await self._get_or_compute(self._metadata, media.cache_key(default_fps), probe)

    async def video_units(self, item: VideoItem) -> ItemUnits:
        key = item.media.cache_key(item.clip, item.metadata.frame_rate)
        return await self._get_or_compute(self._units, key, partial(self._cut_video, item))

    async def pixels(self, origin: UnitOrigin) -> Pixels:
        decode = partial(self._decode_again, origin)
        return await self._get_or_compute(self._pixels, origin.pixel_hash, decode)

    async def _get_or_compute(
        self, cache: _ThreadSafeLru[V], key: bytes, compute: Callable[[CancellationToken], V]
    ) -> V:
        def in_worker(cancellation: CancellationToken) -> V:
            # Another request may have filled the entry while this one waited for a thread.
            value = cache.get(key)
            if value is None:
                value = compute(cancellation)
                cache.put(key, value)
            return value

        cached = cache.get(key)
        return cached if cached is not None else await self._workers.run(in_worker)

    # The methods below run on the workers' threads.

    def _cut_image(self, item: ImageItem, _: CancellationToken) -> ItemUnits:
        pieces = list(cut_image(item))
        layout = tuple(piece.shape if isinstance(piece, Cut) else piece for piece in pieces)
        pixel_hashes = tuple(
            self._store_pixels(piece.pixels, item.media.cache_salt)
            for piece in pieces
            if isinstance(piece, Cut)
        )
        return ItemUnits(layout, pixel_hashes)

    def _cut_video(self, item: VideoItem, cancellation: CancellationToken) -> ItemUnits:
        pixel_hashes = self._workers.parallel_map(
            partial(self._pixel_hash_of_frames, item), frames_by_unit(item, cancellation)
        )
        return ItemUnits(video_layout(item), tuple(pixel_hashes))

    def _pixel_hash_of_frames(self, item: VideoItem, frames: Sequence[Image]) -> bytes:
        key = hash_frames(item, frames)
        pixel_hash = self._pixel_hashes.get(key)
        if pixel_hash is None:
            pixel_hash = self._store_pixels(resize_frames(item, frames), item.media.cache_salt)
            self._pixel_hashes.put(key, pixel_hash)
        return pixel_hash

    def _decode_again(self, origin: UnitOrigin, cancellation: CancellationToken) -> Pixels:
        cache_salt = origin.item.media.cache_salt
        wanted, *ahead = islice(self._pixels_from(origin, cancellation), _READ_AHEAD_UNITS)
        # In reverse, so that the unit that is needed next is the last to be evicted.
        for pixels in reversed(ahead):
            self._store_pixels(pixels, cache_salt)
        if hash_pixels(wanted, cache_salt) != origin.pixel_hash:
            raise InvalidRequest("a file is damaged: it decodes to other pixels each time")
        return wanted

    def _pixels_from(self, origin: UnitOrigin, cancellation: CancellationToken) -> Iterator[Pixels]:
        """The pixels of this unit, and then of each later unit of its item."""
        item = origin.item
        if isinstance(item, ImageItem):
            return islice(image_pixels(item), origin.index, None)
        frames = frames_by_unit(item, cancellation, first_unit=origin.index)
        return self._workers.parallel_map(partial(resize_frames, item), frames)

    def _store_pixels(self, pixels: Pixels, cache_salt: bytes) -> bytes:
        """Cache a unit's pixels, and return their hash."""
        pixel_hash = hash_pixels(pixels, cache_salt)
        self._pixels.put(pixel_hash, pixels)
        return pixel_hash
