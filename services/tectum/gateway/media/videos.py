"""A video, from a file or as bare frames: its length, its size, and the frame shown at any time."""

import math
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import islice

import av
from av.container import InputContainer
from PIL.Image import Image

from tectum.gateway.media.containers import check_whole, open_video
from tectum.gateway.media.sources import Frames, RawImage, Source, file_bytes, read_image
from tectum.gateway.media.video_frames import FrameDisplay
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.images import check_pixels
from tectum.runtime.settings import Settings

# Containers round timestamps, some to the nearest millisecond.
SLACK = Fraction(1, 2000)

# Called for every packet. It raises once nobody waits for the result.
CheckWanted = Callable[[], None]
# Converting a frame costs more than decoding it, so that waits until the frame is wanted.
LazyFrame = Callable[[], Image]


@dataclass(frozen=True, slots=True)
class VideoInfo:
    duration: Fraction  # From the first frame to the end of the last.
    size: tuple[int, int]  # As displayed.
    frame_rate: Fraction = Fraction(0)  # Of bare frames.
    origin: int = 0  # The first frame's timestamp.
    # The timestamps of the frames at which decoding can start, and their packets' numbers.
    keyframes: tuple["array[int]", "array[int]"] = (array("q"), array("q"))


def as_rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(10**6)


def probe(
    source: Source, default_fps: float, settings: Settings, check_wanted: CheckWanted
) -> VideoInfo:
    """Bare frames with no rate of their own are taken to be `default_fps` apart."""
    if isinstance(source, RawImage):
        source = Frames((source,))
    if isinstance(source, Frames):
        if not source.images:
            raise InvalidRequest("the video has no frames")
        rate = as_rate(source.fps or default_fps)
        size = read_image(source.images[0], settings.max_media_pixels).size
        info = VideoInfo(len(source.images) / rate, size, frame_rate=rate)
    else:
        info = _probe_file(file_bytes(source), settings.max_media_pixels, check_wanted)
    if info.duration > settings.max_video_seconds:
        raise InvalidRequest(
            f"it lasts {float(info.duration):.0f} s, over the limit of "
            f"{settings.max_video_seconds:g} (--max-video-seconds)"
        )
    return info


def frames_shown_at(
    times: Iterable[Fraction],
    source: Source,
    info: VideoInfo,
    max_pixels: int,
    check_wanted: CheckWanted,
) -> Iterator[LazyFrame]:
    if isinstance(source, RawImage | Frames):
        images = source.images if isinstance(source, Frames) else (source,)
        for time in times:
            check_wanted()
            yield partial(read_image, images[math.floor(time * info.frame_rate)], max_pixels)
        return
    with open_video(file_bytes(source), max_pixels) as (container, stream):
        display = FrameDisplay(stream.sample_aspect_ratio, max_pixels)
        decoder = _Decoder(container, stream, max_pixels, check_wanted)
        for time in times:
            stamp = info.origin + math.floor((time + SLACK) / (stream.time_base or 1))
            stamps, packets = info.keyframes
            if keyframe := bisect_right(stamps, stamp):
                decoder.skip_to(packets[keyframe - 1])
            yield partial(display, decoder.frame_at(stamp))


def _probe_file(data: bytes, max_pixels: int, check_wanted: CheckWanted) -> VideoInfo:
    """Goes by the packets, because headers can be wrong or missing."""
    with open_video(data, max_pixels) as (container, stream):
        check_whole(data, container, stream)
        check_pixels(stream.width, stream.height, max_pixels)
        first = _Decoder(container, stream, max_pixels, check_wanted).frame_at(-math.inf)
        size = FrameDisplay(stream.sample_aspect_ratio, max_pixels)(first).size
    origin, end = _stamp(first), _stamp(first) + 1
    stamps, packets = array("q"), array("q")
    with open_video(data, max_pixels) as (container, stream):
        tick = stream.time_base or Fraction(1)
        nominal = round(1 / ((stream.guessed_rate or 25) * tick))
        for number, packet in enumerate(container.demux(stream)):
            check_wanted()
            if packet.is_corrupt:
                raise InvalidRequest("the video is damaged or cut short")
            stamp = packet.dts if packet.pts is None else packet.pts
            if stamp is None or packet.is_discard:
                continue
            end = max(end, stamp + (packet.duration or nominal))
            if packet.is_keyframe and packet.pts is not None and (not stamps or stamp > stamps[-1]):
                stamps.append(stamp)
                packets.append(number)
    return VideoInfo((end - origin) * tick, size, origin=origin, keyframes=(stamps, packets))


class _Decoder:
    """Moves only forwards, and holds only the frame on show and the one after it."""

    def __init__(
        self,
        container: InputContainer,
        stream: av.VideoStream,
        max_pixels: int,
        check_wanted: CheckWanted,
    ) -> None:
        self._codec = stream.codec_context
        self._packets = container.demux(stream)
        self._max_pixels = max_pixels
        self._check_wanted = check_wanted
        self._packets_read = 0
        self._decoded: deque[av.VideoFrame] = deque()
        self._shown: av.VideoFrame | None = None

    def skip_to(self, packet: int) -> None:
        """Pass over the packets before a keyframe, so that a long clip is not decoded whole."""
        if packet > self._packets_read:
            for _ in islice(self._packets, packet - self._packets_read):
                self._check_wanted()
            self._packets_read = packet
            self._codec.flush_buffers()
            self._decoded.clear()

    def frame_at(self, stamp: float) -> av.VideoFrame:
        while self._decode_more() and (self._shown is None or _stamp(self._decoded[0]) <= stamp):
            self._shown = self._decoded.popleft()
            check_pixels(self._shown.width, self._shown.height, self._max_pixels)
        if self._shown is None:
            raise InvalidRequest("the video has no frame that can be decoded")
        return self._shown

    def _decode_more(self) -> bool:
        while not self._decoded and (packet := next(self._packets, None)) is not None:
            self._check_wanted()
            self._packets_read += 1
            try:
                self._decoded.extend(self._codec.decode(packet))
            except av.InvalidDataError:
                if self._shown:  # Before that, it is a recording that began between keyframes.
                    raise
        return bool(self._decoded)


def _stamp(frame: av.VideoFrame) -> int:
    return (frame.dts if frame.pts is None else frame.pts) or 0
