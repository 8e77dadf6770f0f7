"""A unit is a frame, or an anyres image: an overview and its tiles, which the tower stitches."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from PIL.Image import Image, Resampling

from tectum.models.families.llava_next_video.spec import LlavaSpec
from tectum.models.planner import Clip, Cut, MediaKind, UnitShape, VideoOptions, VideoPlanner
from tectum.models.resizing import resize, resized_image
from tectum.protocol.plan import Pixels

# A thinner frame is cropped before it is resized, which would otherwise enlarge all of it.
_MAX_ASPECT = 16


class LlavaPlanner(VideoPlanner[VideoOptions]):
    default_fps = 1
    default_max_frames = 32
    between_images = "\n"

    def __init__(self, spec: LlavaSpec) -> None:
        self._spec = spec
        self._filter = Resampling(spec.resample)
        self.unit_tokens = {MediaKind.IMAGE: "<image>", MediaKind.VIDEO: "<video>"}
        self.placeholders = {token: kind for kind, token in self.unit_tokens.items()}
        self.default_options = VideoOptions()

    def cut_image(self, image: Image, options: VideoOptions) -> Iterator[str | Cut]:
        tile = self._spec.tile_size
        down, across = max(self._spec.grids, key=lambda grid: self._fit(image, grid))
        height, width = down * tile, across * tile
        scale = width / image.width
        if scale < height / image.height:
            height = min(height, math.ceil(image.height * scale))
        else:
            width = min(width, math.ceil(image.width * (height / image.height)))
        canvas = np.zeros((down * tile, across * tile, 3), dtype=np.uint8)
        top, left = (down * tile - height) // 2, (across * tile - width) // 2
        (resized,) = resize([image], (width, height), self._filter)
        canvas[top : top + height, left : left + width] = resized

        tiles = (
            canvas.reshape(down, tile, across, tile, 3).swapaxes(1, 2).reshape(-1, tile, tile, 3)
        )
        overview = resize([image], (tile, tile), self._filter)
        layout = (down, across, *self._padding(image, down, across))
        pixels = Pixels(np.concatenate([overview, tiles]), layout)
        yield Cut(pixels, UnitShape(1, self._spec.image_rows(*layout)))

    def lay_out_video(self, clip: Clip, options: VideoOptions) -> Iterator[str | UnitShape]:
        side = self._spec.side // self._spec.pool
        yield from [UnitShape(side, side)] * clip.count

    def video_pixels(self, frames: Sequence[Image], clip: Clip, options: VideoOptions) -> Pixels:
        """The middle square of the frame."""
        (frame,) = frames
        tile = self._spec.tile_size
        longest = _MAX_ASPECT * min(frame.size)
        frame = _center_crop(frame, min(frame.width, longest), min(frame.height, longest))
        width, height = (int(tile * edge / min(frame.size)) for edge in frame.size)
        square = _center_crop(resized_image(frame, (width, height), self._filter), tile, tile)
        return Pixels(np.asarray(square)[None])

    def _fit(self, image: Image, grid: tuple[int, int]) -> tuple[int, int]:
        """Larger for a grid that keeps more of the image's pixels, and then for a smaller grid."""
        height, width = (tiles * self._spec.tile_size for tiles in grid)
        scale = min(width / image.width, height / image.height)
        kept = int(image.width * scale) * int(image.height * scale)
        return min(kept, image.width * image.height), -height * width

    def _padding(self, image: Image, down: int, across: int) -> tuple[int, int]:
        """The lines and the columns of patches, on each side, that show only the canvas."""
        lines, columns = down * self._spec.side, across * self._spec.side
        if image.width / image.height > columns / lines:
            return (lines - int(round(image.height * (columns / image.width), 7))) // 2, 0
        return 0, (columns - int(round(image.width * (lines / image.height), 7))) // 2


def _center_crop(image: Image, width: int, height: int) -> Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


load_planner = LlavaPlanner
