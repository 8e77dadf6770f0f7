"""The sampler on the device. It takes a whole batch, so that no row of logits has to leave it.

It follows the rules of `host.py`, and draws with the same random numbers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tectum.decode.engine.runner_api import RunnerOutput, SamplingState
from tectum.decode.sampling.host import uniform
from tectum.decode.sampling.logits_processors import apply_logits_processors
from tectum.protocol.sampling import Token
from tectum_kernels import Transfers

# Dividing a float32 logit by a temperature within these bounds never gives NaN.
_MIN_TEMPERATURE = 1e-30
_MAX_TEMPERATURE = 1e30


@dataclass(frozen=True, slots=True)
class PendingTokens:
    """Tokens that the device is sampling. The next step can use them before the host sees them."""

    token_ids: Tensor
    _states: Sequence[SamplingState]
    _wait_for_rows: Callable[[], Tensor]

    def wait(self) -> list[RunnerOutput]:
        rows = self._wait_for_rows().tolist()
        return [_unpack(row, state) for row, state in zip(rows, self._states, strict=True)]


def sample(logits: Tensor, states: Sequence[SamplingState], transfers: Transfers) -> PendingTokens:
    """One token for each row. A sequence that branches must be sampled on the host instead."""
    processed = logits
    if any(state.sampling.needs_logits_processors for state in states):
        processed = apply_logits_processors(logits, states, transfers.upload)
    max_logits, token_ids = processed.max(1)  # Greedy rows need no more than this.
    random_rows = [row for row, state in enumerate(states) if state.sampling.temperature]
    if random_rows:
        index = transfers.upload(torch.tensor(random_rows))
        shifted = processed[index] - max_logits[index, None]
        token_ids[index] = _random_sample(shifted, [states[row] for row in random_rows], transfers)
    packed = _pack(token_ids, max_logits, logits, states)
    return PendingTokens(token_ids, states, transfers.download(packed))


def _random_sample(shifted: Tensor, states: list[SamplingState], transfers: Transfers) -> Tensor:
    """Temperature, min-p, top-k and top-p. `shifted` is each row's logits less their maximum."""
    vocab_size = shifted.shape[1]
    parameters = [
        (
            min(_MAX_TEMPERATURE, max(_MIN_TEMPERATURE, state.sampling.temperature)),
            state.sampling.min_p,
            min(state.sampling.top_k or vocab_size, vocab_size),
            state.sampling.top_p,
            uniform(state.sampling.seed, state.choice, state.position),
        )
        for state in states
    ]
    # All five travel in one copy, and each arrives as a column of [rows, 1].
    columns = torch.tensor(parameters, dtype=torch.float64).T[..., None].contiguous()
    temperature, min_p, top_k, top_p, point = transfers.upload(columns)

    weights = (shifted / temperature.float()).exp()
    weights *= weights >= min_p.float()
    if any(state.sampling.top_k or state.sampling.top_p < 1 for state in states):
        descending, order = shifted.sort(1, descending=True)
        kth = top_k.long() - 1
        in_top_k = descending >= descending.gather(1, kth)
        mass = (weights.gather(1, order) * in_top_k).cumsum(1, dtype=torch.float64)
        last_kept = torch.searchsorted(mass, top_p * mass[:, -1:]).minimum(kth)
        weights *= shifted >= descending.gather(1, last_kept)
    cdf = weights.cumsum(1, dtype=torch.float64)
    token_ids = torch.searchsorted(cdf, point * cdf[:, -1:], right=True)[:, 0]
    # A row with a NaN fails once the host sees it, but the next step may look its token up first.
    return token_ids.clamp(max=vocab_size - 1)


def _pack(
    token_ids: Tensor, max_logits: Tensor, logits: Tensor, states: Sequence[SamplingState]
) -> Tensor:
    """All that the host needs, as one float32 tensor so that it takes one copy.

    A row has the token and the largest logit. If any request wants logprobs, the token's logprob
    follows, and then the id and the logprob of each of the likeliest tokens.
    """
    columns = [token_ids[:, None], max_logits[:, None]]
    counts = [s.sampling.top_logprobs for s in states if s.sampling.top_logprobs is not None]
    if counts:
        logprobs = logits.log_softmax(1)
        top = logprobs.topk(min(logits.shape[1], max(counts)))
        columns.append(logprobs.gather(1, token_ids[:, None]))
        columns.append(torch.stack([top.indices.float(), top.values], 2).flatten(1))
    return torch.cat([column.float() for column in columns], 1)


def _unpack(row: list[float], state: SamplingState) -> RunnerOutput:
    token_id, max_logit, *logprobs = row
    if not math.isfinite(max_logit):
        return RunnerOutput(error=FloatingPointError(f"the model produced a logit of {max_logit}"))
    count = state.sampling.top_logprobs
    if count is None:
        return RunnerOutput(tokens=(Token(int(token_id)),))
    logprob, *pairs = logprobs
    top = list(zip(map(int, pairs[0::2]), pairs[1::2], strict=True))[:count]
    top.sort(key=lambda pair: (-pair[1], pair[0]))  # Ties go to the lower id, as on the host.
    return RunnerOutput(tokens=(Token(int(token_id), logprob, tuple(top)),))
