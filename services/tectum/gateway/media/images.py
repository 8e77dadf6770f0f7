"""Image files to upright RGB. The format is told from the bytes, whatever the URL declares."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tectum.runtime.errors import InvalidRequest

# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# JPEG's own limit. Resizing takes memory in proportion to a side, so a one-pixel strip could
# exhaust it while staying under the limit on pixels.
_MAX_SIDE = 65535

Image.MAX_IMAGE_PIXELS = None  # --max-media-pixels takes the place of Pillow's own limit.


def check_pixels(width: int, height: int, max_pixels: int) -> None:
    if max(width, height) > _MAX_SIDE:
        raise InvalidRequest(f"{width}x{height} is over the limit of {_MAX_SIDE} pixels a side")
    if width * height > max_pixels:
        raise InvalidRequest(
            f"{width}x{height} is {width * height} pixels, over the limit of {max_pixels} "
            "(--max-media-pixels)"
        )


def decode_image(data: bytes, max_pixels: int) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        check_pixels(*image.size, max_pixels)
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)
    except InvalidRequest:
        raise
    except UnidentifiedImageError:
        formats = ", ".join(_FORMATS)
        raise InvalidRequest(f"the file is not an image in a known format ({formats})") from None
    except Exception as error:  # Decoders raise many kinds of error for a damaged file.
        raise InvalidRequest(f"the image is damaged: {error}") from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clip it to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
