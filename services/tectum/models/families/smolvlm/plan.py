"""A unit is one square tile of an image, or one frame of a video."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

from num2words import num2words
from PIL.Image import Image, Resampling
from pydantic import Field

from tectum.models.families.smolvlm.spec import SmolVlmSpec
from tectum.models.planner import (
    Clip,
    Cut,
    MediaKind,
    PageSize,
    ProcessorKwargs,
    UnitShape,
    VideoOptions,
    VideoPlanner,
)
from tectum.models.resizing import resize, resized_image
from tectum.protocol.plan import Pixels

_BORDER, _WHOLE_IMAGE = "<fake_token_around_image>", "<global-img>"


class SmolVlmSize(ProcessorKwargs, frozen=True):
    longest_edge: int = Field(ge=1, le=4096)


class SmolVlmOptions(VideoOptions, frozen=True):
    do_image_splitting: bool
    size: SmolVlmSize


class SmolVlmPlanner(VideoPlanner[SmolVlmOptions]):
    def __init__(self, spec: SmolVlmSpec) -> None:
        images = spec.processor
        self.placeholders = {"<image>": MediaKind.IMAGE}
        if spec.takes_video:
            self.placeholders |= {"<video>": MediaKind.VIDEO}
        self.unit_tokens = dict.fromkeys(self.placeholders.values(), "<image>")
        self.default_options = SmolVlmOptions(
            do_image_splitting=images["do_image_splitting"], size=images["size"]
        )
        video = images.get("video_sampling", {})
        self.default_fps = video.get("fps", 1)
        self.default_max_frames = video.get("max_frames", 64)
        self._tile = spec.tile_size
        self._shape = UnitShape(spec.tokens_per_side, spec.tokens_per_side)
        self._filter = Resampling(images["resample"])
        # The config has a video_size, but transformers resizes frames to the size for images.
        self._frame_edge = self.default_options.size.longest_edge

    def template_part(self, kind: MediaKind) -> dict[str, Any]:
        # The published template drops video parts, so the placeholder goes in as text.
        if kind is MediaKind.VIDEO:
            return {"type": "text", "text": "<video>"}
        return super().template_part(kind)

    def cut_image(self, image: Image, options: SmolVlmOptions) -> Iterator[str | Cut]:
        tile = self._tile
        image = self._fit(image, options.size.longest_edge)
        columns = rows = 0
        shape = self._shape
        if options.do_image_splitting and max(image.size) > tile:
            columns, rows = self._grid_within_limit(image.size)
            shape = replace(shape, was_scaled=(columns, rows) != _tile_grid(*image.size, tile))
        if columns:
            image = resized_image(image, (columns * tile, rows * tile), self._filter)
            for row in range(rows):
                for column in range(columns):
                    left, top = column * tile, row * tile
                    yield f"{_BORDER}<row_{row + 1}_col_{column + 1}>"
                    part = image.crop((left, top, left + tile, top + tile))
                    yield Cut(self._as_tile(part), shape)
                yield "\n"
            yield "\n"
        yield from (_BORDER + _WHOLE_IMAGE, Cut(self._as_tile(image), shape), _BORDER)

    def cut_image_coarsely(self, image: Image, options: SmolVlmOptions) -> Iterator[str | Cut]:
        return self.cut_image(image, options.model_copy(update={"do_image_splitting": False}))

    def page_scale(self, size: PageSize, options: SmolVlmOptions) -> float:
        return options.size.longest_edge / max(size)

    def lay_out_video(self, clip: Clip, options: SmolVlmOptions) -> Iterator[str | UnitShape]:
        # The model was trained on exactly this wording. For a part of a video, the length is still
        # that of the whole, so that the frames' times lie within it.
        count = num2words(clip.count)
        length = timedelta(seconds=int(clip.duration))
        yield f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"  # noqa: E501
        for frame in range(clip.count):
            minutes, seconds = divmod(int(clip.time_of(frame)), 60)
            yield f"\nFrame from {minutes:02}:{seconds:02}:{_BORDER}{_WHOLE_IMAGE}"
            yield from (self._shape, _BORDER)
        yield "\n\n"

    def video_pixels(self, frames: Sequence[Image], clip: Clip, options: SmolVlmOptions) -> Pixels:
        return self._as_tile(self._fit(frames[0], self._frame_edge))

    def _grid_within_limit(self, size: tuple[int, int]) -> tuple[int, int]:
        """The columns and rows of tiles, or none if there is room only for the overview."""
        most_tiles = self.token_limits.per_image // self._shape.rows - 1
        for along in range(math.ceil(max(size) / self._tile), 1, -1):
            columns, rows = _tile_grid(*size, self._tile, along)
            if columns * rows <= most_tiles:
                return columns, rows
        return 0, 0

    def _as_tile(self, image: Image) -> Pixels:
        return Pixels(resize([image], (self._tile, self._tile), self._filter))

    def _fit(self, image: Image, longest_edge: int) -> Image:
        """Scale up or down to the longest edge, with the other edge even."""
        shorter = _shorter_edge(*image.size, longest_edge)
        shorter = max(1, shorter + shorter % 2)
        wide = image.width >= image.height
        size = (longest_edge, shorter) if wide else (shorter, longest_edge)
        return resized_image(image, size, self._filter)


def _shorter_edge(width: int, height: int, longest_edge: int) -> int:
    # In floating point, as in transformers: exact division would round some sizes another way.
    aspect = width / height
    return int(longest_edge / aspect if width >= height else longest_edge * aspect)


def _tile_grid(width: int, height: int, tile: int, along: int = 0) -> tuple[int, int]:
    """By default, it has as many tiles along the longer edge as the image's size calls for."""
    along = along or math.ceil(max(width, height) / tile)
    across = max(1, math.ceil(_shorter_edge(width, height, along * tile) / tile))
    return (along, across) if width >= height else (across, along)


load_planner = SmolVlmPlanner
