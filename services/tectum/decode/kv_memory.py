"""The memory behind the KV blocks, and where in it each layer's keys lie."""

import numpy as np
import torch
from numpy.typing import NDArray

from tectum.decode.kv_cache import Move, Route
from tectum.models.spec import DecoderSpec
from tectum_kernels import Backend, KvPages


def block_bytes(spec: DecoderSpec, backend: Backend, block_size: int) -> int:
    elements = backend.page_elements(block_size, spec.head_size)
    return spec.pages_per_block * 2 * spec.kv_heads * elements * backend.dtype.itemsize


class KvMemory:
    """A block holds a page for each self-attention layer, or several for each cross layer."""

    def __init__(
        self,
        spec: DecoderSpec,
        backend: Backend,
        block_size: int,
        num_blocks: int,
        num_swap_blocks: int,
    ) -> None:
        self.block_size = block_size
        self.cross_packing = spec.cross_packing
        self._num_blocks = num_blocks
        # Left unwritten, so that a block takes real memory only once it has been used.
        elements = backend.page_elements(block_size, spec.head_size)
        self._blocks, self._swap = (
            torch.empty(
                2, spec.kv_heads, spec.pages_per_block, count, elements, dtype=backend.dtype
            )
            for count in (num_blocks, num_swap_blocks)
        )
        for_self, for_cross = (iter(self._blocks.split(n, dim=2)) for n in (1, spec.cross_packing))
        shares = (
            next(for_cross if i in spec.cross_layers else for_self) for i in range(spec.layers)
        )
        self.layers = [
            KvPages(keys.flatten(1), values.flatten(1), block_size, spec.head_size)
            for keys, values in shares
        ]

    def move(self, move: Move) -> None:
        source = self._swap if move.route is Route.SWAP_IN else self._blocks
        target = self._swap if move.route is Route.SWAP_OUT else self._blocks
        for old, new in zip(move.sources, move.targets, strict=True):
            target[:, :, :, new] = source[:, :, :, old]

    def cross_pages(self, blocks: list[int]) -> NDArray[np.int32]:
        """The pages of a cross layer that these blocks hold, in order."""
        offsets = np.arange(self.cross_packing, dtype=np.int32) * self._num_blocks
        return (np.array(blocks, dtype=np.int32)[:, None] + offsets).ravel()
