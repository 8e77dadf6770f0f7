"""A unit is a whole image, or a pair of frames: attention spans that much and no more."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling
from pydantic import Field

from tectum.models.planner import (
    PAGE_PIXELS,
    Clip,
    Cut,
    MediaKind,
    PageSize,
    ProcessorKwargs,
    UnitShape,
    VideoOptions,
    VideoPlanner,
    scale_to_pixels,
)
from tectum.models.resizing import resize
from tectum.models.towers.qwen.spec import MAX_FRAME_PIXELS, PixelRange, QwenVlSpec
from tectum.protocol.plan import Pixels, Plan, Span
from tectum.runtime.arithmetic import ceil_div, round_up

_START, _END = "<|vision_start|>", "<|vision_end|>"
_IMAGE, _VIDEO = "<|image_pad|>", "<|video_pad|>"
# transformers refuses anything thinner. Here it is stretched to this.
_MAX_ASPECT = 200
# The budget of Qwen's own qwen-vl-utils, in tokens: for a whole video, and for each of its units.
_VIDEO_TOKENS = 115_200
_LEAST_UNIT_TOKENS, _MOST_UNIT_TOKENS = 128 * 1.05, 768


class QwenVlSize(ProcessorKwargs, frozen=True):
    """transformers' spelling: despite their names, these count pixels."""

    shortest_edge: int | None = Field(default=None, ge=1, le=MAX_FRAME_PIXELS)
    longest_edge: int | None = Field(default=None, ge=1)


class QwenVlOptions(VideoOptions, frozen=True):
    min_pixels: int | None = Field(default=None, ge=1, le=MAX_FRAME_PIXELS)
    max_pixels: int | None = Field(default=None, ge=1, le=MAX_FRAME_PIXELS)
    size: QwenVlSize = QwenVlSize()


