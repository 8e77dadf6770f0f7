"""Attention as Gemma needs it: windows, images that attend both ways, wide heads and FP8 pages."""

import itertools

import pytest
import torch

from tectum_kernels import KvPages, PagedBatch
from tests.gpu.test_kernels import ints

FP8 = torch.float8_e4m3fn
HEADS, PAGE = 2, 16


def windowed(start, end, window):
    return [(max(0, row + 1 - window), row + 1) for row in range(start, end)]


def attend_in_blocks(
    agree, dtype, ranges, head_size, *, cache=None, window=0, page_size=PAGE, first_block=0
):
    """`ranges` has each sequence's rows. With a `window` they are causal, and say so.

    The pool is block-major: a block has each head's page of keys, and then each one's of values.
    """
    rows, elements = [*map(len, ranges)], page_size * head_size
    bounds = [(min(r[0] for r in own), max(r[1] for r in own)) for own in ranges]
    width = -(-max(end for _, end in bounds) // page_size)
    blocks = len(ranges) * width
    table = (first_block + torch.randperm(blocks).view(-1, width)).int() * 2 * HEADS
    # Whatever is outside the ranges is NaN, but for the rest of a page that flash-attn may read.
    unit = page_size if window else 1
    keys = [torch.arange(start // unit * unit, -(-end // unit) * unit) for start, end in bounds]
    slots = torch.cat(
        [t[k // page_size] * page_size + k % page_size for t, k in zip(table, keys, strict=True)]
    ).int()
    fused = torch.randn(len(slots), 2 * HEADS * head_size).to(dtype)
    queries = torch.randn(sum(rows), 2 * HEADS * head_size).to(dtype)
    batch = PagedBatch(
        ints([0, *itertools.accumulate(rows)]),
        table,
        ints([*itertools.chain(*ranges)]),
        max(rows),
        ints([end for _, end in bounds]) if window else None,
        window,
    )
    assert batch.is_causal() == bool(window)

    def compute(side, put):
        size = (first_block + blocks) * 2 * HEADS * elements
        pool = torch.empty(size, dtype=cache or dtype, device=side.device)
        pool[first_block * 2 * HEADS * elements :] = torch.nan
        shape = HEADS, size - (2 * HEADS - 1) * elements
        views = (pool.as_strided(shape, (elements, 1), n * HEADS * elements) for n in range(2))
        pages = KvPages(*views, page_size, head_size)
        side.write_cache(*put(fused).chunk(2, 1), put(slots), pages)
        return side.paged_attention(put(queries), pages, batch.moved(put))

    agree(compute)


@pytest.mark.parametrize(
    ("window", "head_size", "page_size", "cache"),
    [(200, 64, 16, None), (7, 128, 256, None), (90, 256, 16, FP8), (40, 72, 16, FP8)],
)
def test_prefills_in_a_window_need_no_earlier_page(
    agree, dtype, window, head_size, page_size, cache
):
    ranges = [windowed(0, 9, window), windowed(701, 721, window), windowed(300, 301, window)]
    attend_in_blocks(
        agree, dtype, ranges, head_size, cache=cache, window=window, page_size=page_size
    )


@pytest.mark.parametrize(("head_size", "cache"), [(256, None), (512, None), (320, FP8), (512, FP8)])
def test_split_decodes_read_no_key_before_their_range(agree, dtype, head_size, cache):
    attend_in_blocks(agree, dtype, [[(1003, 1100)], [(5, 6)]], head_size, cache=cache)


@pytest.mark.parametrize(("head_size", "cache"), [(64, None), (512, None), (512, FP8)])
def test_the_rows_of_an_image_see_past_themselves(agree, dtype, head_size, cache):
    ranges = windowed(150, 170, 90)
    ranges[3:15] = [(start, 165) for start, _ in ranges[3:15]]
    attend_in_blocks(agree, dtype, [ranges], head_size, cache=cache)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float16])
def test_pages_past_32_bits_of_offset(agree, dtype, rows):
    """The pool is over 2 GiB, but on the host only the pages that are written take memory."""
    first_block = 2**31 // (2 * HEADS * PAGE * 64)
    ranges = [windowed(40, 40 + rows, 20)]
    attend_in_blocks(agree, dtype, ranges, 64, cache=FP8, first_block=first_block)


def test_a_head_that_is_too_wide_is_refused(agree, dtype):
    with pytest.raises(ValueError, match="up to 512, not 528"):
        attend_in_blocks(agree, dtype, [[(0, 1)]], 528)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's, about NaN.
def test_an_fp8_cache_rounds_and_saturates_as_the_reference_does(agree, dtype):
    """Every 16-bit number. In float32, the neighbours of every bfloat16, ties among them."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if dtype is torch.float32:
        numbers = torch.cat([(patterns << 16) + step for step in (-1, 0, 1)]).view(dtype)
    else:
        numbers = patterns.short().view(dtype)
    keys, values = numbers.view(2, -1, 2048)
    is_nan = numbers.isnan()

    def compute(side, put):
        cache = put(torch.zeros(2, 1, keys.numel(), dtype=torch.uint8))
        pages = KvPages(*cache.view(FP8), *keys.shape)
        side.write_cache(put(keys), put(values), put(ints(range(len(keys)))), pages)
        codes = cache.flatten().cpu()
        return torch.where(is_nan, codes & 0x7F, codes)  # The sign of NaN means nothing.

    agree(compute, tolerance=0)
