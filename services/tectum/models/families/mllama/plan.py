"""A unit is a whole image. It takes one token, and is read by cross-attention."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image, Resampling

from tectum.models.families.mllama.spec import MllamaSpec
from tectum.models.planner import Cut, MediaKind, Planner, ProcessorKwargs, UnitShape
from tectum.models.resizing import resize
from tectum.protocol.plan import OPEN_END, CrossSpan, Pixels, Plan, Span, consecutive_positions


class MllamaOptions(ProcessorKwargs, frozen=True):
    """It has none."""


class MllamaPlanner(Planner[MllamaOptions]):
    def __init__(self, spec: MllamaSpec) -> None:
        self._spec = spec
        self.placeholders = {"<|image|>": MediaKind.IMAGE}
        self.unit_tokens = {MediaKind.IMAGE: "<|image|>"}
        self.default_options = MllamaOptions()

    def tokens_for(self, shape: UnitShape) -> int:
        return 1

    def cut_image(self, image: Image, options: MllamaOptions) -> Iterator[str | Cut]:
        spec = self._spec
        tile = spec.tile_size
        down, across = self._grid(*image.size)
        # An image is scaled up only as far as one tile, and the rest of the canvas stays black.
        width = min(max(image.width, tile), across * tile)
        height = min(max(image.height, tile), down * tile)
        scale = width / image.width
        if scale < height / image.height:
            height = min(height, max(1, math.floor(image.height * scale)))
        else:
            width = min(width, max(1, math.floor(image.width * (height / image.height))))
        canvas = np.zeros((1, down * tile, across * tile, 3), dtype=np.uint8)
        canvas[:, :height, :width] = resize([image], (width, height), Resampling(spec.resample))
        padding = (spec.tile_slots - down * across) * spec.tile_rows
        yield Cut(Pixels(canvas), UnitShape(spec.tile_slots, spec.tile_rows, padding_rows=padding))

    def plan(self, token_ids: NDArray[np.int32], units: Sequence[tuple[Span, UnitShape]]) -> Plan:
        """Text attends to the latest image, and to those that stand right before that one."""
        spans: list[CrossSpan] = []
        end = OPEN_END
        for span, shape in reversed(units):
            if spans and spans[-1].start != span.start + 1:
                end = spans[-1].start
            spans.append(CrossSpan(span.start, end, shape.rows - shape.padding_rows, span.unit))
        return Plan(
            token_ids, consecutive_positions(len(token_ids)), cross_spans=tuple(reversed(spans))
        )

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """The canvas that enlarges the image least or, if none holds it, shrinks it least."""
        tile = self._spec.tile_size

        def cost(grid: tuple[int, int]) -> tuple[bool, float, int]:
            scale = min(grid[0] * tile / height, grid[1] * tile / width)
            shrinks = scale < 1
            return shrinks, -scale if shrinks else scale, grid[0] * grid[1]

        return min(self._spec.grids, key=cost)


load_planner = MllamaPlanner
