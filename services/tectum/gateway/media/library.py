"""Cuts media into named units, and finds a unit's pixels again when an encoder asks for them."""

import asyncio
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from cachetools import LRUCache
from pydantic import BaseModel

from tectum.gateway.media.images import decode_image
from tectum.gateway.media.sources import read_source
from tectum.gateway.media.videos import decode_video
from tectum.gateway.request import MediaPart
from tectum.models.planner import Cut, MediaKind, Piece, Planner, UnitShape
from tectum.protocol.digest import digest
from tectum.protocol.plan import Pixels
from tectum.runtime.errors import Unavailable
from tectum.runtime.host import usable_cores
from tectum.runtime.settings import Settings

T = TypeVar("T")

_REMEMBERED_PIECES = 2**17
# Finding a late frame again means decoding up to it, so its successors are kept as well.
_READ_AHEAD_UNITS = 16


@dataclass(frozen=True, slots=True)
class NamedCut:
    name: bytes  # Covers the pixels, their shape and the salt.
    shape: UnitShape


@dataclass(frozen=True, slots=True, eq=False)
class Item:
    """An image or a video. The source is kept so that its pixels need not be."""

    part: MediaPart
    options: BaseModel
    pieces: tuple[str | NamedCut, ...]

    @property
    def cuts(self) -> list[NamedCut]:
        return [piece for piece in self.pieces if isinstance(piece, NamedCut)]


class MediaLibrary:
    def __init__(self, planner: Planner[Any], settings: Settings) -> None:
        self._planner = planner
        self._settings = settings
        # Threads of its own, so that text never queues behind a video.
        self._threads = ThreadPoolExecutor(max(2, usable_cores()), "media")
        self._lock = threading.Lock()
        self._layouts: LRUCache[bytes, tuple[str | NamedCut, ...]] = LRUCache(
            _REMEMBERED_PIECES, len
        )
        self._pixels: LRUCache[bytes, Pixels] = LRUCache(
            settings.pixel_cache_bytes, lambda pixels: pixels.nbytes
        )

    async def add(self, part: MediaPart, options: BaseModel, salt: bytes) -> Item:
        """Cut an item up. A file that was seen lately is not even decoded."""

        def work(check_wanted: Callable[[], None]) -> Item:
            data = read_source(part.source)
            name = digest(part.kind.encode(), options.model_dump_json().encode(), salt, data)
            with self._lock:
                pieces = self._layouts.get(name)
            if pieces is None:
                cut = self._cut(part.kind, data, options, check_wanted)
                pieces = tuple(p if isinstance(p, str) else self._name(p, salt) for p in cut)
                self._remember(self._layouts, name, pieces)
            return Item(part, options, pieces)

        return await self._in_thread(work)

    async def pixels(self, item: Item, index: int) -> Pixels:
        """The pixels of `item.cuts[index]`, from the cache or else from the source."""
        names = [cut.name for cut in item.cuts]
        with self._lock:
            if (pixels := self._pixels.get(names[index])) is not None:
                return pixels

        def work(check_wanted: Callable[[], None]) -> Pixels:
            data = read_source(item.part.source)
            pieces = self._cut(item.part.kind, data, item.options, check_wanted)
            cuts = zip(names, (piece for piece in pieces if isinstance(piece, Cut)), strict=True)
            found = list(itertools.islice(cuts, index, index + _READ_AHEAD_UNITS))
            for name, cut in reversed(found):  # The soonest needed is the last to be evicted.
                self._remember(self._pixels, name, cut.pixels)
            return found[0][1].pixels

        return await self._in_thread(work)

    def _cut(
        self, kind: MediaKind, data: bytes, options: BaseModel, check_wanted: Callable[[], None]
    ) -> Iterator[Piece]:
        planner, max_pixels = self._planner, self._settings.max_media_pixels
        if kind is MediaKind.IMAGE:
            return planner.cut_image(decode_image(data, max_pixels), options)
        clip = decode_video(data, planner.frame_sampling(options), max_pixels, check_wanted)
        return planner.cut_video(clip, options)

    def _name(self, cut: Cut, salt: bytes) -> NamedCut:
        name = digest(salt, repr(cut.pixels.shape).encode(), cut.pixels.tobytes())
        self._remember(self._pixels, name, cut.pixels)
        return NamedCut(name, cut.shape)

    def _remember(self, cache: LRUCache[bytes, T], name: bytes, value: T) -> None:
        if cache.getsizeof(value) <= cache.maxsize:
            with self._lock:
                cache[name] = value

    async def _in_thread(self, work: Callable[[Callable[[], None]], T]) -> T:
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
