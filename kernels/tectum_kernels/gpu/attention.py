"""FlashAttention in Triton, with a range of keys for each row.

One kernel serves a vision tower's varlen attention, paged prefill, paged decode and
cross-attention. With grouped-query attention (GQA), the query heads that share a KV head go through
it together, so each key is read once.

A step's prefills and its decodes are two launches. A prefill has a program for each tile of its
queries. A decode has one for each split of its keys (split-KV, or Flash-Decoding), and gets splits
in proportion to its keys. Each program finds its own task in the batch's tensors, so a launch
depends only on the numbers of rows and sequences, as a CUDA graph needs.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tectum_kernels.arithmetic import ceil_div
from tectum_kernels.gpu.fp8 import as_codes, decode_fp8
from tectum_kernels.interface import PagedBatch

_SMALLEST_DOT = 16
_MAX_HEAD_SIZE = 512  # The smallest tiles of a wider head would not fit in shared memory.
# However few the decodes, their keys are split among about two programs for each SM of an H100.
_PROGRAMS_WANTED = 256
_LEAST_SPLIT = tl.constexpr(16)  # In keys.
_SCAN = tl.constexpr(256)  # The sequences that a program looks through at a time.
_MERGE_SPLITS, _MERGE_WIDTH = 64, 128


class Tile(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: PagedBatch,
    head_size: int,
    page_size: int,
    generation: int,
) -> Tensor:
    """With a `page_size` of 0, keys and values have a row for each query instead of pages.

    `generation` is the GPU's major compute capability.
    """
    if head_size > _MAX_HEAD_SIZE:
        raise ValueError(f"the GPU kernels take heads of up to {_MAX_HEAD_SIZE}, not {head_size}")
    rows, width = queries.shape
    sequences = len(batch.row_starts) - 1
    kv_heads = len(keys) if page_size else keys.shape[1] // head_size
    heads = width // head_size
    queries_per_kv = heads // kv_heads
    query_bytes = queries.dtype.itemsize * head_size
    decodes = sequences if batch.most_rows == 1 else batch.decodes
    if not page_size:
        decodes = 0
    # tl.dot needs powers of two. A head of 72 or 80 is cut into a front of 64 and a back of 16,
    # which is less work than padding it to 128.
    front = max(_SMALLEST_DOT, 1 << (head_size.bit_length() - 1))
    back = max(_SMALLEST_DOT, triton.next_power_of_2(head_size - front)) if head_size > front else 0
    out = queries.new_empty(rows, width)

    def launch(tasks: int, tile: Tile, shares: int, *scratch: Tensor | None) -> None:
        _attend[tasks * kv_heads,](
            queries, as_codes(keys), as_codes(values), out, *scratch,
            batch.row_starts, batch.page_table, batch.key_ranges,
            queries.stride(0), keys.stride(0), values.stride(0), batch.page_table.stride(0),
            sequences, batch.key_ranges.shape[1] // 2, 2 if decodes else 1, shares,
            math.log2(math.e) / math.sqrt(head_size),
            KV_HEADS=kv_heads, QUERIES_PER_KV=queries_per_kv, HEAD=head_size, FRONT=front,
            BACK=back, PAGE=page_size, BLOCK_M=tile.queries, BLOCK_N=tile.keys,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    if prefills := sequences - decodes:
        tile = _prefill_tile(query_bytes, keys.dtype, generation)
        # Each prefill's last tile may be all but empty.
        tiles = ceil_div((rows - decodes) * queries_per_kv, tile.queries) + prefills - 1
        if batch.most_rows:
            tiles = min(tiles, prefills * ceil_div(batch.most_rows * queries_per_kv, tile.queries))
        launch(tiles, tile, 0, None, None, None)
    if decodes:
        shares = max(decodes, _PROGRAMS_WANTED // kv_heads)
        splits = shares + decodes - 1  # Each decode's count is rounded up.
        parts = queries.new_empty(splits, width, dtype=torch.float32)
        lse = queries.new_empty(splits, heads, dtype=torch.float32)
        places = queries.new_empty(sequences, 2, dtype=torch.int32)
        tile = _decode_tile(query_bytes, queries_per_kv, generation)
        launch(splits, tile, shares, parts, lse, places)
        _merge_splits[sequences, heads, ceil_div(head_size, _MERGE_WIDTH)](
            parts, lse, places, out, batch.row_starts,
            HEADS=heads, HEAD=head_size, SPLITS=_MERGE_SPLITS, WIDTH=_MERGE_WIDTH,
        )  # fmt: skip
    return out


def _prefill_tile(query_bytes: int, key_dtype: torch.dtype, generation: int) -> Tile:
    """Those for 16 bits on an H100 are the fastest of a sweep. The others are known only to fit."""
    if generation == 9 and key_dtype.itemsize == 2 and query_bytes <= 512:
        return Tile(128, 64, 8, 2) if query_bytes > 256 else Tile(128, 64, 4, 3)
    # Wide heads need smaller tiles, to fit in shared memory.
    if query_bytes > 1024:
        return Tile(16, 16, 4, 2)
    if query_bytes > 512:
        return Tile(32, 16, 8, 2)
    if query_bytes > 256:
        return Tile(32, 32, 4, 2)
    # FP8 is widened in registers, and sm_80 would run out of them.
    keys = 32 if key_dtype is torch.float8_e4m3fn else 64
    return Tile(128, keys, 8 if query_bytes > 128 else 4, 3)


def _decode_tile(query_bytes: int, queries_per_kv: int, generation: int) -> Tile:
    queries = max(_SMALLEST_DOT, triton.next_power_of_2(queries_per_kv))
    if query_bytes > 512:
        return Tile(queries, 16, 4, 2)
    return Tile(queries, 32 if query_bytes > 256 and generation != 9 else 64, 4, 2)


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
    features = tl.load(pointers, mask, other=0)
    if features.dtype == tl.uint8:
        features = decode_fp8(features)
    return features


@triton.jit
def _store(starts, present, value, FIRST: tl.constexpr, COUNT: tl.constexpr, HEAD: tl.constexpr):
    pointers, mask = _columns(starts, present, FIRST, COUNT, HEAD)
    tl.store(pointers, value, mask)


@triton.jit
def _sizes(query_start_loc, key_ranges, first, sequences, sets, least_rows, PER_ROW: tl.constexpr):
    """The work of some sequences: the queries of each prefill, or with a PER_ROW of 0 the keys of
    each decode."""
    numbers = first + tl.arange(0, _SCAN)
    exists = numbers < sequences
    first_rows = tl.load(query_start_loc + numbers, exists, other=0)
    rows = tl.load(query_start_loc + numbers + 1, exists, other=0) - first_rows
    if PER_ROW:
        sizes = tl.where(rows >= least_rows, rows * PER_ROW, 0)
    else:
        sizes = tl.zeros([_SCAN], tl.int32)
        for key_set in range(sets):
            ranges = key_ranges + (first_rows * sets + key_set) * 2
            sizes += tl.load(ranges + 1, rows == 1, other=0) - tl.load(ranges, rows == 1, other=0)
        sizes = tl.where(rows == 1, tl.maximum(sizes, 1), 0)  # With no keys, it must write zeros.
    return sizes


@triton.jit
def _find_task(
    task, size, query_start_loc, key_ranges, sequences, sets, least_rows, PER_ROW: tl.constexpr
):
    """Each sequence's work is cut into tasks of `size`. Returns the sequence of this one, the
    number of that sequence's first task, and how many it has: 0 if there is no such task."""
    found = tl.zeros([], tl.int64)
    passed = 0
    for first in range(0, sequences, _SCAN):
        sizes = _sizes(query_start_loc, key_ranges, first, sequences, sets, least_rows, PER_ROW)
        counts = tl.cdiv(sizes, size)
        starts = passed + tl.cumsum(counts, 0) - counts
        # The three numbers share a word, so that one reduction picks them all.
        numbers = (first + tl.arange(0, _SCAN)).to(tl.int64)
        words = numbers << 42 | starts.to(tl.int64) << 21 | counts.to(tl.int64)
        found += tl.sum(tl.where((starts <= task) & (task < starts + counts), words, 0), 0)
        if first + _SCAN < sequences:
            passed += tl.sum(counts, 0)
    low = (1 << 21) - 1
    return (found >> 42).to(tl.int32), (found >> 21 & low).to(tl.int32), (found & low).to(tl.int32)


