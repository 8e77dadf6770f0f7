"""A unit is a whole image or one frame, scaled up or down to fill a budget of tokens."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from PIL.Image import Image, Resampling

from tectum.models.families.gemma4.spec import TOKEN_BUDGETS, Gemma4Spec
from tectum.models.planner import (
    Clip,
    Cut,
    MediaKind,
    PageSize,
    UnitShape,
    VideoOptions,
    VideoPlanner,
    scale_to_pixels,
)
from tectum.models.resizing import resize
from tectum.protocol.plan import Pixels

_START, _END = "<|image>", "<image|>"


class Gemma4Options(VideoOptions, frozen=True):
    # For an image, and for each frame. Unless it is given, the checkpoint has one for each kind.
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] | None = None


class Gemma4Planner(VideoPlanner[Gemma4Options]):
    default_fps = 1

    def __init__(self, spec: Gemma4Spec) -> None:
        self._spec = spec
        self._images, self._video = spec.image_processor, spec.video_processor
        self.unit_tokens = {MediaKind.IMAGE: "<|image|>", MediaKind.VIDEO: "<|video|>"}
        self.placeholders = {token: kind for kind, token in self.unit_tokens.items()}
        self.default_options = Gemma4Options()
        self.default_max_frames = self._video["num_frames"]

    def cut_image(self, image: Image, options: Gemma4Options) -> Iterator[str | Cut]:
        shape = self._shape(image.size, options.max_soft_tokens or self._images["max_soft_tokens"])
        yield from (_START, Cut(self._resize(image, shape, self._images["resample"]), shape), _END)

    def cut_image_coarsely(self, image: Image, options: Gemma4Options) -> Iterator[str | Cut]:
        fewest = {"max_soft_tokens": min(TOKEN_BUDGETS)}
        return self.cut_image(image, options.model_copy(update=fewest))

    def page_scale(self, size: PageSize, options: Gemma4Options) -> float:
        tokens = options.max_soft_tokens or self._images["max_soft_tokens"]
        return scale_to_pixels(size, tokens * self._spec.token_size**2)

    def lay_out_video(self, clip: Clip, options: Gemma4Options) -> Iterator[str | UnitShape]:
        shape = self._frame_shape(clip, options)
        for frame in range(clip.count):
            if frame:
                yield " "
            minutes, seconds = divmod(int(clip.time_of(frame)), 60)
            yield from (f"{minutes:02}:{seconds:02} {_START}", shape, _END)

    def within_video_budget(self, clip: Clip, options: Gemma4Options) -> Gemma4Options:
        """A budget that suits images gives way to the checkpoint's own for frames."""
        if (options.max_soft_tokens or 0) <= self._video["max_soft_tokens"]:
            return options
        return options.model_copy(update={"max_soft_tokens": None})

    def video_pixels(self, frames: Sequence[Image], clip: Clip, options: Gemma4Options) -> Pixels:
        return self._resize(frames[0], self._frame_shape(clip, options), self._video["resample"])

    def _frame_shape(self, clip: Clip, options: Gemma4Options) -> UnitShape:
        return self._shape(clip.size, options.max_soft_tokens or self._video["max_soft_tokens"])

    def _shape(self, size: tuple[int, int], budget: int) -> UnitShape:
        grid = self._grid(size, budget)
        most = min(self.token_limits.per_image, self.token_limits.per_unit)
        if math.prod(grid) <= most:
            return UnitShape(*grid)
        return UnitShape(*self._grid(size, most), was_scaled=True)

    def _grid(self, size: tuple[int, int], budget: int) -> tuple[int, int]:
        """The most tokens down and across that keep the picture's shape, within the budget."""
        width, height = size
        side = self._spec.token_size
        # In pixels, as in transformers: in tokens, some sizes would round another way.
        scale = math.sqrt(budget * side**2 / (height * width))
        down, across = (math.floor(scale * edge / side) for edge in (height, width))
        if not down:
            return 1, min(max(1, width // height), budget)
        if not across:
            return min(max(1, height // width), budget), 1
        return down, across

    def _resize(self, image: Image, shape: UnitShape, resample: int) -> Pixels:
        side = self._spec.token_size
        size = (shape.width * side, shape.height * side)
        return Pixels(resize([image], size, Resampling(resample)))


load_planner = Gemma4Planner
