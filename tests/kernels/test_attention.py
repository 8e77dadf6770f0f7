import itertools

import pytest
import torch

from tectum.runtime.arithmetic import ceil_div
from tectum_kernels import KvPages, PagedBatch, cpu


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


class NanCache:
    """Scattered pages that start as NaN, so that reading an unwritten slot shows."""

    def __init__(self, backend, lengths, kv_heads, head_size, page_size):
        self.backend, self.page_size = backend, page_size
        per_sequence = ceil_div(max(lengths), page_size)
        count = len(lengths) * per_sequence
        shape = (2, kv_heads, count * backend.page_elements(page_size, head_size))
        self.pages = KvPages(
            *torch.full(shape, torch.nan, dtype=backend.dtype), page_size, head_size
        )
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
    ("heads", "kv_heads", "head_size"), [(9, 3, 64), (2, 2, 72), (7, 1, 24), (4, 1, 256)]
)
@pytest.mark.parametrize("page_size", [16, 48])
def test_a_mixed_paged_batch_matches_the_reference(
    backend, reference, assert_close, heads, kv_heads, head_size, page_size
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
    caches = [NanCache(b, lengths, kv_heads, head_size, page_size) for b in (backend, reference)]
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
