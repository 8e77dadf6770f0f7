"""Penalties, temperature, min-p, top-k, top-p and the draw, in Triton and with no sort.

A first kernel finds the maximum and the total weight of each chunk of a row. A row with no filter
then draws a chunk, and a token in it. A row with a filter collects the few tokens that could pass
it, and finds the least logit to keep by bisection.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tectum_kernels.arithmetic import ceil_div
from tectum_kernels.sampling import IN_OUTPUT, SamplingRow

_CHUNK = 2048
_IN_OUTPUT = tl.constexpr(IN_OUTPUT)
_COLUMNS = tl.constexpr(len(SamplingRow._fields))
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _REPETITION, _PRESENCE, _FREQUENCY, _COUNTS_ROW, _POINT = (
    tl.constexpr(column) for column in range(len(SamplingRow._fields))
)
_LEAST_KEY = tl.constexpr(-(2**31))


def sample(logits: Tensor, settings: Tensor, token_counts: Tensor) -> tuple[Tensor, Tensor]:
    rows, vocab_size = logits.shape
    chunk = min(_CHUNK, triton.next_power_of_2(vocab_size))
    chunks = ceil_div(vocab_size, chunk)
    summaries = logits.new_empty(rows, chunks, 2)
    candidates = logits.new_empty(rows, 2, vocab_size)
    token_ids, max_logits = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows)
    inputs = logits, settings, token_counts, summaries
    _summarize_chunks[rows, chunks](*inputs, logits.stride(0), VOCAB=vocab_size, CHUNK=chunk)
    _draw_token[rows,](
        *inputs, candidates, token_ids, max_logits, logits.stride(0),
        VOCAB=vocab_size, CHUNK=chunk, CHUNKS=triton.next_power_of_2(max(2, chunks)), num_warps=8,
    )  # fmt: skip
    return token_ids, max_logits


@triton.jit
def _setting(own, COLUMN: tl.constexpr):
    return tl.load(own + COLUMN).to(tl.float32)


@triton.jit
def _penalized(logits, own, token_counts, chunk, VOCAB: tl.constexpr, CHUNK: tl.constexpr):
    """A chunk of a row's logits, after its penalties."""
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    x = tl.load(logits + tokens, tokens < VOCAB, other=-float("inf"))
    counts_row = tl.load(own + _COUNTS_ROW).to(tl.int64)
    has_counts = (tokens < VOCAB) & (counts_row >= 0)
    counts = tl.load(token_counts + counts_row * VOCAB + tokens, has_counts, other=0)
    repetition = _setting(own, _REPETITION)
    x *= tl.where(counts > 0, tl.where(x > 0, 1 / repetition, repetition), 1.0)
    in_output = counts // _IN_OUTPUT
    penalty = _setting(own, _PRESENCE) + _setting(own, _FREQUENCY) * in_output
    return x - tl.where(in_output > 0, penalty, 0.0)


@triton.jit
def _weights(x, top, temperature):
    """Unnormalized probabilities. A chunk may be all minus infinity, and so may its top."""
    return tl.exp(tl.where(x == top, 0.0, x - top) * (1 / temperature))


@triton.jit
def _summarize_chunks(
    logits, settings, token_counts, summaries, stride, VOCAB: tl.constexpr, CHUNK: tl.constexpr
):
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    own = settings + row * _COLUMNS
    x = _penalized(logits + row * stride, own, token_counts, chunk, VOCAB, CHUNK)
    top = tl.max(x, 0)
    summary = summaries + 2 * (row * tl.num_programs(1) + chunk)
    tl.store(summary, top)
    tl.store(summary + 1, tl.sum(_weights(x, top, _setting(own, _TEMPERATURE)), 0))


@triton.jit
def _pick(weights, target, SIZE: tl.constexpr):
    """The index at which the weights' sum passes the target, or else the last that has any."""
    indices = tl.arange(0, SIZE)
    has_passed = (tl.cumsum(weights, 0) > target) & (weights > 0)
    first = tl.min(tl.where(has_passed, indices, SIZE), 0)
    return tl.minimum(first, tl.max(tl.where(weights > 0, indices, 0), 0))


