"""flash-attn 2, 3 and 4 behind one pair of calls.

Queries are [rows, heads, head size], and a cache is [pages, page size, heads, head size]. Every
version aligns a causal mask to the last key, which is what a chunk of a prefill needs. Every
version takes a window as the number of keys on each side of a row's own.
"""

import importlib
import logging
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from tectum_kernels.interface import PagedBatch

logger = logging.getLogger(__name__)


class Flash(ABC):
    name: ClassVar[str]
    module_name: ClassVar[str]
    generations: ClassVar[tuple[int, ...]]  # Major compute capabilities.
    page_multiple: ClassVar[int] = 1
    paged_head_multiple: ClassVar[int] = 8
    max_head_size: ClassVar[int] = 256

    def __init__(self, module: Any) -> None:
        self._module = module

    def takes(self, dtype: torch.dtype, head_size: int) -> bool:
        return dtype.itemsize == 2 and head_size % 8 == 0 and head_size <= self.max_head_size

    def takes_pages(self, page_size: int, head_size: int) -> bool:
        return page_size % self.page_multiple == 0 and head_size % self.paged_head_multiple == 0

    def varlen(self, queries: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch) -> Tensor:
        return _output(
            self._module.flash_attn_varlen_func(
                queries,
                keys,
                values,
                cu_seqlens_q=batch.row_starts,
                cu_seqlens_k=batch.row_starts,
                max_seqlen_q=batch.most_rows,
                max_seqlen_k=batch.most_rows,
            )
        )

    def causal(self, queries: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch) -> Tensor:
        """It reads no key ranges, so it is only for a batch that `is_causal`."""
        if batch.window:
            batch = replace(batch, page_table=_without_passed_pages(batch, keys.shape[1]))
        assert batch.key_counts is not None
        return self._paged(queries, keys, values, batch, batch.key_counts)

    @abstractmethod
    def _paged(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch, seq_lens: Tensor
    ) -> Tensor: ...


class Flash2(Flash):
    name = "flash-attn 2"
    module_name = "flash_attn.flash_attn_interface"
    generations = (8, 9, 10, 12)
    page_multiple = 256

    def _paged(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch, seq_lens: Tensor
    ) -> Tensor:
        return _output(
            self._module.flash_attn_varlen_func(
                queries,
                keys,
                values,
                cu_seqlens_q=batch.row_starts,
                cu_seqlens_k=functional.pad(seq_lens.cumsum(0, dtype=torch.int32), (1, 0)),
                max_seqlen_q=batch.most_rows,
                max_seqlen_k=batch.page_table.shape[1] * keys.shape[1],
                causal=True,
                window_size=(batch.window - 1, 0) if batch.window else (-1, -1),
                block_table=batch.page_table,
            )
        )


class Flash3(Flash):
    name = "flash-attn 3"
    module_name = "flash_attn_interface"
    generations = (9,)

    def _paged(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch, seq_lens: Tensor
    ) -> Tensor:
        return _output(
            self._module.flash_attn_with_kvcache(
                queries,
                keys,
                values,
                cache_seqlens=seq_lens,
                page_table=batch.page_table,
                cu_seqlens_q=batch.row_starts,
                max_seqlen_q=batch.most_rows,
                causal=True,
                window_size=(batch.window - 1, 0) if batch.window else (-1, -1),
            )
        )


class Flash4(Flash):
    name = "flash-attn 4"
    module_name = "flash_attn.cute.interface"
    generations = (9, 10)
    max_head_size = 128  # What it offers for wider heads depends on the GPU.
    paged_head_multiple = 16  # It asserts this on an H100.

    def _paged(
        self, queries: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch, seq_lens: Tensor
    ) -> Tensor:
        return _output(
            self._module.flash_attn_varlen_func(
                queries,
                keys,
                values,
                cu_seqlens_q=batch.row_starts,
                max_seqlen_q=batch.most_rows,
                seqused_k=seq_lens,
                page_table=batch.page_table,
                causal=True,
                window_size=(batch.window - 1, 0) if batch.window else (None, None),
            )
        )


def installed_flash(generation: int) -> Flash | None:
    """The best version that is installed, and that runs on this generation of GPU."""
    for version in (Flash3, Flash4, Flash2):
        if generation in version.generations:
            try:
                return version(importlib.import_module(version.module_name))
            except Exception as error:  # Often a build for another torch.
                missing = error.name if isinstance(error, ModuleNotFoundError) else None
                is_absent = missing and version.module_name.startswith(missing)
                if not is_absent:
                    logger.warning("%s is installed but cannot be used: %s", version.name, error)
    return None


def _without_passed_pages(batch: PagedBatch, page_size: int) -> Tensor:
    """The page table, with a sequence's earliest page in use standing in for those before it.

    flash-attn reads whole tiles of keys, which may begin in a page that the window has passed. That
    page may hold NaN by now, which a weight of 0 would not hide.
    """
    table = batch.page_table
    earliest = batch.key_ranges[batch.row_starts[:-1], :1] // page_size
    return table.gather(1, torch.arange(table.shape[1], device=table.device).maximum(earliest))


def _output(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Version 4 also returns the softmax's log-sum-exp."""
    return (result[0] if isinstance(result, tuple) else result).flatten(1)
