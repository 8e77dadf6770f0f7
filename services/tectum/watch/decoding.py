"""The frames of an open source, and their times."""

from collections.abc import Callable, Iterable, Iterator
from time import monotonic

import av
from av.container import InputContainer
from av.format import Flags
from av.video.stream import VideoStream

# As in FFmpeg: where timestamps may jump, a longer step is a jump and not a pause.
_LONGEST_STEP_SECONDS = 10
_USUAL_RATE = 25
_MAX_OVERWORK_SECONDS = 1
_IDLE_SHARE_NEEDED = 0.1


class SourceError(Exception):
    """The message says what is wrong with the source, and has no part of its address."""


class LagGuard:
    """Tells when decoding is too slow for a live source, whose packets would then queue up.

    A reader that keeps up spends part of its time waiting for packets. Timestamps would not do,
    because MJPEG has none, and a camera's clock drifts.
    """

    def __init__(self, on_first_skip: Callable[[], None]) -> None:
        self._on_first_skip: Callable[[], None] | None = on_first_skip
        self._overwork = 0.0
        self._is_skipping = False

    def worked(self, seconds: float) -> None:
        self._overwork += seconds

    def waited(self, seconds: float) -> None:
        self._overwork = max(0, self._overwork - seconds / _IDLE_SHARE_NEEDED)

    def skips(self, is_keyframe: bool) -> bool:
        """Once behind, it skips all up to the first keyframe after it has caught up."""
        if self._overwork == 0 and is_keyframe:
            self._is_skipping = False
        elif self._overwork > _MAX_OVERWORK_SECONDS:
            self._is_skipping = True
            if self._on_first_skip:
                self._on_first_skip()
                self._on_first_skip = None
        return self._is_skipping


def video_stream(container: InputContainer) -> VideoStream:
    stream = container.streams.best("video")
    if not isinstance(stream, VideoStream) or not stream.codec_context:
        raise SourceError("it has no video that can be decoded")
    return stream


def decoded_frames(
    container: InputContainer,
    stream: VideoStream,
    timeout: float,
    guard: LagGuard | None,
    on_damage: Callable[[], None],
) -> Iterator[av.VideoFrame]:
    """It reads every stream, so as to notice video that stalls while the sound goes on."""
    last_progress = reading_since = monotonic()
    for packet in container.demux():
        read_at = monotonic()
        if read_at - last_progress > timeout:
            raise stalled(timeout)
        if guard:
            guard.waited(read_at - reading_since)
        if packet.stream.index == stream.index:
            if guard and guard.skips(packet.is_keyframe):
                last_progress = read_at
            else:
                try:
                    frames = stream.decode(packet)
                except av.InvalidDataError:
                    on_damage()
                    frames = []
                if guard:
                    guard.worked(monotonic() - read_at)
                for frame in frames:
                    yield frame
                    last_progress = monotonic()
        reading_since = monotonic()


def stalled(timeout: float) -> SourceError:
    return SourceError(f"no frame came for {timeout:g} s (--source-timeout)")


def with_positions(
    frames: Iterable[av.VideoFrame], container: InputContainer, stream: VideoStream
) -> Iterator[tuple[float, av.VideoFrame]]:
    """Seconds from the first frame. They never go back, even where timestamps jump or are lost."""
    may_jump = Flags.ts_discont in Flags(container.format.flags)
    usual_step = 1 / float(stream.guessed_rate or _USUAL_RATE)
    position, previous = None, None
    for frame in frames:
        step = usual_step if frame.time is None or previous is None else frame.time - previous
        if step < 0 or (may_jump and step > _LONGEST_STEP_SECONDS):
            step = usual_step
        position = 0.0 if position is None else position + step
        previous = frame.time
        yield position, frame
