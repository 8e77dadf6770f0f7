"""Fetches an item from wherever its URL says that it is."""

from dataclasses import replace

from tectum.gateway.context import CountBytes
from tectum.gateway.media.sources.data_urls import scheme_of
from tectum.gateway.media.sources.local_files import read_file_url
from tectum.gateway.media.sources.web import WebFetcher
from tectum.gateway.media.uploads import UPLOAD_SCHEME, Uploads
from tectum.gateway.request import File, Frames, Source
from tectum.runtime.errors import InvalidRequest, quoted
from tectum.runtime.settings import Settings
from tectum.runtime.threads import in_slices

_FRAMES_PER_SLICE = 1024


class SourceFetcher:
    def __init__(self, settings: Settings, uploads: Uploads) -> None:
        self._local_root = settings.allowed_local_media_path
        self._web = WebFetcher(settings)
        self._uploads = uploads

    async def fetch(self, source: Source, count_bytes: CountBytes) -> Source:
        """Replace every URL but a data: URL with its bytes, which count as part of the request."""
        if isinstance(source, Frames):
            images = []
            async for some in in_slices(source.images, _FRAMES_PER_SLICE):
                images += [await self._fetch_file(image, count_bytes) for image in some]
            return replace(source, images=tuple(images))
        return await self._fetch_file(source, count_bytes)

    async def _fetch_file(self, file: File, count_bytes: CountBytes) -> File:
        if not isinstance(file, str):
            return file
        match scheme_of(file):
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
