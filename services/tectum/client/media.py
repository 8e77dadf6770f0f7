"""Paths, URLs, bytes, PIL images and arrays as the API's media."""

import os
import urllib.request
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.TiffImagePlugin import TiffImageFile

from tectum.protocol.page_ranges import PageRanges
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.images import as_displayed, decode_image, image_pages
from tectum.runtime.settings import Settings
from tectum.v1 import inference_pb2 as api

File = str | os.PathLike[str] | bytes
ImageSource = File | PIL.Image.Image | NDArray[Any]
VideoSource = File | NDArray[Any] | Sequence[ImageSource]

_URL_SCHEMES = ("data:", "file:", "http:", "https:", "upload:")
_FETCH_SECONDS = 30


@dataclass(frozen=True)
class Image:
    """A path is read here. A URL is read by the server. An array is uint8 [height, width, RGB]."""

    source: ImageSource
    low_detail: bool = False

    def part(self) -> api.Part:
        media = _media(self.source)
        media.low_detail = self.low_detail
        return api.Part(image=media)


@dataclass(frozen=True)
class Video:
    """A file, or its frames. Frames with no `fps` are taken to be at the model's own rate."""

    source: VideoSource
    fps: float | None = None

    def part(self) -> api.Part:
        if isinstance(self.source, str | os.PathLike | bytes):
            return api.Part(video=_media(self.source))
        frames = api.Frames(images=[_media(frame) for frame in self.source], fps=self.fps)
        return api.Part(video=api.Media(frames=frames))


@dataclass(frozen=True)
class Document:
    """A PDF or a TIFF, each page of which is an image. `pages` is such as "1-3,7", or [1, 2]."""

    source: File
    pages: str | int | Sequence[int] | None = None

    def part(self) -> api.Part:
        media = _media(self.source)
        if self.pages is not None:
            media.pages = str(PageRanges.parse(self.pages))
        return api.Part(document=media)


def fetch_image(url: str, *, page: int | None = None) -> PIL.Image.Image:
    """Read an image on this machine, from a URL or a path, upright and in RGB.

    A TIFF of several pages needs `page`, which counts from 0.
    """
    if url.lower().startswith(("http:", "https:")):
        response = httpx.get(url, follow_redirects=True, timeout=_FETCH_SECONDS)
        data = response.raise_for_status().content
    elif url.lower().startswith(("data:", "file:")):
        with urllib.request.urlopen(url) as file:
            data = file.read()
    else:
        data = Path(url).expanduser().read_bytes()
    pages = image_pages(data)
    if page is None and len(pages) > 1:
        raise InvalidRequest(
            f"the TIFF has {len(pages)} pages: choose one with page=, or send the file itself "
            "to use them all"
        )
    if page is not None and not 0 <= page < len(pages):
        raise InvalidRequest(f"page is {page}, and must be from 0 to {len(pages) - 1}")
    return decode_image(data, Settings.max_media_pixels, page=pages[page or 0])


def _media(source: ImageSource) -> api.Media:
    if isinstance(source, str) and source[:8].lower().startswith(_URL_SCHEMES):
        return api.Media(url=source)
    if isinstance(source, str | os.PathLike):
        return api.Media(data=Path(source).expanduser().read_bytes())
    if isinstance(source, bytes):
        return api.Media(data=source)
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
