"""PIL images and arrays. Their libraries are large, so `tectum-client` has them as an extra."""

import warnings
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.TiffImagePlugin import TiffImageFile

from tectum.runtime.errors import InvalidRequest
from tectum.runtime.images import as_displayed, decode_image, image_pages
from tectum.runtime.settings import Settings
from tectum.v1 import inference_pb2 as api


def decode_page(data: bytes, page: int | None) -> PIL.Image.Image:
    pages = image_pages(data)
    if page is None and len(pages) > 1:
        raise InvalidRequest(
            f"the TIFF has {len(pages)} pages: choose one with page=, or send the file itself "
            "to use them all"
        )
    if page is not None and not 0 <= page < len(pages):
        raise InvalidRequest(f"page is {page}, and must be from 0 to {len(pages) - 1}")
    return decode_image(data, Settings.max_media_pixels, page=pages[page or 0])


def as_media(source: PIL.Image.Image | NDArray[Any]) -> api.Media:
    image = source if isinstance(source, PIL.Image.Image) else _from_array(np.asarray(source))
    # A caller who steps through the pages begins at the first as well, so this is no error.
    if isinstance(image, TiffImageFile) and image.is_animated and image.tell() == 0:
        warnings.warn(
            "only the current page of a PIL image is sent; pass the TIFF's path or bytes to send "
            "every page",
            stacklevel=2,
        )
    image = as_displayed(image)
    return api.Media(
        pixels=api.RgbImage(width=image.width, height=image.height, rgb=image.tobytes())
    )


def _from_array(array: NDArray[Any]) -> PIL.Image.Image:
    if array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4):
        array = np.moveaxis(array, 0, 2)  # torch puts the channels first.
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype != np.uint8 or not (array.ndim == 2 or array.shape[2:] in ((3,), (4,))):
        raise InvalidRequest(
            f"an image must be uint8 [height, width, 3], not {array.dtype} {list(array.shape)}"
        )
    return PIL.Image.fromarray(array)
