"""Runs a step's inputs through the model, and samples."""

import logging
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tectum.decode.engine.runner_api import (
    BlockCopy,
    CrossKeysInput,
    PoolingInput,
    PromptLogprobsInput,
    RunnerInput,
    RunnerOutput,
    SamplingState,
    SequenceInput,
)
from tectum.decode.runner.executor import Executor
from tectum.decode.runner.inputs import prepare_cross_keys, prepare_inputs
from tectum.decode.runner.run_ahead import RunAhead
from tectum.decode.sampling import device, host
from tectum.protocol.sampling import Token

logger = logging.getLogger(__name__)

# A row of logits is as wide as the vocabulary, so a long prompt's rows are not all held at once.
_PROMPT_LOGPROB_ROWS = 64


class ModelRunner:
    def __init__(self, executor: Executor) -> None:
        self.has_lm_head = executor.decoder.has_lm_head
        self._executor = executor
        self._backend = executor.decoder.backend
        self._run_ahead = RunAhead(executor)

    @torch.inference_mode()
    def copy_blocks(self, copy: BlockCopy) -> None:
        self._run_ahead.discard()  # The rows that it wrote may be in blocks that now change hands.
        self._executor.copy_blocks(copy)

    @torch.inference_mode()
    def execute_model(self, inputs: list[RunnerInput]) -> list[RunnerOutput]:
        sequences = []
        for item in inputs:
            if isinstance(item, CrossKeysInput):
                self._executor.write_cross_keys(*prepare_cross_keys(item, self._executor.kv_cache))
            else:
                sequences.append(item)

        # Some decodes may have been computed already, while the engine scheduled this step.
        ran_ahead, logits = self._run_ahead.take(sequences)
        first_rows = self._forward([s for s in sequences if s not in ran_ahead])
        last_rows = {s: row + len(s.token_ids) - 1 for s, row in first_rows.items() if s.sample}
        if last_rows:
            fresh = self._executor.compute_logits(list(last_rows.values()))
            logits = fresh if logits is None else torch.cat([logits, fresh])

        outputs: dict[RunnerInput, RunnerOutput] = {item: RunnerOutput() for item in inputs}
        if logits is not None:
            states = {s: s.sample for s in [*ran_ahead, *last_rows] if s.sample}
            sampled = self._sample(logits, states, is_whole_step=len(states) == len(inputs))
            outputs.update(zip(states, sampled, strict=True))
        for sequence, row in first_rows.items():
            if wanted := sequence.prompt_logprobs:
                logprobs = self._prompt_logprobs(wanted, row + wanted.start - sequence.start)
                outputs[sequence] = replace(outputs[sequence], prompt_logprobs=logprobs)
            if pooling := sequence.pooling:
                rows = self._pooling_rows(pooling, row - sequence.start)
                outputs[sequence] = RunnerOutput(pooling_rows=rows)
        return list(outputs.values())

    def _forward(self, batch: list[SequenceInput]) -> dict[SequenceInput, int]:
        """Returns the row of the batch at which each sequence begins."""
        if not batch:
            return {}
        tensors = prepare_inputs(batch, self._executor.kv_cache)
        self._executor.forward(tensors)
        return dict(zip(batch, tensors.attention.row_starts.tolist(), strict=False))

    def _sample(
        self, logits: Tensor, states: dict[SequenceInput, SamplingState], *, is_whole_step: bool
    ) -> list[RunnerOutput]:
        """An output for each row of logits."""
        if not self._backend.is_asynchronous:
            rows = zip(logits.numpy(), states.values(), strict=True)
            return [host.sample(row, state) for row, state in rows]

        outputs: dict[int, RunnerOutput] = {}
        on_device: dict[int, SamplingState] = {}
        for row, state in enumerate(states.values()):
            if state.num_branches:
                outputs[row] = host.sample(logits[row].cpu().numpy(), state)
            else:
                on_device[row] = state
        if on_device:
            selected = self._executor.select(logits, list(on_device))
            pending = device.sample(selected, list(on_device.values()), self._backend.transfers)
            # While prompts are coming in, the next step is too likely to differ from this one.
            only_decodes = all(state.num_output_tokens for state in states.values())
            if is_whole_step and only_decodes and not outputs:
                return self._wait_running_ahead(pending, states)
            outputs.update(zip(on_device, pending.wait(), strict=True))
        return [outputs[row] for row in range(len(states))]

    def _wait_running_ahead(
        self, pending: device.PendingTokens, states: dict[SequenceInput, SamplingState]
    ) -> list[RunnerOutput]:
        """It never raises. The step would then be run again, from states that are overwritten."""
        try:
            self._run_ahead.start(states, pending.token_ids)
        except Exception:
            logger.exception("a step could not be run ahead, and will run in its turn")
        try:
            return pending.wait()
        except Exception as error:
            return [RunnerOutput(error=error)] * len(states)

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
