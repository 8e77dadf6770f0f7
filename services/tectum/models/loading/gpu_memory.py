"""How much of a GPU this process has needed, and how much more it may take."""

import torch

from tectum.runtime.errors import StartupError
from tectum.runtime.sizes import format_bytes

# An allowance for what torch does not count: the CUDA context, compiled kernels and NCCL's buffers.
UNCOUNTED_BYTES = 2**30


def peak_bytes(device: torch.device) -> int:
    return torch.cuda.max_memory_reserved(device) + UNCOUNTED_BYTES


def bytes_left(device: torch.device, utilization: float, set_aside: int) -> int:
    """The room for a KV cache. Call it after the profile run, whose memory torch then keeps."""
    free, total = torch.cuda.mem_get_info(device)
    own = peak_bytes(device)
    left = min(int(utilization * total) - set_aside - own, free - UNCOUNTED_BYTES)
    if left <= 0:
        raise StartupError(
            f"no room is left for a KV cache: --gpu-memory-utilization {utilization:g} allows "
            f"{format_bytes(int(utilization * total))}, the language model needs "
            f"{format_bytes(own)} and the encoder {format_bytes(set_aside)}, and "
            f"{format_bytes(free)} is free"
        )
    return left
