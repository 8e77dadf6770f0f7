"""A PDF's pages as images, as a viewer shows them. Only workers run this.

PDFium is given no way to reach a file, the network or a script engine, so a document's links,
actions and scripts do nothing.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pypdfium2 as pdfium
import pypdfium2.raw as pdfium_c
from PIL.Image import Image

from tectum.models.planner import PageSize
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.images import check_pixels

MAX_PAGES = 100_000  # In the file, however few of them a request chooses.

_MAX_SIDE = 2**14  # For a page that is far longer than it is wide.
_BYTES_PER_PAGE_PIXEL = 32  # The bitmap, its layers of transparency, and its resizing.
# Decoding a picture that is embedded in the page takes this much for each of its pixels.
_BYTES_PER_PICTURE_PIXEL = 8
_BYTES_PER_JPEG_2000_PIXEL = 28
_BYTES_FOR_FONTS = 64 * 2**20
_PICTURE_CACHE_BYTES = 128 * 2**20  # PDFium keeps this much of those that it has already drawn.
_LOCKED = (pdfium_c.FPDF_ERR_PASSWORD, pdfium_c.FPDF_ERR_SECURITY)


def count_pages(data: bytes) -> int:
    # PDFium shows what is left of a file that has lost its end, with blank pages for the rest.
    if max(data.rfind(b"startxref"), data.rfind(b"trailer")) < data.rfind(b"endobj"):
        raise InvalidRequest("the PDF is damaged: it is cut short")
    with _opened(data) as document:
        if document.get_formtype() == pdfium_c.FORMTYPE_XFA_FULL:
            raise InvalidRequest(
                "the PDF is a dynamic XFA form, whose pages hold only a notice to use Adobe's "
                "viewer; print it to an ordinary PDF first"
            )
        if len(document) > MAX_PAGES:
            raise InvalidRequest(
                f"the PDF has {len(document)} pages, over the limit of {MAX_PAGES}"
            )
        return len(document)


def page_sizes(data: bytes, indices: Sequence[int]) -> list[PageSize]:
    """It reads no page's contents."""
    with _opened(data) as document:
        return [document.get_page_size(index) for index in indices]


def render_page(
    data: bytes,
    index: int,
    scale_for: Callable[[PageSize], float],
    max_pixels: int,
    require_memory: Callable[[int], None],
) -> Image:
    """The file is opened anew, so neither a page's pixels nor its memory depend on other pages."""
    with _opened(data) as document:
        # These settings have no platform for scripts, even in a build of PDFium that could run any.
        document.init_forms(pdfium_c.FPDF_FORMFILLINFO(version=2))
        page = document[index]
        size = page.get_size()
        area = math.prod(size)
        scale = min(scale_for(size), math.sqrt(max_pixels / area), _MAX_SIDE / max(size))
        drawing = _BYTES_FOR_FONTS + _BYTES_PER_PAGE_PIXEL * math.ceil(area * scale**2)
        nbytes = drawing + _memory_for_pictures(page, max_pixels)
        require_memory(len(data) + nbytes)
        # Short of memory, PDFium leaves a picture out and says nothing. This raises instead.
        np.empty(nbytes, np.uint8)
        image: Image = page.render(scale, limit_image_cache=True).to_pil()
        return image


def _memory_for_pictures(page: pdfium.PdfPage, max_pixels: int) -> int:
    pictures = page.get_objects([pdfium_c.FPDF_PAGEOBJ_IMAGE])
    needs = [_memory_to_decode(picture, max_pixels) for picture in pictures]
    return min(sum(needs), max(needs, default=0) + _PICTURE_CACHE_BYTES)


def _memory_to_decode(picture: pdfium.PdfImage, max_pixels: int) -> int:
    width, height = picture.get_px_size()
    check_pixels(width, height, max_pixels)
    is_jpeg_2000 = "JPXDecode" in picture.get_filters()
    per_pixel = _BYTES_PER_JPEG_2000_PIXEL if is_jpeg_2000 else _BYTES_PER_PICTURE_PIXEL
    return int(width * height * per_pixel)


@contextmanager
def _opened(data: bytes) -> Iterator[pdfium.PdfDocument]:
    try:
        with pdfium.PdfDocument(data) as document:
            yield document
    except pdfium.PdfiumError as error:
        if error.err_code in _LOCKED:
            raise InvalidRequest(
                "the PDF is encrypted, and needs a password or a certificate; send a copy "
                "without one"
            ) from None
        raise InvalidRequest(f"the PDF is damaged: {error}") from None
