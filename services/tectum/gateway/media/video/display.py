"""A decoded video frame as a player shows it: sRGB, square pixels, upright, on white."""

from fractions import Fraction

import av
import numpy as np
from av.sidedata.sidedata import Type
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, VideoReformatter
from PIL import Image

from tectum.runtime.images import check_pixels, on_white

_COLORSPACE_UNSPECIFIED = 2
_MAX_SD_HEIGHT = 576


class FrameConverter:
    def __init__(self, pixel_aspect: Fraction | None, max_pixels: int) -> None:
        self._pixel_aspect = pixel_aspect or Fraction(1)
        self._max_pixels = max_pixels
        # One serves all frames, because it keeps conversion tables that are slow to build.
        self._reformatter = VideoReformatter()

    def to_image(self, frame: av.VideoFrame) -> Image.Image:
        width = max(1, round(frame.width * self._pixel_aspect))
        check_pixels(width, frame.height, self._max_pixels)
        image = self._to_srgb(frame).resize((width, frame.height), Image.Resampling.BICUBIC)
        return _upright(image, frame)

    def _to_srgb(self, frame: av.VideoFrame) -> Image.Image:
        format = frame.format
        transparent = format.has_palette or any(part.is_alpha for part in format.components)
        # Players take untagged HD video for BT.709, where FFmpeg would take it for BT.601.
        untagged_hd = frame.colorspace == _COLORSPACE_UNSPECIFIED and frame.height > _MAX_SD_HEIGHT
        hdr = frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
        converted = self._reformatter.reformat(
            frame,
            format="rgba" if transparent else "rgb24",
            src_colorspace=Colorspace.ITU709 if untagged_hd and not format.is_rgb else None,
            dst_color_trc=ColorTrc.BT709 if hdr else None,
            dst_color_primaries=ColorPrimaries.BT709 if hdr else None,
            threads=1,
        )
        image = Image.fromarray(converted.to_ndarray())
        return on_white(image.convert("RGB"), image.getchannel("A")) if transparent else image


def _upright(image: Image.Image, frame: av.VideoFrame) -> Image.Image:
    """The display matrix takes (x, y) to (a x + c y, b x + d y). It can mirror as well as turn."""
    matrix = frame.side_data.get(Type.DISPLAYMATRIX)
    if matrix is None:
        return image
    a, b, _, c, d, *_ = np.frombuffer(bytes(matrix), dtype=np.int32).tolist()
    if abs(b) > abs(a):
        image = image.transpose(Image.Transpose.TRANSPOSE)
        x_scale, y_scale = c, b
    else:
        x_scale, y_scale = a, d
    if x_scale < 0:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if y_scale < 0:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image
