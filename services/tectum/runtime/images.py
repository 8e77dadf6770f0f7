"""Image files to upright sRGB, as a viewer shows them. The format is told from the bytes."""

import hashlib
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tectum.runtime.arithmetic import ceil_div
from tectum.runtime.colour import TABLE_BYTES, ColourConverter, ColourSpace
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.icc_profiles import ProfileConverter
from tectum.runtime.image_colour import note_colour, note_colour_of_open_file, stated_colour
from tectum.runtime.image_formats import load_pixels, open_image, why_unreadable
from tectum.runtime.image_repair import ImageFileData, may_be_cut_short, repair
from tectum.runtime.jpeg_segments import PROGRESSIVE_FRAMES, START_OF_IMAGE, frame_header
from tectum.runtime.tiff_pages import image_pages as image_pages

# JPEG's own limit. Resizing takes memory in proportion to a side, so a one-pixel strip could
# exhaust it while staying under the limit on pixels.
_MAX_SIDE = 65535
_UPRIGHT_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# The bytes that decoding takes for each pixel. The other formats' libraries hold several copies.
_DECODING_BYTES = {"JPEG": 4, "MPO": 4, "PNG": 4, "GIF": 4, "BMP": 4, "TIFF": 12, "JPEG2000": 28}
_OTHER_DECODING_BYTES = 16
_CONVERTING_BYTES = 12  # For each pixel that is kept: its colours, its turn and its resizing.
# A larger image is converted in strips, so that only its decoded form is ever held whole.
_MAX_WHOLE_PIXELS = 2**24
_STRIP_PIXELS = 2**21
_JPEG_FRAME = struct.Struct(">BHHB")  # Bits, height, width and components.


def check_pixels(width: int, height: int, max_pixels: int) -> None:
    if max(width, height) > _MAX_SIDE:
        raise InvalidRequest(f"{width}x{height} is over the limit of {_MAX_SIDE} pixels a side")
    if width * height > max_pixels:
        raise InvalidRequest(
            f"{width}x{height} is {width * height} pixels, over the limit of {max_pixels} "
            "(--max-media-pixels)"
        )


def decode_image(
    data: bytes,
    max_pixels: int,
    *,
    page: int = 0,
    pixels_needed: int | None = None,
    require_memory: Callable[[int], None] = lambda _: None,
) -> Image.Image:
    """With `pixels_needed`, it is shrunk by the largest whole factor that leaves so many.

    `page` is one of `image_pages`. `require_memory` is told what decoding will take, before it
    begins.
    """

    def decode(file: ImageFileData, held_bytes: int) -> Image.Image:
        image = open_image(file.data, page)
        check_pixels(*image.size, max_pixels)
        image.info.update(file.info)
        note_colour(image, file.data)
        coded_pixels = image.width * image.height
        if image.format in ("JPEG", "MPO"):  # It can be decoded at a half, a quarter or an eighth.
            factor = _shrink_factor(image, pixels_needed or max_pixels)
            image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
        factor = _shrink_factor(image, pixels_needed or max_pixels)
        colour = stated_colour(image)
        table_bytes = TABLE_BYTES if isinstance(colour, ColourSpace) else 0
        require_memory(held_bytes + table_bytes + _memory_to_decode(image, coded_pixels, factor))
        loaded = load_pixels(image, file.data)
        # Turning makes a new image, so the overwritten one and its metadata are never seen.
        if isinstance(colour, ProfileConverter) and _upright_turn(loaded) is not None:
            colour = replace(colour, may_overwrite=True)
        return _display(loaded, colour, factor)

    try:
        return _decode_or_repair(data, decode)
    except (InvalidRequest, MemoryError):
        raise
    except UnidentifiedImageError:
        raise InvalidRequest(why_unreadable(data, page)) from None
    except Exception as error:  # Decoders raise many kinds of error for a damaged file.
        raise InvalidRequest(f"the image is damaged: {str(error).strip()}") from None


def memory_for_jpeg(start: bytes, pixels_needed: int) -> int:
    """What `decode_image` will usually require beside the file, told from the file's start.

    It is 0 for any other format, and for a JPEG so large that it is shrunk as it is decoded.
    No native code reads the bytes, so this is safe outside a worker.
    """
    frame = frame_header(start) if start.startswith(START_OF_IMAGE) else None
    if frame is None or len(frame.body) < _JPEG_FRAME.size:
        return 0
    _, height, width, bands = _JPEG_FRAME.unpack_from(frame.body)
    pixels = width * height
    if pixels >= 4 * pixels_needed:
        return 0
    held_bands = min(bands, 4) if frame.marker in PROGRESSIVE_FRAMES else 0
    return _memory_for("JPEG", pixels, pixels * held_bands, 1)


