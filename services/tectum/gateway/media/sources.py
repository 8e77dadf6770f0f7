"""Where an item comes from, and getting the bytes of its file."""

import asyncio
import base64
import binascii
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from urllib.parse import unquote

from blake3 import blake3
from PIL import Image

from tectum.gateway.media.local_files import read_file_url
from tectum.gateway.media.web import WebFetcher
from tectum.protocol.digest import digest
from tectum.runtime.errors import InvalidRequest, quoted
from tectum.runtime.images import check_pixels, decode_image
from tectum.runtime.settings import Settings

UPLOAD_SCHEME = "upload:"
# vLLM's spelling for decoded frames: JPEG files, separated by commas.
_FRAME_LIST = "data:video/jpeg;base64,"

CountBytes = Callable[[int], None]


@dataclass(frozen=True, slots=True)
class RawImage:
    width: int
    height: int
    rgb: bytes


# A string is a URL. Once fetched, it can only be a data: URL, which is kept as it came.
File = str | bytes | RawImage


@dataclass(frozen=True, slots=True)
class Frames:
    images: tuple[File, ...]
    fps: float | None = None


Source = File | Frames


class SourceFetcher:
    def __init__(
        self, settings: Settings, read_upload: Callable[[str, CountBytes], Awaitable[bytes]]
    ) -> None:
        self._local_root = settings.allowed_local_media_path
        self._web = WebFetcher(settings)
        self._read_upload = read_upload

    async def fetch(self, source: Source, count_bytes: CountBytes) -> Source:
        """Replace what lies elsewhere with its bytes, which count as part of the request."""
        if isinstance(source, str) and source[: len(_FRAME_LIST)].lower() == _FRAME_LIST:
            frames = source[len(_FRAME_LIST) :].split(",")
            return Frames(tuple(f"data:;base64,{frame}" for frame in frames))
        if isinstance(source, Frames):
            return replace(
                source, images=(*[await self._file(i, count_bytes) for i in source.images],)
            )
        return await self._file(source, count_bytes)

    async def _file(self, file: File, count_bytes: CountBytes) -> File:
        if not isinstance(file, str):
            return file
        match file[:64].lstrip().partition(":")[0].lower():
            case "data":
                return file
            case "http" | "https":
                return await self._web.fetch(file.strip(), count_bytes)
            case "file":
                return await read_file_url(file.strip(), self._local_root, count_bytes)
            case "upload":
                return await self._read_upload(file.strip()[len(UPLOAD_SCHEME) :], count_bytes)
        raise InvalidRequest(
            f"the URL {quoted(file)} is not supported; use data:, http(s):// or file://"
        )


async def content_name(source: Source) -> bytes:
    """A hash of a fetched source, by which a file that was seen before is known."""
    return await asyncio.to_thread(_name, source)


def _name(source: Source) -> bytes:
    match source:
        case Frames(images, fps):
            return digest(b"frames", repr(fps).encode(), *map(_name, images))
        case RawImage(width, height, rgb):
            return digest(b"raw", b"%dx%d" % (width, height), rgb, using=blake3)
        case str():
            return digest(b"url", source.encode(errors="replace"))
    return digest(b"file", source, using=blake3)


def read_image(file: File, max_pixels: int) -> Image.Image:
    if not isinstance(file, RawImage):
        return decode_image(file_bytes(file), max_pixels)
    check_pixels(file.width, file.height, max_pixels)
    if not file.rgb or len(file.rgb) != 3 * file.width * file.height:
        raise InvalidRequest(f"{len(file.rgb)} bytes are not {file.width}x{file.height} RGB pixels")
    return Image.frombytes("RGB", (file.width, file.height), file.rgb)


def file_bytes(file: str | bytes) -> bytes:
    data = _read_data_url(file) if isinstance(file, str) else file
    if not data:
        raise InvalidRequest("the file is empty")
    return data


def _read_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not (comma and header.rstrip().lower().replace("; ", ";").endswith(";base64")):
        raise InvalidRequest(
            f"the URL {quoted(url)} is not supported; send the file as data:TYPE;base64,DATA"
        )
    try:
        payload = "".join((unquote(payload) if "%" in payload else payload).split()).rstrip("=")
        return base64.b64decode(payload + "=" * (-len(payload) % 4), altchars="-_", validate=True)
    except (binascii.Error, ValueError) as error:
        raise InvalidRequest(f"the data URL is not valid base64: {error}") from None
