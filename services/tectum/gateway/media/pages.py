"""A worker's job for an image file. Each page of a PDF or a TIFF is an image of its own."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from tectum.gateway.media.images import RequireMemory, cut_image
from tectum.gateway.media.items import ImageItem, ItemUnits, hash_pixels, unit_shapes
from tectum.gateway.media.jobs import NewPixels
from tectum.gateway.media.options import errors_name
from tectum.gateway.media.sources.data_urls import file_bytes
from tectum.gateway.workers.job import CpuLimit, Link
from tectum.models.planner import Cut, UnitShape
from tectum.protocol.limits import check_prompt_length
from tectum.protocol.page_ranges import PageRanges
from tectum.runtime.errors import InvalidRequest
from tectum.runtime.file_formats import is_pdf
from tectum.runtime.image_formats import is_animation
from tectum.runtime.images import image_pages
from tectum.runtime.media_libraries import importing


@dataclass(frozen=True, slots=True)
class ImageFile:
    pages: Mapping[int, ItemUnits]  # By `ImageItem.page`, in order.


@dataclass(frozen=True, slots=True)
class PageLimits:
    """They stop the work on a long document as soon as its request is sure to be refused."""

    images_per_prompt: int
    max_model_len: int
    time_for_a_page: CpuLimit  # A PDF is a program that draws, and a small one can run for hours.


def cut_pages(item: ImageItem, chosen: PageRanges, limits: PageLimits, link: Link) -> ImageFile:
    if not isinstance(item.media.source, str | bytes):
        chosen.numbers(page_count=1)  # Refuses any other page.
        return ImageFile({0: _cut_page(item, link, link.require_memory)})
    data = file_bytes(item.media.source)
    item = replace(item, media=replace(item.media, source=data))
    if is_pdf(data):
        with importing("pypdfium2", "a PDF"):
            from tectum.gateway.media import pdf
        link.limit_time_between_messages(limits.time_for_a_page)
        numbers = _chosen_numbers(chosen, pdf.count_pages(data), limits)
        sizes = pdf.page_sizes(data, [number - 1 for number in numbers])
        pages = [_Page(n, n - 1, size) for n, size in zip(numbers, sizes, strict=True)]
        return _cut_document(item, pages, limits, link)
    indices = image_pages(data)
    numbers = _chosen_numbers(chosen, len(indices), limits)
    if len(indices) == 1:
        only = replace(item, page=indices[0])
        cut = _cut_page(only, link, link.require_memory)
        return ImageFile({only.page: replace(cut, is_animated=is_animation(data))})
    return _cut_document(item, [_Page(n, indices[n - 1], n) for n in numbers], limits, link)


@dataclass(frozen=True, slots=True)
class _Page:
    number: int  # As a viewer counts it.
    index: int  # See `ImageItem.page`.
    likeness: Hashable  # Pages that are equal in this take equally many tokens.


def _chosen_numbers(chosen: PageRanges, page_count: int, limits: PageLimits) -> list[int]:
    numbers = chosen.numbers(page_count)
    if len(numbers) > limits.images_per_prompt:
        subject = "it has" if len(numbers) == page_count else "the request chooses"
        raise InvalidRequest(
            f"{subject} {len(numbers)} pages, over the limit of {limits.images_per_prompt} images "
            "(--limit-mm-per-prompt); choose fewer with `pages`"
        )
    return numbers


def _cut_document(
    item: ImageItem, pages: Sequence[_Page], limits: PageLimits, link: Link
) -> ImageFile:
    def require_memory(nbytes: int) -> None:
        """More memory means starting again, so it is asked for in steps that double."""
        link.require_memory(1 << nbytes.bit_length())

    units = {}
    tokens = 0
    uncounted = Counter(page.likeness for page in pages)
    for page in pages:
        with errors_name(f"page {page.number}"):
            units[page.index] = _cut_page(replace(item, page=page.index), link, require_memory)
        # So a long document of one paper size is refused after its first page.
        tokens += uncounted.pop(page.likeness, 0) * count_image_tokens(item, units[page.index])
        check_prompt_length(tokens, limits.max_model_len, counted_all=False)
    return ImageFile(units)


def count_image_tokens(item: ImageItem, units: ItemUnits) -> int:
    tokens = sum(item.planner.tokens_for(shape) for shape in unit_shapes(units.layout))
    limit = item.planner.token_limits.per_image
    if tokens > limit:
        raise InvalidRequest(
            f"it takes {tokens} tokens, over the limit of {limit} (--max-image-tokens), "
            "and this model cannot scale it further"
        )
    return tokens


def _cut_page(item: ImageItem, link: Link, require_memory: RequireMemory) -> ItemUnits:
    layout: list[str | UnitShape] = []
    pixel_hashes = []
    for piece in cut_image(item, require_memory):
        if isinstance(piece, Cut):
            layout.append(piece.shape)
            pixel_hashes.append(hash_pixels(piece.pixels, item.media.cache_salt))
            link.ask(NewPixels(pixel_hashes[-1], piece.pixels))
        else:
            layout.append(piece)
    return ItemUnits(tuple(layout), tuple(pixel_hashes))
