"""Fetches an item from wherever its URL says that it is."""

from dataclasses import replace

from tectum.gateway.context import CountBytes
from tectum.gateway.media.sources.local_files import read_file_url
from tectum.gateway.media.sources.web import WebFetcher
from tectum.gateway.media.uploads import UPLOAD_SCHEME, Uploads
from tectum.gateway.request import File, Frames, Source
from tectum.runtime.errors import InvalidRequest, quoted
from tectum.runtime.settings import Settings

# vLLM's way to send a video as frames: this prefix, and then JPEG files separated by commas.
_FRAME_LIST_PREFIX = "data:video/jpeg;base64,"


class SourceFetcher:
    def __init__(self, settings: Settings, uploads: Uploads) -> None:
        self._local_root = settings.allowed_local_media_path
        self._web = WebFetcher(settings)
        self._uploads = uploads

    async def fetch(self, source: Source, count_bytes: CountBytes) -> Source:
        """Replace every URL but a data: URL with its bytes, which count as part of the request."""
        prefix_length = len(_FRAME_LIST_PREFIX)
        if isinstance(source, str) and source[:prefix_length].lower() == _FRAME_LIST_PREFIX:
            frames = source[prefix_length:].split(",")
            return Frames(tuple(f"data:;base64,{frame}" for frame in frames))
        if isinstance(source, Frames):
            images = [await self._fetch_file(image, count_bytes) for image in source.images]
            return replace(source, images=tuple(images))
        return await self._fetch_file(source, count_bytes)

    async def _fetch_file(self, file: File, count_bytes: CountBytes) -> File:
        if not isinstance(file, str):
            return file
        # A data: URL can be hundreds of megabytes, so only its beginning is copied here.
        scheme = file[:64].lstrip().partition(":")[0].lower()
        match scheme:
            case "data":
                return file
            case "http" | "https":
                return await self._web.fetch(file.strip(), count_bytes)
            case "file":
                return await read_file_url(file.strip(), self._local_root, count_bytes)
            case "upload":
                return await self._uploads.get(file.strip()[len(UPLOAD_SCHEME) :], count_bytes)
        raise InvalidRequest(
            f"the URL {quoted(file)} is not supported; use data:, http(s):// or file://"
        )
