"""The newest picture of a source, from a thread that reopens the source when it drops."""

import itertools
import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from time import monotonic
from typing import Self

import av
from av.container import InputContainer

from tectum.runtime.errors import StartupError
from tectum.watch import decoding
from tectum.watch.backoff import Backoff
from tectum.watch.decoding import LagGuard, SourceError
from tectum.watch.pictures import JpegMaker
from tectum.watch.sources import Source

# Live HLS comes a segment at a time. At its own pace, it would never make up for a delay, and
# with no pace, all but a segment's last frame would be overtaken.
_LIVE_HLS_SPEED = 2
_LONGEST_SEGMENT_SECONDS = 30
_MAX_CATCH_UP_SECONDS = 0.2
# A recording's sound may outlast its video by this much without the video counting as cut short.
_END_SLACK_SECONDS = 1
_ROUNDING = 1e-6
_JOIN_SECONDS = 1

TimedFrames = Iterator[tuple[float, av.VideoFrame]]


@dataclass(frozen=True)
class Picture:
    number: int
    time: float
    jpeg: bytes


class Feed:
    """Entering waits for the first picture, so that a wrong source is refused at once."""

    def __init__(
        self, source: Source, fps: float, max_side: int, timeout: float, tell: Callable[[str], None]
    ) -> None:
        self.is_wanted = threading.Event()  # While it is not, a recording pauses.
        self._source, self._fps, self._max_side, self._timeout = source, fps, max_side, timeout
        self._tell = tell
        self._tell_once = cache(tell)
        self._backoff = Backoff()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tectum-feed", daemon=True)
        self._is_live: bool | None = None
        self._has_dropped = False
        self._first_frame_at: float | None = None
        self._last_timestamp = -math.inf  # Of a live playlist.
        self._changed = threading.Condition()  # It guards the three below.
        self._newest: Picture | None = None
        self._is_over = False
        self._failure: Exception | None = None

    def __enter__(self) -> Self:
        self._thread.start()
        self.newer_than(-1, None)
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()
        self.is_wanted.set()
        self._thread.join(_JOIN_SECONDS)  # Nothing can interrupt FFmpeg's wait for a packet.

    def newer_than(self, number: int, timeout: float | None) -> Picture | None:
        """The newest picture, or None at the source's end. `TimeoutError` if neither comes."""

        def newer() -> Picture | None:
            return self._newest if self._newest and self._newest.number > number else None

        with self._changed:
            if not self._changed.wait_for(lambda: newer() or self._is_over, timeout):
                raise TimeoutError
            if self._failure and not newer():
                raise self._failure
            return newer()

    def _run(self) -> None:
        failure = None
        try:
            while problem := self._play_until_it_drops():
                if self._newest is None or self._source.is_file:
                    raise StartupError(f"cannot read {self._source.name}: {problem}")
                self._has_dropped = True
                pause = self._backoff.next_pause()
                self._tell(f"lost {self._source.name}: {problem}; trying again in {pause:.1f} s")
                if self._stopping.wait(pause):
                    break
        except Exception as error:
            failure = error
        with self._changed:
            self._is_over, self._failure = True, failure
            self._changed.notify_all()

    def _play_until_it_drops(self) -> str | None:
        """What went wrong, or None if there is no more to play."""
        try:
            with self._source.open(self._timeout) as container:
                self._play(container)
        except av.ExitError:
            return str(decoding.stalled(self._timeout))
        except av.FFmpegError as error:
            return str(error.strerror)  # The rest of its message is the address, with any password.
        except SourceError as error:
            return str(error)
        return None

    def _play(self, container: InputContainer) -> None:
        is_hls = container.format.name == "hls"
        is_live = container.duration is None and (is_hls or not self._source.is_file)
        if self._is_live and is_hls and not is_live:
            return  # The playlist has been finished. Opened again, it would play from its start.
        self._is_live = is_live
        stream = decoding.video_stream(container)
        too_slow = "decoding cannot keep up with the source, so some of it is skipped"
        damaged = "the source has damaged frames, which are skipped"
        guard = LagGuard(lambda: self._tell_once(too_slow)) if is_live and not is_hls else None
        frames = decoding.decoded_frames(
            container, stream, self._timeout, guard, lambda: self._tell_once(damaged)
        )
        if guard:
            timed: TimedFrames = ((self._clock(), frame) for frame in frames)
        else:
            frames = self._unplayed(frames) if is_live else frames
            timed = self._paced(decoding.with_positions(frames, container, stream))

        jpegs = JpegMaker(stream.sample_aspect_ratio, self._max_side)
        before = self._newest
        last_time = 0.0
        for last_time, frame in timed:
            if self._stopping.is_set():
                return
            if self._is_due(last_time):
                self._publish(last_time, jpegs.jpeg_of(frame))
        if self._newest is None:
            raise SourceError("it has no frame that can be decoded")
        if is_live:
            raise SourceError("the stream ended")
        missing = (container.duration or 0) / av.time_base - last_time
        if missing > _END_SLACK_SECONDS + 1 / float(stream.guessed_rate or 1):
            # FFmpeg reports a connection that broke as the recording's end. So a recording that is
            # short is tried again, until that brings nothing new.
            if not self._source.is_file and self._newest is not before:
                raise SourceError(f"it ended {missing:.0f} s early")
            self._tell(f"the video of {self._source.name} ends {missing:.0f} s before its length")

    def _clock(self) -> float:
        """The time of what arrives now from a live source. It runs on while that is away."""
        if self._first_frame_at is None:
            self._first_frame_at = monotonic()
        return max(monotonic() - self._first_frame_at, self._newest.time if self._newest else 0)

    def _unplayed(self, frames: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        """A live playlist that has stalled offers its last segment again each time it is opened."""
        last = self._last_timestamp

        def was_played(frame: av.VideoFrame) -> bool:
            return 0 <= last - (frame.time or 0) < _LONGEST_SEGMENT_SECONDS

        for frame in itertools.dropwhile(was_played, frames):
            self._last_timestamp = frame.time or -math.inf
            yield frame

    def _paced(self, positions: TimedFrames) -> TimedFrames:
        """Holds each frame that is due until its time. What was played before a drop is not due."""
        speed = _LIVE_HLS_SPEED if self._is_live else 1
        show_at, start, previous = monotonic(), None, None
        for position, frame in positions:
            if start is None:
                start = self._clock() if self._is_live else 0
            time = start + position
            if self._is_due(time):
                if self._newest and not self._is_live and not self.is_wanted.is_set():
                    self.is_wanted.wait()
                    show_at = monotonic()
                step = 0 if previous is None else (time - previous) / speed
                show_at = max(show_at + step, monotonic() - _MAX_CATCH_UP_SECONDS)
                previous = time
                self._stopping.wait(show_at - monotonic())
            yield time, frame

    def _is_due(self, time: float) -> bool:
        """The first frame in each interval of --fps is."""
        if self._newest is None:
            return True
        last, this = (math.floor(at * self._fps + _ROUNDING) for at in (self._newest.time, time))
        return this > last

    def _publish(self, time: float, jpeg: bytes) -> None:
        if self._has_dropped:
            self._has_dropped = False
            self._backoff.reset()
            self._tell(f"{self._source.name} is back")
        with self._changed:
            self._newest = Picture(self._newest.number + 1 if self._newest else 0, time, jpeg)
            self._changed.notify_all()
