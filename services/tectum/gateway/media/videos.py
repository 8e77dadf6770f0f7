"""Video files to frames on a fixed time grid, so that overlapping clips share their frames."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction

import av
from av.container import InputContainer
from PIL import Image

from tectum.gateway.media.images import check_pixels
from tectum.models.planner import Clip, FrameSampling
from tectum.runtime.errors import InvalidRequest

# Playlists and other formats that name further files are left out, and no protocol is allowed.
_OPTIONS = {
    "format_whitelist": "mov,mp4,matroska,webm,avi,mpegts,gif",
    "protocol_whitelist": "none",
}
# Containers round timestamps, some to the nearest millisecond.
_SLACK = Fraction(1, 2000)


def decode_video(
    data: bytes, sampling: FrameSampling, max_pixels: int, check_wanted: Callable[[], None]
) -> Clip:
    """`check_wanted` is called for every packet, and raises once nobody waits for the result."""
    duration = _measure(data, max_pixels, check_wanted)
    interval = 1 / Fraction(sampling.fps).limit_denominator(10**6)
    count = max(1, math.ceil((duration - _SLACK) / interval))
    # A whole factor keeps the frames of a thinned clip on the same grid.
    times = [k * interval for k in range(0, count, math.ceil(count / sampling.max_frames))]
    frames = _frames_shown_at(times, data, max_pixels, check_wanted)
    return Clip([float(time) for time in times], float(duration + _SLACK), frames)


@contextmanager
def _open(data: bytes) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    try:
        with av.open(
            io.BytesIO(data), "r", options=_OPTIONS, metadata_errors="ignore"
        ) as container:
            if not container.streams.video:
                raise InvalidRequest("the file has no video stream")
            stream = container.streams.video[0]
            if stream.codec_context is None:
                raise InvalidRequest("the video's codec is not supported")
            yield container, stream
    except (av.FFmpegError, OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, av.FFmpegError) else error
        raise InvalidRequest(
            "the file is damaged, or not a video in a known format (MP4, MOV, WebM, MKV, AVI, "
            f"MPEG-TS, GIF): {reason}"
        ) from None


def _measure(data: bytes, max_pixels: int, check_wanted: Callable[[], None]) -> Fraction:
    """From the first frame to the end of the last, by the packets: headers can be wrong."""
    first, end = math.inf, -math.inf
    with _open(data) as (container, stream):
        check_pixels(stream.width, stream.height, max_pixels)
        tick = stream.time_base or Fraction(1)
        nominal = round(1 / ((stream.guessed_rate or 25) * tick))
        for packet in container.demux(stream):
            check_wanted()
            if packet.is_corrupt:
                raise InvalidRequest("the video is damaged or cut short")
            stamp = packet.dts if packet.pts is None else packet.pts
            if stamp is not None and not packet.is_discard:
                first, end = min(first, stamp), max(end, stamp + (packet.duration or nominal))
    if first == math.inf:
        raise InvalidRequest("the video has no frames")
    return int(end - first) * tick


def _frames_shown_at(
    times: Sequence[Fraction], data: bytes, max_pixels: int, check_wanted: Callable[[], None]
) -> Iterator[Image.Image]:
    pending = list(reversed(times))
    with _open(data) as (container, stream):
        tick = stream.time_base or Fraction(1)
        shown = origin = None
        for frame in container.decode(stream):
            check_wanted()
            check_pixels(frame.width, frame.height, max_pixels)
            stamp = (frame.dts if frame.pts is None else frame.pts) or 0
            origin = stamp if origin is None else origin
            while shown is not None and (stamp - origin) * tick > pending[-1] + _SLACK:
                yield _as_displayed(shown)
                pending.pop()
                if not pending:
                    return
            shown = frame
        if shown is None:
            raise InvalidRequest("the video has no frame that can be decoded")
        for _ in pending:
            yield _as_displayed(shown)


def _as_displayed(frame: av.VideoFrame) -> Image.Image:
    return Image.fromarray(frame.to_ndarray(format="rgb24")).rotate(frame.rotation, expand=True)
