"""Starts the next decode step on the device before the host has seen this step's tokens.

The engine then schedules that step while it runs, as with vLLM's async scheduling. Whatever the
engine leaves out of the step is thrown away. That is harmless, because running ahead writes only
one row past each sequence's end, in a block that is the sequence's own or a spare one. A
recurrent state is written where the engine would write it: over the one from before this step.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from tectum.decode.engine.runner_api import (
    BlockCopy,
    CopyKind,
    SamplingState,
    SequenceInput,
    StateTables,
    WindowTable,
)
from tectum.decode.runner.executor import Executor
from tectum.decode.runner.inputs import prepare_inputs

_RowKey = tuple[int, int, int]  # A request, one of its choices, and a row of that sequence.


@dataclass(frozen=True, slots=True)
class _ComputedRow:
    logits_row: int
    # A row that begins a block goes to spare ones, since the engine has not allocated its own yet.
    spare_blocks: tuple[int, ...]
    state: StateTables | None

    def is_for(self, sequence: SequenceInput) -> bool:
        if self.state is None or sequence.state is None:
            return True
        return (self.state.source, self.state.target) == (
            sequence.state.source,
            sequence.state.target,
        )


class RunAhead:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._block_size = executor.kv_cache.block_size
        self._sliding_blocks = executor.kv_cache.sliding_blocks
        self._rows: dict[_RowKey, _ComputedRow] = {}
        self._logits: Tensor | None = None

    def discard(self) -> None:
        self._rows = {}
        self._logits = None

    def start(self, decodes: dict[SequenceInput, SamplingState], token_ids: Tensor) -> None:
        """Run the step that follows these decodes. `token_ids` is what they sampled, in order."""
        executor = self._executor
        spare_blocks = list(executor.kv_cache.spare_blocks)
        rows: dict[_RowKey, _ComputedRow] = {}
        batch: list[SequenceInput] = []
        continuing: list[int] = []
        for index, (decode, state) in enumerate(decodes.items()):
            if state.num_output_tokens + 1 >= state.sampling.max_tokens:
                continue
            if decode.state and not decode.state.may_overwrite_source:
                continue
            next_state = decode.state and StateTables(decode.state.target, decode.state.source)
            block_table, window = decode.block_table, decode.window
            taken: tuple[int, ...] = ()
            if decode.end % self._block_size == 0:
                if not spare_blocks:
                    return
                taken = tuple(spare_blocks.pop() for _ in range(1 + self._sliding_blocks))
                block_table = (*block_table[: decode.end // self._block_size], taken[0])
                window = window and WindowTable(window.start, (*window.blocks, *taken[1:]))
            rows[decode.request_id, state.choice, decode.end] = _ComputedRow(
                len(batch), taken, next_state
            )
            next_positions = tuple((axis[-1] + 1,) for axis in decode.positions)
            # The old token stays as a stand-in, and `forward_sampled` replaces it on the device.
            batch.append(
                replace(
                    decode,
                    start=decode.end,
                    positions=next_positions,
                    block_table=block_table,
                    state=next_state,
                    window=window,
                )
            )
            continuing.append(index)
        if batch:
            executor.sampled_token_ids = executor.select(token_ids, continuing)
            executor.forward_sampled(prepare_inputs(batch, executor.kv_cache))
            self._logits = executor.compute_logits(list(range(len(batch))))
            self._rows = rows

    def take(
        self, sequences: list[SequenceInput]
    ) -> tuple[dict[SequenceInput, int], Tensor | None]:
        """Those of the sequences that are computed already, and their logits in the same order."""
        rows, logits = self._rows, self._logits
        self.discard()
        if logits is None:
            return {}, None
        found: dict[SequenceInput, int] = {}
        spare_blocks: list[int] = []
        own_blocks: list[int] = []
        for sequence in sequences:
            if sequence.sample is None or len(sequence.token_ids) != 1:
                continue
            row = rows.get((sequence.request_id, sequence.sample.choice, sequence.start))
            if row is None or not row.is_for(sequence):
                continue
            found[sequence] = row.logits_row
            if row.spare_blocks:
                spare_blocks += row.spare_blocks
                own_blocks.append(sequence.block_table[sequence.start // self._block_size])
                if sequence.window:
                    own_blocks += sequence.window.blocks[-self._sliding_blocks :]
        if not found:
            return {}, None
        if spare_blocks:
            copy = BlockCopy(CopyKind.COPY, tuple(spare_blocks), tuple(own_blocks))
            self._executor.copy_blocks(copy)
        return found, self._executor.select(logits, list(found.values()))