class QwenVlPlanner(VideoPlanner[QwenVlOptions]):
    default_fps = 2
    default_max_frames = 768
    between_images = _END + _START

    def __init__(self, spec: QwenVlSpec) -> None:
        self._spec = spec
        self._timestamps = spec.traits.timestamps
        self.unit_tokens = {MediaKind.IMAGE: _IMAGE, MediaKind.VIDEO: _VIDEO}
        self.placeholders = {token: kind for kind, token in self.unit_tokens.items()}
        if self._timestamps:  # Each pair of frames brings its own start and end.
            self.placeholders |= {_START + _VIDEO + _END: MediaKind.VIDEO}
        self.default_options = QwenVlOptions()
        self.frames_per_unit = spec.frames_per_patch

    def cut_image(self, image: Image, options: QwenVlOptions) -> Iterator[str | Cut]:
        shape = self._shape(image.size, _pixel_range(self._spec.image_pixels, options, 1), 1)
        yield Cut(self._resize([image], shape), shape)

    def page_scale(self, size: PageSize, options: QwenVlOptions) -> float:
        allowed = _pixel_range(self._spec.image_pixels, options, 1)
        return scale_to_pixels(size, min(allowed.most, max(allowed.least, PAGE_PIXELS)))

    def lay_out_video(self, clip: Clip, options: QwenVlOptions) -> Iterator[str | UnitShape]:
        shape = self._video_shape(clip, options)
        per_unit = self.frames_per_unit
        # The time positions between units. It is float32, as in transformers: its multiples are
        # truncated to whole positions, so another rounding would move some of them.
        step = np.float32(float(per_unit / clip.rate)) * np.float32(self._spec.positions_per_second)
        for index, frames in enumerate(clip.units(per_unit)):
            first, last = frames[0], frames[-1]
            if self._timestamps:
                yield f"<{(clip.time_of(first) + clip.time_of(last)) / 2:.1f} seconds>{_START}"
                yield shape
                yield _END
            else:
                # Positions count from the first unit, wherever in the video that is. In training,
                # a video's positions always followed those of the text before it with no gap.
                steps = clip.ticks[first] // per_unit - clip.ticks[0] // per_unit
                offset = int(np.float32(steps) * step) if step else index
                yield replace(shape, time_offset=offset if index else None)

    def within_video_budget(self, clip: Clip, options: QwenVlOptions) -> QwenVlOptions:
        """For settings that give each frame as many pixels as an image."""
        if self._spec.traits.clip_budget:
            return options
        share = _VIDEO_TOKENS / ceil_div(clip.count, self.frames_per_unit)
        tokens = max(_LEAST_UNIT_TOKENS, min(_MOST_UNIT_TOKENS, share))
        allowed = _pixel_range(self._spec.video_pixels, options, 1)
        most = min(allowed.most, max(allowed.least, int(tokens * self._spec.token_size**2)))
        lowered = options.model_copy(update={"max_pixels": most})
        is_smaller = self._video_shape(clip, lowered).rows < self._video_shape(clip, options).rows
        return lowered if is_smaller else options

    def video_pixels(self, frames: Sequence[Image], clip: Clip, options: QwenVlOptions) -> Pixels:
        repeats = [frames[-1]] * (self.frames_per_unit - len(frames))
        return self._resize([*frames, *repeats], self._video_shape(clip, options))

    def plan(self, token_ids: NDArray[np.int32], units: Sequence[tuple[Span, UnitShape]]) -> Plan:
        """M-RoPE positions, as transformers' get_rope_index gives them: time, height and width.

        Text counts on from the largest position so far. A unit is a grid at one time.
        """
        positions = np.empty((3, len(token_ids)), dtype=np.int32)
        done = next_position = origin = 0
        for span, shape in units:
            positions[:, done : span.start] = next_position + np.arange(span.start - done)
            if shape.time_offset is None:
                origin = next_position + span.start - done
            grid = np.indices((1, shape.height, shape.width)).reshape(3, -1) + origin
            grid[0] += shape.time_offset or 0
            positions[:, span.start : span.end] = grid
            done = span.end
            next_position = int(grid.max()) + 1
        positions[:, done:] = next_position + np.arange(len(token_ids) - done)
        return Plan(token_ids, positions, tuple(span for span, _ in units))

    def _video_shape(self, clip: Clip, options: QwenVlOptions) -> UnitShape:
        size = clip.size
        side = self._spec.token_size
        frames = 1
        if self._spec.traits.clip_budget:
            frames = round_up(clip.count, self.frames_per_unit)
            if min(size) < side:
                size = (int(size[0] * (side / min(size))), int(size[1] * (side / min(size))))
        return self._shape(size, _pixel_range(self._spec.video_pixels, options, frames), frames)

    def _shape(self, size: tuple[int, int], allowed: PixelRange, frames: int) -> UnitShape:
        down, across = self._smart_resize(size, allowed, frames)
        most = min(self.token_limits.per_image, self.token_limits.per_unit)
        if down * across <= most:
            return UnitShape(down, across)
        # The grid is shrunk, and not the picture, which may have been enlarged to fill it.
        shrink = math.sqrt(down * across / most)
        down, across = (min(most, max(1, math.floor(edge / shrink))) for edge in (down, across))
        return UnitShape(down, across, was_scaled=True)

    def _smart_resize(
        self, size: tuple[int, int], allowed: PixelRange, frames: int
    ) -> tuple[int, int]:
        """The tokens down and across that best keep the shape, within the pixels allowed."""
        side = self._spec.token_size
        thinnest = math.ceil(max(size) / _MAX_ASPECT)
        width, height = (max(edge, thinnest) for edge in size)
        down, across = round(height / side), round(width / side)
        if frames * down * across * side**2 > allowed.most:
            shrink = math.sqrt(frames * height * width / allowed.most)
            down, across = (math.floor(edge / shrink / side) for edge in (height, width))
        elif frames * down * across * side**2 < allowed.least:
            grow = math.sqrt(allowed.least / (frames * height * width))
            down, across = (math.ceil(edge * grow / side) for edge in (height, width))
        return max(1, down), max(1, across)

    def _resize(self, frames: Sequence[Image], shape: UnitShape) -> Pixels:
        side = self._spec.token_size
        resample = Resampling(self._spec.resample)
        size = (shape.width * side, shape.height * side)
        return Pixels(resize(frames, size, resample))


def _pixel_range(default: PixelRange, options: QwenVlOptions, frames: int) -> PixelRange:
    """For all of `frames` together. min_pixels and max_pixels are always those of one."""
    most = options.size.longest_edge or default.most
    if options.max_pixels:
        most = frames * options.max_pixels
    least = options.size.shortest_edge or default.least
    if options.min_pixels:
        least = frames * options.min_pixels
    most = min(most, frames * MAX_FRAME_PIXELS)
    return PixelRange(min(least, most), most)
