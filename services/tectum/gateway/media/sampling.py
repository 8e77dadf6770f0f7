"""Which frames of a video are used: a fixed time grid, so that overlapping clips share them."""

import math
from fractions import Fraction

from pydantic import BaseModel, Field, field_validator

from tectum.gateway.media.videos import SLACK, VideoInfo
from tectum.models.planner import Clip
from tectum.runtime.arithmetic import ceil_div


class VideoIo(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    num_frames: int | None = Field(default=None, ge=-1)  # The most; -1 for no limit.
    fps: float | None = Field(default=None, ge=0.001, le=1000)

    @field_validator("num_frames")
    @classmethod
    def _not_zero(cls, count: int | None) -> int | None:
        if count == 0:
            raise ValueError("it must be at least 1, or -1 for no limit")
        return count


class MediaIo(BaseModel, extra="forbid", frozen=True):
    """media_io_kwargs"""

    video: VideoIo = VideoIo()


def sample(info: VideoInfo, rate: Fraction, max_frames: int) -> Clip:
    count = max(1, math.ceil((info.duration - SLACK) * rate))
    # A whole factor keeps the frames of a thinned clip on the same grid.
    factor = 1 if max_frames == -1 else ceil_div(count, max_frames)
    return Clip(ceil_div(count, factor), rate / factor, float(info.duration + SLACK), info.size)
