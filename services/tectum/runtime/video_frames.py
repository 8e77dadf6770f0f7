"""A decoded video frame as a player shows it: sRGB, square pixels, upright, on white."""

from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
from av.sidedata.sidedata import Type
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from PIL import Image

from tectum.runtime.colour import BT2020, HLG, PQ, UNSPECIFIED, ColourConverter, ColourSpace
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.icc_profiles import ProfileConverter, read_profile
from tectum.runtime.images import check_pixels, on_white
from tectum.runtime.side_data import read_side_data

_MAX_SD_HEIGHT = 576
# These are code points of ITU-T H.273.
_RESERVED_MATRIX, _BT2020_CONSTANT_LUMINANCE = 3, 10
_UNREAD_MATRICES = {
    8: "YCgCo",
    11: "YDzDx",
    12: "chroma-derived YCbCr",
    13: "chroma-derived YCbCr",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-R",
    17: "YCgCo-R",
}
# Encoders put the tags of analogue television on ordinary video, and it is meant for sRGB screens.
_TELEVISION_PRIMARIES = (4, 5, 6, 7, 22)
_TELEVISION_TRANSFER = 5
# swscale's quicker way is up to two levels too dark, which an HDR curve makes into five.
_EXACT_LEVELS = Interpolation.BILINEAR | Interpolation.FULL_CHR_H_INT


@dataclass(frozen=True)
class _ColourTags:
    primaries: int
    transfer: int
    icc_profile: bytes | None


class FrameConverter:
    def __init__(self, pixel_aspect: Fraction | None, max_pixels: int) -> None:
        self._pixel_aspect = pixel_aspect or Fraction(1)
        self._max_pixels = max_pixels
        # One serves all frames, because it keeps conversion tables that are slow to build.
        self._reformatter = VideoReformatter()
        self._tags: _ColourTags | None = None
        self._colours: ColourConverter | ProfileConverter | None = None

    def to_image(self, frame: av.VideoFrame) -> Image.Image:
        width = max(1, round(frame.width * self._pixel_aspect))
        check_pixels(width, frame.height, self._max_pixels)
        image = self._to_srgb(frame).resize((width, frame.height), Image.Resampling.BICUBIC)
        return _upright(image, frame)

    def _to_srgb(self, frame: av.VideoFrame) -> Image.Image:
        format = frame.format
        transparent = format.has_palette or any(part.is_alpha for part in format.components)
        colours = self._colours_of(frame)
        by_table = isinstance(colours, ColourConverter)
        # swscale could convert the colours too, but takes ten seconds to build its table.
        converted = self._reformatter.reformat(
            frame,
            format="rgba" if transparent or by_table else "rgb24",
            src_colorspace=_matrix_in_place_of_tag(frame),
            interpolation=_EXACT_LEVELS if by_table else None,
            threads=1,
        )
        pixels = np.asarray(converted.to_ndarray(), np.uint8)
        if isinstance(colours, ColourConverter):
            image = colours.convert_pixels(pixels, (frame.width, frame.height))
        else:
            image = Image.fromarray(pixels)
            if colours:
                image = colours.convert(image)
        if transparent:
            return on_white(image.convert("RGB"), Image.fromarray(pixels[..., 3]))
        return image

    def _colours_of(self, frame: av.VideoFrame) -> ColourConverter | ProfileConverter | None:
        """The tags can change from one frame to the next, as where two recordings are joined."""
        profile = read_side_data(frame, Type.ICC_PROFILE)
        tags = _ColourTags(frame.color_primaries, frame.color_trc, profile)
        if tags != self._tags:
            self._tags, self._colours = tags, _converter(tags)
        return self._colours


def _converter(tags: _ColourTags) -> ColourConverter | ProfileConverter | None:
    stated = None
    if tags.icc_profile and tags.transfer not in (PQ, HLG):
        stated = read_profile(tags.icc_profile, "RGB")
    stated = stated or ColourSpace.from_cicp(
        UNSPECIFIED if tags.primaries in _TELEVISION_PRIMARIES else tags.primaries,
        UNSPECIFIED if tags.transfer == _TELEVISION_TRANSFER else tags.transfer,
    )
    if isinstance(stated, ProfileConverter):
        return stated
    return None if stated.is_srgb() else ColourConverter(stated)


def _matrix_in_place_of_tag(frame: av.VideoFrame) -> Colorspace | None:
    """The matrix from YCbCr to RGB, where the frame's own tag will not do."""
    if frame.format.is_rgb:
        return None
    if name := _UNREAD_MATRICES.get(frame.colorspace):
        raise InvalidRequest(f"the video's colours are coded as {name}, which is not read")
    if frame.colorspace == _BT2020_CONSTANT_LUMINANCE:  # swscale has only its close relative.
        return Colorspace.BT2020
    if frame.colorspace not in (UNSPECIFIED, _RESERVED_MATRIX):
        return None
    if frame.color_primaries == BT2020:
        return Colorspace.BT2020
    # Players take untagged HD video for BT.709, where FFmpeg would take it for BT.601.
    if frame.height > _MAX_SD_HEIGHT:
        return Colorspace.ITU709
    return Colorspace.ITU601 if frame.colorspace == _RESERVED_MATRIX else None


def _upright(image: Image.Image, frame: av.VideoFrame) -> Image.Image:
    """The display matrix takes (x, y) to (a x + c y, b x + d y). It can mirror as well as turn."""
    matrix = read_side_data(frame, Type.DISPLAYMATRIX)
    if matrix is None:
        return image
    a, b, _, c, d, *_ = np.frombuffer(matrix, dtype=np.int32).tolist()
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
