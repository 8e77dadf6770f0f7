"""Finds the colour space that an image file states, in whichever way its format has for it."""

import contextlib
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from tectum.runtime.colour import D65, SRGB_PRIMARIES, ColourSpace
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.heif import nclx_profile
from tectum.runtime.icc_profiles import MAX_PROFILE_BYTES, ProfileConverter, read_profile
from tectum.runtime.png_chunks import png_chunks

# Keys in an image's `info`, for a colour space that outranks an ICC profile and one that yields.
_BEFORE_PROFILE, _AFTER_PROFILE = "tectum.colour_space", "tectum.fallback_colour_space"

_ADOBE_RGB = ColourSpace.from_gamma((*D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06), 563 / 256)
_EXIF_UNCALIBRATED = 0xFFFF
_BMP_HEADER_AT, _BMP_V4_BYTES, _BMP_V5_BYTES = 14, 108, 124
_JP2_HEADER_BYTES = 4096  # The colour box comes after a few small ones.


def note_colour(image: Image.Image, data: bytes) -> None:
    """Adds to `image.info` what its file says of colour and Pillow does not pass on."""
    with _ignoring_broken_metadata():
        match image.format:
            case "PNG":
                image.info.update(_png_cicp(data))
            case "AVIF" if nclx := nclx_profile(data):
                image.info[_AFTER_PROFILE] = _from_nclx(nclx)
            case "BMP":
                image.info.update(_bmp_colour(data))
            case "JPEG2000":
                image.info.update(_jp2_profile(data))


def note_colour_of_open_file(image: Image.Image) -> None:
    """Pillow lets go of the file when it loads the pixels, and then only `info` is left."""
    is_noted = image.format in ("PNG", "AVIF", "BMP", "JPEG2000")
    if is_noted and isinstance(image, ImageFile.ImageFile) and image.tile and image.fp:
        position = image.fp.tell()
        image.fp.seek(0)
        note_colour(image, image.fp.read())
        image.fp.seek(position)


def stated_colour(image: Image.Image) -> ColourSpace | ProfileConverter | None:
    """None if the image is sRGB already, or says nothing of its colour."""
    stated = None
    for read in (_from_cicp_chunk, _from_profile, _from_info, _from_tags):
        with _ignoring_broken_metadata():
            stated = stated or read(image)
    return None if isinstance(stated, ColourSpace) and stated.is_srgb() else stated


@contextlib.contextmanager
def _ignoring_broken_metadata() -> Iterator[None]:
    """A viewer shows the picture however broken its metadata is."""
    try:
        yield
    except (InvalidRequest, MemoryError):
        raise
    except Exception:
        return


def _from_cicp_chunk(image: Image.Image) -> ColourSpace | None:
    space = image.info.get(_BEFORE_PROFILE)
    return space if isinstance(space, ColourSpace) else None


def _from_profile(image: Image.Image) -> ColourSpace | ProfileConverter | None:
    profile = image.info.get("icc_profile")
    mode = "CMYK" if image.mode == "CMYK" else Image.getmodebase(image.mode).replace("P", "RGB")
    return read_profile(profile, mode) if profile else None


def _from_info(image: Image.Image) -> ColourSpace | None:
    info = image.info
    if isinstance(noted := info.get(_AFTER_PROFILE), ColourSpace):
        return noted
    if "nclx_profile" in info:
        return _from_nclx(info["nclx_profile"])
    # A PNG's text is in `info` too, under names of its own choice, so the types are checked.
    if isinstance(info.get("srgb"), int):
        return None
    gamma, primaries = info.get("gamma"), info.get("chromaticity")
    has_gamma = isinstance(gamma, float) and gamma > 0
    if not has_gamma and not isinstance(primaries, tuple):
        return None
    return ColourSpace.from_gamma(
        primaries if isinstance(primaries, tuple) else SRGB_PRIMARIES,
        1 / info["gamma"] if has_gamma else None,
    )


