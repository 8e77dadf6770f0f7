"""The gateway's half of a family: how media become units, prompt text and positions. No torch."""

import copy
import enum
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise
from typing import Any, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from pydantic import BaseModel, Field

from tectum.protocol.plan import Pixels, Plan, Span, consecutive_positions

_LOW_DETAIL_EDGE = 512
# About an A4 page at 144 dots an inch, where small print is still legible. A page's own size says
# little, because scanners often declare one point for each pixel.
PAGE_PIXELS = 2_000_000

PageSize = tuple[float, float]  # The width and height of a PDF's page, in points, as displayed.


class MediaKind(enum.StrEnum):
    IMAGE = "image"
    VIDEO = "video"


@dataclass(frozen=True)
class Clip:
    """The frames chosen from a video, before any is decoded.

    They lie on a grid of times that begins where the video does. Frame `i` is the picture on screen
    after `ticks[i]` steps of that grid.
    """

    ticks: Sequence[int]  # Rising. A `range`, unless still frames were left out.
    rate: Fraction  # The grid's steps in a second.
    duration: float  # Of the whole video, even if the frames are from a part of it.
    size: tuple[int, int]  # Width and height, as displayed or in low detail.

    @property
    def count(self) -> int:
        return len(self.ticks)

    @property
    def has_gaps(self) -> bool:
        """Whether still frames were left out, between the others or after them."""
        return not isinstance(self.ticks, range)

    def time_of(self, frame: int) -> float:
        """In seconds from the video's beginning."""
        return float(self.ticks[frame] / self.rate)

    def units(self, frames_per_unit: int) -> list[range]:
        """The frames of each unit.

        Units are aligned to the grid and not to the first frame, so that overlapping clips have the
        same ones. The first and the last may therefore have too few frames.
        """
        places = [tick // frames_per_unit for tick in self.ticks]
        firsts = [frame for frame in range(1, self.count) if places[frame] != places[frame - 1]]
        return [range(*ends) for ends in pairwise([0, *firsts, self.count])]

    def in_low_detail(self) -> Self:
        """For OpenAI's `"detail": "low"`."""
        scale = min(1, _LOW_DETAIL_EDGE / max(self.size))
        width, height = (max(1, round(edge * scale)) for edge in self.size)
        return replace(self, size=(width, height))


@dataclass(frozen=True, slots=True)
class UnitShape:
    """A unit's rows as a grid, and what else its family needs to place it in the prompt."""

    height: int
    width: int
    # For M-RoPE: the unit shares the origin of the one before it, this far along the time axis.
    time_offset: int | None = None
    padding_rows: int = 0  # For cross-attention: the last rows, which hold no part of the image.
    was_scaled: bool = False  # It would have been larger, but for the `TokenLimits`.

    @property
    def rows(self) -> int:
        return self.height * self.width


@dataclass(frozen=True)
class Cut:
    """One unit of an image, with its pixels."""

    pixels: Pixels
    shape: UnitShape


@dataclass(frozen=True)
class TokenLimits:
    """Ceilings that no request can raise. A family that cannot scale to them ignores them."""

    per_image: int = sys.maxsize  # The operator's. It holds for a unit of a video too.
    per_unit: int = sys.maxsize  # What the encoders' hardware can finish in time.


class ProcessorKwargs(BaseModel, extra="forbid", frozen=True):
    """A family's mm_processor_kwargs, or an object nested in them."""


class VideoOptions(ProcessorKwargs, frozen=True, allow_inf_nan=False):
    fps: float | None = Field(default=None, ge=0.001, le=1000)
    # False uses every frame of a list. A file is sampled either way, as vLLM's loader does too.
    do_sample_frames: bool = True


def scale_to_pixels(size: PageSize, pixels: int) -> float:
    return math.sqrt(pixels / math.prod(size))


OptionsT = TypeVar("OptionsT", bound=BaseModel)
VideoOptionsT = TypeVar("VideoOptionsT", bound=VideoOptions)


class Planner(ABC, Generic[OptionsT]):
    """Replaces each item's placeholder with units, and with the family's own text.

    It does the work of vLLM's multimodal processor: resizing, and prompt replacement.
    """

    # What a chat template or a raw prompt writes where an item goes.
    placeholders: Mapping[str, MediaKind]
    # The placeholder token that stands in the prompt for each row of a unit's embedding.
    unit_tokens: Mapping[MediaKind, str]
    # The fields are the family's mm_processor_kwargs.
    default_options: OptionsT
    token_limits = TokenLimits()
    # What a chat template writes between the placeholders of two images in a row.
    between_images = ""
    # Newlines that the family writes around an item share a token with those beside them, even
    # in a prompt that came as token ids.
    merges_newlines = False

    def limited_to(self, limits: TokenLimits) -> Self:
        planner = copy.copy(self)
        planner.token_limits = limits
        return planner

    def template_part(self, kind: MediaKind) -> dict[str, Any]:
        """How an item is shown to the chat template."""
        return {"type": kind.value}

    def tokens_for(self, shape: UnitShape) -> int:
        return shape.rows

    @abstractmethod
    def cut_image(self, image: Image, options: OptionsT) -> Iterator[str | Cut]: ...

    def cut_image_coarsely(self, image: Image, options: OptionsT) -> Iterator[str | Cut]:
        """For OpenAI's `"detail": "low"`."""
        image.thumbnail((_LOW_DETAIL_EDGE, _LOW_DETAIL_EDGE))
        return self.cut_image(image, options)

    def page_scale(self, size: PageSize, options: OptionsT) -> float:
        """The pixels to a point at which to draw a PDF's page, before it is cut as an image."""
        return scale_to_pixels(size, PAGE_PIXELS)

    def plan(self, token_ids: NDArray[np.int32], units: Sequence[tuple[Span, UnitShape]]) -> Plan:
        """Override this for M-RoPE positions, or for cross-attention."""
        spans = tuple(span for span, _ in units)
        return Plan(token_ids, consecutive_positions(len(token_ids)), spans)


class VideoPlanner(Planner[VideoOptionsT]):
    """For a family that also takes video."""

    default_fps: float
    default_max_frames: int
    frames_per_unit = 1

    @abstractmethod
    def lay_out_video(self, clip: Clip, options: VideoOptionsT) -> Iterator[str | UnitShape]:
        """Needs no pixels, so that a clip can be fitted to the context before it is decoded."""

    def within_video_budget(self, clip: Clip, options: VideoOptionsT) -> VideoOptionsT:
        """The options for a clip that does not fit the context, if they make its frames smaller."""
        return options

    @abstractmethod
    def video_pixels(self, frames: Sequence[Image], clip: Clip, options: VideoOptionsT) -> Pixels:
        """One unit's pixels. Of `clip`, they may depend only on the count and the size.

        The first and the last unit may have too few frames.
        """