def as_displayed(image: Image.Image) -> Image.Image:
    """For an image that was opened elsewhere."""
    note_colour_of_open_file(image)
    colour = stated_colour(image)
    image.load()  # Some formats turn themselves upright as they load.
    return _display(image, colour, 1)


def _display(
    image: Image.Image, colour: ColourSpace | ProfileConverter | None, shrink_factor: int
) -> Image.Image:
    converter = ColourConverter(colour) if isinstance(colour, ColourSpace) else colour
    turn = _upright_turn(image)
    white = _white_of(image)
    if shrink_factor > 1 or image.width * image.height > _MAX_WHOLE_PIXELS:
        shown = Image.new("RGB", [ceil_div(edge, shrink_factor) for edge in image.size])
        for top, strip in _strips(image, shrink_factor):
            reduced = _to_srgb(strip, white, converter).reduce(shrink_factor)
            shown.paste(reduced, (0, top // shrink_factor))
    else:
        shown = _to_srgb(image, white, converter)
    if turn is not None:
        shown = shown.transpose(turn)
    if shown is not image:
        shown.info = {}  # The old metadata would have it turned and converted a second time.
    return shown


def on_white(image: Image.Image, alpha: Image.Image) -> Image.Image:
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def _decode_or_repair(
    data: bytes, decode: Callable[[ImageFileData, int], Image.Image]
) -> Image.Image:
    """`decode` is given a file, and the bytes that are held beside it."""
    try:
        shown = decode(ImageFileData(data), len(data))
        if not (may_be_cut_short(data, shown) and (repaired := repair(data))):
            return shown
        del shown
    except (InvalidRequest, MemoryError):
        raise
    except Exception:
        if (repaired := repair(data)) is None:
            raise
    held_bytes = 3 * len(data)
    if repaired.with_filler is None:
        return decode(repaired, held_bytes)
    with_filler = _digest(decode(ImageFileData(repaired.with_filler, repaired.info), held_bytes))
    shown = decode(repaired, held_bytes)
    if _digest(shown) != with_filler:
        raise InvalidRequest("the image is damaged: it ends before its last pixel")
    return shown


def _digest(image: Image.Image) -> list[bytes]:
    return [hashlib.sha256(strip.tobytes()).digest() for _, strip in _strips(image)]


def _shrink_factor(image: Image.Image, pixels_needed: int) -> int:
    return max(1, math.isqrt(image.width * image.height // pixels_needed))


def _memory_to_decode(image: Image.Image, coded_pixels: int, shrink_factor: int) -> int:
    # All the coefficients of a progressive JPEG are held, at its full size.
    coefficients = coded_pixels * len(image.getbands()) if image.info.get("progressive") else 0
    return _memory_for(image.format or "", image.width * image.height, coefficients, shrink_factor)


def _memory_for(format_name: str, pixels: int, coefficients: int, shrink_factor: int) -> int:
    decoding = pixels * _DECODING_BYTES.get(format_name, _OTHER_DECODING_BYTES) + 2 * coefficients
    return decoding + _CONVERTING_BYTES * pixels // shrink_factor**2 + 32 * _STRIP_PIXELS


def _strips(image: Image.Image, multiple: int = 1) -> Iterator[tuple[int, Image.Image]]:
    """Each strip, after the number of its first line. That is a multiple of `multiple`."""
    lines = multiple * ceil_div(_STRIP_PIXELS, multiple * image.width)
    for top in range(0, image.height, lines):
        yield top, image.crop((0, top, image.width, min(image.height, top + lines)))


def _white_of(image: Image.Image) -> float:
    """The value of white in deep grey. The 32-bit modes have no fixed one, so it is guessed."""
    if image.mode not in ("I", "F"):
        return 65535.0
    brightest = max(float(np.nan_to_num(np.asarray(strip)).max()) for _, strip in _strips(image))
    return next((white for white in (1.0, 255.0, 65535.0) if brightest <= white), brightest)


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except MemoryError:
        raise
    except Exception:  # A viewer shows the picture however broken its metadata is.
        return None


def _to_srgb(
    image: Image.Image, white: float, converter: ColourConverter | ProfileConverter | None
) -> Image.Image:
    alpha = None
    if image.mode.startswith(("I", "F")):
        image, alpha = _from_deep_grey(image, white)
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if converter:
        image = converter.convert(image)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return on_white(image, alpha) if alpha else image


def _from_deep_grey(image: Image.Image, white: float) -> tuple[Image.Image, Image.Image | None]:
    """Eight-bit grey and its alpha. Pillow's own conversion would clip it to white."""
    values = np.nan_to_num(np.asarray(image))
    grey = np.rint(np.clip(values * np.float32(255 / white), 0, 255)).astype(np.uint8)
    transparent = image.info.get("transparency")
    alpha = None if transparent is None else Image.fromarray(values != transparent)
    return Image.fromarray(grey), alpha
