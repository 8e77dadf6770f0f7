"""A unit is an image stretched to a square, or with pan-and-scan, one crop of it."""

import math
from collections.abc import Iterator
from dataclasses import replace

from PIL.Image import Image, Resampling
from pydantic import Field

from tectum.models.families.gemma3.spec import Gemma3Spec
from tectum.models.planner import Cut, MediaKind, Planner, ProcessorKwargs, UnitShape
from tectum.models.resizing import resize
from tectum.protocol.plan import Pixels
from tectum.runtime.arithmetic import ceil_div

_START, _ROW, _END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"

Box = tuple[int, int, int, int]  # Left, top, right and bottom.


class Gemma3Options(ProcessorKwargs, frozen=True, allow_inf_nan=False):
    do_pan_and_scan: bool
    pan_and_scan_max_num_crops: int = Field(ge=1, le=32)
    pan_and_scan_min_crop_size: int = Field(ge=1)
    pan_and_scan_min_ratio_to_activate: float = Field(ge=0)


class Gemma3Planner(Planner[Gemma3Options]):
    merges_newlines = True

    def __init__(self, spec: Gemma3Spec) -> None:
        # Templates write only the first. Were the second not a placeholder too, a raw prompt
        # could hold one, and it would be taken for the place of the next image.
        self.placeholders = dict.fromkeys([_START, _ROW], MediaKind.IMAGE)
        self.unit_tokens = {MediaKind.IMAGE: _ROW}
        self.default_options = Gemma3Options.model_validate(
            {name: spec.processor[name] for name in Gemma3Options.model_fields}
        )
        self._size = spec.image_size
        self._shape = UnitShape(spec.tokens_per_side, spec.tokens_per_side)
        self._filter = Resampling(spec.processor["resample"])

    def cut_image(self, image: Image, options: Gemma3Options) -> Iterator[str | Cut]:
        shape = self._shape
        crops = _pan_and_scan(image.size, options, options.pan_and_scan_max_num_crops)
        most_crops = self.token_limits.per_image // shape.rows - 1
        if crops and len(crops) > most_crops:
            crops = _pan_and_scan(image.size, options, most_crops) if most_crops > 1 else []
            shape = replace(shape, was_scaled=True)
        if not crops:
            yield from self._unit(image, shape)
            return
        # The model was trained on exactly this wording.
        yield "Here is the original image "
        yield from self._unit(image, shape)
        yield " and here are some crops to help you see better"
        for box in crops:
            yield " "
            yield from self._unit(image.crop(box), shape)

    def cut_image_coarsely(self, image: Image, options: Gemma3Options) -> Iterator[str | Cut]:
        return self._unit(image, self._shape)

    def _unit(self, image: Image, shape: UnitShape) -> Iterator[str | Cut]:
        square = resize([image], (self._size, self._size), self._filter)
        yield from (f"\n\n{_START}", Cut(Pixels(square), shape), f"{_END}\n\n")


def _pan_and_scan(size: tuple[int, int], options: Gemma3Options, most_crops: int) -> list[Box]:
    """Nearly square crops along the longer edge, or none if they would be too small to help."""
    width, height = size
    shorter, longer = sorted(size)
    least = options.pan_and_scan_min_crop_size
    if not options.do_pan_and_scan or longer / shorter < options.pan_and_scan_min_ratio_to_activate:
        return []
    count = min(math.floor(longer / shorter + 0.5), longer // least)
    step = ceil_div(longer, min(max(2, count), most_crops))
    if min(step, shorter) < least:
        return []
    stretches = [(start, min(start + step, longer)) for start in range(0, longer, step)]
    if width >= height:
        return [(start, 0, end, height) for start, end in stretches]
    return [(0, start, width, end) for start, end in stretches]


load_planner = Gemma3Planner
