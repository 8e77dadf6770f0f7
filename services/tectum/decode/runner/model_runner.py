"""Runs a step's inputs through the model, and samples."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from tectum.decode.engine.runner_api import (
    NO_CONTINUATIONS,
    BlockCopy,
    Continuations,
    CrossKeysInput,
    PoolingInput,
    PromptLogprobsInput,
    RunnerInput,
    RunnerOutput,
    SequenceInput,
    StepOutput,
)
from tectum.decode.runner.executor import Executor
from tectum.decode.runner.input_batch import InputBatch, Seats
from tectum.decode.runner.inputs import prepare_cross_keys, prepare_inputs
from tectum.decode.runner.run_ahead import RunAhead
from tectum.decode.runner.step_sampler import DeviceStepSampler, HostStepSampler
from tectum.decode.runner.verifier import DraftVerifier
from tectum.decode.sampling import host
from tectum.protocol.sampling import Token
from tectum_kernels import NO_ADAPTER

# A row of logits is as wide as the vocabulary, so a long prompt's rows are not all held at once.
_PROMPT_LOGPROB_ROWS = 64


class ModelRunner:
    def __init__(self, executor: Executor) -> None:
        self.has_lm_head = executor.decoder.has_lm_head
        self._executor = executor
        self._batch = InputBatch(executor)
        self._run_ahead = RunAhead(executor, self._batch)
        self._sampler = (
            DeviceStepSampler(executor, self._batch, self._run_ahead)
            if executor.decoder.backend.is_asynchronous
            else HostStepSampler(self._batch)
        )
        self._verifier = DraftVerifier(executor, self._batch, self._sampler)

    @torch.inference_mode()
    def copy_blocks(self, copy: BlockCopy) -> None:
        self._run_ahead.discard()  # The rows that it wrote may be in blocks that now change hands.
        self._executor.copy_blocks(copy)

    @torch.inference_mode()
    def execute_model(
        self, inputs: list[RunnerInput], continuations: Continuations = NO_CONTINUATIONS
    ) -> StepOutput:
        sequences = []
        for item in inputs:
            if isinstance(item, CrossKeysInput):
                self._write_cross_keys(item)
            else:
                sequences.append(item)
        count = len(continuations.places)
        seats = self._batch.begin_step(continuations, sequences)
        seat_of: dict[RunnerInput, int] = dict(zip(sequences, seats[count:].tolist(), strict=True))
        self._batch.note_places(np.append(seats[:count], _seats(seat_of.get(i, 0) for i in inputs)))
        if continuations.drafts:
            assert not inputs
            self._run_ahead.discard()
            return self._verifier.run(seats, continuations)

        # The continuations may have been computed already, while the engine scheduled this step.
        logits = self._run_ahead.take(seats[:count], continuations)
        decodes = count if logits is None else 0
        starts = self._forward(seats[count - decodes :], sequences)
        first_rows = dict(zip(sequences, starts[decodes:], strict=False))
        samplers = [sequence for sequence in sequences if sequence.sample]
        if rows := [*range(decodes), *(first_rows[s] + len(s.token_ids) - 1 for s in samplers)]:
            fresh = self._executor.compute_logits(rows)
            logits = fresh if logits is None else torch.cat([logits, fresh])

        sampled = StepOutput([])
        if logits is not None:
            seats = np.append(seats[:count], _seats(seat_of[s] for s in samplers))
            is_whole = len(samplers) == len(inputs)
            sampled = self._sampler.sample(
                logits, seats, continuations.grammar_masks, samplers, is_whole_step=is_whole
            )
        outputs = dict.fromkeys(inputs, RunnerOutput())
        outputs.update(zip(samplers, sampled.outputs, strict=True))
        for sequence, row in first_rows.items():
            if wanted := sequence.prompt_logprobs:
                logprobs = self._prompt_logprobs(wanted, row + wanted.start - sequence.start)
                outputs[sequence] = replace(outputs[sequence], prompt_logprobs=logprobs)
            if pooling := sequence.pooling:
                pooling_rows = self._pooling_rows(pooling, row - sequence.start)
                outputs[sequence] = RunnerOutput(pooling_rows=pooling_rows)
        return StepOutput(list(outputs.values()), sampled.token_ids, sampled.details)

    def _write_cross_keys(self, keys: CrossKeysInput) -> None:
        executor = self._executor
        adapter_id = executor.decoder.adapter_ids.get(keys.adapter, NO_ADAPTER)
        executor.write_cross_keys(*prepare_cross_keys(keys, adapter_id, executor.kv_cache))

    def _forward(self, seats: Seats, sequences: list[SequenceInput]) -> list[int]:
        """Returns the row of the batch at which each seat's rows begin."""
        if not len(seats):
            return []
        batch, last_rows = self._batch, self._batch.last_rows[seats]
        tensors = prepare_inputs(batch, seats, last_rows, sequences)
        self._executor.forward(tensors, batch.table_update(seats, int(last_rows.max())))
        batch.note_tables_sent()
        return tensors.attention.row_starts.tolist()

    def _pooling_rows(self, wanted: PoolingInput, offset: int) -> NDArray[np.float32]:
        """`offset` leads from a row of the sequence to its row in the batch."""
        rows = [offset + row for row in wanted.rows]
        if not wanted.logit_token_ids:
            return self._executor.final_hidden_states(rows).cpu().float().numpy()
        return self._executor.compute_logits(rows).cpu().numpy()[:, wanted.logit_token_ids]

    def _prompt_logprobs(self, wanted: PromptLogprobsInput, first_row: int) -> tuple[Token, ...]:
        tokens = []
        for start in range(0, len(wanted.next_token_ids), _PROMPT_LOGPROB_ROWS):
            token_ids = wanted.next_token_ids[start : start + _PROMPT_LOGPROB_ROWS]
            rows = range(first_row + start, first_row + start + len(token_ids))
            logits = self._executor.compute_logits(list(rows)).cpu().numpy()
            for row, token_id in zip(logits, token_ids, strict=True):
                tokens.append(host.LogitsRow(row).with_logprobs(token_id, wanted.top_logprobs))
        return tuple(tokens)


def _seats(numbers: Iterable[int]) -> Seats:
    return np.fromiter(numbers, np.intp)
