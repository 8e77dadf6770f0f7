"""FlashAttention in Triton, with a range of keys for each row.

One kernel serves a vision tower's varlen attention, paged prefill, paged decode and
cross-attention. With grouped-query attention (GQA), the query heads that share a KV head go through
it together, so each key is read once.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tectum_kernels.gpu.fp8 import as_codes, decode_fp8
from tectum_kernels.interface import PagedBatch

_SMALLEST_DOT = 16
_MAX_HEAD_SIZE = 512  # The smallest tiles of a wider head would not fit in shared memory.
# A decode step splits its keys (split-KV, or Flash-Decoding) until there are about this many
# programs, which is two for each SM of an H100.
_PROGRAMS_WANTED = 256
_MAX_SPLITS = 64
_MERGE_WIDTH = 128


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch, head_size: int, page_size: int
) -> Tensor:
    """With a `page_size` of 0, keys and values have a row for each query instead of pages."""
    if head_size > _MAX_HEAD_SIZE:
        raise ValueError(f"the GPU kernels take heads of up to {_MAX_HEAD_SIZE}, not {head_size}")
    rows, width = queries.shape
    sequences = len(batch.row_starts) - 1
    kv_heads = len(keys) if page_size else keys.shape[1] // head_size
    heads = width // head_size
    queries_per_kv = heads // kv_heads
    max_queries = (batch.most_rows or rows) * queries_per_kv
    block_m, block_n, stages = _tile(queries.dtype.itemsize * head_size, keys.dtype)
    block_m = min(block_m, max(_SMALLEST_DOT, triton.next_power_of_2(max_queries)))
    splits = 1
    if page_size and batch.most_rows == 1:
        splits = min(
            _MAX_SPLITS,
            triton.next_power_of_2(triton.cdiv(_PROGRAMS_WANTED, sequences * kv_heads)),
        )
    # tl.dot needs powers of two. A head of 72 or 80 is cut into a front of 64 and a back of 16,
    # which is less work than padding it to 128.
    front = max(_SMALLEST_DOT, 1 << (head_size.bit_length() - 1))
    back = max(_SMALLEST_DOT, triton.next_power_of_2(head_size - front)) if head_size > front else 0

    out = queries.new_empty(rows, width)
    # With one split the kernel writes straight to `out`, and writes no log-sum-exp.
    parts = lse = out
    if splits > 1:
        parts = queries.new_empty(rows, width * splits, dtype=torch.float32)
        lse = queries.new_empty(rows, heads * splits, dtype=torch.float32)
    _attend[triton.cdiv(max_queries, block_m) * splits, sequences, kv_heads](
        queries, as_codes(keys), as_codes(values), parts, lse,
        batch.row_starts, batch.page_table, batch.key_ranges,
        queries.stride(0), keys.stride(0), values.stride(0), batch.page_table.stride(0),
        batch.key_ranges.shape[1] // 2, math.log2(math.e) / math.sqrt(head_size),
        QUERIES_PER_KV=queries_per_kv, HEAD=head_size, FRONT=front, BACK=back, PAGE=page_size,
        SPLITS=splits, BLOCK_M=block_m, BLOCK_N=block_n,
        num_warps=8 if block_m * head_size > 128 * 64 else 4, num_stages=stages,
    )  # fmt: skip
    if splits > 1:
        _merge_splits[rows * heads, triton.cdiv(head_size, _MERGE_WIDTH)](
            parts, lse, out, HEAD=head_size, SPLITS=splits, WIDTH=_MERGE_WIDTH
        )
    return out


def _tile(query_bytes: int, key_dtype: torch.dtype) -> tuple[int, int, int]:
    """The queries and the keys that a program takes at a time, and the stages of its pipeline."""
    # Wide heads need smaller tiles, to fit in shared memory.
    if query_bytes > 1024:
        return 16, 16, 2
    if query_bytes > 512:
        return 32, 16, 2
    if query_bytes > 256:
        return 32, 32, 2
    # FP8 is widened in registers, and sm_80 would run out of them.
    return 128, 32 if key_dtype is torch.float8_e4m3fn else 64, 3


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


@triton.jit(do_not_specialize=["table_stride"])  # It would recompile as block tables grow.
def _attend(
    queries, keys, values, out, lse, query_start_loc, block_table, key_ranges,
    query_stride, key_stride, value_stride, table_stride, sets, scale,
    QUERIES_PER_KV: tl.constexpr, HEAD: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr,
    PAGE: tl.constexpr, SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    # Under a causal mask the last rows have the most keys, so they are started first.
    task = tl.num_programs(0) - 1 - tl.program_id(0)
    split = task % SPLITS
    sequence = tl.program_id(1)
    kv_head = tl.program_id(2).to(tl.int64)
    first_row = tl.load(query_start_loc + sequence)
    end_row = tl.load(query_start_loc + sequence + 1)
    if task // SPLITS * BLOCK_M >= (end_row - first_row) * QUERIES_PER_KV:
        return
    numbers = task // SPLITS * BLOCK_M + tl.arange(0, BLOCK_M)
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
        span = tl.cdiv(highest - lowest, SPLITS * BLOCK_N) * BLOCK_N
        begin = lowest + split * span
        end = tl.minimum(highest, begin + span)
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
    places = (rows * tl.num_programs(2) * QUERIES_PER_KV + heads) * SPLITS + split
    _store(out + places * HEAD, live, acc_front / running_sum[:, None], 0, FRONT, HEAD)
    if BACK:
        _store(out + places * HEAD, live, acc_back / running_sum[:, None], FRONT, BACK, HEAD)
    if SPLITS > 1:
        tl.store(lse + places, running_max + tl.log2(running_sum), live)


@triton.jit
def _merge_splits(parts, lse, out, HEAD: tl.constexpr, SPLITS: tl.constexpr, WIDTH: tl.constexpr):
    """Weighs each split's result by its log-sum-exp, like vLLM's merge_attn_states."""
    head = tl.program_id(0).to(tl.int64)
    places = head * SPLITS + tl.arange(0, SPLITS)
    features = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    logs = tl.load(lse + places)
    shares = tl.exp2(logs - tl.max(logs, 0))
    sums = tl.load(
        parts + places[:, None] * HEAD + features[None, :], features[None, :] < HEAD, other=0.0
    )
    tl.store(
        out + head * HEAD + features,
        tl.sum(sums * shares[:, None], 0) / tl.sum(shares, 0),
        features < HEAD,
    )
