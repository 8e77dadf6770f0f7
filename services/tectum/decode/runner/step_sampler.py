"""Samples a step's logits: row by row on a CPU, and on a GPU all at once, running ahead."""

import logging
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from torch import Tensor

from tectum.decode.engine.runner_api import (
    GrammarMask,
    RunnerOutput,
    SamplingState,
    SequenceInput,
    StepOutput,
)
from tectum.decode.runner.executor import Executor
from tectum.decode.runner.input_batch import InputBatch, Seats
from tectum.decode.runner.run_ahead import RunAhead
from tectum.decode.sampling import host
from tectum.decode.sampling.device import DeviceSampler

logger = logging.getLogger(__name__)

# In both classes, the logits and the seats are those of the continuations and then of `sequences`,
# which all sample. The masks are the continuations'. The result has an output for each of
# `sequences`.


class HostStepSampler:
    def __init__(self, batch: InputBatch) -> None:
        self._batch = batch
        self._states: dict[int, SamplingState] = {}  # By seat, as each was last sampled.

    def sample(
        self,
        logits: Tensor,
        seats: Seats,
        grammar_masks: Mapping[int, GrammarMask],
        sequences: list[SequenceInput],
        *,
        is_whole_step: bool,
    ) -> StepOutput:
        count, own = len(seats) - len(sequences), seats.tolist()
        states = [self._next_state(own[row], grammar_masks.get(row)) for row in range(count)]
        states += [sequence.sample for sequence in sequences if sequence.sample]
        self._states.update(zip(own, states, strict=True))
        outputs = [
            host.sample(row, state) for row, state in zip(logits.numpy(), states, strict=True)
        ]
        token_ids = [output.tokens[0].id if output.tokens else 0 for output in outputs]
        self._batch.token_ids[seats] = token_ids
        details = {
            row: outputs[row]
            for row in range(count)
            if outputs[row].error or states[row].sampling.top_logprobs is not None
        }
        return StepOutput(outputs[count:], token_ids[:count], details)

    def _next_state(self, seat: int, mask: GrammarMask | None) -> SamplingState:
        state = self._states[seat]
        so_far = state.output_token_ids
        if state.sampling.has_penalties:
            so_far = (*so_far, int(self._batch.token_ids[seat]))
        return replace(
            state, position=state.position + 1, output_token_ids=so_far, grammar_mask=mask
        )


class DeviceStepSampler:
    def __init__(self, executor: Executor, batch: InputBatch, run_ahead: RunAhead) -> None:
        decoder, seats = executor.decoder, len(batch.last_rows)
        self._executor = executor
        self._batch = batch
        self._run_ahead = run_ahead
        self._sampler = DeviceSampler(decoder.backend, seats, decoder.spec.vocab_size)
        # The position of each seat's last token, or 0 if it will not be continued.
        self._last_positions = np.zeros(seats, np.int64)

    def sample(
        self,
        logits: Tensor,
        seats: Seats,
        grammar_masks: Mapping[int, GrammarMask],
        sequences: list[SequenceInput],
        *,
        is_whole_step: bool,
    ) -> StepOutput:
        count, masks = len(seats) - len(sequences), dict(grammar_masks)
        on_host: dict[int, RunnerOutput] = {}
        rows = list(range(count))  # Those that are sampled on the device.
        only_decodes = is_whole_step
        for row, sequence in enumerate(sequences, start=count):
            state, seat = sequence.sample, int(seats[row])
            assert state
            only_decodes &= state.num_output_tokens > 0 and not state.num_branches
            if state.num_branches:
                on_host[row] = host.sample(logits[row].cpu().numpy(), state)
                continue
            self._sampler.add(seat, state)
            last = len(state.prompt_token_ids) + state.sampling.max_tokens - 1
            self._last_positions[seat] = last if sequence.can_continue else 0
            if state.grammar_mask is not None:
                masks[len(rows)] = state.grammar_mask
            rows.append(row)

        sampled = StepOutput([])
        if rows:
            if on_host:
                logits, seats = self._executor.select(logits, rows), seats[rows]
            # While prompts are coming in, the next step is too likely to differ from this one.
            sampled = self._sample_on_device(logits, seats, masks, may_run_ahead=only_decodes)
        rest = map(sampled.of_continuation, range(count, len(rows)))
        outputs = [on_host.get(row) or next(rest) for row in range(count, count + len(sequences))]
        details = {row: output for row, output in sampled.details.items() if row < count}
        return StepOutput(outputs, sampled.token_ids[:count], details)

    def _sample_on_device(
        self,
        logits: Tensor,
        seats: Seats,
        masks: Mapping[int, GrammarMask],
        *,
        may_run_ahead: bool,
    ) -> StepOutput:
        """Once it has run ahead it never raises, for the step would then be run again from states
        that are overwritten."""
        positions = self._batch.last_rows[seats] + 1
        pending = self._sampler.sample(logits, seats, positions, masks)
        going_on = np.flatnonzero(positions < self._last_positions[seats])
        runs_ahead = may_run_ahead and len(going_on) > 0
        if runs_ahead:
            try:
                token_ids = self._executor.select(pending.token_ids, going_on.tolist())
                self._run_ahead.start(seats[going_on], token_ids)
            except Exception:
                logger.exception("a step could not be run ahead, and will run in its turn")
        try:
            sampled = StepOutput([], *pending.wait())
        except Exception as error:
            if not runs_ahead:
                raise
            failed = dict.fromkeys(range(len(seats)), RunnerOutput(error=error))
            return StepOutput([], [0] * len(seats), failed)
        self._batch.token_ids[seats] = sampled.token_ids
        return sampled
