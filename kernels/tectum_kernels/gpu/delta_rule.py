"""The gated delta rule as a recurrence, in Triton, on the paged state.

A sequence's state is [value heads, value head size, key head size]. Each value feature's row of it
changes independently of the others, so a program keeps a few rows in registers for the whole step.
"""

import triton
import triton.language as tl
from torch import Tensor

from tectum_kernels.gpu.states import BATCH_ARGUMENTS, state_arguments, state_places
from tectum_kernels.recurrent import DeltaRuleWeights, StateBatch, StatePages

# Rows of the state for each program, which is one warp, so that its sums need no barrier. With
# heads of 128 that is 32 floats for each thread, and 256 programs for a sequence of Qwen3.5-0.8B.
_BLOCK_V = 8


def gated_delta_rule(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    a: Tensor,
    b: Tensor,
    weights: DeltaRuleWeights,
    state: StatePages,
    batch: StateBatch,
    *,
    decodes_only: bool = False,
) -> Tensor:
    """With `decodes_only`, sequences of several rows are left for the caller to fill in."""
    heads, key_size = a.shape[1], weights.key_head_size
    value_size = values.shape[1] // heads
    block_v = min(_BLOCK_V, triton.next_power_of_2(value_size))
    out = values.new_empty(values.shape)
    _gated_delta_rule[len(batch.sources), heads, triton.cdiv(value_size, block_v)](
        queries, keys, values, a, b, weights.decay_rate, weights.dt_bias, out,
        batch.row_starts, batch.sources, batch.targets,
        queries.stride(0), keys.stride(0), values.stride(0), a.stride(0), b.stride(0),
        batch.sources.stride(0), batch.targets.stride(0), key_size**-0.5, **state_arguments(state),
        HEADS=heads, VALUES_PER_KEY=heads * key_size // keys.shape[1], KEY=key_size,
        VALUE=value_size, BLOCK_K=triton.next_power_of_2(key_size), BLOCK_V=block_v,
        DECODES_ONLY=decodes_only, num_warps=1,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _gated_delta_rule(
    queries, keys, values, a, b, decay_rates, dt_biases, out, query_start_loc, sources, targets,
    query_stride, key_stride, value_stride, a_stride, b_stride, source_stride, target_stride, scale,
    memory, offset, page_stride: tl.int64, PAGES: tl.constexpr, PAGE: tl.constexpr,
    HEADS: tl.constexpr, VALUES_PER_KEY: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, DECODES_ONLY: tl.constexpr,
):  # fmt: skip
    sequence, head = tl.program_id(0), tl.program_id(1)
    first_row = tl.load(query_start_loc + sequence).to(tl.int64)
    length = tl.load(query_start_loc + sequence + 1) - first_row
    if DECODES_ONLY and length > 1:
        return
    key_features = tl.arange(0, BLOCK_K)[None, :]
    value_features = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    key_mask, value_mask = key_features < KEY, value_features < VALUE
    key_columns = head // VALUES_PER_KEY * KEY + key_features
    value_columns = head * VALUE + value_features
    floats, mask = offset + value_columns * KEY + key_features, value_mask & key_mask

    source, target = sources + sequence * source_stride, targets + sequence * target_stride
    before, exists = state_places(memory, page_stride, source, floats, mask, PAGES, PAGE)
    state = tl.load(before, exists, other=0.0)
    decay_rate, dt_bias = tl.load(decay_rates + head), tl.load(dt_biases + head)

    for position in range(length):
        row = first_row + position
        q = tl.load(queries + row * query_stride + key_columns, key_mask, other=0.0).to(tl.float32)
        k = tl.load(keys + row * key_stride + key_columns, key_mask, other=0.0).to(tl.float32)
        v = tl.load(values + row * value_stride + value_columns, value_mask, other=0.0)
        dt = tl.load(a + row * a_stride + head).to(tl.float32) + dt_bias
        beta = tl.sigmoid(tl.load(b + row * b_stride + head).to(tl.float32))
        q *= tl.rsqrt(tl.sum(q * q, 1, keep_dims=True) + 1e-6) * scale
        k *= tl.rsqrt(tl.sum(k * k, 1, keep_dims=True) + 1e-6)
        state *= tl.exp(-decay_rate * softplus(dt))
        state += beta * (v.to(tl.float32) - tl.sum(state * k, 1, keep_dims=True)) * k
        result = tl.sum(state * q, 1, keep_dims=True)
        tl.store(out + row * (HEADS * VALUE) + value_columns, result, value_mask)

    after, exists = state_places(memory, page_stride, target, floats, mask, PAGES, PAGE)
    tl.store(after, state, exists)


@triton.jit
def softplus(x):
    """log(1 + exp(x)), precise where it is tiny: a head with a long memory lives there."""
    small = tl.exp(-tl.abs(x))
    # 1 + small would round away the digits that matter, so that case takes the series of log1p.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.where(x > 0, x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))
