"""Batched LoRA in Triton: two launches for any mix of adapters, like Punica's shrink and expand.

A program takes a tile of rows through each adapter that occurs in it, so rows need no sorting, and
a launch depends only on their number.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from tectum_kernels.arithmetic import ceil_div, padding_to, round_up
from tectum_kernels.lora import Factors, LoraBatch

_BLOCK_M, _BLOCK_R, _BLOCK_K, _BLOCK_N = 16, 16, 256, 256
# Few rows make few programs, so their inputs are split among more.
_FEW_ROWS, _MAX_SPLITS = 512, 8
_NONE_LEFT = tl.constexpr(2**30)


class BatchedLoras:
    """The adapters lie end to end along the rank, so each takes only the room that it needs."""

    def __init__(
        self, factors: Sequence[Factors | None], dtype: torch.dtype, device: torch.device
    ) -> None:
        def stacked(matrices: list[Tensor]) -> Tensor:
            padded = [functional.pad(m, (0, 0, 0, padding_to(len(m), _BLOCK_R))) for m in matrices]
            return torch.cat(padded).to(device, dtype)

        ranks = [round_up(len(pair[0]), _BLOCK_R) if pair else 0 for pair in factors]
        self._a = stacked([pair[0] for pair in factors if pair])
        self._b = stacked([pair[1].T for pair in factors if pair])
        self._rank_starts = torch.tensor([0, *accumulate(ranks)], dtype=torch.int32).to(device)
        self._max_rank = max(ranks)

    def __call__(self, x: Tensor, batch: LoraBatch) -> Tensor:
        (rows, inputs), outputs = x.shape, self._b.shape[1]
        splits = min(_MAX_SPLITS, ceil_div(inputs, _BLOCK_K)) if rows <= _FEW_ROWS else 1
        tiles, rank = ceil_div(rows, _BLOCK_M), self._max_rank
        low_rank = x.new_empty(rows, splits, rank, dtype=torch.float32)
        out = x.new_empty(rows, outputs, dtype=torch.float32)
        _lora_shrink[tiles, splits, rank // _BLOCK_R](
            x, self._a, low_rank, batch.adapter_ids, self._rank_starts, rows, x.stride(0),
            INPUTS=inputs, RANK=rank, BLOCK_M=_BLOCK_M, BLOCK_R=_BLOCK_R, BLOCK_K=_BLOCK_K,
            num_stages=2,
        )  # fmt: skip
        _lora_expand[tiles, ceil_div(outputs, _BLOCK_N)](
            low_rank, self._b, out, batch.adapter_ids, self._rank_starts, rows, splits,
            OUTPUTS=outputs, RANK=rank, BLOCK_M=_BLOCK_M, BLOCK_R=_BLOCK_R, BLOCK_N=_BLOCK_N,
            SPLITS=_MAX_SPLITS, num_stages=2,
        )  # fmt: skip
        return out


@triton.jit
def _next_adapter(ids, after):
    return tl.min(tl.where(ids > after, ids, _NONE_LEFT), 0)


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["adapter_ids"])
def _lora_shrink(
    x, a, low_rank, adapter_ids, rank_starts, num_rows, x_stride,
    INPUTS: tl.constexpr, RANK: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    split, splits = tl.program_id(1), tl.num_programs(1)
    ranks = tl.program_id(2) * BLOCK_R + tl.arange(0, BLOCK_R)
    ids = tl.load(adapter_ids + rows, rows < num_rows, other=-1)
    adapter = _next_adapter(ids, -1)
    while adapter < _NONE_LEFT:
        first_rank = tl.load(rank_starts + adapter)
        if first_rank + tl.program_id(2) * BLOCK_R < tl.load(rank_starts + adapter + 1):
            is_own = (ids == adapter)[:, None]
            own_a = a + (first_rank + ranks).to(tl.int64)[None, :] * INPUTS
            total = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
            for block in range(split, tl.cdiv(INPUTS, BLOCK_K), splits):
                columns = block * BLOCK_K + tl.arange(0, BLOCK_K)
                exists = columns < INPUTS
                own_x = x + rows[:, None] * x_stride + columns[None, :]
                left = tl.load(own_x, is_own & exists[None, :], other=0.0)
                right = tl.load(own_a + columns[:, None], exists[:, None], other=0.0)
                total = tl.dot(left, right, total, input_precision="ieee")
            places = (rows[:, None] * splits + split) * RANK + ranks[None, :]
            tl.store(low_rank + places, total, is_own)
        adapter = _next_adapter(ids, adapter)


@triton.jit(
    do_not_specialize=["num_rows", "splits"], do_not_specialize_on_alignment=["adapter_ids"]
)
def _lora_expand(
    low_rank, b, out, adapter_ids, rank_starts, num_rows, splits,
    OUTPUTS: tl.constexpr, RANK: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_N: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    ids = tl.load(adapter_ids + rows, rows < num_rows, other=-1)
    result = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    adapter = _next_adapter(ids, -1)
    while adapter < _NONE_LEFT:
        first_rank, is_own = tl.load(rank_starts + adapter), (ids == adapter)[:, None]
        total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for start in range(0, tl.load(rank_starts + adapter + 1) - first_rank, BLOCK_R):
            ranks = start + tl.arange(0, BLOCK_R)
            left = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
            for split in tl.static_range(SPLITS):
                places = (rows[:, None] * splits + split) * RANK + ranks[None, :]
                left += tl.load(low_rank + places, is_own & (split < splits), other=0.0)
            own_b = b + (first_rank + ranks).to(tl.int64)[:, None] * OUTPUTS
            right = tl.load(own_b + columns, columns < OUTPUTS, other=0.0)
            total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
        # Chosen and not added, so that one adapter's NaN cannot reach another's rows.
        result = tl.where(is_own, total, result)
        adapter = _next_adapter(ids, adapter)
    mask = (rows < num_rows)[:, None] & (columns < OUTPUTS)
    tl.store(out + rows[:, None] * OUTPUTS + columns, result, mask)
