"""The tensors behind the KV blocks, and where in them each layer's keys, values or state lie."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tectum.decode.engine.runner_api import BlockCopy, CopyKind
from tectum.models.layers.batch import LayerCache, LayerState
from tectum.models.layers.decoder import Decoder
from tectum.models.layers.ranks import ALONE, Ranks
from tectum.models.spec import DecoderSpec
from tectum.runtime.arithmetic import ceil_div
from tectum_kernels import Backend, KvPages, StatePages

# Blocks beyond those of the engine's pool, for `run_ahead.py` to write to.
NUM_SPARE_BLOCKS = 32
# A copy gathers its blocks into a temporary tensor, so a large one is done in parts.
_BLOCKS_COPIED_TOGETHER = 64


def block_bytes(spec: DecoderSpec, backend: Backend, block_size: int, ranks: Ranks = ALONE) -> int:
    """The size of one block on one rank, keys and values together."""
    elements = backend.page_elements(block_size, spec.head_size)
    return spec.pages_per_block * 2 * ranks.kv_heads(spec) * elements * backend.dtype.itemsize


def state_blocks(spec: DecoderSpec, bytes_per_block: int, ranks: Ranks = ALONE) -> int:
    """The blocks that one sequence's recurrent state takes, for all of its layers."""
    floats = len(spec.recurrent_layers) * sum(_layer_state_floats(spec, ranks))
    return ceil_div(floats * torch.float32.itemsize, bytes_per_block)


def _layer_state_floats(spec: DecoderSpec, ranks: Ranks) -> tuple[int, int]:
    """The room for one layer's convolution, and for its delta rule."""
    if spec.recurrent is None:
        return 0, 0
    conv, delta = spec.recurrent.conv_floats(ranks.count), spec.recurrent.delta_floats(ranks.count)
    return ceil_div(conv, 16) * 16, ceil_div(delta, 16) * 16  # As `StatePages` requires.


class KvTensors:
    """A block holds a page for each self-attention layer, or several for each cross layer, or a
    part of a recurrent state."""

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
        self.state_blocks = state_blocks(
            spec, block_bytes(spec, backend, block_size, decoder.ranks), decoder.ranks
        )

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
        states = self._layer_states(spec, decoder.ranks)
        self.layers: list[LayerCache] = []
        for index in range(spec.layers):
            if index in states:
                self.layers.append(states[index])
                continue
            views = cross_attention_views if index in spec.cross_layers else self_attention_views
            keys, values = next(views)
            self.layers.append(
                KvPages(keys.flatten(1), values.flatten(1), block_size, spec.head_size)
            )

    def _layer_states(self, spec: DecoderSpec, ranks: Ranks) -> dict[int, LayerState]:
        """The delta rules come first in a state, so that their tiles do not straddle pages."""
        if spec.recurrent is None:
            return {}
        memory = self._blocks.flatten(0, 2).view(torch.float32)
        conv, delta = _layer_state_floats(spec, ranks)
        first_conv = len(spec.recurrent.layers) * delta
        return {
            index: LayerState(
                conv=StatePages(memory, first_conv + number * conv),
                delta=StatePages(memory, number * delta),
            )
            for number, index in enumerate(spec.recurrent.layers)
        }

    def zero_new_blocks(self, slot_mapping: Tensor) -> None:
        """Zero the blocks that begin at these slots, which are on the host.

        A block may have held a state, and float32 read as the cache's dtype can be NaN.
        """
        blocks = slot_mapping[slot_mapping % self.block_size == 0] // self.block_size
        if len(blocks):
            self._blocks.index_fill_(3, self._transfers.upload(blocks.long()), 0)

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
