"""Which frames of a video are used: a fixed time grid, so that overlapping clips share them."""

import math
from fractions import Fraction

from tectum.gateway.media.items import VideoMetadata
from tectum.models.planner import Clip
from tectum.runtime.arithmetic import ceil_div

# In seconds. Containers round timestamps, some to the nearest millisecond.
TIMESTAMP_TOLERANCE = Fraction(1, 2000)


def as_rate(fps: float) -> Fraction:
    """The fraction that the float stands for, so that frame times have no rounding errors."""
    return Fraction(fps).limit_denominator(10**6)


def sample_frames(metadata: VideoMetadata, rate: Fraction, max_frames: int) -> Clip:
    """`rate` frames a second, thinned to at most `max_frames`, where -1 means no limit."""
    count = max(1, math.ceil((metadata.duration - TIMESTAMP_TOLERANCE) * rate))
    # A whole stride keeps the frames of a thinned clip on the same grid.
    stride = 1 if max_frames == -1 else ceil_div(count, max_frames)
    return Clip(
        count=ceil_div(count, stride),
        rate=rate / stride,
        duration=float(metadata.duration + TIMESTAMP_TOLERANCE),
        size=metadata.size,
    )
