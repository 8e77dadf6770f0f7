"""Decode steps, captured once for each batch size and then replayed without Python.

On a GPU a capture is a CUDA graph. On a CPU it is a list of C++ calls. Either way it reads static
buffers, into which each step's inputs are copied.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tectum.decode.runner.inputs import window_table_pages
from tectum.decode.runner.kv_tensors import KvTensors
from tectum.models.layers.batch import DecoderBatch, WindowBatch
from tectum.models.layers.decoder import Decoder
from tectum_kernels import NO_STATE, PagedBatch, StateBatch

PAD_SLOT_ID = -1  # The cache write skips a row with this slot.


class DecodeGraphs:
    def __init__(
        self, decoder: Decoder, kv_cache: KvTensors, max_num_seqs: int, max_blocks: int
    ) -> None:
        spec, sizes = decoder.spec, decoder.backend.replay_sizes
        # Up to the first size that holds the largest batch.
        self.capture_sizes = sizes[: bisect_left(sizes, max_num_seqs) + 1]
        self._decoder = decoder
        self._kv_cache = kv_cache
        self._graphs: dict[int, Callable[[], None]] = {}

        rows = self._max_rows = max(self.capture_sizes, default=0)
        device = decoder.backend.device
        self._hidden_states = torch.zeros(rows, spec.hidden_size, device=device)
        self._row_inputs = [like.new_zeros(rows, like.shape[1]) for like in _row_inputs(decoder)]
        self._query_start_loc = torch.arange(rows + 1, dtype=torch.int32, device=device)
        self._slot_mapping = torch.zeros(rows, dtype=torch.int32, device=device)
        self._block_tables = torch.zeros(rows, max_blocks, dtype=torch.int32, device=device)
        self._key_ranges = torch.zeros(rows, 2, dtype=torch.int32, device=device)
        self._state_sources, self._state_targets = torch.zeros(
            2, rows, kv_cache.layout.state_blocks, dtype=torch.int32, device=device
        )
        tables, window = kv_cache.sliding_blocks, spec.sliding_window
        pages = window_table_pages(kv_cache.block_size, window.size) if window else 0
        self._window_slots = torch.zeros(tables, rows, dtype=torch.int32, device=device)
        self._window_tables = torch.zeros(tables, rows, pages, dtype=torch.int32, device=device)
        self._window_ranges = torch.zeros(rows, 2, dtype=torch.int32, device=device)

    def can_replay(self, batch: DecoderBatch) -> bool:
        if batch.media or batch.adapters or batch.cross:
            return False
        return batch.attention.most_rows == 1 and len(batch.slot_mapping) <= self._max_rows

    def replay(self, batch: DecoderBatch) -> Tensor:
        """The hidden states after the last layer. The next call overwrites them."""
        rows, attention = len(batch.slot_mapping), batch.attention
        embedded = self._decoder.embed(batch)
        self._hidden_states[:rows] = embedded
        row_inputs = self._decoder.row_inputs(batch, embedded)
        for static, values in zip(self._row_inputs, row_inputs, strict=True):
            static[:rows] = values
        self._slot_mapping[:rows] = batch.slot_mapping
        self._block_tables[:rows, : attention.page_table.shape[1]] = attention.page_table
        self._key_ranges[:rows] = attention.key_ranges
        if batch.states:
            self._state_sources[:rows] = batch.states.sources
            self._state_targets[:rows] = batch.states.targets
        if window := batch.window:
            self._window_slots[:, :rows] = window.slot_mappings
            self._window_tables[:, :rows, : window.page_tables.shape[2]] = window.page_tables
            self._window_ranges[:rows] = window.attention.key_ranges
        padded_size = self.capture_sizes[bisect_left(self.capture_sizes, rows)]
        self._run(rows, padded_size)
        return self._hidden_states[:rows]

    def capture_all(self) -> None:
        """Capture each size on padding alone, largest first, so the others reuse its memory."""
        for size in reversed(self.capture_sizes):
            self._run(0, size)

    def _run(self, rows: int, size: int) -> None:
        if rows < size:  # The rest is padding, which neither writes to the cache nor reads it.
            self._hidden_states[rows:size].zero_()
            self._slot_mapping[rows:size].fill_(PAD_SLOT_ID)
            self._key_ranges[rows:size].zero_()
            self._state_sources[rows:size].fill_(NO_STATE)
            self._state_targets[rows:size].fill_(NO_STATE)
            if self._kv_cache.sliding_blocks:
                self._window_slots[:, rows:size].fill_(PAD_SLOT_ID)
                self._window_ranges[rows:size].zero_()
        if size in self._graphs:
            self._graphs[size]()
        else:  # Capturing runs the step as well.
            self._graphs[size] = self._decoder.backend.record(self._step(size))

    def _step(self, size: int) -> Callable[[], None]:
        """The layers, on the first `size` rows of the static buffers."""
        row_starts = self._query_start_loc[: size + 1]
        states = StateBatch(row_starts, self._state_sources[:size], self._state_targets[:size], 1)
        window = None
        if self._kv_cache.sliding_blocks:
            tables = self._window_tables[:, :size]
            attention = PagedBatch(row_starts, tables[0], self._window_ranges[:size], most_rows=1)
            window = WindowBatch(self._window_slots[:, :size], tables, attention)
        batch = DecoderBatch(
            # The layers read neither tokens nor positions, only what `replay` made of them.
            token_ids=self._slot_mapping[:0],
            positions=np.zeros((1, 0), np.int32),
            media=(),
            slot_mapping=self._slot_mapping[:size],
            attention=PagedBatch(
                row_starts=row_starts,
                page_table=self._block_tables[:size],
                key_ranges=self._key_ranges[:size],
                most_rows=1,
            ),
            states=states if self._kv_cache.layout.state_blocks else None,
            window=window,
        )
        hidden_states = self._hidden_states[:size]
        row_inputs = [static[:size] for static in self._row_inputs]
        return lambda: self._decoder.run_layers(
            hidden_states, batch, row_inputs, self._kv_cache.layers
        )


def _row_inputs(decoder: Decoder) -> Sequence[Tensor]:
    """Those of one token, which show how many there are and how wide."""
    zero = torch.zeros(1, dtype=torch.int32, device=decoder.backend.device)
    positions = np.zeros((decoder.spec.position_axes, 1), np.int32)
    batch = DecoderBatch(zero, positions, (), zero, PagedBatch(zero, zero, zero))
    return decoder.row_inputs(batch, decoder.embed(batch))
