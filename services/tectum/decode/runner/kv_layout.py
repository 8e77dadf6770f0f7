"""How large a KV block is on one rank, and how many of them each cache group needs."""

from dataclasses import dataclass, field, replace
from math import lcm

import torch

from tectum.models.layers.ranks import ALONE, Ranks
from tectum.models.spec import DecoderSpec
from tectum.protocol.limits import DecodeLimits
from tectum.runtime.arithmetic import ceil_div, round_up
from tectum_kernels import Backend

# A block is padded so as to waste least on a sequence of this many windows.
_USUAL_WINDOWS = 4
_SEQUENCES_BEGINNING_A_BLOCK = 32  # In one step that is run ahead.


@dataclass(frozen=True)
class KvLayout:
    """A block holds `block_size` tokens of every full-attention layer. Other layers fit into
    blocks of that same size, so that one pool serves them all."""

    spec: DecoderSpec
    backend: Backend
    block_size: int
    ranks: Ranks = ALONE
    fp8: bool = field(default=False, kw_only=True)

    @property
    def dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8 else self.backend.dtype

    @property
    def full_layers(self) -> list[int]:
        """Those with full self-attention, and with keys and values of their own."""
        spec = self.spec
        others = {*spec.cross_layers, *spec.recurrent_layers, *spec.kv_sharing}
        others.update(self.sliding_layers)
        return [index for index in range(spec.layers) if index not in others]

    @property
    def sliding_layers(self) -> list[int]:
        """Those with a sliding window, and with keys and values of their own."""
        window = self.spec.sliding_window
        return [i for i in window.layers if i not in self.spec.kv_sharing] if window else []

    def heads_and_page_elements(self, spec: DecoderSpec) -> tuple[int, int]:
        """Of a layer with this spec: its KV heads, and the elements of one head's page of keys."""
        elements = self.backend.page_elements(self.block_size, spec.head_size)
        return self.ranks.kv_heads(spec), elements

    @property
    def block_elements(self) -> int:
        """Of a block's keys. Its values take as many again."""
        heads, page = self.heads_and_page_elements(self.spec)
        if not self.sliding_layers:
            return self.spec.pages_per_block * heads * page
        full, sliding = len(self.full_layers) * heads * page, self._sliding_layer_elements
        # A page is numbered by its place in the pool, so a block is whole pages of either kind.
        multiple = lcm(page, self.heads_and_page_elements(self._sliding_spec)[1])
        # A layer cannot be split between blocks. Room for one more may save more than it wastes.
        sizes = (max(full, sliding), round_up(max(full, sliding), sliding))
        return min(
            (round_up(size, multiple) for size in sizes),
            key=lambda size: size * (_USUAL_WINDOWS + self._sliding_blocks_of(size)),
        )

    @property
    def block_bytes(self) -> int:
        return 2 * self.block_elements * self.dtype.itemsize

    @property
    def sliding_layers_per_block(self) -> int:
        return self.block_elements // self._sliding_layer_elements

    @property
    def sliding_blocks(self) -> int:
        """The blocks that all sliding layers take for `block_size` tokens."""
        return self._sliding_blocks_of(self.block_elements) if self.sliding_layers else 0

    @property
    def state_blocks(self) -> int:
        """The blocks that one sequence's recurrent state takes, for all of its layers."""
        floats = len(self.spec.recurrent_layers) * sum(self.layer_state_floats)
        return ceil_div(floats * torch.float32.itemsize, self.block_bytes)

    @property
    def layer_state_floats(self) -> tuple[int, int]:
        """The room for one recurrent layer's convolution, and for its delta rule."""
        recurrent, ranks = self.spec.recurrent, self.ranks.count
        if recurrent is None:
            return 0, 0
        conv, delta = recurrent.conv_floats(ranks), recurrent.delta_floats(ranks)
        return round_up(conv, 16), round_up(delta, 16)  # As `StatePages` requires.

    @property
    def spare_blocks(self) -> int:
        """Those beyond the engine's pool, for `run_ahead.py` to write to."""
        if not self.backend.is_asynchronous:
            return 0
        return _SEQUENCES_BEGINNING_A_BLOCK * (1 + self.sliding_blocks)

    def with_groups(self, limits: DecodeLimits) -> DecodeLimits:
        """The same limits, with what the engine must know of this model's cache groups."""
        window = self.spec.sliding_window
        return replace(
            limits,
            cross_packing=self.spec.cross_packing,
            state_blocks=self.state_blocks,
            sliding_window=window.size if window and self.sliding_layers else 0,
            sliding_blocks=self.sliding_blocks,
            bidirectional_spans=self.spec.has_bidirectional_spans,
        )

    @property
    def _sliding_spec(self) -> DecoderSpec:
        return self.spec.of_layer(self.sliding_layers[0])

    @property
    def _sliding_layer_elements(self) -> int:
        heads, page = self.heads_and_page_elements(self._sliding_spec)
        return heads * page

    def _sliding_blocks_of(self, block_elements: int) -> int:
        return ceil_div(len(self.sliding_layers), block_elements // self._sliding_layer_elements)
