"""The gated delta rule for prefills: a chunk of rows at a time, on the matrix units.

With G the running sum of the log decays in a chunk, D[t, j] = exp(G[t] - G[j]) for j <= t, and S
the state before the chunk, the rows' corrections U and their results are

    (I + beta * (K @ K.T * D, below the diagonal)) @ U = beta * (V - exp(G) * K @ S)
    out = exp(G) * Q @ S + (Q @ K.T * D) @ U

Only S ties a chunk to the one before. So a first kernel takes all chunks at once, and works out
what does not depend on S: the inverse that solves for U, the scores Q @ K.T * D, and each row's
scales. A second goes down each sequence, with the state in float32 registers from its first chunk
to its last.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tectum_kernels.gpu.delta_rule import softplus
from tectum_kernels.gpu.states import BATCH_ARGUMENTS, state_arguments, state_places
from tectum_kernels.recurrent import DeltaRuleWeights, StateBatch, StatePages

# These three are the fastest of a sweep on an H100.
_CHUNK = 32
_PREPARE_WARPS = 1
_TILE = (32, 4, 3)  # The second kernel's value features, warps and stages.
_MAX_KEY_SIZE = 128  # Wider keys would not fit in registers.
# The sequences are dealt out to so many sets of programs. A few sets fill a GPU, and one for each
# sequence would mostly find a decode and leave.
_LANES = 4
_SCAN = tl.constexpr(256)  # The sequences that a program looks through at a time.
# A row's scales: of K @ S, of Q @ S and of its part in the next state, and its chunk's whole decay.
_SCALES = tl.constexpr(4)


def takes(values: Tensor, weights: DeltaRuleWeights) -> bool:
    """Float32 has no matrix units."""
    return values.dtype.itemsize == 2 and weights.key_head_size <= _MAX_KEY_SIZE


def fill_in_prefills(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    a: Tensor,
    b: Tensor,
    weights: DeltaRuleWeights,
    state: StatePages,
    batch: StateBatch,
    out: Tensor,
) -> None:
    """The results and the states of the sequences that have several rows."""
    (rows, heads), key_size, sequences = a.shape, weights.key_head_size, len(batch.sources)
    value_size = values.shape[1] // heads
    solvers, scores = a.new_empty(2, heads, rows, _CHUNK, dtype=torch.float32)
    scales = a.new_empty(heads, _SCALES.value, rows, dtype=torch.float32)
    shapes = {
        "VALUES_PER_KEY": heads * key_size // keys.shape[1],
        "KEY": key_size,
        "BLOCK_K": max(16, triton.next_power_of_2(key_size)),
        "CHUNK": _CHUNK,
    }
    _prepare_chunks[(rows // _CHUNK + sequences) * heads,](
        queries, keys, a, b, weights.decay_rate, weights.dt_bias, solvers, scores, scales,
        batch.row_starts, sequences, rows, queries.stride(0), keys.stride(0), a.stride(0),
        b.stride(0), key_size**-0.5, **shapes, HEADS=heads, LEVELS=_CHUNK.bit_length() - 1,
        num_warps=_PREPARE_WARPS,
    )  # fmt: skip
    block_v, warps, stages = _TILE
    _chunked_delta_rule[triton.cdiv(value_size, block_v), heads, min(sequences, _LANES)](
        queries, keys, values, solvers, scores, scales, out,
        batch.row_starts, batch.sources, batch.targets, sequences, rows,
        queries.stride(0), keys.stride(0), values.stride(0),
        batch.sources.stride(0), batch.targets.stride(0), **state_arguments(state), **shapes,
        HEADS=heads, VALUE=value_size, BLOCK_V=block_v, STAGES=stages, num_warps=warps,
    )  # fmt: skip


@triton.jit
def _find_chunk(task, query_start_loc, sequences, CHUNK: tl.constexpr):
    """The first row of a task's chunk, and its sequence's bounds. The chunk may lie past them.

    Sequence s has the tasks from `first row // CHUNK + s` on, which is enough for any lengths.
    """
    sequence = -1
    for first in range(0, sequences, _SCAN):
        numbers = first + tl.arange(0, _SCAN)
        first_tasks = tl.load(query_start_loc + numbers, numbers < sequences) // CHUNK + numbers
        sequence += tl.sum(((numbers < sequences) & (first_tasks <= task)).to(tl.int32), 0)
    first_row = tl.load(query_start_loc + sequence)
    start = first_row + (task - first_row // CHUNK - sequence) * CHUNK
    return start, first_row, tl.load(query_start_loc + sequence + 1)


@triton.jit
def _inverse(lower, CHUNK: tl.constexpr, LEVELS: tl.constexpr):
    """Of I + lower, by blocks that double in size. A power series would cancel badly when the keys
    are alike."""
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where(rows ^ columns == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((rows ^ columns) >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners), inverse)
    return inverse


@triton.jit
def _inverse_norms(products, CHUNK: tl.constexpr):
    """Of the rows of X, from X @ X.T, which takes fewer registers than X does in float32."""
    numbers = tl.arange(0, CHUNK)
    return tl.rsqrt(tl.sum(tl.where(numbers[:, None] == numbers[None, :], products, 0.0), 1) + 1e-6)


@triton.jit
def _round_to_tf32(x):
    """The matrix units would cut the last 13 bits off, which makes every product a little small."""
    return ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["query_start_loc", "sequences", "all_rows"])
def _prepare_chunks(
    queries, keys, a, b, decay_rates, dt_biases, solvers, scores, scales, query_start_loc,
    sequences, all_rows, query_stride, key_stride, a_stride, b_stride, scale,
    HEADS: tl.constexpr, VALUES_PER_KEY: tl.constexpr, KEY: tl.constexpr, BLOCK_K: tl.constexpr,
    CHUNK: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    task, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    start, first_row, end_row = _find_chunk(task, query_start_loc, sequences, CHUNK)
    if start >= end_row or end_row - first_row == 1:
        return
    numbers, features = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)[None, :]
    rows = (start + numbers).to(tl.int64)
    live = rows < end_row
    columns, has_key = head // VALUES_PER_KEY * KEY + features, live[:, None] & (features < KEY)
    q = tl.load(queries + rows[:, None] * query_stride + columns, has_key, other=0.0)
    k = tl.load(keys + rows[:, None] * key_stride + columns, has_key, other=0.0)
    dt = tl.load(a + rows * a_stride + head, live, other=0.0).to(tl.float32)
    beta = tl.sigmoid(tl.load(b + rows * b_stride + head, live, other=0.0).to(tl.float32))
    log_decays = -tl.load(decay_rates + head) * softplus(dt + tl.load(dt_biases + head))
    logs = tl.cumsum(tl.where(live, log_decays, 0.0), 0)
    last = tl.min(logs, 0)

    # Queries and keys are scaled to length 1 outside the products, which stay exact.
    q_scales = _inverse_norms(tl.dot(q, tl.trans(q)), CHUNK) * scale
    key_products = tl.dot(k, tl.trans(k))
    k_scales = _inverse_norms(key_products, CHUNK)
    own_scales = scales + head.to(tl.int64) * _SCALES * all_rows + rows
    tl.store(own_scales, tl.exp(logs) * k_scales, live)
    tl.store(own_scales + all_rows, tl.exp(logs) * q_scales, live)
    tl.store(own_scales + 2 * all_rows, tl.exp(last - logs) * k_scales, live)
    tl.store(own_scales + 3 * all_rows, tl.exp(last), live)

    is_earlier, is_seen = numbers[None, :] < numbers[:, None], numbers[None, :] <= numbers[:, None]
    decays = tl.exp(tl.where(is_earlier, logs[:, None] - logs[None, :], 0.0)) * k_scales[None, :]
    places = (head.to(tl.int64) * all_rows + rows[:, None]) * CHUNK + numbers[None, :]
    own_scores = tl.where(is_seen, tl.dot(q, tl.trans(k)) * decays * q_scales[:, None], 0.0)
    tl.store(scores + places, _round_to_tf32(own_scores), live[:, None])
    lower = tl.where(is_earlier, key_products * decays * (beta * k_scales)[:, None], 0.0)
    solver = _inverse(lower, CHUNK, LEVELS) * beta[None, :]
    tl.store(solvers + places, _round_to_tf32(solver), live[:, None])


@triton.jit
def _precise_dot(wide, narrow, total):
    """`wide` is float32. It is taken as the sum of two 16-bit numbers, so that little is lost."""
    high = wide.to(narrow.dtype)
    low = (wide - high.to(tl.float32)).to(narrow.dtype)
    return tl.dot(high, narrow, tl.dot(low, narrow, total))


@triton.jit
def _tile_places(
    memory, page_stride, table, row_starts, present,
    PAGES: tl.constexpr, PAGE: tl.constexpr, KEY: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`state_places` of some rows of a state, as [rows, runs, floats of a run].

    No run crosses a page, so each needs one address. One for each float would spill registers.
    """
    RUN: tl.constexpr = min(16, KEY & -KEY)
    firsts = RUN * tl.arange(0, BLOCK_K // RUN)[None, :]
    pointers, exists = state_places(
        memory, page_stride, table, row_starts + firsts, present & (firsts < KEY), PAGES, PAGE
    )
    return pointers[:, :, None] + tl.arange(0, RUN)[None, None, :], exists[:, :, None]


@triton.jit(do_not_specialize=[*BATCH_ARGUMENTS, "sequences", "all_rows"])
def _chunked_delta_rule(
    queries, keys, values, solvers, scores, scales, out, query_start_loc, sources, targets,
    sequences, all_rows, query_stride, key_stride, value_stride, source_stride, target_stride,
    memory, offset, page_stride: tl.int64, PAGES: tl.constexpr, PAGE: tl.constexpr,
    HEADS: tl.constexpr, VALUES_PER_KEY: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """It computes the transposes of the equations, since a state is [value, key features]."""
    head, numbers = tl.program_id(1), tl.arange(0, CHUNK)
    key_features = tl.arange(0, BLOCK_K)[None, :]
    value_features = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    key_columns = head // VALUES_PER_KEY * KEY + key_features
    value_columns = head * VALUE + value_features
    is_key, is_value = key_features < KEY, value_features < VALUE
    head_scales = scales + head.to(tl.int64) * _SCALES * all_rows

    for sequence in tl.range(tl.program_id(2), sequences, tl.num_programs(2), disable_licm=True):
        first_row = tl.load(query_start_loc + sequence)
        end_row = tl.load(query_start_loc + sequence + 1)
        if end_row - first_row > 1:
            before, exists = _tile_places(
                memory, page_stride, sources + sequence * source_stride,
                offset + value_columns * KEY, is_value, PAGES, PAGE, KEY, BLOCK_K,
            )  # fmt: skip
            state = tl.load(before, exists, other=0.0).reshape(BLOCK_V, BLOCK_K)
            for start in tl.range(first_row, end_row, CHUNK, num_stages=STAGES):
                # The rows past the end are all zeros, so they add nothing to the state.
                live, rows = start + numbers < end_row, (start + numbers).to(tl.int64)
                has_key, has_value = live[:, None] & is_key, is_value & live[None, :]
                q = tl.load(queries + rows[:, None] * query_stride + key_columns, has_key, 0.0)
                k = tl.load(keys + rows[:, None] * key_stride + key_columns, has_key, 0.0)
                v = tl.load(values + rows[None, :] * value_stride + value_columns, has_value, 0.0)
                places = (head.to(tl.int64) * all_rows + rows[:, None]) * CHUNK + numbers[None, :]
                solver = tl.load(solvers + places, live[:, None], 0.0)
                own_scores = tl.load(scores + places, live[:, None], 0.0)
                key_scales = tl.load(head_scales + rows, live, 0.0)[None, :]
                query_scales = tl.load(head_scales + all_rows + rows, live, 0.0)[None, :]
                update_scales = tl.load(head_scales + 2 * all_rows + rows, live, 0.0)[None, :]
                decay = tl.load(head_scales + 3 * all_rows + start)

                recalled = _precise_dot(state, tl.trans(k), None) * key_scales
                result = _precise_dot(state, tl.trans(q), None) * query_scales
                corrections = tl.dot(v.to(tl.float32) - recalled, tl.trans(solver))
                result = tl.dot(corrections, tl.trans(own_scores), result)
                state = _precise_dot(corrections * update_scales, k, state * decay)
                tl.store(out + rows[None, :] * (HEADS * VALUE) + value_columns, result, has_value)
            after, exists = _tile_places(
                memory, page_stride, targets + sequence * target_stride,
                offset + value_columns * KEY, is_value, PAGES, PAGE, KEY, BLOCK_K,
            )  # fmt: skip
            tl.store(after, state.reshape(after.shape), exists)
