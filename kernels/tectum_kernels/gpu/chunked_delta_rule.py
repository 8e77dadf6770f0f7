"""The gated delta rule for prefills: a chunk of rows at a time, on the matrix units.

With G the running sum of the log decays in a chunk, D[t, j] = exp(G[t] - G[j]) for j <= t, and S
the state before the chunk, the rows' corrections U and their results are

    (I + beta * (K @ K.T * D, below the diagonal)) @ U = beta * (V - exp(G) * K @ S)
    out = exp(G) * Q @ S + (Q @ K.T * D) @ U

The state stays in float32 registers from the first chunk to the last.
"""

import triton
import triton.language as tl
from torch import Tensor

from tectum_kernels.gpu.delta_rule import softplus
from tectum_kernels.gpu.states import BATCH_ARGUMENTS, state_arguments, state_places
from tectum_kernels.recurrent import DeltaRuleWeights, StateBatch, StatePages

# Rows, value features and warps. Longer chunks spill more registers, and one that was tried on
# an H100 under Triton 3.6 ended in an illegal address.
_TILE = (16, 32, 4)
_MAX_KEY_SIZE = 128  # Wider keys would not fit in registers.
# The sequences are dealt out to so many sets of programs. One set about fills a GPU, and one for
# each sequence would mostly find a decode and leave.
_LANES = 4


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
    heads, key_size, sequences = a.shape[1], weights.key_head_size, len(batch.sources)
    value_size = values.shape[1] // heads
    chunk, block_v, warps = _TILE
    _chunked_delta_rule[triton.cdiv(value_size, block_v), heads, min(sequences, _LANES)](
        queries, keys, values, a, b, weights.decay_rate, weights.dt_bias, out,
        batch.row_starts, batch.sources, batch.targets, sequences,
        queries.stride(0), keys.stride(0), values.stride(0), a.stride(0), b.stride(0),
        batch.sources.stride(0), batch.targets.stride(0), key_size**-0.5, **state_arguments(state),
        HEADS=heads, VALUES_PER_KEY=heads * key_size // keys.shape[1], KEY=key_size,
        VALUE=value_size, BLOCK_K=max(16, triton.next_power_of_2(key_size)), BLOCK_V=block_v,
        CHUNK=chunk, LEVELS=chunk.bit_length() - 1, num_warps=warps, num_stages=2,
    )  # fmt: skip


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
def _precise_dot(narrow, wide):
    """`wide` is float32. It is taken as the sum of two 16-bit numbers, so that little is lost."""
    high = wide.to(narrow.dtype)
    return tl.dot(narrow, high, tl.dot(narrow, (wide - high.to(tl.float32)).to(narrow.dtype)))


@triton.jit(do_not_specialize=[*BATCH_ARGUMENTS, "sequences"])
def _chunked_delta_rule(
    queries, keys, values, a, b, decay_rates, dt_biases, out, query_start_loc, sources, targets,
    sequences, query_stride, key_stride, value_stride, a_stride, b_stride, source_stride,
    target_stride, scale, memory, offset, page_stride: tl.int64,
    PAGES: tl.constexpr, PAGE: tl.constexpr,
    HEADS: tl.constexpr, VALUES_PER_KEY: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, CHUNK: tl.constexpr, LEVELS: tl.constexpr,
):  # fmt: skip
    head, numbers = tl.program_id(1), tl.arange(0, CHUNK)
    key_features = tl.arange(0, BLOCK_K)
    value_features = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)
    key_columns = (head // VALUES_PER_KEY * KEY + key_features)[None, :]
    value_columns = (head * VALUE + value_features)[None, :]
    is_key, is_value = key_features < KEY, (value_features < VALUE)[None, :]
    floats, in_state = (
        offset + value_columns * KEY + key_features[:, None],
        is_key[:, None] & is_value,
    )
    decay_rate, dt_bias = tl.load(decay_rates + head), tl.load(dt_biases + head)

    for sequence in tl.range(tl.program_id(2), sequences, tl.num_programs(2), disable_licm=True):
        first_row = tl.load(query_start_loc + sequence)
        end_row = tl.load(query_start_loc + sequence + 1)
        if end_row - first_row > 1:
            source = sources + sequence * source_stride
            before, exists = state_places(
                memory, page_stride, source, floats, in_state, PAGES, PAGE
            )
            state = tl.load(before, exists, other=0.0)
            for start in range(first_row, end_row, CHUNK):
                rows = (start + numbers).to(tl.int64)
                live = rows < end_row
                own, has_key = rows[:, None], live[:, None] & is_key[None, :]
                has_value = live[:, None] & is_value
                q = tl.load(queries + own * query_stride + key_columns, has_key, other=0.0)
                k = tl.load(keys + own * key_stride + key_columns, has_key, other=0.0)
                v = tl.load(values + own * value_stride + value_columns, has_value, other=0.0)
                dt = tl.load(a + rows * a_stride + head, live, other=0.0).to(tl.float32) + dt_bias
                gate = tl.load(b + rows * b_stride + head, live, other=0.0).to(tl.float32)
                # The rows past the end neither decay the state nor add to it.
                beta = tl.where(live, tl.sigmoid(gate), 0.0)[:, None]
                logs = tl.cumsum(tl.where(live, -decay_rate * softplus(dt), 0.0), 0)
                is_earlier = numbers[None, :] < numbers[:, None]
                decays = tl.exp(tl.where(is_earlier, logs[:, None] - logs[None, :], 0.0))
                kept = tl.exp(logs)[:, None]

                # Queries and keys are scaled to length 1 outside the products, which stay exact.
                q_scales = _inverse_norms(tl.dot(q, tl.trans(q)), CHUNK)[:, None] * scale
                key_products = tl.dot(k, tl.trans(k))
                k_scales = _inverse_norms(key_products, CHUNK)
                decays *= k_scales[None, :]
                lower = key_products * decays * (beta * k_scales[:, None])
                inverse = _inverse(tl.where(is_earlier, lower, 0.0), CHUNK, LEVELS)
                recalled = _precise_dot(k, state) * (kept * k_scales[:, None])
                corrections = tl.dot(inverse, beta * (v.to(tl.float32) - recalled))
                is_seen = numbers[None, :] <= numbers[:, None]
                scores = tl.where(is_seen, tl.dot(q, tl.trans(k)) * decays, 0.0)
                result = tl.dot(scores, corrections, _precise_dot(q, state) * kept) * q_scales
                tl.store(out + own * (HEADS * VALUE) + value_columns, result, has_value)

                last = tl.min(logs, 0)
                added = corrections * (tl.exp(last - logs) * k_scales)[:, None]
                state = state * tl.exp(last) + _precise_dot(tl.trans(k), added)
            target = targets + sequence * target_stride
            after, exists = state_places(memory, page_stride, target, floats, in_state, PAGES, PAGE)
            tl.store(after, state, exists)
