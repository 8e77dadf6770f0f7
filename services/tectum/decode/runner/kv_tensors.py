"""The memory behind the KV blocks, and where in it each layer's keys lie."""

import numpy as np
import torch
from numpy.typing import NDArray

from tectum.decode.engine.block_tables import CopyKind
from tectum.models.layers.decoder import Decoder
from tectum.models.layers.ranks import ALONE, Ranks
from tectum.models.spec import DecoderSpec
from tectum_kernels import Backend, KvPages

_BLOCKS_MOVED_TOGETHER = 64  # A move gathers them first, which takes memory.


def block_bytes(spec: DecoderSpec, backend: Backend, block_size: int, ranks: Ranks = ALONE) -> int:
    """On one rank."""
    elements = backend.page_elements(block_size, spec.head_size)
    return spec.pages_per_block * 2 * ranks.kv_heads(spec) * elements * backend.dtype.itemsize


class KvTensors:
    """A block holds a page for each self-attention layer, or several for each cross layer."""

    def __init__(
        self, decoder: Decoder, block_size: int, num_blocks: int, num_swap_blocks: int
    ) -> None:
        spec, backend = decoder.spec, decoder.backend
        self.block_size = block_size
        self.cross_packing = spec.cross_packing
        self.num_blocks = num_blocks
        self._transfers = backend.transfers
        pages = (2, decoder.ranks.kv_heads(spec), spec.pages_per_block)
        elements = backend.page_elements(block_size, spec.head_size)
        # On the host a block takes real memory only once it is written. flash-attn reads whole
        # pages, so on a GPU they must hold no NaN.
        allocate = torch.zeros if backend.is_asynchronous else torch.empty
        self._blocks = allocate(
            *pages, num_blocks, elements, dtype=backend.dtype, device=backend.device
        )
        self._swap = self._transfers.host_memory((num_swap_blocks, *pages, elements), backend.dtype)
        for_self, for_cross = (iter(self._blocks.split(n, dim=2)) for n in (1, spec.cross_packing))
        shares = (
            next(for_cross if i in spec.cross_layers else for_self) for i in range(spec.layers)
        )
        self.layers = [
            KvPages(keys.flatten(1), values.flatten(1), block_size, spec.head_size)
            for keys, values in shares
        ]

    def move(self, route: CopyKind, sources: list[int], targets: list[int]) -> None:
        transfers, by_block = self._transfers, self._blocks.movedim(3, 0)
        for start in range(0, len(sources), _BLOCKS_MOVED_TOGETHER):
            old, new = (
                blocks[start : start + _BLOCKS_MOVED_TOGETHER] for blocks in (sources, targets)
            )
            if route is CopyKind.SWAP_IN:
                moving = transfers.restore_aside(self._swap, old)
            else:
                moving = by_block[transfers.upload(torch.tensor(old))]
            if route is CopyKind.SWAP_OUT:
                transfers.save_aside(moving, self._swap, new)
            else:
                by_block[transfers.upload(torch.tensor(new))] = moving

    def cross_pages(self, blocks: list[int]) -> NDArray[np.int32]:
        """The pages of a cross layer that these blocks hold, in order."""
        offsets = np.arange(self.cross_packing, dtype=np.int32) * self.num_blocks
        return (np.array(blocks, dtype=np.int32)[:, None] + offsets).ravel()
