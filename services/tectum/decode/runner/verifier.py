"""Runs a step in which some continuations have drafts, and finds how much of each draft is right.

A draw depends only on the seed, the choice and the position. So each row is sampled exactly as a
plain step would sample it, and a draft's token is accepted if it is the one that was drawn.
"""

from collections import defaultdict

import numpy as np
from torch import Tensor

from tectum.decode.engine.runner_api import Continuations, RunnerOutput, StepOutput
from tectum.decode.runner.executor import Executor
from tectum.decode.runner.input_batch import InputBatch, Seats
from tectum.decode.runner.inputs import prepare_inputs
from tectum.decode.runner.step_sampler import DeviceStepSampler, HostStepSampler
from tectum.protocol.sampling import Token


class DraftVerifier:
    def __init__(
        self, executor: Executor, batch: InputBatch, sampler: HostStepSampler | DeviceStepSampler
    ) -> None:
        self._executor = executor
        self._batch = batch
        self._sampler = sampler

    def run(self, seats: Seats, continuations: Continuations) -> StepOutput:
        """The batch has begun the step, so each seat is at the row before its draft."""
        batch = self._batch
        token_ids: list[tuple[int, ...]] = [(last,) for last in batch.token_ids[seats].tolist()]
        drafted = np.zeros(len(seats), np.int32)
        for index, draft in continuations.drafts.items():
            token_ids[index] += draft.token_ids
            drafted[index] = count = len(draft.token_ids)
            rows = batch.last_rows[seats[index]] + np.arange(1, count + 1, dtype=np.int32)
            batch.set_blocks(seats[index].repeat(count), rows, np.array(draft.blocks, np.int32))
        batch.move_last_rows(seats, drafted)
        starts = self._forward(seats, token_ids)
        batch.move_last_rows(seats, -drafted)
        logits = self._executor.compute_logits(list(range(starts[-1])))
        output = self._sample(logits, starts, seats, continuations)
        if batch.states.size:
            self._redo_states(seats, token_ids, output)
        return output

    def _forward(self, seats: Seats, token_ids: list[tuple[int, ...]]) -> list[int]:
        """Runs the rows that end at each seat's last. Returns where they begin in the batch."""
        batch, last_rows = self._batch, self._batch.last_rows[seats]
        tensors = prepare_inputs(batch, seats, last_rows, [], token_ids)
        self._executor.forward_drafts(tensors, batch.table_update(seats, int(last_rows.max())))
        batch.note_tables_sent()
        return tensors.attention.row_starts.tolist()

    def _sample(
        self, logits: Tensor, starts: list[int], seats: Seats, continuations: Continuations
    ) -> StepOutput:
        """In rounds of one row for each sequence, so that penalties count no rejected token."""
        token_ids = [0] * len(seats)
        details: dict[int, RunnerOutput] = {}
        accepted: defaultdict[int, tuple[Token, ...]] = defaultdict(tuple)
        going_on, masks, depth = list(range(len(seats))), dict(continuations.grammar_masks), 0
        while going_on:
            sampled = self._sampler.sample(
                self._executor.select(logits, [starts[index] + depth for index in going_on]),
                seats[going_on],
                {row: masks[index] for row, index in enumerate(going_on) if index in masks},
                [],
                is_whole_step=False,
            )
            in_round, going_on = going_on, []
            for row, index in enumerate(in_round):
                draft, output = continuations.drafts.get(index), sampled.of_continuation(row)
                token_ids[index] = token_id = sampled.token_ids[row]
                if draft and not output.error and draft.token_ids[depth : depth + 1] == (token_id,):
                    accepted[index] += output.tokens
                    going_on.append(index)
                    if draft.grammar_masks:
                        masks[index] = draft.grammar_masks[depth]
                elif row in sampled.details:
                    details[index] = output
            self._batch.move_last_rows(seats[going_on], np.ones(len(going_on), np.int32))
            depth += 1
        return StepOutput([], token_ids, details, dict(accepted))

    def _redo_states(
        self, seats: Seats, token_ids: list[tuple[int, ...]], output: StepOutput
    ) -> None:
        """A recurrent state cannot give rejected rows back. The one from before the step is still
        there, so the accepted rows are run from it again."""
        kept = [ids[: 1 + len(output.accepted.get(i, ()))] for i, ids in enumerate(token_ids)]
        if wrong := [index for index, ids in enumerate(token_ids) if kept[index] != ids]:
            self._forward(seats[wrong], [kept[index] for index in wrong])
