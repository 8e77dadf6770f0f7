"""What the runner remembers of the last step's sequences: vLLM's persistent InputBatch.

A sequence keeps a *seat* for as long as it is continued. Its block table, its states and its
penalties are filed under that number, here and on the device, so a step of decodes sends only what
has changed, and takes array operations whose cost does not grow with the context.
"""

from dataclasses import dataclass
from math import lcm

import numpy as np
import torch
from numpy.typing import NDArray

from tectum.decode.engine.runner_api import Continuations, CrossKeys, SequenceInput, WindowTable
from tectum.decode.runner.device_tables import TableUpdate
from tectum.decode.runner.executor import Executor
from tectum_kernels import KEY_ALIGNMENT, NO_ADAPTER, NO_STATE

Ints = NDArray[np.int32]
Seats = NDArray[np.intp]


@dataclass(frozen=True, slots=True)
class SeatedWindow:
    """The sliding layers count keys from not long before the window, so their tables stay short."""

    table: WindowTable
    first_key: int  # The row that is their key 0.
    pages: Ints  # [tables, pages]


class InputBatch:
    def __init__(self, executor: Executor) -> None:
        self.kv_cache = executor.kv_cache
        self._adapter_ids = executor.decoder.adapter_ids
        seats, max_blocks = executor.block_tables.shape
        self._seat_at_place: Seats = np.zeros(0, np.intp)
        self._changed: list[Seats] = []  # Flat indices of the pages that the device has not seen.

        self.page_tables = np.zeros((seats, max_blocks), np.int32)
        self.last_rows = np.zeros(seats, np.int32)  # The last row that each has in this step.
        self.position_deltas = np.zeros(seats, np.int32)  # That row's position, less the row.
        self.token_ids = np.zeros(seats, np.int32)  # What each has sampled last.
        self.adapter_ids = np.zeros(seats, np.int32)
        # A sequence's two states take turns. The one after a row is at that row's parity.
        self.states = np.zeros((seats, 2, self.kv_cache.layout.state_blocks), np.int32)
        self.windows: dict[int, SeatedWindow] = {}
        self.cross_keys: dict[int, tuple[CrossKeys, ...]] = {}

    def begin_step(self, continuations: Continuations, sequences: list[SequenceInput]) -> Seats:
        """The seats of the continuations, and then those of the sequences. All others are freed."""
        seats = self._seat_at_place[np.array(continuations.places, np.intp)]
        self.last_rows[seats] += 1
        self.set_blocks(seats, self.last_rows[seats], np.array(continuations.blocks, np.int32))
        for index, window in continuations.windows.items():
            self.set_window(int(seats[index]), window)
        if sequences:
            is_free = np.ones(len(self.last_rows), bool)
            is_free[seats] = False
            free = np.flatnonzero(is_free)[: len(sequences)]
            for seat, sequence in zip(free.tolist(), sequences, strict=True):
                self._add(seat, sequence)
            seats = np.concatenate([seats, free])
        return seats

    def note_places(self, seat_at_place: Seats) -> None:
        """By which the next step's continuations will name this step's sequences."""
        self._seat_at_place = seat_at_place

    def move_last_rows(self, seats: Seats, rows: Ints) -> None:
        """End each one's step so many rows later. It still reads and writes the same states."""
        self.last_rows[seats] += rows
        if self.states.size:
            odd = seats[rows % 2 == 1]
            self.states[odd] = self.states[odd, ::-1]

    def set_blocks(self, seats: Seats, rows: Ints, blocks: Ints) -> None:
        """Each of these rows is in this block."""
        flat = self.page_tables.reshape(-1)
        indices = seats * self.page_tables.shape[1] + rows // self.kv_cache.block_size
        pages = blocks * self.kv_cache.full_page_stride
        if len(changed := indices[flat[indices] != pages]):
            flat[indices] = pages
            self._changed.append(changed)

    def set_window(self, seat: int, table: WindowTable) -> None:
        size, count = self.kv_cache.block_size, self.kv_cache.sliding_blocks
        unused = table.start % (lcm(size, KEY_ALIGNMENT) // size)
        pages = np.zeros((count, unused + len(table.blocks) // count), np.int32)
        pages[:, unused:] = np.array(table.blocks, np.int32).reshape(-1, count).T
        pages *= self.kv_cache.window_page_stride
        self.windows[seat] = SeatedWindow(table, (table.start - unused) * size, pages)

    def table_update(self, seats: Seats, last_row: int) -> TableUpdate:
        """For a pass over these seats. Call `note_tables_sent` once the pass has been made."""
        indices = np.concatenate([seats[:0], *self._changed])
        changes = np.array([indices, self.page_tables.reshape(-1)[indices]], np.int32)
        width = last_row // self.kv_cache.block_size + 1
        return TableUpdate(
            torch.from_numpy(changes), torch.from_numpy(seats.astype(np.int32)), width
        )

    def note_tables_sent(self) -> None:
        self._changed = []

    def _add(self, seat: int, sequence: SequenceInput) -> None:
        pages = np.array(sequence.block_table, np.int32) * self.kv_cache.full_page_stride
        self.page_tables[seat, : len(pages)] = pages
        self._changed.append(seat * self.page_tables.shape[1] + np.arange(len(pages)))
        last_row = self.last_rows[seat] = sequence.end - 1
        self.position_deltas[seat] = sequence.positions[0][-1] - last_row
        self.adapter_ids[seat] = self._adapter_ids.get(sequence.adapter, NO_ADAPTER)
        if state := sequence.state:
            self.states[seat, last_row % 2] = state.target
            self.states[seat, 1 - last_row % 2] = state.source or NO_STATE
        if sequence.window:
            self.set_window(seat, sequence.window)
        self.cross_keys.pop(seat, None)
        if sequence.cross_keys:
            self.cross_keys[seat] = sequence.cross_keys
