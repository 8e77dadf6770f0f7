"""FlashAttention in Triton, with a range of keys for each row.

One kernel serves a vision tower's runs, paged prefill, paged decode and cross-attention. The query
heads that share a key head go through it together, so each key is read once.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tectum_kernels.interface import PagedBatch

_SMALLEST_DOT = 16
# Decode splits its keys until there are about this many programs: two for each unit of an H100.
_PROGRAMS_WANTED, _MOST_SPLITS = 256, 64


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch, head_size: int, page_size: int
) -> Tensor:
    """With a `page_size` of 0, keys and values have a row for each query instead of pages."""
    (rows, width), sequences = queries.shape, len(batch.row_starts) - 1
    key_heads = len(keys) if page_size else keys.shape[1] // head_size
    heads, sharing = width // head_size, width // head_size // key_heads
    most_queries = (batch.most_rows or rows) * sharing
    is_wide = queries.dtype.itemsize * head_size > 256  # Its tiles must be smaller, to fit.
    block_queries = min(
        32 if is_wide else 128, max(_SMALLEST_DOT, triton.next_power_of_2(most_queries))
    )
    splits = 1
    if page_size and batch.most_rows == 1:
        splits = min(
            _MOST_SPLITS,
            triton.next_power_of_2(triton.cdiv(_PROGRAMS_WANTED, sequences * key_heads)),
        )
    # A head of 72 or 80 goes as 64 and 16, which is less work than 128.
    front = max(_SMALLEST_DOT, 1 << head_size.bit_length() - 1)
    back = max(_SMALLEST_DOT, triton.next_power_of_2(head_size - front)) if head_size > front else 0

    out = parts = log_totals = queries.new_empty(rows, width)
    if splits > 1:
        parts = queries.new_empty(rows, width * splits, dtype=torch.float32)
        log_totals = queries.new_empty(rows, heads * splits, dtype=torch.float32)
    _attend[triton.cdiv(most_queries, block_queries) * splits, sequences, key_heads](
        queries, keys, values, parts, log_totals,
        batch.row_starts, batch.page_table, batch.key_ranges,
        queries.stride(0), keys.stride(0), values.stride(0), batch.page_table.stride(0),
        batch.key_ranges.shape[1] // 2, math.log2(math.e) / math.sqrt(head_size),
        SHARING=sharing, HEAD=head_size, FRONT=front, BACK=back, PAGE=page_size, SPLITS=splits,
        QUERIES=block_queries, KEYS=32 if is_wide else 64,
        num_warps=8 if block_queries * head_size > 128 * 64 else 4, num_stages=2 if is_wide else 3,
    )  # fmt: skip
    if splits > 1:
        _join_splits[rows * heads,](
            parts,
            log_totals,
            out,
            HEAD=head_size,
            SPLITS=splits,
            WIDTH=triton.next_power_of_2(head_size),
        )
    return out


@triton.jit
def _columns(starts, present, FIRST: tl.constexpr, COUNT: tl.constexpr, HEAD: tl.constexpr):
    """Pointers to some features of each head in `starts`, and which of them exist."""
    features = FIRST + tl.arange(0, COUNT)[None, :]
    mask = present[:, None]
    if FIRST + COUNT > HEAD:
        mask = mask & (features < HEAD)
    return starts[:, None] + features, mask


@triton.jit
def _load(starts, present, FIRST: tl.constexpr, COUNT: tl.constexpr, HEAD: tl.constexpr):
    pointers, mask = _columns(starts, present, FIRST, COUNT, HEAD)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def _store(starts, present, value, FIRST: tl.constexpr, COUNT: tl.constexpr, HEAD: tl.constexpr):
    pointers, mask = _columns(starts, present, FIRST, COUNT, HEAD)
    tl.store(pointers, value, mask)


@triton.jit(do_not_specialize=["table_stride"])  # It changes from step to step.
def _attend(
    queries, keys, values, out, log_totals, row_starts, page_table, key_ranges,
    query_stride, key_stride, value_stride, table_stride, sets, scale,
    SHARING: tl.constexpr, HEAD: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr,
    PAGE: tl.constexpr, SPLITS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    task = tl.num_programs(0) - 1 - tl.program_id(0)  # Late rows have the most keys, so go first.
    split, sequence, key_head = task % SPLITS, tl.program_id(1), tl.program_id(2).to(tl.int64)
    first_row, end_row = tl.load(row_starts + sequence), tl.load(row_starts + sequence + 1)
    if task // SPLITS * QUERIES >= (end_row - first_row) * SHARING:
        return
    numbers = task // SPLITS * QUERIES + tl.arange(0, QUERIES)
    rows = (first_row + numbers // SHARING).to(tl.int64)
    heads, live = key_head * SHARING + numbers % SHARING, rows < end_row

    query_starts = queries + rows * query_stride + heads * HEAD
    query_front = _load(query_starts, live, 0, FRONT, HEAD)
    sum_front = tl.zeros([QUERIES, FRONT], tl.float32)
    if BACK:
        query_back = _load(query_starts, live, FRONT, BACK, HEAD)
        sum_back = tl.zeros([QUERIES, BACK], tl.float32)
    # A finite peak keeps (old peak - new peak) a number while every key so far is masked.
    peak = tl.full([QUERIES], -1e30, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)

    for key_set in range(sets):
        table = page_table + (sequence * sets + key_set) * table_stride
        ranges = key_ranges + (rows * sets + key_set) * 2
        first_key, end_key = tl.load(ranges, live, other=0), tl.load(ranges + 1, live, other=0)
        lowest = tl.min(tl.where(live, first_key, 2**30), 0) // KEYS * KEYS
        highest = tl.max(end_key, 0)
        span = tl.cdiv(highest - lowest, SPLITS * KEYS) * KEYS
        begin = lowest + split * span
        end = tl.minimum(highest, begin + span)
        # The blocks that every row sees whole need no mask.
        seen_by_all = tl.minimum(end, tl.min(tl.where(live, end_key, 2**30), 0))
        clear = tl.where(
            tl.max(first_key, 0) <= begin, tl.maximum(begin, seen_by_all // KEYS * KEYS), begin
        )

        for masked in tl.static_range(2):
            for start in range(clear if masked else begin, end if masked else clear, KEYS):
                key = start + tl.arange(0, KEYS)
                present = key < end if masked else tl.full([KEYS], True, tl.int1)
                if PAGE:
                    page = tl.load(table + key // PAGE, present, other=0).to(tl.int64)
                    key_starts = keys + key_head * key_stride + (page * PAGE + key % PAGE) * HEAD
                    value_starts = (
                        values + key_head * value_stride + (page * PAGE + key % PAGE) * HEAD
                    )
                else:
                    key_rows = (first_row + key).to(tl.int64)
                    key_starts = keys + key_rows * key_stride + key_head * HEAD
                    value_starts = values + key_rows * value_stride + key_head * HEAD

                key_front = _load(key_starts, present, 0, FRONT, HEAD)
                scores = tl.dot(query_front, tl.trans(key_front), input_precision="ieee")
                if BACK:
                    key_back = _load(key_starts, present, FRONT, BACK, HEAD)
                    scores = tl.dot(query_back, tl.trans(key_back), scores, input_precision="ieee")
                if masked:
                    seen = (first_key[:, None] <= key[None, :]) & (key[None, :] < end_key[:, None])
                    scores = tl.where(seen, scores, -float("inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
                decay = tl.exp2(peak - new_peak)
                weights = tl.exp2(scores * scale - new_peak[:, None])
                peak, total = new_peak, total * decay + tl.sum(weights, 1)

                narrow = weights.to(query_front.dtype)
                value_front = _load(value_starts, present, 0, FRONT, HEAD)
                sum_front = tl.dot(
                    narrow, value_front, sum_front * decay[:, None], input_precision="ieee"
                )
                if BACK:
                    value_back = _load(value_starts, present, FRONT, BACK, HEAD)
                    sum_back = tl.dot(
                        narrow, value_back, sum_back * decay[:, None], input_precision="ieee"
                    )

    total = tl.where(total == 0, 1.0, total)  # A row with no keys gives zeros.
    places = (rows * tl.num_programs(2) * SHARING + heads) * SPLITS + split
    _store(out + places * HEAD, live, sum_front / total[:, None], 0, FRONT, HEAD)
    if BACK:
        _store(out + places * HEAD, live, sum_back / total[:, None], FRONT, BACK, HEAD)
    if SPLITS > 1:
        tl.store(log_totals + places, peak + tl.log2(total), live)


@triton.jit
def _join_splits(
    parts, log_totals, out, HEAD: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr
):
    head = tl.program_id(0).to(tl.int64)
    places, features = head * SPLITS + tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    logs = tl.load(log_totals + places)
    shares = tl.exp2(logs - tl.max(logs, 0))
    sums = tl.load(
        parts + places[:, None] * HEAD + features[None, :], features[None, :] < HEAD, other=0.0
    )
    tl.store(
        out + head * HEAD + features,
        tl.sum(sums * shares[:, None], 0) / tl.sum(shares, 0),
        features < HEAD,
    )
