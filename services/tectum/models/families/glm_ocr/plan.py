"""A unit is a whole image. The model is for documents, and takes no video."""

from collections.abc import Iterator
from fractions import Fraction

from PIL.Image import Image

from tectum.models.planner import Clip, Cut, MediaKind
from tectum.models.towers.qwen.plan import QwenVlOptions, QwenVlPlanner
from tectum.models.towers.qwen.spec import QwenVlSpec


class GlmOcrPlanner(QwenVlPlanner):
    between_images = "<|end_of_image|><|begin_of_image|>"

    def __init__(self, spec: QwenVlSpec) -> None:
        super().__init__(spec)
        self.unit_tokens = {MediaKind.IMAGE: "<|image|>"}
        self.placeholders = {"<|image|>": MediaKind.IMAGE}

    def cut_image(self, image: Image, options: QwenVlOptions) -> Iterator[str | Cut]:
        shape = self._video_shape(Clip(range(1), Fraction(1), 1, image.size), options)
        yield Cut(self._resize([image], shape), shape)


load_planner = GlmOcrPlanner
