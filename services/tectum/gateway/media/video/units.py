"""Groups a clip's frames into units, and has the model's family resize them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from blake3 import blake3
from PIL.Image import Image

from tectum.gateway.media.images import RequireMemory
from tectum.gateway.media.items import Layout, VideoItem
from tectum.gateway.media.video.decoding import decode_frames
from tectum.protocol.digest import digest
from tectum.protocol.plan import Pixels


def video_layout(item: VideoItem) -> Layout:
    """Decodes nothing, so a video can be fitted to the context before any work is spent on it."""
    return tuple(item.planner.lay_out_video(item.clip, item.media.processor_kwargs))


def frames_by_unit(
    item: VideoItem,
    require_memory: RequireMemory,
    *,
    first_unit: int = 0,
    report_unreadable: Callable[[int], None] | None = None,
) -> Iterator[list[Image]]:
    """The full-size frames of each unit. The first and the last may have fewer than the others."""
    units = item.clip.units(item.planner.frames_per_unit)[first_unit:]
    frames = decode_frames(
        item.media,
        item.metadata,
        item.clip,
        require_memory,
        first_frame=units[0].start,
        report_unreadable=report_unreadable,
    )
    for unit in units:
        yield list(islice(frames, len(unit)))
    next(frames, None)  # The unreadable frames are reported after the last picture.


def resize_frames(item: VideoItem, frames: Sequence[Image]) -> Pixels:
    """The pixels of the unit that holds these frames."""
    return item.planner.video_pixels(frames, item.clip, item.media.processor_kwargs)


def hash_frames(item: VideoItem, frames: Sequence[Image]) -> bytes:
    """A hash of all that `resize_frames` depends on, which is far cheaper than resizing."""
    sizes = [frame.size for frame in frames]
    options = (item.media.processor_kwargs, item.planner.token_limits)
    settings = repr((options, item.clip.count, item.clip.size, sizes)).encode()
    contents = (frame.tobytes() for frame in frames)
    return digest(item.media.cache_salt, settings, *contents, using=blake3)
