"""A unit is one square tile of an image, or one frame of a video."""

import math
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import numpy as np
from num2words import num2words
from PIL.Image import Image, Resampling
from pydantic import BaseModel, Field

from tectum.models.checkpoint import Checkpoint
from tectum.models.planner import Clip, Cut, FrameSampling, MediaKind, Piece, Planner, UnitShape
from tectum.models.smolvlm.spec import SmolVlmSpec, read_image_settings

_BORDER, _WHOLE_IMAGE = "<fake_token_around_image>", "<global-img>"


class Size(BaseModel, extra="forbid", frozen=True):
    longest_edge: int = Field(ge=1, le=4096)


class Options(BaseModel, extra="forbid", frozen=True):
    do_image_splitting: bool
    size: Size


class SmolVlmPlanner(Planner[Options]):
    unit_token = "<image>"

    def __init__(self, checkpoint: Checkpoint, spec: SmolVlmSpec) -> None:
        images = read_image_settings(checkpoint)
        self.placeholders = {MediaKind.IMAGE: "<image>"}
        if spec.takes_video:
            self.placeholders |= {MediaKind.VIDEO: "<video>"}
        self.default_options = Options(
            do_image_splitting=images["do_image_splitting"], size=images["size"]
        )
        self._tile = spec.vision.tile_size
        self._side = spec.vision.tokens_per_side
        self._filter = Resampling(images["resample"])
        video = images.get("video_sampling", {})
        self._sampling = FrameSampling(video.get("fps", 1), video.get("max_frames", 64))
        # Not the config's video_size: transformers overrides that with the size for images.
        self._frame_edge = self.default_options.size.longest_edge

    def template_part(self, kind: MediaKind) -> dict[str, Any]:
        # The published template drops video parts, so the placeholder goes in as text.
        if kind is MediaKind.VIDEO:
            return {"type": "text", "text": self.placeholders[kind]}
        return super().template_part(kind)

    def cut_image(self, image: Image, options: Options) -> Iterator[Piece]:
        tile = self._tile
        image = self._fit(image, options.size.longest_edge)
        if options.do_image_splitting and max(image.size) > tile:
            columns, rows = _tile_grid(*image.size, tile)
            image = image.resize((columns * tile, rows * tile), self._filter)
            for row in range(rows):
                for column in range(columns):
                    left, top = column * tile, row * tile
                    yield f"{_BORDER}<row_{row + 1}_col_{column + 1}>"
                    yield self._cut(image.crop((left, top, left + tile, top + tile)))
                yield "\n"
            yield "\n"
        yield from self._whole(image)

    def frame_sampling(self, options: Options) -> FrameSampling:
        return self._sampling

    def cut_video(self, clip: Clip, options: Options) -> Iterator[Piece]:
        # The model was trained on exactly this wording.
        count, length = num2words(len(clip.times)), timedelta(seconds=int(clip.duration))
        yield f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"  # noqa: E501
        for seconds, frame in zip(clip.times, clip.frames, strict=True):
            yield f"\nFrame from {int(seconds // 60):02}:{int(seconds % 60):02}:"
            yield from self._whole(self._fit(frame, self._frame_edge), seconds)
        yield "\n\n"

    def _whole(self, image: Image, seconds: float | None = None) -> Iterator[Piece]:
        yield _BORDER + _WHOLE_IMAGE
        yield self._cut(image.resize((self._tile, self._tile), self._filter), seconds)
        yield _BORDER

    def _cut(self, tile: Image, seconds: float | None = None) -> Cut:
        return Cut(np.asarray(tile)[None], UnitShape(self._side, self._side, seconds))

    def _fit(self, image: Image, longest_edge: int) -> Image:
        """Scale up or down to the longest edge, with the other edge even."""
        shorter = _shorter_edge(*image.size, longest_edge)
        shorter = max(1, shorter + shorter % 2)
        wide = image.width >= image.height
        size = (longest_edge, shorter) if wide else (shorter, longest_edge)
        return image.resize(size, self._filter)


def _shorter_edge(width: int, height: int, longest_edge: int) -> int:
    # In floating point, as in the reference: exact division would round some sizes another way.
    aspect = width / height
    return int(longest_edge / aspect if width >= height else longest_edge * aspect)


def _tile_grid(width: int, height: int, tile: int) -> tuple[int, int]:
    along = math.ceil(max(width, height) / tile)
    across = max(1, math.ceil(_shorter_edge(width, height, along * tile) / tile))
    return (along, across) if width >= height else (across, along)


load_planner = SmolVlmPlanner
