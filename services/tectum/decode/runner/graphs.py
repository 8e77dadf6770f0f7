"""Decode steps, captured once for each batch size and then replayed without Python.

On a GPU a capture is a CUDA graph. On a CPU it is a list of C++ calls. Either way it reads static
buffers, into which each step's inputs are copied.

A CPU's kernels read from such a buffer where each sequence's rows begin, so its steps with drafts
are captured too, once for each number of rows and of sequences. A GPU's launches depend on the rows
of each sequence, so it runs those steps in pieces, like a prefill.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import lcm

import numpy as np
import torch
from torch import Tensor

from tectum.decode.runner.device_tables import DeviceBlockTables, TableUpdate
from tectum.decode.runner.kv_tensors import KvTensors
from tectum.decode.runner.static_rows import StaticRows
from tectum.models.layers.batch import DecoderBatch, WindowBatch
from tectum.models.layers.decoder import Decoder
from tectum_kernels import KEY_ALIGNMENT, NO_ADAPTER, NO_STATE, LoraBatch, PagedBatch, StateBatch

PAD_SLOT_ID = -1  # The cache write skips a row with this slot.

# The integers that a step has for each row lie in one array, so that they take one copy. These are
# its lines. The key ranges take two, and the positions one for each axis.
_TOKEN_IDS, _SLOTS, _SEATS, _ADAPTER_IDS, _KEY_RANGES, _, _POSITIONS = range(7)


class DecodeGraphs:
    def __init__(self, decoder: Decoder, kv_cache: KvTensors, tables: DeviceBlockTables) -> None:
        spec, backend = decoder.spec, decoder.backend
        max_num_seqs, max_blocks = tables.shape
        self._takes_drafts = not backend.is_asynchronous
        self.capture_sizes = backend.replay_sizes
        if not self._takes_drafts:
            self.capture_sizes = sizes_up_to(backend.replay_sizes, max_num_seqs)
        self._decoder = decoder
        self._kv_cache = kv_cache
        self._tables = tables
        # Both are by a step's rows and sequences, and the first also by whether it has adapters.
        self._graphs: dict[tuple[int, int, bool], Callable[[], None]] = {}
        self._batches: dict[tuple[int, int], DecoderBatch] = {}

        rows = self._max_rows = max(self.capture_sizes, default=0)
        device = backend.device
        self._padding = np.zeros((_POSITIONS + spec.position_axes, rows), np.int32)
        self._padding[_SLOTS], self._padding[_ADAPTER_IDS] = PAD_SLOT_ID, NO_ADAPTER
        self._integers = torch.zeros(self._padding.shape, dtype=torch.int32, device=device)
        self._rows = StaticRows(decoder, kv_cache, rows)
        self._query_start_loc = torch.arange(rows + 1, dtype=torch.int32, device=device)
        self._draft_start_loc = torch.zeros_like(self._query_start_loc)
        self._page_table = torch.zeros(rows, max_blocks, dtype=torch.int32, device=device)
        self._state_sources, self._state_targets = torch.zeros(
            2, rows, kv_cache.layout.state_blocks, dtype=torch.int32, device=device
        )
        count, window, size = kv_cache.sliding_blocks, spec.sliding_window, kv_cache.block_size
        # The widest page table that the sliding layers can have in a step of decodes.
        pages = (lcm(size, KEY_ALIGNMENT) + window.size) // size + 3 if window else 0
        self._window_slots = torch.zeros(count, rows, dtype=torch.int32, device=device)
        self._window_tables = torch.zeros(count, rows, pages, dtype=torch.int32, device=device)
        self._window_ranges = torch.zeros(rows, 2, dtype=torch.int32, device=device)

    def can_replay(self, batch: DecoderBatch, *, has_drafts: bool) -> bool:
        if batch.media or batch.cross or not can_capture_adapters(self._decoder, batch):
            return False
        if batch.window and batch.window.page_tables.shape[2] > self._window_tables.shape[2]:
            return False  # The blocks of a long draft have made the table too wide.
        has_known_shape = batch.attention.most_rows == 1 or (has_drafts and self._takes_drafts)
        return has_known_shape and len(batch.slot_mapping) <= self._max_rows

    def replay(self, batch: DecoderBatch, tables: TableUpdate, token_ids: Tensor | None) -> Tensor:
        """The hidden states after the last layer. The next call overwrites them.

        The batch is on the host. `token_ids`, if given, are on the device and replace its own.
        """
        upload, seats = self._decoder.backend.transfers.upload, tables.seats.numpy()
        rows, sequences, integers = len(batch.slot_mapping), len(seats), self._padding.copy()
        integers[_TOKEN_IDS, :rows] = batch.token_ids.numpy()
        integers[_SLOTS, :rows] = batch.slot_mapping.numpy()
        integers[_SEATS, :sequences] = seats
        integers[_KEY_RANGES:_POSITIONS].reshape(-1, 2)[:rows] = batch.attention.key_ranges.numpy()
        integers[_POSITIONS:, :rows] = batch.positions.numpy()
        if batch.adapters:
            integers[_ADAPTER_IDS, :rows] = batch.adapters.adapter_ids.numpy()
        self._integers.copy_(upload(torch.from_numpy(integers)))
        if token_ids is not None:
            self._integers[_TOKEN_IDS, :rows] = token_ids
        if batch.states:
            self._state_sources[:sequences] = upload(batch.states.sources)
            self._state_targets[:sequences] = upload(batch.states.targets)
        if window := batch.window:
            self._window_slots[:, :rows] = upload(window.slot_mappings)
            width = window.page_tables.shape[2]
            self._window_tables[:, :sequences, :width] = upload(window.page_tables)
            self._window_ranges[:rows] = upload(window.attention.key_ranges)
        size = self.capture_sizes[bisect_left(self.capture_sizes, rows)]
        if sequences < rows:
            self._draft_start_loc[: sequences + 1] = batch.attention.row_starts
        else:
            sequences = size  # Each row of padding is a sequence too.
        if not self._decoder.backend.is_asynchronous:
            self._start_step(size, sequences, tables.width)
        self._run(rows, size, sequences, has_adapters=batch.adapters is not None)
        return self._rows.hidden_states[:rows]

    def capture(self, size: int, *, has_adapters: bool) -> None:
        """On padding alone, so that no request has to wait for it."""
        self._integers.copy_(self._decoder.backend.transfers.upload(torch.tensor(self._padding)))
        self._run(0, size, size, has_adapters=has_adapters)

    def _run(self, rows: int, size: int, sequences: int, *, has_adapters: bool) -> None:
        # The rest is padding, which neither writes to the cache nor reads it.
        if rows < size and self._kv_cache.layout.state_blocks:
            self._state_sources[rows:size].fill_(NO_STATE)
            self._state_targets[rows:size].fill_(NO_STATE)
        if rows < size and self._kv_cache.sliding_blocks:
            self._window_slots[:, rows:size].fill_(PAD_SLOT_ID)
            self._window_ranges[rows:size].zero_()
        if graph := self._graphs.get((size, sequences, has_adapters)):
            graph()
        else:  # Capturing runs the step as well.
            step = self._step(size, sequences, has_adapters=has_adapters)
            self._graphs[size, sequences, has_adapters] = self._decoder.backend.record(step)

    def _start_step(self, size: int, sequences: int, width: int) -> None:
        """What comes before the layers. It is torch's work, which only a CUDA graph can hold."""
        batch, seats = self._batch(size, sequences), self._integers[_SEATS, :sequences]
        self._page_table[:sequences, :width] = self._tables.pages[:, :width].index_select(0, seats)
        self._rows.fill(batch)

    def _step(self, size: int, sequences: int, *, has_adapters: bool) -> Callable[[], None]:
        batch = self._batch(size, sequences)
        if has_adapters:
            batch = replace(batch, adapters=LoraBatch(self._integers[_ADAPTER_IDS, :size]))
        run_layers = self._rows.layers_for(batch)

        def step() -> None:
            if self._decoder.backend.is_asynchronous:
                self._start_step(size, sequences, self._page_table.shape[1])
            run_layers()

        return step

    def _batch(self, size: int, sequences: int) -> DecoderBatch:
        """The first `size` rows of the static buffers, which so many sequences share."""
        if batch := self._batches.get((size, sequences)):
            return batch
        integers, most_rows = self._integers, size - sequences + 1
        start_loc = self._draft_start_loc if most_rows > 1 else self._query_start_loc
        row_starts = start_loc[: sequences + 1]
        sources, targets = self._state_sources[:sequences], self._state_targets[:sequences]
        states = StateBatch(row_starts, sources, targets, most_rows)
        window = None
        if self._kv_cache.sliding_blocks:
            tables = self._window_tables[:, :sequences]
            attention = PagedBatch(row_starts, tables[0], self._window_ranges[:size], most_rows)
            window = WindowBatch(self._window_slots[:, :size], tables, attention)
        key_ranges = integers[_KEY_RANGES:_POSITIONS].view(-1, 2)[:size]
        batch = self._batches[size, sequences] = DecoderBatch(
            token_ids=integers[_TOKEN_IDS, :size],
            positions=integers[_POSITIONS:, :size],
            media=(),
            slot_mapping=integers[_SLOTS, :size],
            attention=PagedBatch(row_starts, self._page_table[:sequences], key_ranges, most_rows),
            states=states if self._kv_cache.layout.state_blocks else None,
            window=window,
        )
        return batch


def sizes_up_to(sizes: Sequence[int], largest_batch: int) -> Sequence[int]:
    """Up to the first that holds the largest batch."""
    return sizes[: bisect_left(sizes, largest_batch) + 1]


def can_capture_adapters(decoder: Decoder, batch: DecoderBatch) -> bool:
    """The adapters of experts take their rows one adapter at a time, and so do all on a CPU."""
    if batch.adapters is None:
        return True
    in_batch = {adapter_id for adapter_id, _ in batch.adapters.rows or ()}
    of_experts = (decoder.adapter_ids[name] for name in decoder.expert_adapters)
    return bool(decoder.backend.piecewise_sizes) and in_batch.isdisjoint(of_experts)