def _from_nclx(nclx: dict[str, Any]) -> ColourSpace:
    """The decoder has already seen to its matrix and its range."""
    return ColourSpace.from_cicp(nclx["color_primaries"], nclx["transfer_characteristics"])


def _from_tags(image: Image.Image) -> ColourSpace | None:
    if image.format not in ("JPEG", "MPO", "TIFF") or image.mode in ("CMYK", "LAB"):
        return None
    tags = image.getexif()
    camera = tags.get_ifd(ExifTags.IFD.Exif)
    if camera.get(ExifTags.Base.ColorSpace) == _EXIF_UNCALIBRATED:
        # Cameras mark Adobe RGB so, by the DCF standard, and embed no profile.
        if ExifTags.IFD.Interop in camera and tags.get_ifd(ExifTags.IFD.Interop).get(1) == "R03":
            return _ADOBE_RGB
    elif image.format != "TIFF" or ExifTags.Base.ColorSpace in camera:
        return None
    white = tags.get(ExifTags.Base.WhitePoint, D65)
    colours = tags.get(ExifTags.Base.PrimaryChromaticities, SRGB_PRIMARIES[2:])
    primaries = tuple(float(value) for value in (*white, *colours))
    if len(primaries) != len(SRGB_PRIMARIES) or not np.isfinite(primaries).all():
        primaries = SRGB_PRIMARIES
    if curve := tags.get(ExifTags.Base.TransferFunction):
        # A table of 2^bits levels, or one for each channel. The first stands for all.
        table = np.array(curve[: len(curve) // 3] if len(curve) % 3 == 0 else curve) / 65535
        light = np.interp(np.linspace(0, 1, 256), np.linspace(0, 1, len(table)), table)
        if light[0] < light[-1]:
            return ColourSpace(primaries, tuple(light))
    gamma = float(camera.get(ExifTags.Base.Gamma, 0))
    return ColourSpace.from_gamma(primaries, gamma if gamma >= 1 else None)


def _png_cicp(data: bytes) -> dict[str, ColourSpace]:
    for chunk in png_chunks(data):
        if chunk.kind == b"IDAT":
            break
        if chunk.kind == b"cICP":
            primaries, transfer, _, full_range = chunk.body
            space = ColourSpace.from_cicp(primaries, transfer, full_range=bool(full_range))
            return {_BEFORE_PROFILE: space}
    return {}


def _bmp_colour(data: bytes) -> dict[str, ColourSpace | bytes]:
    (header_bytes,) = struct.unpack_from("<I", data, _BMP_HEADER_AT)
    if header_bytes < _BMP_V4_BYTES:
        return {}
    kind, *numbers = struct.unpack_from("<4s9i3I", data, _BMP_HEADER_AT + 56)
    if kind == b"DEBM" and header_bytes >= _BMP_V5_BYTES:  # An embedded profile.
        offset, size = struct.unpack_from("<II", data, _BMP_HEADER_AT + 112)
        start = _BMP_HEADER_AT + offset
        return {"icc_profile": data[start : start + min(size, MAX_PROFILE_BYTES)]}
    xyz = np.reshape(numbers[:9], (3, 3))
    if kind != bytes(4) or xyz.sum(axis=1).min() <= 0:  # Most programs leave these fields zero.
        return {}
    primaries = (*D65, *(xyz[:, :2] / xyz.sum(axis=1, keepdims=True)).ravel())
    gamma = numbers[10] / 2**16  # Green's stands for all three.
    return {_AFTER_PROFILE: ColourSpace.from_gamma(primaries, gamma if gamma >= 1 else None)}


def _jp2_profile(data: bytes) -> dict[str, bytes]:
    name_at = data.find(b"colr", 4, _JP2_HEADER_BYTES)
    if name_at < 0 or data[name_at + 4] not in (2, 3):  # The methods that embed a profile.
        return {}
    size = min(int.from_bytes(data[name_at - 4 : name_at]), MAX_PROFILE_BYTES)
    return {"icc_profile": data[name_at + 7 : name_at - 4 + size]}
