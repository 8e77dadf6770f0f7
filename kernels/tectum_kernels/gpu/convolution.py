"""The short causal convolution of a recurrent layer, in Triton.

A sequence's state is its last rows, oldest first: [width - 1, channels].
"""

import triton
import triton.language as tl
from torch import Tensor

from tectum_kernels.gpu.states import BATCH_ARGUMENTS, state_arguments, state_places
from tectum_kernels.recurrent import StateBatch, StatePages

# Rows, channels and warps.
_DECODE_TILE = (1, 512, 4)
_PREFILL_TILE = (4, 512, 4)
# A sequence's tiles of rows are dealt out to at most so many programs. Each decode beside a prefill
# gets as many, and all but one of those have nothing to do.
_LANES = 32


def causal_conv1d(x: Tensor, weight: Tensor, state: StatePages, batch: StateBatch) -> Tensor:
    width, channels = weight.shape
    block_r, block_c, warps = _DECODE_TILE if batch.most_rows == 1 else _PREFILL_TILE
    out = x.new_empty(x.shape)
    lanes = min(triton.cdiv(batch.most_rows, block_r), _LANES)
    _causal_conv1d[len(batch.sources), triton.cdiv(channels, block_c), lanes](
        x, weight, out, batch.row_starts, batch.sources, batch.targets,
        x.stride(0), weight.stride(0), batch.sources.stride(0), batch.targets.stride(0),
        **state_arguments(state), WIDTH=width, CHANNELS=channels, BLOCK_R=block_r, BLOCK_C=block_c,
        num_warps=warps,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def _causal_conv1d(
    x, weight, out, query_start_loc, sources, targets,
    x_stride, weight_stride, source_stride, target_stride, memory, offset, page_stride: tl.int64,
    PAGES: tl.constexpr, PAGE: tl.constexpr,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    sequence, lane = tl.program_id(0), tl.program_id(2)
    first_row = tl.load(query_start_loc + sequence)
    length = tl.load(query_start_loc + sequence + 1) - first_row
    source, target = sources + sequence * source_stride, targets + sequence * target_stride
    channels = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    present = channels < CHANNELS
    own_x = x + first_row.to(tl.int64) * x_stride + channels
    in_state = offset + channels

    for start in range(lane * BLOCK_R, length, tl.num_programs(2) * BLOCK_R):
        total = tl.zeros([BLOCK_R, BLOCK_C], tl.float32)
        for tap in tl.static_range(WIDTH):
            inputs = _conv_inputs(
                own_x, x_stride, start + tap - (WIDTH - 1), length, present,
                memory, page_stride, source, in_state, PAGES, PAGE, WIDTH, CHANNELS, BLOCK_R,
            )  # fmt: skip
            total += inputs * tl.load(weight + tap * weight_stride + channels, present, other=0.0)
        positions = start + tl.arange(0, BLOCK_R)[:, None]
        places = (first_row + positions).to(tl.int64) * CHANNELS + channels
        tl.store(out + places, total * tl.sigmoid(total), present & (positions < length))

    if lane > 0:
        return
    for kept in tl.static_range(WIDTH - 1):
        row = _conv_inputs(
            own_x, x_stride, length + kept - (WIDTH - 1), length, present,
            memory, page_stride, source, in_state, PAGES, PAGE, WIDTH, CHANNELS, 1,
        )  # fmt: skip
        pointers, exists = state_places(
            memory, page_stride, target, in_state + kept * CHANNELS, present, PAGES, PAGE
        )
        tl.store(pointers, row, exists)


@triton.jit
def _conv_inputs(
    own_x, x_stride, first, length, present, memory, page_stride, source, in_state,
    PAGES: tl.constexpr, PAGE: tl.constexpr,
    WIDTH: tl.constexpr, CHANNELS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Some rows of a sequence, from position `first`. Negative positions are in its state."""
    positions = first + tl.arange(0, ROWS)[:, None]
    in_step = present & (positions >= 0) & (positions < length)
    rows = tl.load(own_x + positions.to(tl.int64) * x_stride, in_step, other=0.0).to(tl.float32)
    if first < 0:
        floats = in_state + (positions + (WIDTH - 1)) * CHANNELS
        pointers, exists = state_places(
            memory, page_stride, source, floats, present & (positions < 0), PAGES, PAGE
        )
        rows += tl.load(pointers, exists, other=0.0)
    return rows
