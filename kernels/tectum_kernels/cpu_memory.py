"""Where the C++ back end keeps its weights, and the activations of its captured steps."""

import contextlib
import math
import mmap
import weakref
from collections import defaultdict

import torch
from torch import Tensor

from tectum_kernels.arithmetic import round_up

_REGION_BYTES = 64 * 2**20
_CACHE_LINE = 64


def _map(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


class HugePages:
    """Holds weights in huge pages: a decode step reads them all, and small pages miss the TLB."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty_like(self, tensor: Tensor) -> Tensor:
        """A contiguous tensor of the same shape and dtype, in host memory."""
        size = round_up(tensor.nbytes, _CACHE_LINE)
        if size > len(self._free):
            region = _map(max(size, _REGION_BYTES))
            with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
                region.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(region, dtype=torch.uint8)
        taken = self._free[: tensor.nbytes]
        self._free = self._free[size:]
        return taken.view(tensor.dtype).view(tensor.shape)


class Scratch:
    """Buffers that outlive their tensors, because a replay writes to the same addresses.

    This is the CPU's counterpart of a CUDA graph's memory pool. A buffer is lent again once its
    last view is gone, so all layers of all captured steps share a few.
    """

    def __init__(self) -> None:
        self._free: defaultdict[int, list[mmap.mmap]] = defaultdict(list)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        size = 1 << (count * dtype.itemsize - 1).bit_length()  # The next power of two.
        free = self._free[size]
        buffer = free.pop() if free else _map(size)
        loan = memoryview(buffer)
        weakref.finalize(loan, free.append, buffer)
        return torch.frombuffer(loan, dtype=dtype, count=count).view(shape)
