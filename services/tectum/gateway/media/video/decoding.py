"""Reads a video, from a file or from a list of frames: its metadata, and a clip's frames."""

import math
from collections.abc import Callable, Iterator
from itertools import groupby

from PIL.Image import Image

from tectum.gateway.media.images import RequireMemory, read_image
from tectum.gateway.media.items import FetchedMedia, VideoMetadata
from tectum.gateway.media.sources.data_urls import file_bytes
from tectum.gateway.media.video.sampling import as_rate
from tectum.gateway.request import Frames, RawImage
from tectum.models.planner import Clip
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.media_libraries import importing

# Over 30 years. Only wrong timestamps give more, and a prompt could not spell some of those times.
_MAX_DURATION_SECONDS = 10**9


def probe_video(
    media: FetchedMedia, default_fps: float, require_memory: RequireMemory
) -> VideoMetadata:
    """A list of frames that has no rate of its own is taken to have `default_fps`."""
    source = media.source
    if isinstance(source, RawImage):
        source = Frames((source,))
    if isinstance(source, Frames):
        metadata = _probe_frames(source, default_fps, media.max_pixels, require_memory)
    else:
        with importing("av", "a video file"):
            from tectum.gateway.media.video.files import probe_file
        metadata = probe_file(file_bytes(source), media.max_pixels, require_memory)
    if metadata.duration > _MAX_DURATION_SECONDS:
        raise InvalidRequest(
            f"the video is damaged: by its timestamps it lasts {float(metadata.duration):.0f} s, "
            f"over the limit of {_MAX_DURATION_SECONDS}"
        )
    return metadata


def decode_frames(
    media: FetchedMedia,
    metadata: VideoMetadata,
    clip: Clip,
    require_memory: RequireMemory,
    *,
    first_frame: int = 0,
    report_unreadable: Callable[[int], None] | None = None,
) -> Iterator[Image]:
    """The picture on screen at each of the clip's times, from `first_frame` on.

    A picture that stays on screen is given again as the same object, so it must not be altered.
    Where a frame cannot be read, the one before it stays on screen. After the last picture of a
    file, `report_unreadable` is told how many were found. Too many refuse the video.
    """
    source = media.source
    if isinstance(source, RawImage | Frames):
        images = source.images if isinstance(source, Frames) else (source,)
        times = (tick / clip.rate for tick in clip.ticks[first_frame:])
        for index, repeats in groupby(times, lambda time: math.floor(time * metadata.frame_rate)):
            picture = read_image(images[index], media.max_pixels, require_memory)
            yield from (picture for _ in repeats)
        return
    with importing("av", "a video file"):
        from tectum.gateway.media.video.files import file_frames
    yield from file_frames(
        file_bytes(source),
        media.max_pixels,
        metadata,
        clip,
        require_memory,
        first_frame=first_frame,
        report_unreadable=report_unreadable,
    )


def _probe_frames(
    frames: Frames, default_fps: float, max_pixels: int, require_memory: RequireMemory
) -> VideoMetadata:
    if not frames.images:
        raise InvalidRequest("the video has no frames")
    rate = as_rate(frames.fps or default_fps)
    size = read_image(frames.images[0], max_pixels, require_memory).size
    return VideoMetadata(duration=len(frames.images) / rate, size=size, frame_rate=rate)
