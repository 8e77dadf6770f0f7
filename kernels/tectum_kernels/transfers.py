"""Moving tensors between the host and a back end's device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Transfers:
    """Plain copies, which cost nothing when the device is the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device)

    def upload_aside(self, tensor: Tensor) -> Tensor:
        """For a large tensor, which a GPU copies on a side stream while earlier kernels run."""
        return self.upload(tensor)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Begin a copy. The function waits for it, but not for kernels that were queued later."""
        return tensor.cpu

    def host_memory(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Swap space for `save_aside` and `restore_aside`. On a GPU it is pinned memory."""
        return torch.empty(shape, dtype=dtype)

    def save_aside(self, blocks: Tensor, memory: Tensor, places: Sequence[int]) -> None:
        """Swap out KV blocks to `places` in `memory`. Swaps take effect in the order of calls."""
        memory[list(places)] = blocks.cpu()

    def restore_aside(self, memory: Tensor, places: Sequence[int]) -> Tensor:
        """Swap in the KV blocks at `places` in `memory`."""
        return self.upload(memory[list(places)])
