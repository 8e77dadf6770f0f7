"""Takes colours that are stated by an ICC profile to sRGB."""

import io
import itertools
import struct
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageCms

from tectum.runtime.colour import HLG, PQ, ColourSpace
from tectum.runtime.pillow_memory import sparing_kept_image

MAX_PROFILE_BYTES = 2**24

_MODE_OF_COLOUR_SPACE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_TAG_TABLE_AT = 132
_TAG = struct.Struct(">4sII")
_MAX_TAGS = 100  # LittleCMS's own limit.
_SAMPLE_COLOURS = np.array([list(itertools.product((16, 64, 128, 224), repeat=3))], np.uint8)
# The mean change in 8-bit levels. A gamma of 2.2 in place of sRGB's curve stays below it.
_SRGB_TOLERANCE = 4


@dataclass(frozen=True)
class ProfileConverter:
    transform: ImageCms.ImageCmsTransform
    mode: str
    may_overwrite: bool = False  # The image that it is given, which saves the memory for a second.

    def convert(self, image: Image.Image) -> Image.Image:
        if self.may_overwrite and image.mode == self.mode == "RGB":
            return self.transform.apply_in_place(image)
        return self.transform.apply(image if image.mode == self.mode else image.convert(self.mode))


def read_profile(data: bytes, mode: str) -> ProfileConverter | ColourSpace | None:
    """For an image of the mode RGB, L or CMYK. None if it is broken or for another mode."""
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(data))
        if mode != _MODE_OF_COLOUR_SPACE.get(profile.profile.xcolor_space):
            return None
        if hdr := _hdr_space(data):
            return hdr
        if _is_srgb(profile, mode):  # Converting sRGB to itself would only add rounding.
            return ColourSpace.from_cicp(1, 13)
        srgb = ImageCms.createProfile("sRGB")
        return ProfileConverter(ImageCms.buildTransform(profile, srgb, mode, "RGB"), mode)
    except (ImageCms.PyCMSError, OSError, ValueError, struct.error):
        return None


def _hdr_space(data: bytes) -> ColourSpace | None:
    """An HDR profile names its code points in a tag, which LittleCMS does not use."""
    (count,) = struct.unpack_from(">I", data, _TAG_TABLE_AT - 4)
    for number in range(min(count, _MAX_TAGS)):
        name, offset, _ = _TAG.unpack_from(data, _TAG_TABLE_AT + number * _TAG.size)
        if name == b"cicp":
            primaries, transfer, _, full_range = struct.unpack_from("4B", data, offset + 8)
            if transfer in (PQ, HLG):
                return ColourSpace.from_cicp(primaries, transfer, full_range=bool(full_range))
    return None


@sparing_kept_image()
def _is_srgb(profile: ImageCms.ImageCmsProfile, mode: str) -> bool:
    """The name does not settle it: linear profiles have names such as "sRGB-elle-V4-g10"."""
    if not (profile.profile.profile_description or "").startswith("sRGB"):
        return False
    transform = ImageCms.buildTransform(
        profile,
        ImageCms.createProfile("sRGB"),
        mode,
        "RGB",
        ImageCms.Intent.RELATIVE_COLORIMETRIC,
        ImageCms.Flags.BLACKPOINTCOMPENSATION | ImageCms.Flags.NOOPTIMIZE,
    )
    sample = Image.fromarray(_SAMPLE_COLOURS).convert(mode)
    change = np.asarray(transform.apply(sample), np.int16) - np.asarray(sample.convert("RGB"))
    return bool(np.abs(change).mean() < _SRGB_TOLERANCE)
