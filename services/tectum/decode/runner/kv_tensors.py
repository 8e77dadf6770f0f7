"""The tensors behind the KV blocks, and where in them each layer's keys and values lie."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from tectum.decode.engine.runner_api import BlockCopy, CopyKind
from tectum.models.layers.decoder import Decoder
from tectum.models.layers.ranks import ALONE, Ranks
from tectum.models.spec import DecoderSpec
from tectum_kernels import Backend, KvPages

# Blocks beyond those of the engine's pool, for `run_ahead.py` to write to.
NUM_SPARE_BLOCKS = 32
# A copy gathers its blocks into a temporary tensor, so a large one is done in parts.
_BLOCKS_COPIED_TOGETHER = 64


def block_bytes(spec: DecoderSpec, backend: Backend, block_size: int, ranks: Ranks = ALONE) -> int:
    """The size of one block on one rank, keys and values together."""
    elements = backend.page_elements(block_size, spec.head_size)
    return spec.pages_per_block * 2 * ranks.kv_heads(spec) * elements * backend.dtype.itemsize


class KvTensors:
    """A block holds a page for each self-attention layer, or several for each cross layer."""

    def __init__(
        self,
        decoder: Decoder,
        block_size: int,
        num_blocks: int,
        *,
        num_swap_blocks: int = 0,
        num_spare_blocks: int = 0,
    ) -> None:
        spec, backend = decoder.spec, decoder.backend
        self.block_size = block_size
        self.dtype = backend.dtype
        self.spare_blocks = range(num_blocks, num_blocks + num_spare_blocks)
        self._total_blocks = num_blocks + num_spare_blocks
        self._cross_packing = spec.cross_packing
        self._transfers = backend.transfers

        pages = (2, decoder.ranks.kv_heads(spec), spec.pages_per_block)  # The 2 is keys and values.
        elements = backend.page_elements(block_size, spec.head_size)
        # On the host a block takes real memory only once it is written. flash-attn reads whole
        # pages, so on a GPU they must hold no NaN.
        allocate = torch.zeros if backend.is_asynchronous else torch.empty
        self._blocks = allocate(
            *pages, self._total_blocks, elements, dtype=backend.dtype, device=backend.device
        )
        self._swap = self._transfers.host_memory((num_swap_blocks, *pages, elements), backend.dtype)

        # A block serves one kind of layer or the other, so the two kinds view the same memory.
        self_attention_views = iter(self._blocks.split(1, dim=2))
        cross_attention_views = iter(self._blocks.split(spec.cross_packing, dim=2))
        self.layers: list[KvPages] = []
        for index in range(spec.layers):
            views = cross_attention_views if index in spec.cross_layers else self_attention_views
            keys, values = next(views)
            self.layers.append(
                KvPages(keys.flatten(1), values.flatten(1), block_size, spec.head_size)
            )

    def copy_blocks(self, copy: BlockCopy) -> None:
        transfers = self._transfers
        by_block = self._blocks.movedim(3, 0)
        for start in range(0, len(copy.sources), _BLOCKS_COPIED_TOGETHER):
            sources = copy.sources[start : start + _BLOCKS_COPIED_TOGETHER]
            targets = copy.targets[start : start + _BLOCKS_COPIED_TOGETHER]
            if copy.kind is CopyKind.SWAP_IN:
                contents = transfers.restore_aside(self._swap, sources)
            else:
                contents = by_block[transfers.upload(torch.tensor(sources))]
            if copy.kind is CopyKind.SWAP_OUT:
                transfers.save_aside(contents, self._swap, targets)
            else:
                by_block[transfers.upload(torch.tensor(targets))] = contents

    def cross_pages(self, block_table: Sequence[int]) -> NDArray[np.int32]:
        """The pages of a cross layer that these blocks hold, in order."""
        offsets = np.arange(self._cross_packing, dtype=np.int32) * self._total_blocks
        return (np.array(block_table, dtype=np.int32)[:, None] + offsets).ravel()
