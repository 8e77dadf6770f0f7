"""Cuts media into named units, and finds a unit's pixels again when an encoder asks for them."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from blake3 import blake3
from cachetools import LRUCache
from PIL.Image import Image

from tectum.gateway.media import videos
from tectum.gateway.media.sources import Frames, Source, read_image
from tectum.gateway.media.videos import CheckWanted, VideoInfo
from tectum.models.planner import Clip, Cut, Planner, UnitShape, VideoPlanner
from tectum.protocol.digest import digest
from tectum.protocol.plan import Pixels
from tectum.runtime.errors import InvalidRequest, Unavailable
from tectum.runtime.host import usable_cores
from tectum.runtime.settings import Settings

T = TypeVar("T")

_REMEMBERED_PIECES, _REMEMBERED_KEYFRAMES = 2**17, 2**18
# Finding a late frame again means decoding up to it, so its successors are kept as well.
_READ_AHEAD_UNITS = 16
_UNITS_RESIZED_TOGETHER = 3

Layout = tuple[str | UnitShape, ...]
# An item's pixels, from the unit with the given number on.
Derive = Callable[[int, CheckWanted], Iterator[Pixels]]


@dataclass(frozen=True, slots=True)
class Media:
    """An image or a video that has been fetched, with all that decides how it is cut."""

    source: Source
    content_name: bytes
    options: Any  # The planner's.
    salt: bytes

    def name(self, *details: object) -> bytes:
        return digest(self.content_name, self.salt, repr((self.options, details)).encode())


@dataclass(frozen=True, slots=True, eq=False)
class Item:
    """It can derive its pixels again, so they need not be kept."""

    layout: Layout
    names: tuple[bytes, ...]  # One for each unit. It covers the pixels, their shape and the salt.
    salt: bytes
    derive: Derive


class MediaLibrary:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Threads of its own, so that text never queues behind a video.
        self._threads = ThreadPoolExecutor(max(2, usable_cores()), "media")
        self._resizers = ThreadPoolExecutor(usable_cores(), "resize")
        self._lock = threading.Lock()
        # From decoded frames to their unit's name, so an overlapping clip is not resized again.
        self._frames: LRUCache[bytes, bytes] = LRUCache(_REMEMBERED_PIECES)
        # With these two, a file that was seen lately is not even decoded.
        self._cuts: LRUCache[bytes, tuple[Layout, tuple[bytes, ...]]] = LRUCache(
            _REMEMBERED_PIECES, lambda entry: sum(map(len, entry))
        )
        self._videos: LRUCache[bytes, VideoInfo] = LRUCache(
            _REMEMBERED_KEYFRAMES, lambda info: 64 + len(info.keyframes[0])
        )
        self._pixels: LRUCache[bytes, Pixels] = LRUCache(
            settings.pixel_cache_bytes, lambda pixels: pixels.rgb.nbytes
        )

    async def image(self, planner: Planner[Any], media: Media, *, low_detail: bool = False) -> Item:
        if isinstance(source := media.source, Frames):
            raise InvalidRequest("an image cannot be given as frames")

        def pieces() -> Iterator[str | Cut]:
            cut = planner.cut_image_coarsely if low_detail else planner.cut_image
            return cut(read_image(source, self._settings.max_media_pixels), media.options)

        def derive(first: int, _: CheckWanted) -> Iterator[Pixels]:
            return islice((p.pixels for p in pieces() if isinstance(p, Cut)), first, None)

        def work(_: CheckWanted) -> tuple[Layout, tuple[bytes, ...]]:
            cut = list(pieces())
            names = (self._keep(p.pixels, media.salt) for p in cut if isinstance(p, Cut))
            return tuple(p.shape if isinstance(p, Cut) else p for p in cut), tuple(names)

        layout, names = await self._cached(self._cuts, media.name("image", low_detail), work)
        return Item(layout, names, media.salt, derive)

    async def probe(self, media: Media, default_fps: float) -> VideoInfo:
        return await self._cached(
            self._videos,
            media.name(default_fps),
            lambda check_wanted: videos.probe(
                media.source, default_fps, self._settings, check_wanted
            ),
        )

    async def video(
        self, planner: VideoPlanner[Any], media: Media, info: VideoInfo, clip: Clip
    ) -> Item:
        def groups(first: int, check_wanted: CheckWanted) -> Iterator[list[Image]]:
            """The frames of each unit."""
            times, max_pixels = (
                (k / clip.rate for k in range(clip.count)),
                self._settings.max_media_pixels,
            )
            frames = videos.frames_shown_at(times, media.source, info, max_pixels, check_wanted)
            wanted = islice(frames, first * planner.frames_per_unit, None)
            while images := [frame() for frame in islice(wanted, planner.frames_per_unit)]:
                yield images

        def resized(images: list[Image]) -> Pixels:
            return planner.video_pixels(images, clip, media.options)

        def derive(first: int, check_wanted: CheckWanted) -> Iterator[Pixels]:
            return self._side_by_side(resized, groups(first, check_wanted))

        def name_of(images: list[Image]) -> bytes:
            details = repr((media.options, clip.count, clip.size, [i.size for i in images]))
            source = digest(
                media.salt, details.encode(), *(i.tobytes() for i in images), using=blake3
            )
            return self._recall_or_make(
                self._frames, source, lambda: self._keep(resized(images), media.salt)
            )

        def work(check_wanted: CheckWanted) -> tuple[Layout, tuple[bytes, ...]]:
            names = tuple(self._side_by_side(name_of, groups(0, check_wanted)))
            return tuple(planner.lay_out_video(clip, media.options)), names

        layout, names = await self._cached(self._cuts, media.name(clip, info.frame_rate), work)
        return Item(layout, names, media.salt, derive)

    async def pixels(self, item: Item, index: int) -> Pixels:
        def work(check_wanted: CheckWanted) -> Pixels:
            first, *later = islice(item.derive(index, check_wanted), _READ_AHEAD_UNITS)
            for pixels in reversed(later):  # The soonest needed is the last to be evicted.
                self._keep(pixels, item.salt)
            if _name(first, item.salt) != item.names[index]:
                raise InvalidRequest("a file is damaged: it decodes to other pixels each time")
            return first

        return await self._cached(self._pixels, item.names[index], work)

    def _keep(self, pixels: Pixels, salt: bytes) -> bytes:
        self._remember(self._pixels, name := _name(pixels, salt), pixels)
        return name

    async def _cached(
        self, cache: LRUCache[bytes, T], name: bytes, work: Callable[[CheckWanted], T]
    ) -> T:
        def unless_done_meanwhile(check_wanted: CheckWanted) -> T:
            return self._recall_or_make(cache, name, lambda: work(check_wanted))

        return self._recall(cache, name) or await self._in_thread(unless_done_meanwhile)

    def _recall(self, cache: LRUCache[bytes, T], name: bytes) -> T | None:
        with self._lock:
            return cache.get(name)

    def _recall_or_make(self, cache: LRUCache[bytes, T], name: bytes, make: Callable[[], T]) -> T:
        if (value := self._recall(cache, name)) is None:
            self._remember(cache, name, value := make())
        return value

    def _side_by_side(
        self, work: Callable[[list[Image]], T], groups: Iterator[list[Image]]
    ) -> Iterator[T]:
        """Like `map`, while the next frames are decoded. Only a few groups are held at a time."""
        running: deque[Future[T]] = deque()
        for group in groups:
            running.append(self._resizers.submit(work, group))
            if len(running) > _UNITS_RESIZED_TOGETHER:
                yield running.popleft().result()
        yield from (future.result() for future in running)

    def _remember(self, cache: LRUCache[bytes, T], name: bytes, value: T) -> None:
        if cache.getsizeof(value) <= cache.maxsize:
            with self._lock:
                cache[name] = value

    async def _in_thread(self, work: Callable[[CheckWanted], T]) -> T:
        abandoned = threading.Event()

        def check_wanted() -> None:
            if abandoned.is_set():
                raise Unavailable("the request has ended")

        max_wait = self._settings.max_wait
        try:
            async with asyncio.timeout(max_wait):
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._threads, work, check_wanted)
        except TimeoutError:
            raise Unavailable(
                f"the request made no progress for {max_wait:g} s (--max-wait), waiting on media: "
                "the gateway had not finished decoding it"
            ) from None
        finally:
            abandoned.set()


def _name(pixels: Pixels, salt: bytes) -> bytes:
    return digest(
        salt, repr((pixels.rgb.shape, pixels.layout)).encode(), pixels.rgb.tobytes(), using=blake3
    )
