"""Reads a video, from a file or from a list of frames: its metadata, and a clip's frames."""

import math
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from itertools import islice

import av
from av.container import InputContainer
from PIL.Image import Image

from tectum.gateway.media.images import RequireMemory, read_image
from tectum.gateway.media.items import FetchedMedia, VideoMetadata
from tectum.gateway.media.sources.data_urls import file_bytes
from tectum.gateway.media.video.container import check_not_truncated, open_video
from tectum.gateway.media.video.display import FrameConverter
from tectum.gateway.media.video.sampling import TIMESTAMP_TOLERANCE, as_rate
from tectum.gateway.request import Frames, RawImage
from tectum.models.planner import Clip
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.images import check_pixels

_FALLBACK_FPS = 25  # Gives a length to the last frame of a file that states no rate.
_DECODING_THREADS = 2  # The default, one for each core, ignores a cgroup.
# A decoder's reference frames, and the frames that wait to be resized.
_BYTES_PER_FRAME_PIXEL = 80


def memory_to_decode(frame_size: tuple[int, int], source_bytes: int) -> int:
    width, height = frame_size
    return _BYTES_PER_FRAME_PIXEL * width * height + 2 * source_bytes


def probe_video(
    media: FetchedMedia, default_fps: float, max_seconds: float, require_memory: RequireMemory
) -> VideoMetadata:
    """A list of frames that has no rate of its own is taken to have `default_fps`."""
    source = media.source
    if isinstance(source, RawImage):
        source = Frames((source,))
    if isinstance(source, Frames):
        metadata = _probe_frames(source, default_fps, media.max_pixels, require_memory)
    else:
        metadata = _probe_file(file_bytes(source), media.max_pixels, require_memory)
    if metadata.duration > max_seconds:
        raise InvalidRequest(
            f"it lasts {float(metadata.duration):.0f} s, over the limit of "
            f"{max_seconds:g} (--max-video-seconds)"
        )
    return metadata


def decode_frames(
    media: FetchedMedia,
    metadata: VideoMetadata,
    clip: Clip,
    require_memory: RequireMemory,
    *,
    first_frame: int = 0,
) -> Iterator[Image]:
    """The picture on screen at each of the clip's times, from `first_frame` on.

    A file is decoded from the last keyframe before that frame, and not from its start.
    """
    source = media.source
    if isinstance(source, RawImage | Frames):
        images = source.images if isinstance(source, Frames) else (source,)
        for number in range(first_frame, clip.count):
            seconds = number / clip.rate
            image = images[math.floor(seconds * metadata.frame_rate)]
            yield read_image(image, media.max_pixels, require_memory)
        return
    with open_video(file_bytes(source), media.max_pixels) as (container, stream):
        converter = FrameConverter(stream.sample_aspect_ratio, media.max_pixels)
        decoder = _ForwardDecoder(container, stream, media.max_pixels)
        for number in range(first_frame, clip.count):
            seconds = number / clip.rate + TIMESTAMP_TOLERANCE
            pts = metadata.first_pts + math.floor(seconds / (stream.time_base or 1))
            if keyframes_before := bisect_right(metadata.keyframe_pts, pts):
                decoder.skip_to(metadata.keyframe_packets[keyframes_before - 1])
            yield converter.to_image(decoder.frame_at(pts))


def _probe_frames(
    frames: Frames, default_fps: float, max_pixels: int, require_memory: RequireMemory
) -> VideoMetadata:
    if not frames.images:
        raise InvalidRequest("the video has no frames")
    rate = as_rate(frames.fps or default_fps)
    size = read_image(frames.images[0], max_pixels, require_memory).size
    return VideoMetadata(duration=len(frames.images) / rate, size=size, frame_rate=rate)


def _probe_file(data: bytes, max_pixels: int, require_memory: RequireMemory) -> VideoMetadata:
    """Decodes the first frame and reads every packet, because headers can be wrong or missing."""
    with open_video(data, max_pixels) as (container, stream):
        check_not_truncated(data, container, stream)
        check_pixels(stream.width, stream.height, max_pixels)
        require_memory(memory_to_decode((stream.width, stream.height), len(data)))
        first = _ForwardDecoder(container, stream, max_pixels).frame_at(-math.inf)
        size = FrameConverter(stream.sample_aspect_ratio, max_pixels).to_image(first).size
    first_pts = _pts(first)
    end_pts = first_pts + 1
    keyframe_pts = array("q")
    keyframe_packets = array("q")
    with open_video(data, max_pixels) as (container, stream):
        time_base = stream.time_base or Fraction(1)
        nominal_duration = round(1 / ((stream.guessed_rate or _FALLBACK_FPS) * time_base))
        for number, packet in enumerate(container.demux(stream)):
            if packet.is_corrupt:
                raise InvalidRequest("the video is damaged or cut short")
            pts = packet.dts if packet.pts is None else packet.pts
            if pts is None or packet.is_discard:
                continue
            end_pts = max(end_pts, pts + (packet.duration or nominal_duration))
            is_in_order = not keyframe_pts or pts > keyframe_pts[-1]
            if packet.is_keyframe and packet.pts is not None and is_in_order:
                keyframe_pts.append(pts)
                keyframe_packets.append(number)
    return VideoMetadata(
        duration=(end_pts - first_pts) * time_base,
        size=size,
        first_pts=first_pts,
        keyframe_pts=keyframe_pts,
        keyframe_packets=keyframe_packets,
    )


class _ForwardDecoder:
    """Never seeks back, and holds only the frame on screen and the one after it."""

    def __init__(
        self,
        container: InputContainer,
        stream: av.VideoStream,
        max_pixels: int,
    ) -> None:
        self._codec = stream.codec_context
        self._codec.thread_count = _DECODING_THREADS
        self._packets = container.demux(stream)
        self._max_pixels = max_pixels
        self._packets_read = 0
        self._upcoming: deque[av.VideoFrame] = deque()
        self._on_screen: av.VideoFrame | None = None

    def skip_to(self, keyframe_packet: int) -> None:
        """Pass over the packets before a keyframe, so that a long video is not decoded whole."""
        if keyframe_packet <= self._packets_read:
            return
        for _ in islice(self._packets, keyframe_packet - self._packets_read):
            pass
        self._packets_read = keyframe_packet
        self._codec.flush_buffers()
        self._upcoming.clear()

    def frame_at(self, pts: float) -> av.VideoFrame:
        """The last frame that begins at or before `pts`, or else the video's first."""
        while self._has_upcoming():
            if self._on_screen is not None and _pts(self._upcoming[0]) > pts:
                break
            self._on_screen = self._upcoming.popleft()
            check_pixels(self._on_screen.width, self._on_screen.height, self._max_pixels)
        if self._on_screen is None:
            raise InvalidRequest("the video has no frame that can be decoded")
        return self._on_screen

    def _has_upcoming(self) -> bool:
        """Decode packets until there is a next frame, or the video ends."""
        while not self._upcoming:
            packet = next(self._packets, None)
            if packet is None:
                return False
            self._packets_read += 1
            try:
                self._upcoming.extend(self._codec.decode(packet))
            except av.InvalidDataError:
                # A recording that began between keyframes opens with packets that cannot be
                # decoded. After the first good frame, such a packet means damage.
                if self._on_screen is not None:
                    raise
        return True


def _pts(frame: av.VideoFrame) -> int:
    """When the frame is shown, in the stream's time base."""
    return (frame.dts if frame.pts is None else frame.pts) or 0
