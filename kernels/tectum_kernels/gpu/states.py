"""Where a Triton kernel finds a paged recurrent state, and copies to and from plain tensors."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tectum_kernels.recurrent import StatePages

_COPY_WIDTH = 2048
# A step's tensors may be slices of one upload, at any offset and with any stride. Triton would
# compile a kernel again for each alignment that it met.
BATCH_ARGUMENTS = ["query_start_loc", "sources", "targets", "source_stride", "target_stride"]


def state_arguments(state: StatePages) -> dict[str, Any]:
    """What a kernel passes on to `state_places`, by name."""
    pages_per_block, _, page_size = state.memory.shape
    return {
        "memory": state.memory,
        "offset": state.offset,
        "page_stride": state.memory.stride(0),
        "PAGES": pages_per_block,
        "PAGE": page_size,
    }


@triton.jit
def state_places(memory, page_stride, table, floats, mask, PAGES: tl.constexpr, PAGE: tl.constexpr):
    """Pointers to some floats of the state in the blocks of `table`, and which of them exist."""
    pages = floats // PAGE
    # A pool has more than 2**31 floats, though one state has fewer.
    blocks = tl.load(table + pages // PAGES, mask, other=0).to(tl.int64)
    places = (pages % PAGES).to(tl.int64) * page_stride + blocks * PAGE + floats % PAGE
    return memory + places, mask & (tl.load(table) >= 0)


def gather_states(state: StatePages, tables: Tensor, *shape: int) -> Tensor:
    """A copy of each table's state, as [tables, *shape]. `NO_STATE` gives zeros."""
    states = torch.empty(len(tables), *shape, dtype=torch.float32, device=tables.device)
    _copy(states, state, tables, to_pages=False)
    return states


def scatter_states(states: Tensor, state: StatePages, tables: Tensor) -> None:
    """The reverse of `gather_states`. It skips `NO_STATE`."""
    _copy(states.contiguous(), state, tables, to_pages=True)


def _copy(states: Tensor, state: StatePages, tables: Tensor, *, to_pages: bool) -> None:
    size = states[0].numel()
    _copy_states[len(tables), triton.cdiv(size, _COPY_WIDTH)](
        states, tables, tables.stride(0), **state_arguments(state),
        SIZE=size, TO_PAGES=to_pages, WIDTH=_COPY_WIDTH,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tables", "table_stride"])
def _copy_states(
    states, tables, table_stride, memory, offset, page_stride: tl.int64,
    PAGES: tl.constexpr, PAGE: tl.constexpr,
    SIZE: tl.constexpr, TO_PAGES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0).to(tl.int64)
    floats = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    mask = floats < SIZE
    table = tables + sequence * table_stride
    paged, exists = state_places(memory, page_stride, table, offset + floats, mask, PAGES, PAGE)
    plain = states + sequence * SIZE + floats
    if TO_PAGES:
        tl.store(paged, tl.load(plain, mask), exists)
    else:
        tl.store(plain, tl.load(paged, exists, other=0.0), mask)
