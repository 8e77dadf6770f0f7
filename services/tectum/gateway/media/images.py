"""Decodes an image or draws a PDF's page, and has the model's family cut it into units."""

from collections.abc import Callable, Iterator
from functools import partial

from PIL import Image

from tectum.gateway.media.change import Thumbnail, thumbnail
from tectum.gateway.media.items import ImageItem
from tectum.gateway.media.sources.data_urls import file_bytes, file_start
from tectum.gateway.request import File, Frames, RawImage, Source
from tectum.gateway.workers.job import Link
from tectum.models.planner import Cut
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.file_formats import is_pdf
from tectum.runtime.images import check_pixels, decode_image, image_pages, memory_for_jpeg
from tectum.runtime.media_libraries import importing

# No family uses more of one image, so a far larger one is shrunk while it is decoded.
_PIXELS_NEEDED = 2**24
_PIXELS_FOR_THUMBNAIL = 2**16
_PHOTO_HEADER_BYTES = 2**17  # A camera's metadata comes before the picture's size.

RequireMemory = Callable[[int], None]  # See `Link.require_memory`.


def memory_for_photo(source: Source) -> int:
    """What a JPEG's job will usually ask for, or else 0.

    A job that asks for more than it was given starts again in a new worker, and the file is sent
    and taken out of base64 a second time.
    """
    if not isinstance(source, str | bytes):
        return 0
    try:
        start = file_start(source, _PHOTO_HEADER_BYTES)
    except InvalidRequest:  # The job says what is wrong with it.
        return 0
    return memory_for_jpeg(start, _PIXELS_NEEDED)


def cut_image(item: ImageItem, require_memory: RequireMemory) -> Iterator[str | Cut]:
    """The image's units, and the family's text around them, in the order of the prompt."""
    media = item.media
    if isinstance(media.source, Frames):
        raise InvalidRequest("an image cannot be given as frames")
    file = media.source if isinstance(media.source, RawImage) else file_bytes(media.source)
    if isinstance(file, bytes) and is_pdf(file):
        with importing("pypdfium2", "a PDF"):
            from tectum.gateway.media import pdf
        scale_for = partial(item.planner.page_scale, options=media.processor_kwargs)
        image = pdf.render_page(file, item.page, scale_for, media.max_pixels, require_memory)
    else:
        image = read_image(file, media.max_pixels, require_memory, item.page)
    if item.low_detail:
        return item.planner.cut_image_coarsely(image, media.processor_kwargs)
    return item.planner.cut_image(image, media.processor_kwargs)


def frame_thumbnail(file: File, max_pixels: int, link: Link) -> Thumbnail:
    """A worker's job for each frame of a live session. A JPEG is decoded at a part of its size."""
    image = read_image(file, max_pixels, link.require_memory, pixels_needed=_PIXELS_FOR_THUMBNAIL)
    return thumbnail(image)


def read_image(
    file: File,
    max_pixels: int,
    require_memory: RequireMemory,
    page: int | None = None,
    *,
    pixels_needed: int = _PIXELS_NEEDED,
) -> Image.Image:
    """Without `page`, as for a frame of a video, the file must hold only one image."""
    if not isinstance(file, RawImage):
        data = file_bytes(file)
        return decode_image(
            data,
            max_pixels,
            page=_only_page(data) if page is None else page,
            pixels_needed=pixels_needed,
            require_memory=require_memory,
        )
    check_pixels(file.width, file.height, max_pixels)
    if not file.rgb or len(file.rgb) != 3 * file.width * file.height:
        raise InvalidRequest(f"{len(file.rgb)} bytes are not {file.width}x{file.height} RGB pixels")
    return Image.frombytes("RGB", (file.width, file.height), file.rgb)


def _only_page(data: bytes) -> int:
    pages = image_pages(data)
    if len(pages) > 1:
        raise InvalidRequest(f"a frame must be one image, but one is a TIFF of {len(pages)} pages")
    return pages[0]
