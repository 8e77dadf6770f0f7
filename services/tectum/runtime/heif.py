"""Lets Pillow open HEIF files, and imports libheif only when it meets one."""

import io
from typing import IO, Any

from PIL import Image, ImageFile

from tectum.runtime.media_libraries import importing

# The brands of ISO 23008-12 for pictures and sequences in HEVC, and for those in any codec.
_BRANDS = b"heic heix heim heis hevc hevx hevm hevs mif1 msf1".split()


def register_heif() -> None:
    Image.register_open("HEIF", _open, _has_signature)


def nclx_profile(data: bytes) -> dict[str, Any] | None:
    """An AVIF's colour. libheif reads its header, though it has no decoder for the picture."""
    with importing("pillow-heif", "an AVIF image"):
        from pillow_heif import open_heif
    profile: dict[str, Any] | None = open_heif(io.BytesIO(data)).info.get("nclx_profile")
    return profile


def _has_signature(start: bytes) -> bool:
    return start[4:8] == b"ftyp" and start[8:12] in _BRANDS


def _open(file: IO[bytes], name: str | bytes) -> ImageFile.ImageFile:
    with importing("pillow-heif", "a HEIC image"):
        from pillow_heif import HeifImageFile, options
    options.THUMBNAILS = options.DEPTH_IMAGES = options.AUX_IMAGES = False
    return HeifImageFile(file, name)  # type: ignore[no-untyped-call]
