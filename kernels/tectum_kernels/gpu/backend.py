"""The kernel interface on a GPU. On the CPU it runs only under Triton's interpreter."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tectum_kernels.gpu import attention, linear, rowwise
from tectum_kernels.gpu.flash import Flash
from tectum_kernels.gpu.transfers import CudaTransfers
from tectum_kernels.interface import Activation, Backend, KvPages, LinearWeights, PagedBatch
from tectum_kernels.quantized import Int4Weight, Int8Weight, Weight
from tectum_kernels.transfers import Transfers


class GpuBackend(Backend):
    is_asynchronous = True
    replay_sizes = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)

    def __init__(
        self, dtype: torch.dtype, device: torch.device, flash: Flash | None = None
    ) -> None:
        super().__init__(f"gpu ({device}, Triton{f' and {flash.name}' if flash else ''})", dtype)
        self.device = device
        self.transfers = (CudaTransfers if device.type == "cuda" else Transfers)(device)
        self._flash = flash
        self._graph_memory = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        # Every layer of a tower asks for the same lengths.
        self._runs = functools.lru_cache(maxsize=8)(self._batch_of_runs)

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        step()  # A capture runs nothing, and may not compile anything.
        if self._graph_memory is None:
            return step
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._graph_memory, capture_error_mode="thread_local"):
            step()
        return graph.replay

    def pack(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> LinearWeights:
        if isinstance(weight, Int8Weight):
            raise ValueError("the GPU kernels have no 8-bit weights")
        outputs = len(weight) // 2 if activation is Activation.GATED_SILU else len(weight)
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        if isinstance(weight, Int4Weight):
            if weight.group_size % linear.SMALLEST_GROUP == 0:
                words = weight.words().to(self.device).T.contiguous()
                return LinearWeights(
                    words, bias, outputs, activation, weight.bits, weight.group_size
                )
            weight = weight.dequantized()
        return LinearWeights(
            weight.to(self.device, self.dtype, copy=True).contiguous(), bias, outputs, activation
        )

    def linear(
        self,
        x: Tensor,
        weights: LinearWeights,
        dtype: torch.dtype | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        product = _product(x, weights)
        if addend is None and weights.activation is Activation.NONE:
            return product.to(dtype or self.dtype)
        out = x.new_empty(len(x), weights.out_features, dtype=dtype or self.dtype)
        linear.finish(product, addend, weights.activation, out, accumulate=False)
        return out

    def add_linear(
        self, residual: Tensor, x: Tensor, weights: LinearWeights, addend: Tensor | None = None
    ) -> None:
        linear.finish(
            _product(x, weights), addend, weights.activation, _rows(residual), accumulate=True
        )

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        out = x.new_empty(x.shape, dtype=self.dtype)
        rowwise.norm(_rows(x), weight, bias, epsilon, out)
        return out

    def norm_heads(self, x: Tensor, weight: Tensor, epsilon: float) -> None:
        rowwise.norm(_rows(x), weight, None, epsilon, x)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        rowwise.rotary(_rows(x), _rows(cos), _rows(sin))

    def page_elements(self, page_size: int, head_size: int) -> int:
        return page_size * head_size

    def write_cache(self, keys: Tensor, values: Tensor, slots: Tensor, pages: KvPages) -> None:
        rowwise.write_cache(_rows(keys), _rows(values), slots, pages)

    def paged_attention(self, queries: Tensor, pages: KvPages, batch: PagedBatch) -> Tensor:
        flash, size, counts = self._flash_for(pages.head_size), pages.head_size, batch.key_counts
        # Decode steps stay with our kernel, whose launch is the same for any number of keys.
        if (
            flash
            and counts is not None
            and batch.most_rows > 1
            and pages.page_size % flash.page_multiple == 0
        ):
            keys, values = (
                cache.unflatten(1, (-1, pages.page_size, size)).permute(1, 2, 0, 3)
                for cache in (pages.keys, pages.values)
            )
            return flash.causal(queries.unflatten(1, (-1, size)), keys, values, batch, counts)
        return attention.attend(
            _rows(queries), pages.keys, pages.values, batch, size, pages.page_size
        )

    def varlen_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        lengths: Sequence[int],
        head_size: int,
        visible: Tensor | None = None,
    ) -> Tensor:
        batch = self._runs(tuple(lengths))
        if visible is not None:
            ranges = functional.pad(visible[:, None], (1, 0)).int()
            batch = replace(batch, key_ranges=self.transfers.upload(ranges))
        elif flash := self._flash_for(head_size):
            queries, keys, values = (
                x.unflatten(1, (-1, head_size)) for x in (queries, keys, values)
            )
            return flash.varlen(queries, keys, values, batch)
        return attention.attend(_rows(queries), _rows(keys), _rows(values), batch, head_size, 0)

    def _flash_for(self, head_size: int) -> Flash | None:
        return self._flash if Flash.takes(self.dtype, head_size) else None

    def _batch_of_runs(self, lengths: tuple[int, ...]) -> PagedBatch:
        rows = torch.tensor(lengths)
        starts = functional.pad(rows.cumsum(0), (1, 0)).int()
        ranges = functional.pad(rows.repeat_interleave(rows)[:, None], (1, 0)).int()
        no_pages = torch.zeros(len(lengths), 1, dtype=torch.int32)
        return PagedBatch(starts, no_pages, ranges, max(lengths)).moved(self.transfers.upload)


def _product(x: Tensor, weights: LinearWeights) -> Tensor:
    if weights.bits:
        return linear.int4_product(_rows(x), weights)
    return functional.linear(x, weights.weight, weights.bias)


def _rows(tensor: Tensor) -> Tensor:
    if tensor.stride(1) != 1 and tensor.shape[1] != 1:
        raise ValueError("the GPU kernels need tensors with contiguous rows")
    return tensor
