"""The C++ back end. It gives a row the same bits in any batch, chunking, page or thread count."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tectum_kernels import _native
from tectum_kernels.arithmetic import round_up
from tectum_kernels.cpu_memory import HugePages, Scratch
from tectum_kernels.cpu_packing import PanelPacker
from tectum_kernels.cpu_views import optional_view, pages_view, states_view, view, weights_view
from tectum_kernels.experts import Routing
from tectum_kernels.interface import (
    Activation,
    Backend,
    KvPages,
    LinearWeights,
    PagedBatch,
)
from tectum_kernels.quantized import Weight
from tectum_kernels.recurrent import DeltaRuleWeights, StateBatch, StatePages


def instruction_sets() -> list[str]:
    """The builds that this processor can run. The first is the default."""
    return [build.name for build in _native.supported_builds()]


def set_thread_count(count: int) -> None:
    """Set the threads of every `CpuBackend` in this process."""
    _native.set_thread_count(count)


class _TorchOpDetector(TorchFunctionMode):
    """Notices any work done by torch itself, which a replay of our kernels would leave out."""

    _METADATA_OPS = frozenset(
        [
            "__get__",
            "__len__",
            "data_ptr",
            "frombuffer",
            "split_with_sizes",
            "stride",
            "unbind",
            "view",
        ]
    )
    saw_work = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in self._METADATA_OPS:
            self.saw_work = True
        return func(*args, **(kwargs or {}))


class CpuBackend(Backend):
    replay_sizes = range(1, 65)  # In larger batches, Python's share of a step is small.

    def __init__(self, dtype: torch.dtype, instruction_set: str | None = None) -> None:
        builds = {build.name: build for build in _native.supported_builds()}
        instruction_set = instruction_set or next(iter(builds))
        if instruction_set not in builds:
            raise ValueError(f"this processor runs {', '.join(builds)}, not {instruction_set}")
        if dtype not in (torch.float32, torch.bfloat16):
            raise ValueError(f"the CPU kernels run float32 and bfloat16, not {dtype}")
        super().__init__(f"cpu (C++, {instruction_set})", dtype)
        self._build = builds[instruction_set]
        self._packer = PanelPacker(dtype, self._build)
        self._weight_memory = HugePages()
        self._scratch = Scratch()
        self._empty: Callable[..., Tensor] = torch.empty

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """The CPU's counterpart of a CUDA graph capture: keeps the step's C++ calls to replay."""
        program = _native.Program()
        self._empty = self._scratch.empty
        try:
            with _TorchOpDetector() as detector:
                program.record(step)
        finally:
            self._empty = torch.empty
        return step if detector.saw_work else program.replay

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
    ) -> LinearWeights:
        layer = self._packer.plan(weight, activation)
        packed = self._memory_for(layer.weight, weight)
        self._packer.fill(packed, weight, activation)
        bias = None if bias is None else self._packer.bias(bias, activation)
        return replace(layer, weight=packed, bias=bias)

    def pack_experts(
        self, weights: Iterable[Weight], count: int, activation: Activation = Activation.NONE
    ) -> LinearWeights:
        taken = 0
        for weight in weights:
            expert = self._packer.plan(weight, activation)
            layout = (
                expert.weight.shape,
                expert.out_features,
                expert.bits,
                expert.group_size,
                expert.is_fp8,
            )
            if taken == 0:
                first_layout = layout
                stacked = self._memory_for(expert.weight.expand(count, -1, -1), weight)
            if layout != first_layout:
                raise ValueError(f"expert {taken} differs from the first in shape or quantization")
            if taken == count:
                raise ValueError(f"there are more than {count} experts to pack")
            self._packer.fill(stacked[taken], weight, activation)
            taken += 1
        if taken == 0 or taken < count:
            raise ValueError(f"there are only {taken} of {count} experts to pack")
        return replace(expert, weight=stacked)

    def _memory_for(self, planned: Tensor, weight: Weight) -> Tensor:
        """A weight on the meta device is packed there too, which tells its size."""
        if (weight if isinstance(weight, Tensor) else weight.scales).is_meta:
            return planned.new_empty(planned.shape)
        return self._weight_memory.empty_like(planned)

    def linear(
        self,
        x: Tensor,
        weights: LinearWeights,
        dtype: torch.dtype | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        out = self._empty(x.shape[0], weights.out_features, dtype=dtype or self.dtype)
        self._linear(out, x, weights, addend, accumulate=False)
        return out

    def add_linear(
        self, residual: Tensor, x: Tensor, weights: LinearWeights, addend: Tensor | None = None
    ) -> None:
        self._linear(residual, x, weights, addend, accumulate=True)

    def _linear(
        self,
        out: Tensor,
        x: Tensor,
        weights: LinearWeights,
        addend: Tensor | None,
        *,
        accumulate: bool,
    ) -> None:
        packed = weights_view(weights, weights.weight)
        self._build.linear(view(x), packed, optional_view(addend), view(out), accumulate)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        out = self._empty(*x.shape, dtype=self.dtype)
        self._build.norm(view(x), view(weight), optional_view(bias), view(out), epsilon)
        return out

    def add_norm(
        self, residual: Tensor, x: Tensor, weight: Tensor, epsilon: float, scale: float = 1
    ) -> None:
        self._build.add_norm(view(residual), view(x), view(weight), epsilon, scale)

    def zeros(self, rows: int, features: int) -> Tensor:
        out = self._empty(rows, features, dtype=torch.float32)
        self._build.clear(view(out))
        return out

    def copy(self, x: Tensor, features: Tensor | None = None) -> Tensor:
        width = x.shape[1] if features is None else features.shape[0]
        out = self._empty(x.shape[0], width, dtype=self.dtype)
        self._build.copy(view(x), optional_view(features), view(out))
        return out

    def multiply(self, x: Tensor, factors: Tensor) -> None:
        self._build.multiply(view(x), view(factors))

    def norm_heads(self, x: Tensor, weight: Tensor, epsilon: float) -> None:
        self._build.norm_heads(view(x), None, view(weight), epsilon)

    def gated_norm_heads(self, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> None:
        self._build.norm_heads(view(x), view(gate), view(weight), epsilon)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        if gate.shape[1] == 1 and gate.dtype is torch.float32:
            self._build.sigmoid_gate(view(x), None, view(gate))
        else:
            self._build.sigmoid_gate(view(x), view(gate), None)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        self.partial_rotary(x, cos, sin, 2 * cos.shape[1])

    def partial_rotary(self, x: Tensor, cos: Tensor, sin: Tensor, head_size: int) -> None:
        self._build.rotary(view(x), view(cos), view(sin), head_size)

    def page_elements(self, page_size: int, head_size: int) -> int:
        if page_size % _native.KEY_GROUP:
            raise ValueError(f"the CPU kernels need a multiple of {_native.KEY_GROUP} keys a page")
        return page_size * round_up(head_size, _native.KEY_GROUP)

    def write_cache(self, keys: Tensor, values: Tensor, slots: Tensor, pages: KvPages) -> None:
        self._build.write_cache(view(keys), view(values), view(slots), pages_view(pages))

    def paged_attention(self, queries: Tensor, pages: KvPages, batch: PagedBatch) -> Tensor:
        return self._attend(self._build.attention, queries, pages, batch)

    def _attend(
        self, kernel: Callable[..., None], queries: Tensor, pages: KvPages, batch: PagedBatch
    ) -> Tensor:
        out = self._empty(*queries.shape, dtype=self.dtype)
        kernel(
            view(queries),
            view(out),
            pages_view(pages),
            view(batch.row_starts),
            view(batch.page_table),
            view(batch.key_ranges),
            pages.head_size**-0.5,
        )
        return out

    def varlen_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        lengths: Sequence[int],
        head_size: int,
        visible: Tensor | None = None,
    ) -> Tensor:
        pages, batch = self._paged(keys, values, lengths, head_size, visible)
        return self.paged_attention(queries, pages, batch)

    def int8_varlen_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        lengths: Sequence[int],
        head_size: int,
        visible: Tensor | None = None,
    ) -> Tensor:
        pages, batch = self._paged(keys, values, lengths, head_size, visible)
        return self._attend(self._build.int8_attention, queries, pages, batch)

    def _paged(
        self,
        keys: Tensor,
        values: Tensor,
        lengths: Sequence[int],
        head_size: int,
        visible: Tensor | None,
    ) -> tuple[KvPages, PagedBatch]:
        """The GEMMs need keys and values in the KV cache's layout, so they get temporary pages."""
        page_count, slot_mapping, batch = _scratch_pages(tuple(lengths))
        if visible is not None:
            batch = replace(batch, key_ranges=functional.pad(visible[:, None], (1, 0)).int())
        elements = page_count * self.page_elements(_native.KEY_GROUP, head_size)
        storage = torch.empty(2, keys.shape[1] // head_size, elements, dtype=self.dtype)
        pages = KvPages(storage[0], storage[1], _native.KEY_GROUP, head_size)
        self.write_cache(keys, values, slot_mapping, pages)
        return pages, batch

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, state: StatePages, batch: StateBatch
    ) -> Tensor:
        out = self._empty(*x.shape, dtype=self.dtype)
        self._build.causal_conv(view(x), view(out), view(weight), states_view(state, batch))
        return out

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
        out = self._empty(*values.shape, dtype=self.dtype)
        self._build.delta_rule(
            view(queries),
            view(keys),
            view(values),
            view(a),
            view(b),
            view(out),
            view(weights.decay_rate),
            view(weights.dt_bias),
            weights.key_head_size,
            states_view(state, batch),
        )
        return out

    def route(self, logits: Tensor, top_k: int, *, renormalize: bool) -> Routing:
        expert_ids = self._empty(logits.shape[0], top_k, dtype=torch.int32)
        weights = self._empty(logits.shape[0], top_k, dtype=torch.float32)
        self._build.route(view(logits), view(expert_ids), view(weights), renormalize)
        return Routing(expert_ids, weights)

    def scale_routing(self, routing: Routing, expert_scales: Tensor) -> None:
        self._build.scale_routing(
            view(routing.expert_ids), view(routing.weights), view(expert_scales)
        )

    def grouped_linear(
        self,
        x: Tensor,
        experts: LinearWeights,
        expert_ids: Tensor,
        dtype: torch.dtype | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        rows, top_k = expert_ids.shape
        count, panels, _ = experts.weight.shape
        packed = weights_view(experts, experts.weight.view(count * panels, -1))
        out = self._empty(rows * top_k, experts.out_features, dtype=dtype or self.dtype)
        self._build.grouped_linear(
            view(x), packed, count, view(expert_ids), optional_view(addend), view(out)
        )
        return out

    def add_grouped_linear(
        self,
        residual: Tensor,
        x: Tensor,
        experts: LinearWeights,
        routing: Routing,
        addend: Tensor | None = None,
    ) -> None:
        pairs = self.grouped_linear(x, experts, routing.expert_ids, torch.float32, addend)
        self._build.sum_experts(view(pairs), view(routing.weights), view(residual))


@functools.lru_cache(maxsize=8)  # Every layer of a tower asks for the same lengths.
def _scratch_pages(lengths: tuple[int, ...]) -> tuple[int, Tensor, PagedBatch]:
    """Give each sequence consecutive pages. Returns their count, the slot_mapping and the batch."""
    seq_lens = torch.tensor(lengths)
    pages = (seq_lens + _native.KEY_GROUP - 1) // _native.KEY_GROUP
    first_pages = pages.cumsum(0) - pages
    cu_seqlens = functional.pad(seq_lens.cumsum(0), (1, 0))
    block_table = first_pages[:, None] + torch.arange(int(pages.max()))
    key_ranges = functional.pad(seq_lens.repeat_interleave(seq_lens)[:, None], (1, 0))
    # A row's slot is its number plus the padding in the last pages of earlier sequences.
    padding = (first_pages * _native.KEY_GROUP - cu_seqlens[:-1]).repeat_interleave(seq_lens)
    slot_mapping = torch.arange(sum(lengths)) + padding
    batch = PagedBatch(cu_seqlens.int(), block_table.int(), key_ranges.int())
    return int(pages.sum()), slot_mapping.int(), batch
