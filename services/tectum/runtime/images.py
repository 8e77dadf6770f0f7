"""Image files to upright sRGB, as a viewer shows them. The format is told from the bytes."""

import contextlib
import io

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from pillow_heif import register_heif_opener

from tectum.runtime.errors import InvalidRequest

# Only these are allowed, because Pillow hands some of its other formats to external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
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
_MODE_OF_COLOUR_SPACE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}

Image.MAX_IMAGE_PIXELS = None  # --max-media-pixels takes the place of Pillow's own limit.
register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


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
        return as_displayed(image)
    except InvalidRequest:
        raise
    except UnidentifiedImageError:
        formats = ", ".join(_FORMATS).replace("HEIF", "HEIC")
        raise InvalidRequest(f"the file is not an image in a known format ({formats})") from None
    except Exception as error:  # Decoders raise many kinds of error for a damaged file.
        raise InvalidRequest(f"the image is damaged: {error}") from None


def as_displayed(image: Image.Image) -> Image.Image:
    image.load()  # Some formats turn themselves upright as they load.
    turn = _upright_turn(image)
    shown = _to_srgb(image)
    if turn is not None:
        shown = shown.transpose(turn)
    if shown is not image:
        shown.info = {}  # The old metadata would have it turned and converted a second time.
    return shown


def on_white(image: Image.Image, alpha: Image.Image) -> Image.Image:
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def _upright_turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # A viewer shows the picture however broken its metadata is.
        return None


def _to_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    alpha = None
    space = "CMYK" if image.mode == "CMYK" else Image.getmodebase(image.mode).replace("P", "RGB")
    if image.mode.startswith(("I", "F")):
        image, alpha = _from_deep_grey(image)
    elif image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if profile:
        # A viewer also ignores a profile that is broken.
        with contextlib.suppress(ImageCms.PyCMSError, OSError, ValueError):
            image = _apply_profile(image, space, profile)
    if image.mode != "RGB":
        image = image.convert("RGB")
    return on_white(image, alpha) if alpha else image


def _from_deep_grey(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """Eight-bit grey and its alpha. Pillow's own conversion would clip it to white."""
    values = np.nan_to_num(np.asarray(image))
    white = 65535.0
    if not image.mode.startswith("I;16"):  # 32-bit modes have no fixed white, so guess it.
        brightest = float(values.max())
        white = next((w for w in (1.0, 255.0, white) if brightest <= w), brightest)
    grey = np.rint(np.clip(values * np.float32(255 / white), 0, 255)).astype(np.uint8)
    transparent = image.info.get("transparency")
    alpha = None if transparent is None else Image.fromarray(values != transparent)
    return Image.fromarray(grey), alpha


def _apply_profile(image: Image.Image, mode: str, data: bytes) -> Image.Image:
    profile = ImageCms.ImageCmsProfile(io.BytesIO(data))
    # Converting sRGB to itself would only add rounding.
    is_srgb = (profile.profile.profile_description or "").startswith("sRGB")
    if is_srgb or mode != _MODE_OF_COLOUR_SPACE.get(profile.profile.xcolor_space):
        return image
    srgb = ImageCms.createProfile("sRGB")
    return ImageCms.profileToProfile(image.convert(mode), profile, srgb, outputMode="RGB") or image
