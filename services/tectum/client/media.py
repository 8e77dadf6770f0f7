"""Paths, URLs, bytes, PIL images and arrays as the API's media."""

import os
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import httpx

from tectum.protocol.page_ranges import PageRanges
from tectum.runtime.installation import needs_extra
from tectum.v1 import inference_pb2 as api

if TYPE_CHECKING:
    import PIL.Image
    from numpy.typing import NDArray

File = str | os.PathLike[str] | bytes
ImageSource: TypeAlias = "File | PIL.Image.Image | NDArray[Any]"
VideoSource: TypeAlias = "File | NDArray[Any] | Sequence[ImageSource]"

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
    """A file, which is sampled at `fps`; or frames, which were. By default it is the model's rate.

    `start` and `end` choose a part of it, in seconds from its beginning.
    """

    source: VideoSource
    fps: float | None = None
    start: float | None = None
    end: float | None = None

    def part(self) -> api.Part:
        if isinstance(self.source, str | os.PathLike | bytes):
            media = _media(self.source)
            media.MergeFrom(api.Media(fps=self.fps))
        else:
            frames = api.Frames(images=[_media(frame) for frame in self.source], fps=self.fps)
            media = api.Media(frames=frames)
        media.MergeFrom(api.Media(start=self.start, end=self.end))
        return api.Part(video=media)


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


def fetch_image(url: str, *, page: int | None = None) -> "PIL.Image.Image":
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
    with needs_extra("images", "fetch_image"):
        from tectum.client.pixels import decode_page
    return decode_page(data, page)


def has_pixels(given: object) -> bool:
    """Whether it is a PIL image or a numpy array. Telling needs neither library."""
    return hasattr(type(given), "__array_interface__")


def _media(source: ImageSource) -> api.Media:
    if isinstance(source, str) and source[:8].lower().startswith(_URL_SCHEMES):
        return api.Media(url=source)
    if isinstance(source, str | os.PathLike):
        return api.Media(data=Path(source).expanduser().read_bytes())
    if isinstance(source, bytes):
        return api.Media(data=source)
    with needs_extra("images", "a PIL image or an array"):
        from tectum.client.pixels import as_media
    return as_media(source)
