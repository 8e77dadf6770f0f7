"""The C++ back end. It gives a row the same bits in any batch, chunking, page or thread count."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tectum_kernels import _native
from tectum_kernels.arithmetic import padding_to, round_up
from tectum_kernels.cpu_memory import HugePages, Scratch
from tectum_kernels.interface import (
    Activation,
    Backend,
    KvPages,
    LinearWeights,
    PagedBatch,
)
from tectum_kernels.quantized import Int4Weight, Weight

_View = tuple[int, int, int, int, _native.Element]

_ELEMENTS = {
    torch.float32: _native.Element.FLOAT32,
    torch.bfloat16: _native.Element.BFLOAT16,
    torch.int32: _native.Element.INT32,
}
_ACTIVATIONS = {activation: _native.Activation[activation.name] for activation in Activation}


def instruction_sets() -> list[str]:
    """The builds that this processor can run, fastest first."""
    return [build.name for build in _native.supported_builds()]


def set_thread_count(count: int) -> None:
    """Set the threads of every `CpuBackend` in this process."""
    _native.set_thread_count(count)


class _TorchOpDetector(TorchFunctionMode):
    """Notices any work done by torch itself, which a replay of our kernels would leave out."""

    _METADATA_OPS = frozenset(
        ["__get__", "__len__", "data_ptr", "frombuffer", "split_with_sizes", "stride", "view"]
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
        halves = 2 if activation is Activation.GATED_SILU else 1
        # `depth` values of an output fill one 32-bit lane. csrc/ops.h describes the layouts.
        if isinstance(weight, Tensor):
            values = weight.to(self.dtype)
            depth = 4 // self.dtype.itemsize
            bits = group_size = 0
        else:
            if isinstance(weight, Int4Weight):
                values = weight.words()
            else:
                values = weight.words(self._build.int8_offset)
            depth = 1
            bits, group_size = weight.bits, weight.group_size
        panels = self._cut_into_panels(values, halves)
        panels = panels.reshape(*panels.shape[:2], -1, depth).transpose(1, 2)
        panels = self._weight_memory.copy_of(panels).flatten(1)
        if bias is not None:
            bias = self._cut_into_panels(bias.float()[:, None], halves).flatten(1)
        return LinearWeights(panels, bias, len(weight) // halves, activation, bits, group_size)

    def _cut_into_panels(self, weight: Tensor, halves: int) -> Tensor:
        """[out, in] as [panels, panel width, in], each panel taking equally from each half."""
        width = self._build.panel_width // halves
        features = weight.shape[1]
        stacked = weight.reshape(halves, -1, features)
        padded = functional.pad(stacked, (0, 0, 0, padding_to(stacked.shape[1], width)))
        return padded.view(halves, -1, width, features).transpose(0, 1).flatten(1, 2)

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
        self._build.linear(
            _view(x),
            _view(weights.weight),
            weights.bits,
            weights.group_size,
            None if weights.bias is None else _view(weights.bias),
            None if addend is None else _view(addend),
            _view(out),
            _ACTIVATIONS[weights.activation],
            accumulate,
        )

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        out = self._empty(*x.shape, dtype=self.dtype)
        bias_view = None if bias is None else _view(bias)
        self._build.norm(_view(x), _view(weight), bias_view, _view(out), epsilon)
        return out

    def norm_heads(self, x: Tensor, weight: Tensor, epsilon: float) -> None:
        self._build.norm_heads(_view(x), _view(weight), epsilon)

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        self._build.rotary(_view(x), _view(cos), _view(sin))

    def page_elements(self, page_size: int, head_size: int) -> int:
        if page_size % _native.KEY_GROUP:
            raise ValueError(f"the CPU kernels need a multiple of {_native.KEY_GROUP} keys a page")
        return page_size * round_up(head_size, _native.KEY_GROUP)

    def write_cache(self, keys: Tensor, values: Tensor, slots: Tensor, pages: KvPages) -> None:
        self._build.write_cache(_view(keys), _view(values), _view(slots), _pages_view(pages))

    def paged_attention(self, queries: Tensor, pages: KvPages, batch: PagedBatch) -> Tensor:
        out = self._empty(*queries.shape, dtype=self.dtype)
        self._build.attention(
            _view(queries),
            _view(out),
            _pages_view(pages),
            _view(batch.row_starts),
            _view(batch.page_table),
            _view(batch.key_ranges),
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
        # The GEMMs need keys and values in the KV cache's layout, so they go into temporary pages.
        page_count, slot_mapping, batch = _scratch_pages(tuple(lengths))
        if visible is not None:
            batch = replace(batch, key_ranges=functional.pad(visible[:, None], (1, 0)).int())
        elements = page_count * self.page_elements(_native.KEY_GROUP, head_size)
        storage = torch.empty(2, keys.shape[1] // head_size, elements, dtype=self.dtype)
        pages = KvPages(storage[0], storage[1], _native.KEY_GROUP, head_size)
        self.write_cache(keys, values, slot_mapping, pages)
        return self.paged_attention(queries, pages, batch)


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


def _view(tensor: Tensor) -> _View:
    """Describe a matrix, or a vector as one row. DLPack would cost more than a small kernel."""
    shape, strides = tensor.shape, tensor.stride()
    if (strides[-1] != 1 and shape[-1] != 1) or not tensor.is_cpu:
        raise ValueError("the CPU kernels need tensors in host memory, with contiguous rows")
    rows, columns = (1, shape[0]) if len(shape) == 1 else shape
    return tensor.data_ptr(), rows, columns, strides[0], _ELEMENTS[tensor.dtype]


def _pages_view(pages: KvPages) -> tuple[_View, _View, int, int]:
    return _view(pages.keys), _view(pages.values), pages.page_size, pages.head_size
