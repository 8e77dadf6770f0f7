"""Opens a file in one of the image formats that are read, or says why it cannot."""

import numpy as np
from PIL import AvifImagePlugin, GifImagePlugin, Image, ImageFile, PngImagePlugin, WebPImagePlugin

from tectum.runtime.errors import InvalidRequest
from tectum.runtime.file_formats import format_name
from tectum.runtime.heif import register_heif
from tectum.runtime.tiff_pages import open_page

# By Pillow's names. Only these are allowed, because it hands some others to external programs.
_NAME_OF_FORMAT = {
    "JPEG": "JPEG",
    "PNG": "PNG",
    "WEBP": "WebP",
    "GIF": "GIF",
    "BMP": "BMP",
    "TIFF": "TIFF",
    "AVIF": "AVIF",
    "HEIF": "HEIC",
    "JPEG2000": "JPEG 2000",
    "PPM": "PPM",
}
_MAY_BE_ANIMATED = (
    AvifImagePlugin.AvifImageFile,
    GifImagePlugin.GifImageFile,
    PngImagePlugin.PngImageFile,
    WebPImagePlugin.WebPImageFile,
)

Image.MAX_IMAGE_PIXELS = None  # --max-media-pixels takes the place of Pillow's own limit.
AvifImagePlugin.DEFAULT_MAX_THREADS = 2  # The default, one for each core, ignores a cgroup.
register_heif()


def open_image(data: bytes, page: int) -> ImageFile.ImageFile:
    """Reads the header alone. Raises `UnidentifiedImageError` if that cannot be understood."""
    image = Image.open(open_page(data, page), formats=tuple(_NAME_OF_FORMAT))
    if image.format == "PPM" and image.tile[0].codec_name == "ppm_plain":
        raise InvalidRequest("the file is a PPM in plain text, and only the binary kind is read")
    return image


def is_animation(data: bytes) -> bool:
    try:
        image = open_image(data, 0)
        return isinstance(image, _MAY_BE_ANIMATED) and bool(image.is_animated)
    except MemoryError:
        raise
    except Exception:  # If a file with a broken header is shown at all, it is as a still.
        return False


def load_pixels(image: ImageFile.ImageFile, data: bytes) -> Image.Image:
    if image.format == "PPM" and image.mode in ("L", "I", "RGB"):
        return _load_ppm(image, data)
    image.load()
    return image


def why_unreadable(data: bytes, page: int) -> str:
    """For a file that `open_image` could not identify. Pillow keeps the reason to itself."""
    for pillow_name, name in _NAME_OF_FORMAT.items():
        opener, has_signature = Image.OPEN[pillow_name]
        if has_signature is None or has_signature(data[:16]) is not True:
            continue
        try:
            opener(open_page(data, page), "")
        except Exception as error:
            return f"the {name} image is damaged, or of a kind that is not read: {error}"
    found, names = format_name(data), ", ".join(_NAME_OF_FORMAT.values())
    if found is None:
        return f"the file is not an image in a known format ({names})"
    if found in _NAME_OF_FORMAT.values():
        return f"the {found} image is damaged, or of a kind that is not read"
    return f"the file's format is {found}, which is not read as an image (those read: {names})"


def _load_ppm(image: ImageFile.ImageFile, data: bytes) -> Image.Image:
    """Pillow scales all but 8-bit samples one by one in Python, which takes minutes for a photo."""
    (tile,) = image.tile
    if isinstance(tile.args, tuple):
        white = int(tile.args[-1])
    else:
        white = 65535 if image.mode == "I" else 255
    shape = (image.height, image.width, 3) if image.mode == "RGB" else (image.height, image.width)
    stored = np.dtype(">u2" if white > 255 else "u1")
    if len(data) - tile.offset < stored.itemsize * np.prod(shape):
        raise OSError("image file is truncated")
    levels = np.rint(np.minimum(np.arange(2**16) * 255 / white, 255)).astype(np.uint8)
    return Image.fromarray(levels[np.ndarray(shape, stored, data, tile.offset)])