@triton.jit(
    do_not_specialize=["table_stride", "sequences", "sets", "least_rows", "shares"],
    do_not_specialize_on_alignment=["query_start_loc", "block_table", "key_ranges"],
)
def _attend(
    queries, keys, values, out, parts, lse, places, query_start_loc, block_table, key_ranges,
    query_stride, key_stride: tl.int64, value_stride: tl.int64, table_stride,
    sequences, sets, least_rows, shares, scale,
    KV_HEADS: tl.constexpr, QUERIES_PER_KV: tl.constexpr, HEAD: tl.constexpr, FRONT: tl.constexpr,
    BACK: tl.constexpr, PAGE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """With `parts`, it takes the decodes, whose keys together make `shares` splits. Without, it
    takes the sequences that have at least `least_rows`."""
    tasks = tl.num_programs(0) // KV_HEADS
    if PAGE:
        task, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    else:  # A large image's keys fit in the L2 cache only if its heads take turns.
        task, kv_head = tl.program_id(0) % tasks, tl.program_id(0) // tasks
    kv_head = kv_head.to(tl.int64)
    if parts is None:
        # Under a causal mask the last rows have the most keys, so they are started first.
        task = tasks - 1 - task
        sequence, first_task, count = _find_task(
            task, BLOCK_M, query_start_loc, key_ranges, sequences, sets, least_rows, QUERIES_PER_KV
        )
        tile, split, splits = task - first_task, 0, 1
    else:
        total = 0
        for first in range(0, sequences, _SCAN):
            total += tl.sum(_sizes(query_start_loc, key_ranges, first, sequences, sets, 0, 0), 0)
        size = tl.maximum(tl.cdiv(total, shares), _LEAST_SPLIT)
        sequence, first_task, count = _find_task(
            task, size, query_start_loc, key_ranges, sequences, sets, 0, 0
        )
        tile, split, splits = 0, task - first_task, count
    if count == 0:
        return
    first_row = tl.load(query_start_loc + sequence)
    end_row = tl.load(query_start_loc + sequence + 1)
    numbers = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = (first_row + numbers // QUERIES_PER_KV).to(tl.int64)
    heads = kv_head * QUERIES_PER_KV + numbers % QUERIES_PER_KV
    live = rows < end_row

    query_starts = queries + rows * query_stride + heads * HEAD
    query_front = _load(query_starts, live, 0, FRONT, HEAD)
    dtype = query_front.dtype
    acc_front = tl.zeros([BLOCK_M, FRONT], tl.float32)
    if BACK:
        query_back = _load(query_starts, live, FRONT, BACK, HEAD)
        acc_back = tl.zeros([BLOCK_M, BACK], tl.float32)
    # The state of the online softmax. The running maximum starts finite: at minus infinity,
    # (old - new) would be NaN for as long as every key so far is masked.
    running_max = tl.full([BLOCK_M], -1e30, tl.float32)
    running_sum = tl.zeros([BLOCK_M], tl.float32)

    for key_set in range(sets):
        table = block_table + (sequence * sets + key_set) * table_stride
        ranges = key_ranges + (rows * sets + key_set) * 2
        first_key, end_key = tl.load(ranges, live, other=0), tl.load(ranges + 1, live, other=0)
        # No key outside the rows' ranges is read: it may be NaN, which a weight of 0 keeps.
        has_keys = first_key < end_key
        highest = tl.max(tl.where(has_keys, end_key, 0), 0)
        lowest = tl.min(tl.where(has_keys, first_key, highest), 0)
        span = tl.cdiv(highest - lowest, splits)
        begin = lowest + split * span
        end = tl.minimum(highest, begin + span)
        end_key = tl.minimum(end_key, end)
        # The blocks that every row sees whole need no mask, so they get a loop of their own. The
        # other loop takes the blocks on both sides of them.
        latest_start = tl.maximum(begin, tl.max(first_key, 0))
        earliest_end = tl.min(tl.where(live, end_key, end), 0)
        first_whole = begin + tl.cdiv(latest_start - begin, BLOCK_N) * BLOCK_N
        whole = tl.maximum(tl.minimum(end, earliest_end) - first_whole, 0) // BLOCK_N * BLOCK_N

        for masked in tl.static_range(2):
            for offset in range(0, end - begin - whole if masked else whole, BLOCK_N):
                if masked:
                    start = begin + offset + tl.where(begin + offset < first_whole, 0, whole)
                else:
                    start = first_whole + offset
                key = start + tl.arange(0, BLOCK_N)
                present = key < end if masked else tl.full([BLOCK_N], True, tl.int1)
                if PAGE:
                    page = tl.load(table + key // PAGE, present, other=0).to(tl.int64)
                    key_starts = keys + kv_head * key_stride + (page * PAGE + key % PAGE) * HEAD
                    value_starts = (
                        values + kv_head * value_stride + (page * PAGE + key % PAGE) * HEAD
                    )
                else:
                    key_rows = (first_row + key).to(tl.int64)
                    key_starts = keys + key_rows * key_stride + kv_head * HEAD
                    value_starts = values + key_rows * value_stride + kv_head * HEAD

                key_front = _load(key_starts, present, 0, FRONT, HEAD).to(dtype)
                scores = tl.dot(query_front, tl.trans(key_front), input_precision="ieee")
                if BACK:
                    key_back = _load(key_starts, present, FRONT, BACK, HEAD).to(dtype)
                    scores = tl.dot(query_back, tl.trans(key_back), scores, input_precision="ieee")
                if masked:
                    seen = (first_key[:, None] <= key[None, :]) & (key[None, :] < end_key[:, None])
                    scores = tl.where(seen, scores, -float("inf"))
                new_max = tl.maximum(running_max, tl.max(scores, 1) * scale)
                rescale = tl.exp2(running_max - new_max)
                probs = tl.exp2(scores * scale - new_max[:, None])
                running_max = new_max
                running_sum = running_sum * rescale + tl.sum(probs, 1)

                narrow = probs.to(dtype)
                value_front = _load(value_starts, present, 0, FRONT, HEAD).to(dtype)
                acc_front = tl.dot(
                    narrow, value_front, acc_front * rescale[:, None], input_precision="ieee"
                )
                if BACK:
                    value_back = _load(value_starts, present, FRONT, BACK, HEAD).to(dtype)
                    acc_back = tl.dot(
                        narrow, value_back, acc_back * rescale[:, None], input_precision="ieee"
                    )

    running_sum = tl.where(running_sum == 0, 1.0, running_sum)  # A row with no keys gives zeros.
    acc_front /= running_sum[:, None]
    starts = out + (rows * (KV_HEADS * QUERIES_PER_KV) + heads) * HEAD
    _store(starts, live & (splits == 1), acc_front, 0, FRONT, HEAD)
    if BACK:
        acc_back /= running_sum[:, None]
        _store(starts, live & (splits == 1), acc_back, FRONT, BACK, HEAD)
    if parts is not None:
        own = task * (KV_HEADS * QUERIES_PER_KV) + heads
        _store(parts + own * HEAD, live & (splits > 1), acc_front, 0, FRONT, HEAD)
        if BACK:
            _store(parts + own * HEAD, live & (splits > 1), acc_back, FRONT, BACK, HEAD)
        tl.store(lse + own, running_max + tl.log2(running_sum), live)
        tl.store(places + 2 * sequence, first_task)
        tl.store(places + 2 * sequence + 1, splits)


@triton.jit(do_not_specialize_on_alignment=["query_start_loc"])
def _merge_splits(
    parts, lse, places, out, query_start_loc,
    HEADS: tl.constexpr, HEAD: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Weighs each split's result by its log-sum-exp, like vLLM's merge_attn_states."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    row = tl.load(query_start_loc + sequence)
    is_decode = tl.load(query_start_loc + sequence + 1) == row + 1
    first, splits = tl.load(places + 2 * sequence), tl.load(places + 2 * sequence + 1)
    if not is_decode or splits == 1:
        return
    features = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)
    running_max, running_sum, total = -1e30, 0.0, tl.zeros([WIDTH], tl.float32)
    for start in range(0, splits, SPLITS):
        numbers = start + tl.arange(0, SPLITS)
        own = (first + numbers) * HEADS + head
        logs = tl.load(lse + own, numbers < splits, other=-float("inf"))
        mask = (numbers < splits)[:, None] & (features < HEAD)[None, :]
        sums = tl.load(parts + own[:, None] * HEAD + features[None, :], mask, other=0.0)
        new_max = tl.maximum(running_max, tl.max(logs, 0))
        rescale, shares = tl.exp2(running_max - new_max), tl.exp2(logs - new_max)
        total = total * rescale + tl.sum(sums * shares[:, None], 0)
        running_max, running_sum = new_max, running_sum * rescale + tl.sum(shares, 0)
    own_out = out + (row.to(tl.int64) * HEADS + head) * HEAD
    tl.store(own_out + features, total / running_sum, features < HEAD)
