import itertools

import pytest
import torch

from tectum.runtime.arithmetic import ceil_div
from tectum_kernels import KvPages, PagedBatch, cpu
from tectum_kernels.interface import KEY_ALIGNMENT

FP8 = torch.float8_e4m3fn


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


class NanCache:
    """Scattered pages that start as NaN, so that reading an unwritten slot shows."""

    def __init__(self, backend, lengths, kv_heads, head_size, page_size, dtype=None):
        self.backend, self.page_size = backend, page_size
        per_sequence = ceil_div(max(lengths), page_size)
        count = len(lengths) * per_sequence
        shape = (2, kv_heads, count * backend.page_elements(page_size, head_size))
        memory = torch.full(shape, torch.nan, dtype=dtype or backend.dtype)
        self.pages = KvPages(*memory, page_size, head_size)
        self.table = torch.randperm(count).view(len(lengths), -1).int()

    def write(self, sequence, start, keys, values):
        rows = torch.arange(start, start + len(keys))
        slots = (
            self.table[sequence, rows // self.page_size] * self.page_size + rows % self.page_size
        )
        self.backend.write_cache(keys, values, slots.int(), self.pages)

    def attend(self, queries, ranges_by_sequence):
        starts = itertools.accumulate(map(len, ranges_by_sequence.values()), initial=0)
        ranges = [*itertools.chain(*ranges_by_sequence.values())]
        batch = PagedBatch(ints([*starts]), self.table[[*ranges_by_sequence]], ints(ranges))
        return self.backend.paged_attention(queries, self.pages, batch)


def causal(start, end):
    return [(0, row + 1) for row in range(start, end)]


def sliding(start, end, window):
    return [(max(0, row + 1 - window), row + 1) for row in range(start, end)]


@pytest.fixture(params=[None, FP8], ids=["own", "fp8"])
def cache_dtype(request):
    return request.param


def random_rows(dtype, rows, *widths):
    return torch.randn(rows, sum(widths)).to(dtype).split(widths, dim=1)


@pytest.mark.parametrize("head_size", [20, 64, 72, 80, 128])
def test_varlen_attention_matches_the_reference(backend, reference, assert_close, head_size):
    lengths = [1, 17, 600, 64]
    q, k, v = random_rows(backend.dtype, sum(lengths), *[2 * head_size] * 3)
    ours = backend.varlen_attention(q, k, v, lengths, head_size)
    assert_close(ours, reference.varlen_attention(q, k, v, lengths, head_size))
    alone = backend.varlen_attention(q[18:618], k[18:618], v[18:618], [600], head_size)
    assert torch.equal(ours[18:618], alone)


@pytest.mark.parametrize("head_size", [6, 64, 72, 130])
def test_int8_attention_matches_the_reference_and_gives_a_sequence_the_same_bits(
    backend, reference, assert_close, head_size
):
    lengths = [1, 17, 600, 9]
    q, k, v = random_rows(backend.dtype, sum(lengths), *[2 * head_size] * 3)
    visible = torch.tensor([1] + [17] * 17 + [600] * 100 + [70] * 500 + [9] * 9)
    ours = backend.int8_varlen_attention(q, k, v, lengths, head_size, visible)
    assert_close(ours, reference.int8_varlen_attention(q, k, v, lengths, head_size, visible))
    run = [x[18:618] for x in (q, k, v)]
    alone = backend.int8_varlen_attention(*run, [600], head_size, visible[18:618])
    assert torch.equal(ours[18:618], alone)


def test_int8_attention_stays_close_when_the_keys_share_a_large_offset(backend, reference):
    q, k, v = random_rows(backend.dtype, 300, 64, 64, 64)
    k[:, 3] += 60
    exact = reference.varlen_attention(q, k, v, [300], 64).float()
    error = backend.int8_varlen_attention(q, k, v, [300], 64) - exact
    assert 0.002 < error.norm() / exact.norm() < 0.015


def test_a_row_can_see_only_the_start_of_its_run(backend, reference, assert_close):
    q, k, v = random_rows(backend.dtype, 30 + 600, 40, 40, 40)
    visible = torch.tensor([30] * 30 + [600] * 70 + [70] * 530)
    ours = backend.varlen_attention(q, k, v, [30, 600], 20, visible)
    assert_close(ours, reference.varlen_attention(q, k, v, [30, 600], 20, visible))
    alone = reference.varlen_attention(q[30:101], k[30:101], v[30:101], [71], 20, visible[100:171])
    assert_close(ours[100], alone[70])


def test_one_softmax_spans_several_sets_of_keys(backend, reference, assert_close):
    q, k, v = random_rows(backend.dtype, 600, 48, 24, 24)
    ranges = ints([[0, 21, 0, 579], [0, 21, 0, 0], [0, 0, 0, 7], [0, 0, 0, 0]])
    results = []
    for side, page_size in [(backend, 16), (backend, 48), (reference, 16)]:
        cache = NanCache(side, [21, 579], 1, 24, page_size)
        cache.write(0, 0, k[:21], v[:21])
        cache.write(1, 0, k[21:], v[21:])
        batch = PagedBatch(ints([0, 4]), cache.table, ranges)
        results.append(side.paged_attention(q[:4], cache.pages, batch))
    assert torch.equal(results[0], results[1])
    assert_close(results[0], results[2])
    assert_close(results[0][0], reference.varlen_attention(q, k, v, [600], 24)[0])


def test_the_reference_matches_torch(reference, assert_close):
    q, k, v = random_rows(reference.dtype, 50, 4 * 8, 2 * 8, 2 * 8)
    cache = NanCache(reference, [50], 2, 8, 16)
    cache.write(0, 0, k, v)
    heads = [x.float().reshape(1, 50, -1, 8).transpose(1, 2) for x in (q, k, v)]
    theirs = torch.nn.functional.scaled_dot_product_attention(
        *heads, is_causal=True, enable_gqa=True
    )
    expected = theirs[0].transpose(0, 1).flatten(1).to(reference.dtype)
    assert_close(cache.attend(q, {0: causal(0, 50)}), expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size"),
    [(9, 3, 64), (2, 2, 72), (7, 1, 24), (4, 1, 256), (2, 1, 512)],
)
@pytest.mark.parametrize(("page_size", "cache_dtype"), [(16, None), (48, None), (32, FP8)])
def test_a_mixed_paged_batch_matches_the_reference(
    backend, reference, assert_close, heads, kv_heads, head_size, page_size, cache_dtype
):
    lengths = [1, 131, 1100, 555, 1300]
    ranges = {
        0: causal(0, 1),
        1: causal(0, 131),
        2: causal(1099, 1100),
        3: causal(490, 555),
        4: [(0, 0), (700, 700), (3, 9), (1030, 1299), (511, 513), (0, 1300)],  # Cross-attention.
    }
    (queries,) = random_rows(backend.dtype, sum(map(len, ranges.values())), heads * head_size)
    caches = [
        NanCache(side, lengths, kv_heads, head_size, page_size, cache_dtype)
        for side in (backend, reference)
    ]
    for sequence, length in enumerate(lengths):
        keys, values = random_rows(backend.dtype, length, *[kv_heads * head_size] * 2)
        for cache in caches:
            cache.write(sequence, 0, keys, values)
    ours, theirs = (cache.attend(queries, ranges) for cache in caches)
    assert_close(ours, theirs)
    assert not ours[-6:-4].any()


@pytest.mark.parametrize("head_size", [20, 256])
def test_what_a_page_held_before_never_reaches_a_result(backend, head_size):
    """Its block may have held a recurrent state, whose halves can be any bfloat16 at all."""
    q, k, v = random_rows(backend.dtype, 37, 2 * head_size, head_size, head_size)
    expected = backend.varlen_attention(q, k, v, [37], head_size, torch.arange(1, 38))
    for fill in [
        lambda page: page.view(torch.int16).random_(-(2**15), 2**15),
        lambda page: page.fill_(torch.inf),
        lambda page: page.fill_(torch.nan),
    ]:
        cache = NanCache(backend, [37], 1, head_size, 16)
        fill(cache.pages.keys)
        fill(cache.pages.values)
        for start, end in itertools.pairwise([0, 1, 2, 7, 16, 17, 37]):
            cache.write(0, start, k[start:end], v[start:end])
            out = cache.attend(q[start:end], {0: causal(start, end)})
            assert torch.equal(out, expected[start:end])


def test_scores_far_apart_do_not_overflow(backend, reference):
    q, k, v = random_rows(backend.dtype, 700, 64, 64, 64)
    arguments = q * 16, k * 16, v, [700], 64
    ours, theirs = backend.varlen_attention(*arguments), reference.varlen_attention(*arguments)
    torch.testing.assert_close(ours, theirs, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(("chunk", "page_size", "threads"), [(1, 16, 1), (7, 32, 2), (301, 256, 4)])
def test_a_row_has_the_same_bits_prefilled_or_decoded(backend, chunk, page_size, threads):
    length = 1100
    q, k, v = random_rows(backend.dtype, length, 6 * 40, 2 * 40, 2 * 40)
    whole = NanCache(backend, [length], 2, 40, 16)
    whole.write(0, 0, k, v)
    expected = whole.attend(q, {0: causal(0, length)})

    cpu.set_thread_count(threads)
    cache = NanCache(backend, [length, 5], 2, 40, page_size)
    cache.write(1, 0, k[-5:], v[-5:])
    for start in range(0, length, chunk):
        end = min(length, start + chunk)
        cache.write(0, start, k[start:end], v[start:end])
        rows = cache.attend(
            torch.cat([q[:5], q[start:end]]), {1: causal(0, 5), 0: causal(start, end)}
        )
        assert torch.equal(rows[5:], expected[start:end])


@pytest.mark.parametrize("window", [1, 23, 600])
def test_a_window_needs_only_its_own_pages_and_gives_a_row_the_same_bits(
    backend, reference, assert_close, cache_dtype, window
):
    start, end = 2030, 2080  # The rows cross the end of a key block.
    q, k, v = random_rows(backend.dtype, end, 2 * 24, 24, 24)
    q, ranges = q[start:], sliding(start, end, window)
    ranges[7] = (0, 0)
    kept = ranges[0][0] // 16 * 16
    ours, theirs = (NanCache(side, [end], 1, 24, 16, cache_dtype) for side in (backend, reference))
    ours.write(0, kept, k[kept:], v[kept:])
    theirs.write(0, 0, k, v)
    whole = ours.attend(q, {0: ranges})
    assert_close(whole, theirs.attend(q, {0: ranges}))

    ours.table[0, : kept // 16] = -1
    alone = [ours.attend(row, {0: [keys]}) for row, keys in zip(q.split(1), ranges, strict=True)]
    assert torch.equal(torch.cat(alone), whole)

    ours.table = ours.table[:, KEY_ALIGNMENT // 16 :]
    shifted = (ints(ranges) - KEY_ALIGNMENT).clamp(min=0).tolist()
    assert torch.equal(ours.attend(q, {0: shifted}), whole)


def test_the_rows_of_an_image_see_keys_after_their_own(
    backend, reference, assert_close, cache_dtype
):
    q, k, v = random_rows(backend.dtype, 560, 2 * 24, 24, 24)
    ranges = sliding(480, 560, 40)
    ranges[10:70] = [(first, 550) for first, _ in ranges[10:70]]
    ours, theirs = (NanCache(side, [560], 1, 24, 16, cache_dtype) for side in (backend, reference))
    for cache in (ours, theirs):
        cache.write(0, 0, k, v)
    whole = ours.attend(q[480:], {0: ranges})
    assert_close(whole, theirs.attend(q[480:], {0: ranges}))
    assert torch.equal(ours.attend(q[490:491], {0: ranges[10:11]}), whole[10:11])


def test_heads_may_lie_side_by_side_in_each_block(backend, cache_dtype):
    q, k, v = random_rows(backend.dtype, 70, 4 * 20, 2 * 20, 2 * 20)
    apart, together = (NanCache(backend, [70], 2, 20, 16, cache_dtype) for _ in range(2))
    page, block_pages = backend.page_elements(16, 20), 4  # Two heads of keys, and two of values.
    pool = torch.full([5 * block_pages * page], torch.nan, dtype=apart.pages.keys.dtype)
    shape = 2, len(pool) - (block_pages - 1) * page
    keys, values = (pool.as_strided(shape, (page, 1), first * page) for first in (0, 2))
    together.pages = KvPages(keys, values, 16, 20)
    together.table *= block_pages
    for cache in (apart, together):
        cache.write(0, 0, k, v)
    ranges = {0: sliding(0, 70, 33)}
    assert torch.equal(together.attend(q, ranges), apart.attend(q, ranges))


@pytest.mark.parametrize("shared", [18, 21])
def test_writing_goes_on_in_a_copy_of_another_sequences_page(backend, cache_dtype, shared):
    q, k, v, stale = random_rows(backend.dtype, 32, 20, 20, 20, 20)
    fresh, copied = (NanCache(backend, [32], 1, 20, 16, cache_dtype) for _ in range(2))
    fresh.write(0, 0, k, v)
    copied.write(0, 0, *(torch.cat([x[:shared], 100 * stale[shared:]]) for x in (k, v)))
    expected = fresh.attend(q, {0: causal(0, 32)})
    for row in range(shared, 32):
        own = slice(row, row + 1)
        copied.write(0, row, k[own], v[own])
        assert torch.equal(copied.attend(q[own], {0: causal(row, row + 1)}), expected[own])


@pytest.mark.parametrize("rows", [1, 40])  # Few queries read the codes, and many a widened copy.
def test_an_fp8_cache_rounds_to_the_nearest_even_code_and_saturates(backend, rows):
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (codes[1:] + codes[:-1]) / 2
    beyond = torch.tensor([1e-40, 464, 465, 1e30, torch.inf, torch.nan])
    magnitudes = torch.cat([codes, ties, ties * (1 + 2**-7), ties * (1 - 2**-7), beyond])
    values = torch.cat([magnitudes, -magnitudes])[None].to(backend.dtype)
    head_size = values.shape[1] // 7
    cache = NanCache(backend, [1], 7, head_size, 16, FP8)
    cache.write(0, 0, torch.zeros_like(values), values)
    # A row that sees one key gives that key's value.
    out = cache.attend(torch.zeros_like(values).expand(rows, -1), {0: [(0, 1)] * rows})
    expected = values.float().clamp(-448, 448).to(FP8).to(backend.dtype).expand(rows, -1)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


def test_a_key_of_nan_shows_in_the_rows_that_see_it(backend, cache_dtype):
    q, k, v = random_rows(backend.dtype, 5, 16, 16, 16)
    k[3, 9] = torch.nan
    cache = NanCache(backend, [5], 1, 16, 16, cache_dtype)
    cache.write(0, 0, k, v)
    assert cache.attend(q, {0: causal(0, 5)}).isnan().any(1).tolist() == [False] * 3 + [True] * 2


def test_a_head_that_is_too_large_is_refused(backend):
    (row,) = random_rows(backend.dtype, 1, 514)
    with pytest.raises(ValueError, match="at most 512"):
        NanCache(backend, [1], 1, 514, 16).write(0, 0, row, row)


def test_slots_and_pages_outside_the_cache_are_refused(backend):
    cache = NanCache(backend, [32], 1, 16, 16)
    (row,) = random_rows(backend.dtype, 1, 16)
    with pytest.raises(ValueError, match="slot lies outside"):
        backend.write_cache(row, row, ints([32]), cache.pages)
    with pytest.raises(ValueError, match="longer than the page table"):
        cache.attend(row, {0: [(0, 33)]})
    cache.table[0, 1] = 2
    with pytest.raises(ValueError, match="page lies outside"):
        cache.attend(row, {0: [(0, 17)]})


def test_a_replay_checks_its_slots_again(backend):
    cache, slots = NanCache(backend, [32], 1, 16, 16), ints([0])
    (row,) = random_rows(backend.dtype, 1, 16)
    replay = backend.record(lambda: backend.write_cache(row, row, slots, cache.pages))
    slots[0] = 32
    with pytest.raises(ValueError, match="slot lies outside"):
        replay()
