"""The kernel interface on a GPU. On the CPU it runs only under Triton's interpreter."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from tectum_kernels.experts import Routing
from tectum_kernels.gpu import (
    attention,
    chunked_delta_rule,
    convolution,
    delta_rule,
    linear,
    quantized,
    rowwise,
    sampling,
)
from tectum_kernels.gpu.cuda_graphs import GraphRecorder
from tectum_kernels.gpu.experts import add_weighted, grouped_gemm, route
from tectum_kernels.gpu.flash import Flash
from tectum_kernels.gpu.flash_linear import FlashLinear, Prefills
from tectum_kernels.gpu.lora import BatchedLoras
from tectum_kernels.gpu.transfers import CudaTransfers
from tectum_kernels.interface import Activation, Backend, KvPages, LinearWeights, PagedBatch
from tectum_kernels.lora import Factors, Loras
from tectum_kernels.quantized import Fp8Weight, Int8Weight, Weight
from tectum_kernels.recurrent import DeltaRuleWeights, StateBatch, StatePages
from tectum_kernels.transfers import Transfers

# The most pairs whose results wait at once for their weighted sum: 256 MiB in Qwen3.5-35B-A3B.
_MAX_PAIRS = 65536


class GpuBackend(Backend):
    is_asynchronous = True
    replay_sizes = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
    # Beyond these, a step's kernels take longer than Python takes to launch them.
    piecewise_sizes = (16, 32, 64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024)

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        flash: Flash | None = None,
        flash_linear: FlashLinear | None = None,
    ) -> None:
        libraries = [library.name for library in (flash, flash_linear) if library]
        kernels = " and ".join(["Triton", *libraries])
        super().__init__(f"gpu ({device}, {kernels})", dtype)
        self.device = device
        self.transfers = CudaTransfers(device) if device.type == "cuda" else Transfers(device)
        # The major compute capability, by which tiles are chosen.
        self.generation = (
            torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 8
        )
        self._flash = flash
        self._flash_linear = flash_linear
        self._prefills: Prefills | None = None
        self._recorder = GraphRecorder(device) if device.type == "cuda" else None
        # Every layer of a tower asks for the same lengths.
        self._varlen_batch = functools.lru_cache(maxsize=8)(self._make_varlen_batch)

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Capture a CUDA graph of `step`."""
        # A capture runs no kernel and cannot compile one, so the step first runs eagerly.
        step()
        return self._recorder.record(step) if self._recorder else step

    def outside_recording(self, call: Callable[[], None]) -> None:
        if self._recorder:
            self._recorder.leave_out(call)
        else:
            call()

    def pack(
        self, weight: Weight, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> LinearWeights:
        if isinstance(weight, Int8Weight):
            raise ValueError("the GPU kernels have no int8 weights")
        outputs = len(weight) // 2 if activation.is_gated else len(weight)
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        if isinstance(weight, Tensor):
            weight = weight.to(self.device, self.dtype, copy=True).contiguous()
            return LinearWeights(weight, bias, outputs, activation)
        words = quantized.packed_words(weight).to(self.device)
        packed = LinearWeights(words, bias, outputs, activation, weight.bits, weight.group_size)
        if isinstance(weight, Fp8Weight):
            return replace(packed, is_fp8=True, fp8_activations=weight.fp8_activations)
        return packed

    def linear(
        self,
        x: Tensor,
        weights: LinearWeights,
        dtype: torch.dtype | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        dtype = dtype or self.dtype
        if len(x) > 1 or weights.bits:
            return _activated(_gemm(x, weights, dtype), weights, dtype, addend)
        out = x.new_empty(1, weights.out_features, dtype=dtype)
        linear.gemv(_checked_rows(x), weights, addend, out, accumulate=False)
        return out

    def add_linear(
        self, residual: Tensor, x: Tensor, weights: LinearWeights, addend: Tensor | None = None
    ) -> None:
        is_bare = weights.bias is None and addend is None and weights.activation is Activation.NONE
        if len(x) == 1 and not weights.bits:
            linear.gemv(_checked_rows(x), weights, addend, _checked_rows(residual), accumulate=True)
        elif (
            is_bare
            and not weights.bits
            and x.is_cuda
            and x.dtype.itemsize == 2
            and residual.is_contiguous()
        ):
            torch.addmm(residual, x, weights.weight.T, out_dtype=residual.dtype, out=residual)
        else:
            product, activation = _gemm(x, weights, self.dtype), weights.activation
            linear.epilogue(product, addend, activation, _checked_rows(residual), accumulate=True)

    def pack_loras(self, factors: Sequence[Factors | None]) -> Loras:
        return BatchedLoras(factors, self.dtype, self.device)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        out = x.new_empty(x.shape, dtype=self.dtype)
        rowwise.norm(_checked_rows(x), weight, bias, epsilon, out)
        return out

    def norm_heads(self, x: Tensor, weight: Tensor, epsilon: float) -> None:
        rowwise.norm(_checked_rows(x), weight, None, epsilon, x)

    def rotary_cos_sin(
        self, positions: Tensor, frequencies: Tensor, axes: Tensor, amplitude: float
    ) -> tuple[Tensor, Tensor]:
        return rowwise.rotary_cos_sin(_checked_rows(positions), frequencies, axes, amplitude)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        self.partial_rotary(x, cos, sin, 2 * cos.shape[1])

    def page_elements(self, page_size: int, head_size: int) -> int:
        return page_size * head_size

    def write_cache(self, keys: Tensor, values: Tensor, slots: Tensor, pages: KvPages) -> None:
        rowwise.write_cache(_checked_rows(keys), _checked_rows(values), slots, pages)

    def paged_attention(self, queries: Tensor, pages: KvPages, batch: PagedBatch) -> Tensor:
        size = pages.head_size
        flash = self._flash_for(size)
        # Decode steps use our kernel. Its launch is the same for any number of keys, as a CUDA
        # graph needs. Only flash-attn 3 reads an FP8 cache, and only with FP8 queries.
        if (
            flash
            and batch.most_rows > 1
            and flash.takes_pages(pages.page_size, size)
            and pages.keys.dtype is self.dtype
            and batch.is_causal()
        ):
            keys, values = (
                cache.unflatten(1, (-1, pages.page_size, size)).permute(1, 2, 0, 3)
                for cache in (pages.keys, pages.values)
            )
            return flash.causal(queries.unflatten(1, (-1, size)), keys, values, batch)
        tensors = _checked_rows(queries), pages.keys, pages.values
        return attention.attend(*tensors, batch, size, pages.page_size, self.generation)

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
        tensors = _checked_rows(queries), _checked_rows(keys), _checked_rows(values)
        return attention.attend(*tensors, batch, head_size, 0, self.generation)

    def sample(
        self, logits: Tensor, settings: Tensor, token_counts: Tensor
    ) -> tuple[Tensor, Tensor]:
        return sampling.sample(_checked_rows(logits), settings, token_counts)

    def partial_rotary(self, x: Tensor, cos: Tensor, sin: Tensor, head_size: int) -> None:
        rowwise.rotary(_checked_rows(x), _checked_rows(cos), _checked_rows(sin), head_size)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        rowwise.sigmoid_gate(_checked_rows(x), _checked_rows(gate))

    def gated_norm_heads(self, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> None:
        rowwise.gated_norm_heads(_checked_rows(x), _checked_rows(gate), weight, epsilon)

    def add_norm(
        self, residual: Tensor, x: Tensor, weight: Tensor, epsilon: float, scale: float = 1
    ) -> None:
        rowwise.add_norm(_checked_rows(residual), _checked_rows(x), weight, epsilon, scale)

    # A CUDA graph holds torch's kernels as it does ours, so the next four need none of their own.

    def zeros(self, rows: int, features: int) -> Tensor:
        return torch.zeros(rows, features, dtype=torch.float32, device=self.device)

    def copy(self, x: Tensor, features: Tensor | None = None) -> Tensor:
        if features is None:
            return x.to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        return x.index_select(1, features).to(self.dtype)

    def multiply(self, x: Tensor, factors: Tensor) -> None:
        x.mul_(factors)

    def scale_routing(self, routing: Routing, expert_scales: Tensor) -> None:
        routing.weights.mul_(expert_scales[routing.expert_ids])

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, state: StatePages, batch: StateBatch
    ) -> Tensor:
        return convolution.causal_conv1d(_checked_rows(x), _checked_rows(weight), state, batch)

    def gated_delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        a: Tensor,
        b: Tensor,
        weights: DeltaRuleWeights,
        state: StatePages,
        batch: StateBatch,
    ) -> Tensor:
        queries, keys, values, a, b = map(_checked_rows, (queries, keys, values, a, b))
        arguments = queries, keys, values, a, b, weights, state
        library = self._flash_linear
        if library and not library.takes(self.dtype, weights.key_head_size):
            library = None
        if batch.most_rows == 1 or not (library or chunked_delta_rule.takes(values, weights)):
            return delta_rule.gated_delta_rule(*arguments, batch)
        # The decodes beside a prefill stay with the recurrence.
        out = delta_rule.gated_delta_rule(*arguments, batch, decodes_only=True)
        if library is None:
            chunked_delta_rule.fill_in_prefills(*arguments, batch, out)
            return out
        # Every layer of a step is given the same batch.
        if self._prefills is None or self._prefills.batch is not batch:
            self._prefills = Prefills.of(batch, self.transfers)
        out[self._prefills.rows] = library.gated_delta_rule(*arguments, self._prefills)
        return out

    def route(self, logits: Tensor, top_k: int, *, renormalize: bool) -> Routing:
        if not 0 < top_k <= logits.shape[1]:
            raise ValueError(f"a row cannot be routed to {top_k} of {logits.shape[1]} experts")
        return route(_checked_rows(logits), top_k, renormalize=renormalize)

    def pack_experts(
        self, weights: Iterable[Weight], count: int, activation: Activation = Activation.NONE
    ) -> LinearWeights:
        for number, weight in zip(range(count), weights, strict=True):
            expert = self.pack(weight, None, activation)
            if number == 0:
                stack = expert.weight.new_empty(count, *expert.weight.shape)
            stack[number] = expert.weight
        return replace(expert, weight=stack)

    def grouped_linear(
        self,
        x: Tensor,
        experts: LinearWeights,
        expert_ids: Tensor,
        dtype: torch.dtype | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        dtype = dtype or self.dtype
        product = grouped_gemm(_checked_rows(x), experts, expert_ids, dtype)
        return _activated(product, experts, dtype, addend)

    def add_grouped_linear(
        self,
        residual: Tensor,
        x: Tensor,
        experts: LinearWeights,
        routing: Routing,
        addend: Tensor | None = None,
    ) -> None:
        top_k = routing.expert_ids.shape[1]
        rows_at_once = _MAX_PAIRS // top_k
        for start in range(0, len(residual), rows_at_once):
            rows = slice(start, start + rows_at_once)
            pairs = slice(rows.start * top_k, rows.stop * top_k)
            results = self.grouped_linear(
                x[rows if len(x) == len(residual) else pairs],
                experts,
                routing.expert_ids[rows],
                addend=None if addend is None else addend[pairs],
            )
            add_weighted(
                _checked_rows(residual[rows]), results, _checked_rows(routing.weights[rows])
            )
            del results  # Or the next ones would be allocated beside them.

    def _flash_for(self, head_size: int) -> Flash | None:
        return self._flash if self._flash and self._flash.takes(self.dtype, head_size) else None

    def _make_varlen_batch(self, lengths: tuple[int, ...]) -> PagedBatch:
        seq_lens = torch.tensor(lengths)
        cu_seqlens = functional.pad(seq_lens.cumsum(0), (1, 0)).int()
        key_ranges = functional.pad(seq_lens.repeat_interleave(seq_lens)[:, None], (1, 0)).int()
        unused_block_table = torch.zeros(len(lengths), 1, dtype=torch.int32)
        batch = PagedBatch(cu_seqlens, unused_block_table, key_ranges, max(lengths))
        return batch.moved(self.transfers.upload)


def _gemm(x: Tensor, weights: LinearWeights, dtype: torch.dtype) -> Tensor:
    """If `dtype` is float32, as for logits, the sums are not rounded to 16 bits on the way."""
    if weights.bits:
        return quantized.quantized_gemm(_checked_rows(x), weights, dtype)
    if dtype is x.dtype:
        return functional.linear(x, weights.weight, weights.bias)
    if x.is_cuda:
        product = torch.mm(x, weights.weight.T, out_dtype=dtype)
    else:  # Only cuBLAS has the form above.
        product = x.to(dtype) @ weights.weight.T.to(dtype)
    return product if weights.bias is None else product.add_(weights.bias)


def _activated(
    product: Tensor, weights: LinearWeights, dtype: torch.dtype, addend: Tensor | None
) -> Tensor:
    if addend is None and weights.activation is Activation.NONE:
        return product.to(dtype)
    out = product.new_empty(len(product), weights.out_features, dtype=dtype)
    linear.epilogue(product, addend, weights.activation, out, accumulate=False)
    return out


def _checked_rows(tensor: Tensor) -> Tensor:
    if tensor.stride(1) != 1 and tensor.shape[1] != 1:
        raise ValueError("the GPU kernels need tensors with contiguous rows")
    return tensor