@triton.jit
def _ordered(x):
    """Whole numbers that are in the order of these floats."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _kept_weights(values, start, count, least, top, temperature, CHUNK: tl.constexpr):
    """Of some candidates: 0 below `least`, and else the weight, or 1 if there is no temperature."""
    places = start + tl.arange(0, CHUNK)
    x = tl.load(values + places, places < count, other=-float("inf"))
    is_kept = (places < count) & (_ordered(x) >= least)
    if temperature is None:
        weights = is_kept.to(tl.float32)
    else:
        weights = tl.where(is_kept, _weights(x, top, temperature), 0.0)
    return weights


@triton.jit
def _total_kept(values, count, least, top, temperature, CHUNK: tl.constexpr):
    sums = tl.zeros([CHUNK], tl.float32)
    for start in range(0, count, CHUNK):
        sums += _kept_weights(values, start, count, least, top, temperature, CHUNK)
    return tl.sum(sums, 0)


@triton.jit
def _bisect(values, count, wanted, top, temperature, CHUNK: tl.constexpr):
    """The greatest `least` that keeps a total of `wanted`. Ties are thus kept together."""
    least = tl.full([], _LEAST_KEY, tl.int64)
    step = tl.full([], 2**31, tl.int64)
    for _ in range(32):
        total = _total_kept(values, count, (least + step).to(tl.int32), top, temperature, CHUNK)
        least = tl.where(total >= wanted, least + step, least)
        step >>= 1
    return tl.minimum(least.to(tl.int32), _ordered(top))


@triton.jit
def _draw_filtered(
    logits, own, token_counts, summaries, values, maxima, top, total,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    temperature, top_k = _setting(own, _TEMPERATURE), _setting(own, _TOP_K)
    top_p, min_p = _setting(own, _TOP_P), _setting(own, _MIN_P)
    only_top_p = (top_k == 0) & (min_p == 0)
    # All tokens of less weight than this, together, weigh too little to reach into the nucleus.
    least_weight = tl.where(only_top_p, (1 - top_p) * total / VOCAB, min_p)
    floor = top + temperature * tl.log(tl.maximum(least_weight, 1e-37))
    floor = tl.where(least_weight > 0, floor, -float("inf"))
    # At least k tokens are as large as the k-th largest of the chunks' maxima.
    as_large = tl.sum((maxima[None, :] >= maxima[:, None]).to(tl.float32), 1)
    kth = tl.max(tl.where(as_large >= top_k, maxima, -float("inf")), 0)
    floor = tl.where(top_k > 0, tl.maximum(floor, kth), floor)

    # The candidates stay in the order of the vocabulary, in which the host draws too.
    count, token_ids = 0, values + VOCAB
    for chunk in range(tl.cdiv(VOCAB, CHUNK)):
        if tl.load(summaries + 2 * chunk) >= floor:
            x = _penalized(logits, own, token_counts, chunk, VOCAB, CHUNK)
            passes = (x >= floor) & (x > -float("inf"))
            places = count + tl.cumsum(passes.to(tl.int32), 0) - 1
            tl.store(values + places, x, passes)
            tl.store(token_ids + places, chunk * CHUNK + tl.arange(0, CHUNK), passes)
            count += tl.sum(passes.to(tl.int32), 0)
    tl.debug_barrier()  # Each thread goes on to read what others have stored.

    least = tl.full([], _LEAST_KEY, tl.int32)
    if top_k > 0:
        least = _bisect(values, count, top_k, top, None, CHUNK)
    if top_p < 1:
        total = tl.where(
            only_top_p, total, _total_kept(values, count, least, top, temperature, CHUNK)
        )
        least = tl.maximum(least, _bisect(values, count, top_p * total, top, temperature, CHUNK))

    target = _setting(own, _POINT) * _total_kept(values, count, least, top, temperature, CHUNK)
    place = 0
    for start in range(0, count, CHUNK):
        weights = _kept_weights(values, start, count, least, top, temperature, CHUNK)
        mass = tl.sum(weights, 0)
        if target >= 0 and mass > 0:
            place = start + _pick(weights, target, CHUNK)
        target -= mass
    return tl.load(token_ids + place).to(tl.int32)


@triton.jit
def _draw_token(
    logits, settings, token_counts, summaries, candidates, token_ids, max_logits, stride,
    VOCAB: tl.constexpr, CHUNK: tl.constexpr, CHUNKS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    own, logits = settings + row * _COLUMNS, logits + row * stride
    summaries += 2 * row * tl.cdiv(VOCAB, CHUNK)
    chunks = tl.arange(0, CHUNKS)
    exists = chunks * CHUNK < VOCAB
    maxima = tl.load(summaries + 2 * chunks, exists, other=-float("inf"))
    top, temperature = tl.max(maxima, 0), _setting(own, _TEMPERATURE)
    masses = tl.load(summaries + 2 * chunks + 1, exists, other=0.0)
    masses *= _weights(maxima, top, temperature)
    total = tl.sum(masses, 0)
    top = tl.where(total != total, total, top)  # tl.max passes over a NaN, and a sum does not.
    has_filter = (_setting(own, _TOP_K) > 0) | (_setting(own, _TOP_P) < 1)
    has_filter |= _setting(own, _MIN_P) > 0

    if has_filter and tl.abs(top) < float("inf"):
        token = _draw_filtered(
            logits, own, token_counts, summaries, candidates + 2 * row * VOCAB, maxima, top, total,
            VOCAB, CHUNK, CHUNKS,
        )  # fmt: skip
    else:
        target = _setting(own, _POINT) * total
        chunk = _pick(masses, target, CHUNKS)
        target -= tl.sum(tl.where(chunks < chunk, masses, 0.0), 0)
        x = _penalized(logits, own, token_counts, chunk, VOCAB, CHUNK)
        token = chunk * CHUNK + _pick(_weights(x, top, temperature), target, CHUNK)
    token = tl.minimum(token, VOCAB - 1)
    tl.store(token_ids + row, token)
    tl.store(max_logits + row, top)
    counts_row = tl.load(own + _COUNTS_ROW).to(tl.int64)
    tl.atomic_add(token_counts + counts_row * VOCAB + token, _IN_OUTPUT, counts_row >= 0)
