"""A worker's jobs for video, and for pixels that were dropped. They go back one unit at a time."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from PIL.Image import Image

from tectum.gateway.media.images import cut_image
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
from tectum.gateway.media.video.stills import ChangedFrames, find_changes
from tectum.gateway.media.video.units import (
    frames_by_unit,
    hash_frames,
    resize_frames,
    video_layout,
)
from tectum.gateway.workers.job import Link
from tectum.models.planner import Cut
from tectum.protocol.plan import Pixels
from tectum.runtime.errors import InvalidRequest

# Frames are resized on threads while the next are decoded. Each waiting unit holds full frames.
_RESIZES_IN_FLIGHT = 3
# To reach a frame, a video is decoded from the keyframe before it, which can be hundreds of frames
# back. So the units after it are sent as well.
_READ_AHEAD_UNITS = 64
_READ_AHEAD_BYTES = 128 * 2**20


@dataclass(frozen=True, slots=True)
class NewPixels:
    pixel_hash: bytes
    pixels: Pixels
    frames_hash: bytes = b""  # Of the decoded frames that they were resized from, in a video.
    index: int = 0  # With `frames_hash`: which of the video's units they are.


@dataclass(frozen=True, slots=True)
class KnownFrames:
    """Asks for the hash of the pixels that these frames were resized to, or else gets no bytes."""

    frames_hash: bytes


@dataclass(frozen=True, slots=True)
class NotStuck:
    """A job that sends nothing for --max-wait is taken to be stuck."""


def video_metadata(media: FetchedMedia, default_fps: float, link: Link) -> VideoMetadata:
    return probe_video(media, default_fps, link.require_memory)


def changed_frames(item: VideoItem, min_change: float, link: Link) -> ChangedFrames:
    return find_changes(item, min_change, link.require_memory, lambda: link.ask(NotStuck()))


def video_units(item: VideoItem, link: Link) -> ItemUnits:
    # A unit's frames are resized only if neither this video nor a recent one has had them before.
    frames_hashes = []
    pixel_hashes: dict[bytes, bytes] = {}  # By the hash of the frames. Empty while resizing.
    in_flight: deque[Future[NewPixels]] = deque()
    unreadable: list[int] = []

    def send_oldest() -> None:
        resized = in_flight.popleft().result()
        pixel_hashes[resized.frames_hash] = resized.pixel_hash
        link.ask(resized)

    with ThreadPoolExecutor(_RESIZES_IN_FLIGHT, "resize") as threads:
        units = frames_by_unit(item, link.require_memory, report_unreadable=unreadable.append)
        for index, frames in enumerate(units):
            frames_hash = hash_frames(item, frames)
            frames_hashes.append(frames_hash)
            known = link.ask(KnownFrames(frames_hash))
            if frames_hash not in pixel_hashes:
                pixel_hashes[frames_hash] = known
                if not known:
                    in_flight.append(threads.submit(_resized, item, frames, frames_hash, index))
            while in_flight and (in_flight[0].done() or len(in_flight) > _RESIZES_IN_FLIGHT):
                send_oldest()
        while in_flight:
            send_oldest()
    hashes = tuple(pixel_hashes[key] for key in frames_hashes)
    return ItemUnits(video_layout(item), hashes, unreadable_frames=sum(unreadable))


def pixels_again(origin: UnitOrigin, room: int, link: Link) -> Pixels:
    """A unit's pixels, after the gateway has dropped them. It can keep `room` bytes of others."""
    cache_salt = origin.item.media.cache_salt
    # How damage is patched can depend on what was decoded before it, so a wrong result is tried
    # again from the start.
    for first in dict.fromkeys([origin.index, 0]):
        units = islice(_pixels_from(origin, first, link), origin.index - first, None)
        wanted = next(units)
        if hash_pixels(wanted, cache_salt) == origin.pixel_hash:
            count = min(_READ_AHEAD_UNITS, min(room, _READ_AHEAD_BYTES) // wanted.rgb.nbytes)
            for pixels in islice(units, count):
                link.ask(NewPixels(hash_pixels(pixels, cache_salt), pixels))
            return wanted
    raise InvalidRequest("a file is damaged: it decodes to other pixels each time")


def _pixels_from(origin: UnitOrigin, first_unit: int, link: Link) -> Iterator[Pixels]:
    item = origin.item
    if isinstance(item, ImageItem):
        cuts = (piece for piece in cut_image(item, link.require_memory) if isinstance(piece, Cut))
        return (cut.pixels for cut in islice(cuts, first_unit, None))
    units = frames_by_unit(item, link.require_memory, first_unit=first_unit)
    return (resize_frames(item, frames) for frames in units)


def _resized(item: VideoItem, frames: Sequence[Image], frames_hash: bytes, index: int) -> NewPixels:
    pixels = resize_frames(item, frames)
    return NewPixels(hash_pixels(pixels, item.media.cache_salt), pixels, frames_hash, index)
