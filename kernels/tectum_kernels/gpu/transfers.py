"""Copies through pinned memory, which never make the host wait for the kernels in the queue."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tectum_kernels.transfers import Transfers

# torch rounds each pinned buffer up to a power of two, and keeps it for later ones of that size. A
# large upload goes in pieces of this size, so that it pins little more than itself, and so that
# uploads of all large sizes share their buffers.
_STAGING_BYTES = 16 * 2**20


class CudaTransfers(Transfers):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._side_stream = torch.cuda.Stream(device)

    def upload(self, tensor: Tensor) -> Tensor:
        if tensor.is_cuda:
            return tensor
        # The pinned buffer may be dropped at once, because torch reuses it only after the copy.
        if tensor.nbytes <= _STAGING_BYTES:
            return tensor.contiguous().pin_memory().to(self._device, non_blocking=True)
        uploaded = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)
        sources, targets = tensor.contiguous().view(-1), uploaded.view(-1)
        size = _STAGING_BYTES // tensor.itemsize
        for start in range(0, len(sources), size):
            piece = slice(start, start + size)
            targets[piece].copy_(sources[piece].pin_memory(), non_blocking=True)
        return uploaded

    def upload_aside(self, tensor: Tensor) -> Tensor:
        with torch.cuda.stream(self._side_stream):
            uploaded = self.upload(tensor)
        return self._hand_over(uploaded)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        copy = self.host_memory(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream(self._device).record_event()

        def wait() -> Tensor:
            copied.synchronize()
            return copy

        return wait

    def host_memory(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    def save_aside(self, blocks: Tensor, memory: Tensor, places: Sequence[int]) -> None:
        blocks = blocks.contiguous()
        self._side_stream.wait_stream(torch.cuda.current_stream(self._device))
        blocks.record_stream(self._side_stream)
        with torch.cuda.stream(self._side_stream):
            for block, place in zip(blocks, places, strict=True):
                memory[place].copy_(block, non_blocking=True)

    def restore_aside(self, memory: Tensor, places: Sequence[int]) -> Tensor:
        with torch.cuda.stream(self._side_stream):
            blocks = torch.empty(
                len(places), *memory.shape[1:], dtype=memory.dtype, device=self._device
            )
            for block, place in zip(blocks, places, strict=True):
                block.copy_(memory[place], non_blocking=True)
        return self._hand_over(blocks)

    def _hand_over(self, tensor: Tensor) -> Tensor:
        """Make a tensor from the side stream safe to use on the main one."""
        main = torch.cuda.current_stream(self._device)
        main.wait_stream(self._side_stream)
        tensor.record_stream(main)
        return tensor
