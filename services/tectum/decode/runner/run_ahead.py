"""Starts the next decode step on the device before the host has seen this step's tokens.

The engine then schedules that step while it runs, as with vLLM's async scheduling. Whatever the
engine leaves out of the step is thrown away. That is harmless, because running ahead writes only
one row past each sequence's end, in a block that is the sequence's own or a spare one. A
recurrent state is written where the engine would write it: over the one from before this step.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tectum.decode.engine.runner_api import BlockCopy, Continuations, CopyKind, WindowTable
from tectum.decode.runner.executor import Executor
from tectum.decode.runner.input_batch import InputBatch, Ints, Seats
from tectum.decode.runner.inputs import prepare_inputs


@dataclass(frozen=True, slots=True)
class _Computed:
    logits: Tensor
    row_of_seat: Ints  # In the logits, or -1.
    # A row that begins a block goes to spare ones, since the engine has not allocated its own yet.
    spare_blocks: dict[int, range]


class RunAhead:
    def __init__(self, executor: Executor, batch: InputBatch) -> None:
        self._executor = executor
        self._batch = batch
        self._block_size = executor.kv_cache.block_size
        self._sliding_blocks = executor.kv_cache.sliding_blocks
        self._computed: _Computed | None = None

    def discard(self) -> None:
        self._computed = None

    def start(self, seats: Seats, token_ids: Tensor) -> None:
        """Run the next row of each of these seats. `token_ids` is what they have just sampled."""
        executor, batch = self._executor, self._batch
        rows = batch.last_rows[seats] + 1
        spare_blocks = self._open_blocks(seats, rows)
        if spare_blocks is None:
            return
        executor.sampled_token_ids = token_ids
        tables = batch.table_update(seats, int(rows.max()))
        executor.forward_sampled(prepare_inputs(batch, seats, rows, []), tables)
        batch.note_tables_sent()
        row_of_seat = np.full(len(batch.last_rows), -1, np.int32)
        row_of_seat[seats] = np.arange(len(seats))
        logits = executor.compute_logits(list(range(len(seats))))
        self._computed = _Computed(logits, row_of_seat, spare_blocks)

    def take(self, seats: Seats, continuations: Continuations) -> Tensor | None:
        """The logits of these continuations, if they are all computed already."""
        computed, self._computed = self._computed, None
        if computed is None or not len(seats):
            return None
        rows = computed.row_of_seat[seats]
        if rows.min() < 0:
            return None
        spare_blocks: list[int] = []
        own_blocks: list[int] = []
        for index in np.flatnonzero(self._batch.last_rows[seats] % self._block_size == 0).tolist():
            spare_blocks += computed.spare_blocks[int(seats[index])]
            own_blocks.append(continuations.blocks[index])
            if self._sliding_blocks:
                own_blocks += continuations.windows[index].blocks[-self._sliding_blocks :]
        if spare_blocks:
            copy = BlockCopy(CopyKind.COPY, tuple(spare_blocks), tuple(own_blocks))
            self._executor.copy_blocks(copy)
        return self._executor.select(computed.logits, rows.tolist())

    def _open_blocks(self, seats: Seats, rows: Ints) -> dict[int, range] | None:
        """Lend spare blocks to the rows that begin a block, if there are enough."""
        batch, each = self._batch, 1 + self._sliding_blocks
        opens = rows % self._block_size == 0
        if not opens.any():
            return {}
        seats, spare = seats[opens], self._executor.kv_cache.spare_blocks
        if each * len(seats) > len(spare):
            return None
        lent = {seat: spare[n * each : (n + 1) * each] for n, seat in enumerate(seats.tolist())}
        batch.set_blocks(seats, rows[opens], np.array(spare[: each * len(seats) : each], np.int32))
        if self._sliding_blocks:
            for (seat, blocks), row in zip(lent.items(), rows[opens].tolist(), strict=True):
                table = batch.windows[seat].table
                # The table may still end with blocks that were freed with a rejected draft.
                own = table.blocks[: (row // self._block_size - table.start) * self._sliding_blocks]
                batch.set_window(seat, WindowTable(table.start, (*own, *blocks[1:])))
        return lent
