"""Reads a video file with PyAV: its metadata, and a clip's frames."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import av
from av.container import InputContainer
from PIL.Image import Image

from tectum.gateway.media.images import RequireMemory
from tectum.gateway.media.items import VideoMetadata
from tectum.gateway.media.video.alpha import alpha_track
from tectum.gateway.media.video.container import open_video
from tectum.gateway.media.video.damage import check_mostly_readable, count_unreadable
from tectum.gateway.media.video.decoder import ForwardDecoder
from tectum.gateway.media.video.memory import memory_to_decode
from tectum.gateway.media.video.playback import play
from tectum.gateway.media.video.sampling import TIMESTAMP_TOLERANCE
from tectum.gateway.media.video.scan import scan_packets
from tectum.gateway.media.video.truncation import check_not_truncated
from tectum.models.planner import Clip
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.images import check_pixels, on_white
from tectum.runtime.video_frames import FrameConverter


def probe_file(data: bytes, max_pixels: int, require_memory: RequireMemory) -> VideoMetadata:
    with open_video(data, max_pixels) as (container, stream):
        check_not_truncated(data, container, stream)
        check_frame = _FrameSizeCheck(max_pixels, len(data), require_memory)
        check_frame(stream.codec_context)
        first = ForwardDecoder(container, stream, pts_in_decoding_order=False).peek()
        if first is None:
            codec_name = stream.codec_context.codec.canonical_name
            raise InvalidRequest(
                f"the video has no frame that can be decoded: its {codec_name} "
                "stream is damaged, encrypted, or of a variant that is not read"
            )
        check_frame(first.frame)
        size = FrameConverter(stream.sample_aspect_ratio, max_pixels).to_image(first.frame).size
    with open_video(data, max_pixels) as (container, stream):
        metadata = scan_packets(container, stream, size, first.pts)
    check_mostly_readable(metadata.frames, 0)
    return metadata


def file_frames(
    data: bytes,
    max_pixels: int,
    metadata: VideoMetadata,
    clip: Clip,
    require_memory: RequireMemory,
    *,
    first_frame: int,
    report_unreadable: Callable[[int], None] | None,
) -> Iterator[Image]:
    """See `decode_frames`."""
    open_stream = partial(open_video, data, max_pixels)
    check_frame = _FrameSizeCheck(max_pixels, len(data), require_memory)
    converter = FrameConverter(metadata.pixel_aspect, max_pixels)
    with ExitStack() as playing:
        colour = playing.enter_context(play(open_stream, metadata, check_frame))
        alpha = None
        if metadata.has_alpha_track:
            open_alpha = partial(_open_alpha_track, data, max_pixels)
            alpha = playing.enter_context(
                play(open_alpha, metadata.without_keyframes(), check_frame)
            )
        on_screen = None
        for tick in clip.ticks[first_frame:]:
            seconds = tick / clip.rate + TIMESTAMP_TOLERANCE
            pts = metadata.first_pts + math.floor(seconds / metadata.time_base)
            frame, mask = colour.frame_at(pts), alpha.frame_at(pts) if alpha else None
            if (frame, mask) != on_screen:
                on_screen = frame, mask
                picture = converter.to_image(frame)
                if mask is not None:
                    opacity = converter.to_image(mask).convert("L")
                    picture = on_white(picture, opacity.resize(picture.size))
            yield picture
        damage = colour.finish()
    if report_unreadable is not None:
        report_unreadable(count_unreadable(open_stream, metadata, damage, check_frame))


@contextmanager
def _open_alpha_track(
    data: bytes, max_pixels: int
) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    with open_video(data, max_pixels) as (container, stream):
        track = alpha_track(container, stream)
        assert track is not None
        yield container, track


class _FrameSizeCheck:
    """Frames can grow in the middle of a file, as where two recordings were joined."""

    def __init__(self, max_pixels: int, source_bytes: int, require_memory: RequireMemory) -> None:
        self._max_pixels = max_pixels
        self._source_bytes = source_bytes
        self._require_memory = require_memory
        self._memory = 0

    def __call__(self, frame: av.VideoFrame | av.VideoCodecContext) -> None:
        check_pixels(frame.width, frame.height, self._max_pixels)
        memory = memory_to_decode((frame.width, frame.height), self._source_bytes)
        if memory > self._memory:
            self._require_memory(memory)
            self._memory = memory
