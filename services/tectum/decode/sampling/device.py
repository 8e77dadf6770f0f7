"""The sampler on the device. It takes a whole batch, so that no row of logits has to leave it.

It follows the rules of `host.py`, and draws with the same random numbers. What it knows of each
sequence is filed under the sequence's seat, and the counts that penalties read stay on the device.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tectum.decode.engine.runner_api import RunnerOutput, SamplingState
from tectum.decode.sampling.logits_processors import apply_constraints
from tectum.decode.sampling.random_numbers import stream_key, uniforms
from tectum.protocol.sampling import Token
from tectum_kernels import Backend
from tectum_kernels.sampling import IN_OUTPUT, IN_PROMPT, SamplingRow

_MIN_TEMPERATURE = 1e-30
_MAX_TEMPERATURE = 1e30
_NO_LOGPROBS = -1
_ALWAYS = 2**31 - 1


@dataclass(frozen=True, slots=True)
class PendingTokens:
    """Tokens that the device is sampling. The next step can use them before the host sees them."""

    token_ids: Tensor
    _top_logprobs: NDArray[np.int32]
    _wait_for_rows: Callable[[], Tensor]

    def wait(self) -> tuple[list[int], dict[int, RunnerOutput]]:
        """Each row's token, and the whole output of each row that has logprobs or an error."""
        rows = self._wait_for_rows().numpy()
        has_details = (self._top_logprobs != _NO_LOGPROBS) | ~np.isfinite(rows[:, 1])
        details = {
            index: _unpack(rows[index].tolist(), int(self._top_logprobs[index]))
            for index in np.flatnonzero(has_details).tolist()
        }
        return rows[:, 0].astype(np.int32).tolist(), details


class DeviceSampler:
    def __init__(self, backend: Backend, seats: int, vocab_size: int) -> None:
        self._backend = backend
        self._states: dict[int, SamplingState] = {}  # As they were when each took its seat.
        self._stream_keys = [b""] * seats
        self._settings = np.zeros((seats, len(SamplingRow._fields)))
        self._is_random = np.zeros(seats, bool)
        self._top_logprobs = np.zeros(seats, np.int32)
        self._constrained_until = np.zeros(seats, np.int32)  # A position.
        self._token_counts = torch.zeros(
            seats, vocab_size, dtype=torch.int32, device=backend.device
        )

    def add(self, seat: int, state: SamplingState) -> None:
        """A sequence that branches must be sampled on the host instead."""
        sampling = state.sampling
        self._states[seat] = state
        self._stream_keys[seat] = stream_key(sampling.seed, state.choice)
        self._is_random[seat] = is_random = sampling.temperature > 0
        self._settings[seat] = SamplingRow(
            min(_MAX_TEMPERATURE, max(_MIN_TEMPERATURE, sampling.temperature)),
            sampling.top_k if is_random else 0,
            sampling.top_p if is_random else 1,
            sampling.min_p if is_random else 0,
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
            counts_row=seat if sampling.has_penalties else -1,
            point=0,
        )
        wanted = sampling.top_logprobs
        self._top_logprobs[seat] = _NO_LOGPROBS if wanted is None else wanted
        may_stop_at = min(_ALWAYS, len(state.prompt_token_ids) + sampling.min_tokens)
        self._constrained_until[seat] = _ALWAYS if sampling.logit_bias else may_stop_at
        if sampling.has_penalties:
            self._count_tokens(self._token_counts[seat], state)

    def sample(
        self,
        logits: Tensor,
        seats: NDArray[np.intp],
        positions: NDArray[np.int32],
        grammar_masks: Mapping[int, NDArray[np.bool_]],
    ) -> PendingTokens:
        """One token for each row, which is counted towards its seat's penalties."""
        transfers, processed = self._backend.transfers, logits
        constrained = np.flatnonzero(positions < self._constrained_until[seats]).tolist()
        if constrained or grammar_masks:
            states = {
                row: replace(
                    self._states[seats[row]],
                    position=int(positions[row]),
                    grammar_mask=grammar_masks.get(row),
                )
                for row in {*constrained, *grammar_masks}
            }
            processed = apply_constraints(logits, states, transfers.upload)
        settings, is_random = self._settings[seats], self._is_random[seats]
        keys = [self._stream_keys[seat] for seat in seats[is_random].tolist()]
        settings[is_random, -1] = uniforms(keys, positions[is_random].tolist())
        token_ids, max_logits = self._backend.sample(
            processed, transfers.upload(torch.from_numpy(settings)), self._token_counts
        )
        top_logprobs = self._top_logprobs[seats]
        packed = _pack(token_ids, max_logits, logits, int(top_logprobs.max()))
        return PendingTokens(token_ids, top_logprobs, transfers.download(packed))

    def _count_tokens(self, counts: Tensor, state: SamplingState) -> None:
        # A prompt may hold a token, such as an image's, that the output layer does not have.
        prompt = np.unique(state.prompt_token_ids[state.prompt_token_ids < len(counts)])
        token_ids = np.concatenate([prompt, np.array(state.output_token_ids, np.int32)])
        amounts = np.full_like(token_ids, IN_OUTPUT)
        amounts[: len(prompt)] = IN_PROMPT
        both = self._backend.transfers.upload(torch.from_numpy(np.stack([token_ids, amounts])))
        counts.zero_().index_add_(0, both[0], both[1])


def _pack(token_ids: Tensor, max_logits: Tensor, logits: Tensor, top_logprobs: int) -> Tensor:
    """All that the host needs, as one float32 tensor so that it takes one copy.

    A row has the token and the largest logit. If any request wants logprobs, the token's logprob
    follows, and then the id and the logprob of each of the likeliest tokens.
    """
    packed = torch.stack([token_ids.float(), max_logits], 1)
    if top_logprobs == _NO_LOGPROBS:
        return packed
    logprobs = logits.log_softmax(1)
    top = logprobs.topk(min(logits.shape[1], top_logprobs))
    pairs = torch.stack([top.indices.float(), top.values], 2).flatten(1)
    return torch.cat([packed, logprobs.gather(1, token_ids[:, None]), pairs], 1)


def _unpack(row: list[float], top_logprobs: int) -> RunnerOutput:
    token_id, max_logit, *logprobs = row
    if not np.isfinite(max_logit):
        return RunnerOutput(error=FloatingPointError(f"the model produced a logit of {max_logit}"))
    logprob, *pairs = logprobs
    top = list(zip(map(int, pairs[0::2]), pairs[1::2], strict=True))[:top_logprobs]
    top.sort(key=lambda pair: (-pair[1], pair[0]))  # Ties go to the lower id, as on the host.
    return RunnerOutput(tokens=(Token(int(token_id), logprob, tuple(top)),))
