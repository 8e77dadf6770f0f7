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
        kernels = f"Triton and {flash.name}" if flash else "Triton"
        super().__init__(f"gpu ({device}, {kernels})", dtype)
        self.device = device
        self.transfers = CudaTransfers(device) if device.type == "cuda" else Transfers(device)
        self._flash = flash
        self._graph_pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        # Every layer of a tower asks for the same lengths.
        self._varlen_batch = functools.lru_cache(maxsize=8)(self._make_varlen_batch)

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Capture a CUDA graph of `step`."""
        # A capture runs no kernel and cannot compile one, so the step first runs eagerly.
        step()
        if self._graph_pool is None:
            return step
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._graph_pool, capture_error_mode="thread_local"):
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
        product = _gemm(x, weights)
        if addend is None and weights.activation is Activation.NONE:
            return product.to(dtype or self.dtype)
        out = x.new_empty(len(x), weights.out_features, dtype=dtype or self.dtype)
        linear.epilogue(product, addend, weights.activation, out, accumulate=False)
        return out

    def add_linear(
        self, residual: Tensor, x: Tensor, weights: LinearWeights, addend: Tensor | None = None
    ) -> None:
        linear.epilogue(
            _gemm(x, weights), addend, weights.activation, _checked_rows(residual), accumulate=True
        )

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        out = x.new_empty(x.shape, dtype=self.dtype)
        rowwise.norm(_checked_rows(x), weight, bias, epsilon, out)
        return out

    def norm_heads(self, x: Tensor, weight: Tensor, epsilon: float) -> None:
        rowwise.norm(_checked_rows(x), weight, None, epsilon, x)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        rowwise.rotary(_checked_rows(x), _checked_rows(cos), _checked_rows(sin))

    def page_elements(self, page_size: int, head_size: int) -> int:
        return page_size * head_size

    def write_cache(self, keys: Tensor, values: Tensor, slots: Tensor, pages: KvPages) -> None:
        rowwise.write_cache(_checked_rows(keys), _checked_rows(values), slots, pages)

    def paged_attention(self, queries: Tensor, pages: KvPages, batch: PagedBatch) -> Tensor:
        size = pages.head_size
        flash = self._flash_for(size)
        seq_lens = batch.key_counts
        # Decode steps use our kernel. Its launch is the same for any number of keys, as a CUDA
        # graph needs.
        if (
            flash
            and seq_lens is not None
            and batch.most_rows > 1
            and pages.page_size % flash.page_multiple == 0
        ):
            keys, values = (
                cache.unflatten(1, (-1, pages.page_size, size)).permute(1, 2, 0, 3)
                for cache in (pages.keys, pages.values)
            )
            return flash.causal(queries.unflatten(1, (-1, size)), keys, values, batch, seq_lens)
        return attention.attend(
            _checked_rows(queries), pages.keys, pages.values, batch, size, pages.page_size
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
        batch = self._varlen_batch(tuple(lengths))
        if visible is not None:
            ranges = functional.pad(visible[:, None], (1, 0)).int()
            batch = replace(batch, key_ranges=self.transfers.upload(ranges))
        elif flash := self._flash_for(head_size):
            queries, keys, values = (
                x.unflatten(1, (-1, head_size)) for x in (queries, keys, values)
            )
            return flash.varlen(queries, keys, values, batch)
        return attention.attend(
            _checked_rows(queries), _checked_rows(keys), _checked_rows(values), batch, head_size, 0
        )

    def _flash_for(self, head_size: int) -> Flash | None:
        return self._flash if Flash.takes(self.dtype, head_size) else None

    def _make_varlen_batch(self, lengths: tuple[int, ...]) -> PagedBatch:
        seq_lens = torch.tensor(lengths)
        cu_seqlens = functional.pad(seq_lens.cumsum(0), (1, 0)).int()
        key_ranges = functional.pad(seq_lens.repeat_interleave(seq_lens)[:, None], (1, 0)).int()
        unused_block_table = torch.zeros(len(lengths), 1, dtype=torch.int32)
        batch = PagedBatch(cu_seqlens, unused_block_table, key_ranges, max(lengths))
        return batch.moved(self.transfers.upload)


def _gemm(x: Tensor, weights: LinearWeights) -> Tensor:
    if weights.bits:
        return linear.int4_gemm(_checked_rows(x), weights)
    return functional.linear(x, weights.weight, weights.bias)


def _checked_rows(tensor: Tensor) -> Tensor:
    if tensor.stride(1) != 1 and tensor.shape[1] != 1:
        raise ValueError("the GPU kernels need tensors with contiguous rows")
    return tensor
