"""The tensors behind the KV blocks, and where in them each layer's keys, values or state lie."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tectum.decode.engine.runner_api import BlockCopy, CopyKind
from tectum.decode.runner.kv_layout import KvLayout
from tectum.models.layers.batch import LayerCache, LayerState, WindowPages
from tectum_kernels import KvPages, StatePages

# A copy gathers its blocks into a temporary tensor, so a large one is done in parts.
_BLOCKS_COPIED_TOGETHER = 64


def power_of_two_pieces(blocks: int, block_bytes: int) -> list[int]:
    """The blocks in each piece of the swap space, such that each all but fills a power of two.

    torch rounds pinned memory up to a power of two, so 17 GiB in one piece would pin 32.
    """
    pieces = []
    while blocks:
        # This is the largest power of two that the blocks left would fill to within one block.
        size = 2 ** (((blocks + 1) * block_bytes - 1).bit_length() - 1)
        pieces.append(size // block_bytes)
        blocks -= pieces[-1]
    return pieces


class KvTensors:
    """A block holds a page for each full-attention layer, or for each of some sliding layers, or
    several for each cross layer, or a part of a recurrent state."""

    def __init__(
        self,
        layout: KvLayout,
        num_blocks: int,
        *,
        num_swap_blocks: int = 0,
        num_spare_blocks: int = 0,
    ) -> None:
        spec, backend = layout.spec, layout.backend
        self.layout = layout
        self.block_size = layout.block_size
        self.sliding_blocks = layout.sliding_blocks
        self.spare_blocks = range(num_blocks, num_blocks + num_spare_blocks)
        self._total_blocks = num_blocks + num_spare_blocks
        self._cross_packing = spec.cross_packing
        self._transfers = backend.transfers

        # Where all layers have one shape, each head of each layer has its pages end to end, which
        # reads fastest. Layers of two shapes can share memory only if each block is in one piece.
        heads, page = layout.heads_and_page_elements(spec)
        lanes, elements = (heads, spec.pages_per_block), page
        if self.sliding_blocks:
            lanes, elements = (1, 1), layout.block_elements
        # A block's first page has this times the block's number, in either kind of layer.
        self.full_page_stride, self.window_page_stride = elements // page, 0
        # On the host a block takes real memory only once it is written. flash-attn reads whole
        # pages, so on a GPU they must hold no NaN.
        allocate = torch.zeros if backend.is_asynchronous else torch.empty
        dtype = torch.uint8 if layout.fp8 else layout.dtype  # torch does little with FP8 itself.
        self._blocks = allocate(  # The 2 is keys and values.
            2, *lanes, self._total_blocks, elements, dtype=dtype, device=backend.device
        )
        pieces = power_of_two_pieces(
            num_swap_blocks, 2 * lanes[0] * lanes[1] * elements * dtype.itemsize
        )
        self._swap = [self._transfers.host_memory((n, 2, *lanes, elements), dtype) for n in pieces]
        self._swap_starts = list(accumulate(pieces, initial=0))

        caches: dict[int, LayerCache] = {}
        if self.sliding_blocks:
            sliding_spec = spec.of_layer(layout.sliding_layers[0])
            self.window_page_stride = elements // layout.heads_and_page_elements(sliding_spec)[1]
            for place, index in enumerate(layout.full_layers):
                caches[index] = self._pages_within_blocks(index, place)
            for number, index in enumerate(layout.sliding_layers):
                table, place = divmod(number, layout.sliding_layers_per_block)
                caches[index] = WindowPages(self._pages_within_blocks(index, place), table)
        else:
            # A block serves one kind of layer or another, so all kinds view the same memory.
            caches.update(self._pages_in_lanes(layout.full_layers, 1))
            caches.update(self._pages_in_lanes(spec.cross_layers, spec.cross_packing))
            caches.update(self._layer_states())
        self.layers = [caches[spec.kv_sharing.get(index, index)] for index in range(spec.layers)]

    def _pages_in_lanes(self, layers: Sequence[int], pages_each: int) -> dict[int, KvPages]:
        views = self._blocks.view(self.layout.dtype).split(pages_each, dim=2)
        head_size = self.layout.spec.head_size
        return {
            index: KvPages(keys.flatten(1), values.flatten(1), self.block_size, head_size)
            for index, (keys, values) in zip(layers, views, strict=False)
        }

    def _pages_within_blocks(self, layer: int, place: int) -> KvPages:
        """A layer's heads lie side by side in each block, after those of `place` other layers."""
        spec = self.layout.spec.of_layer(layer)
        heads, page = self.layout.heads_and_page_elements(spec)
        memory = self._blocks.view(self.layout.dtype).view(2, -1)[:, place * heads * page :]
        # Each head is the same memory again, one page further on.
        keys, values = memory.unfold(1, memory.shape[1] - (heads - 1) * page, page)
        return KvPages(keys, values, self.block_size, spec.head_size)

    def _layer_states(self) -> dict[int, LayerState]:
        """The delta rules come first in a state, so that their tiles do not straddle pages."""
        layers = self.layout.spec.recurrent_layers
        if not layers:
            return {}
        memory = self._blocks.flatten(0, 2).view(torch.float32)
        conv, delta = self.layout.layer_state_floats
        first_conv = len(layers) * delta
        return {
            index: LayerState(
                conv=StatePages(memory, first_conv + number * conv),
                delta=StatePages(memory, number * delta),
            )
            for number, index in enumerate(layers)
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

        def on_device(blocks: Sequence[int]) -> Tensor:
            return transfers.upload(torch.tensor(blocks))

        for start in range(0, len(copy.sources), _BLOCKS_COPIED_TOGETHER):
            sources = copy.sources[start : start + _BLOCKS_COPIED_TOGETHER]
            targets = copy.targets[start : start + _BLOCKS_COPIED_TOGETHER]
            if copy.kind is CopyKind.SWAP_IN:
                for piece, places, blocks in self._by_swap_piece(sources, targets):
                    by_block[on_device(blocks)] = transfers.restore_aside(piece, places)
            elif copy.kind is CopyKind.SWAP_OUT:
                for piece, places, blocks in self._by_swap_piece(targets, sources):
                    transfers.save_aside(by_block[on_device(blocks)], piece, places)
            else:
                by_block[on_device(targets)] = by_block[on_device(sources)]

    def _by_swap_piece(
        self, swap_blocks: Sequence[int], blocks: Sequence[int]
    ) -> Iterator[tuple[Tensor, Sequence[int], Sequence[int]]]:
        """Each piece that has some of `swap_blocks`, their places in it, and their `blocks`."""
        pairs = defaultdict(list)
        for swap_block, block in zip(swap_blocks, blocks, strict=True):
            piece = bisect_right(self._swap_starts, swap_block) - 1
            pairs[piece].append((swap_block - self._swap_starts[piece], block))
        for piece, own in pairs.items():
            places, own_blocks = zip(*own, strict=True)
            yield self._swap[piece], places, own_blocks

    def cross_pages(self, block_table: Sequence[int]) -> NDArray[np.int32]:
        """The pages of a cross layer that these blocks hold, in order."""
        offsets = np.arange(self._cross_packing, dtype=np.int32) * self._total_blocks
        return (np.array(block_table, dtype=np.int32)[:, None] + offsets).ravel()
