"""Which frames of a video are used: a fixed time grid, so that overlapping ranges share them."""

import math
from dataclasses import replace
from fractions import Fraction

from tectum.gateway.media.items import VideoMetadata
from tectum.gateway.request import WHOLE_VIDEO, TimeRange
from tectum.models.planner import Clip
from tectum.runtime.arithmetic import ceil_div
from tectum.runtime.errors import InvalidRequest

# In seconds. Containers round timestamps, some to the nearest millisecond.
TIMESTAMP_TOLERANCE = Fraction(1, 2000)


def as_rate(fps: float) -> Fraction:
    """The fraction that the float stands for, so that frame times have no rounding errors."""
    return Fraction(fps).limit_denominator(10**6)


def check_length(metadata: VideoMetadata, time_range: TimeRange, max_seconds: float) -> None:
    """The limit is on the part that is used, since the rest is not decoded."""
    start, end = _ends(metadata, time_range)
    if end - start > max_seconds:
        is_whole = end - start == metadata.duration
        subject = "it" if is_whole else f"its part from {float(start):g} s to {float(end):g} s"
        raise InvalidRequest(
            f"{subject} lasts {float(end - start):.0f} s, over the limit of {max_seconds:g} "
            "(--max-video-seconds); choose a shorter part with `start` and `end`"
        )


def sample_frames(
    metadata: VideoMetadata, rate: Fraction, time_range: TimeRange = WHOLE_VIDEO
) -> Clip:
    """The frames at the multiples of 1 / `rate` seconds that lie in the range."""
    start, end = _ends(metadata, time_range)
    ticks = range(*(math.ceil((edge - TIMESTAMP_TOLERANCE) * rate) for edge in (start, end)))
    if not ticks:
        # The range lies between two ticks, so it gets the frame at its start, on a grid of its own.
        ticks, rate = (range(1, 2), 1 / start) if start else (range(1), rate)
    return Clip(ticks, rate, float(metadata.duration + TIMESTAMP_TOLERANCE), metadata.size)


def thin_evenly(clip: Clip, max_frames: int) -> Clip:
    """At most `max_frames` of a clip that has no gaps, where -1 means no limit."""
    # The multiples of a whole stride are a grid again, and the same one wherever the clip begins.
    stride = 1 if max_frames == -1 else ceil_div(clip.count, max_frames)
    ticks = range(ceil_div(clip.ticks[0], stride), clip.ticks[-1] // stride + 1)
    return replace(clip, ticks=ticks, rate=clip.rate / stride)


def _ends(metadata: VideoMetadata, time_range: TimeRange) -> tuple[Fraction, Fraction]:
    """In seconds. An end past the video's own is cut to that."""
    # Through text, 0.1 is a tenth and not the float that is nearest to it.
    start = Fraction(str(time_range.start or 0))
    if start >= metadata.duration:
        raise InvalidRequest(
            f"start is {time_range.start}, but the video ends at {float(metadata.duration):g} s"
        )
    if time_range.end is None:
        return start, metadata.duration
    return start, min(Fraction(str(time_range.end)), metadata.duration)
