"""Tensors as the C++ kernels take them: plain tuples, which csrc/bindings.cpp describes."""

import torch
from torch import Tensor

from tectum_kernels import _native
from tectum_kernels.interface import Activation, KvPages, LinearWeights
from tectum_kernels.recurrent import StateBatch, StatePages

_View = tuple[int, int, int, int, _native.Element]

_ELEMENTS = {
    torch.float32: _native.Element.FLOAT32,
    torch.bfloat16: _native.Element.BFLOAT16,
    torch.int32: _native.Element.INT32,
    torch.float8_e4m3fn: _native.Element.FP8,
}
_FORMAT_OF_BITS = {
    0: _native.WeightFormat.PLAIN,
    4: _native.WeightFormat.INT4,
    8: _native.WeightFormat.INT8,
}
_ACTIVATIONS = {activation: _native.Activation[activation.name] for activation in Activation}


def view(tensor: Tensor) -> _View:
    """Describe a matrix, or a vector as one row. DLPack would cost more than a small kernel."""
    shape, strides = tensor.shape, tensor.stride()
    if (strides[-1] != 1 and shape[-1] != 1) or not tensor.is_cpu:
        raise ValueError("the CPU kernels need tensors in host memory, with contiguous rows")
    rows, columns = (1, shape[0]) if len(shape) == 1 else shape
    return tensor.data_ptr(), rows, columns, strides[0], _ELEMENTS[tensor.dtype]


def optional_view(tensor: Tensor | None) -> _View | None:
    return None if tensor is None else view(tensor)


def weights_view(
    weights: LinearWeights, panels: Tensor
) -> tuple[_View, _native.WeightFormat, int, _View | None, _native.Activation]:
    """`panels` is `weights.weight`, with a row for each panel."""
    bias, activation = optional_view(weights.bias), _ACTIVATIONS[weights.activation]
    format_ = _native.WeightFormat.FP8 if weights.is_fp8 else _FORMAT_OF_BITS[weights.bits]
    return view(panels), format_, weights.group_size, bias, activation


def pages_view(pages: KvPages) -> tuple[_View, _View, int, int]:
    return view(pages.keys), view(pages.values), pages.page_size, pages.head_size


def states_view(
    state: StatePages, batch: StateBatch
) -> tuple[_View, int, int, _View, _View, _View]:
    block_pages, _, page_size = state.memory.shape
    memory = view(state.memory.view(block_pages, -1))
    tables = view(batch.row_starts), view(batch.sources), view(batch.targets)
    return memory, page_size, state.offset, *tables
