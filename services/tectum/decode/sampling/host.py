"""The sampler on the host. It takes one row of logits at a time, and keeps no state."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from tectum.decode.engine.runner_api import RunnerOutput, SamplingState
from tectum.decode.sampling.logits_processors import apply_logits_processors
from tectum.decode.sampling.random_numbers import stream_key, uniforms
from tectum.protocol.sampling import Sampling, Token


def sample(logits: NDArray[np.float32], state: SamplingState) -> RunnerOutput:
    row = LogitsRow(logits)
    try:
        if state.sampling.use_beam_search:
            return RunnerOutput(branches=_beam_candidates(row, state))
        if state.num_branches:
            return RunnerOutput(branches=_draw(row, state, range(state.num_branches)))
        return RunnerOutput(tokens=_draw(row, state, range(state.choice, state.choice + 1)))
    except FloatingPointError as error:
        return RunnerOutput(error=error)


class LogitsRow:
    """The softmax of one row, worked out only as far as it is needed."""

    def __init__(self, values: NDArray[np.float32]) -> None:
        self.values = values

    @cached_property
    def argmax(self) -> int:
        token_id = int(self.values.argmax())  # numpy's argmax finds a NaN, if there is one.
        if not np.isfinite(self.values[token_id]):
            raise FloatingPointError(f"the model produced a logit of {self.values[token_id]}")
        return token_id

    def with_logprobs(self, token_id: int, top_logprobs: int) -> Token:
        # A prompt may hold a token, such as an image's, that the output layer does not have.
        logprob = self._logprob(token_id) if token_id < len(self.values) else -np.inf
        return Token(token_id, logprob, self.top(top_logprobs))

    def top(self, count: int) -> tuple[tuple[int, float], ...]:
        """The ids and logprobs of the likeliest tokens, best first."""
        return self.ranked(_largest(self.values, count))

    def ranked(self, token_ids: NDArray[np.intp]) -> tuple[tuple[int, float], ...]:
        """These ids and their logprobs, best first. Ties go to the lower id."""
        if len(token_ids) == 0:
            return ()
        token_ids = token_ids[np.lexsort((token_ids, -self.values[token_ids]))]
        logprobs = self._shifted[token_ids] - self._logsumexp
        return tuple(zip(token_ids.tolist(), logprobs.tolist(), strict=True))

    def weights(self, sampling: Sampling) -> NDArray[np.float64]:
        """Unnormalized probabilities after temperature, min-p, top-k and top-p, in that order.

        A token that ties with the last one kept is kept too.
        """
        with np.errstate(over="ignore"):
            weights = np.exp(self._shifted.astype(np.float64) / sampling.temperature)
        if sampling.min_p:
            weights[weights < sampling.min_p] = 0  # The likeliest token weighs exactly 1.
        if 0 < sampling.top_k < len(weights):
            kth_largest = np.partition(self.values, -sampling.top_k)[-sampling.top_k]
            weights[self.values < kth_largest] = 0
        if sampling.top_p < 1:
            descending = np.sort(weights[weights > 0])[::-1]
            mass = np.cumsum(descending)
            last_kept = np.searchsorted(mass, sampling.top_p * mass[-1])
            weights[weights < descending[last_kept]] = 0
        return weights

    def _logprob(self, token_id: int) -> float:
        return float(self._shifted[token_id] - self._logsumexp)

    @cached_property
    def _shifted(self) -> NDArray[np.float32]:
        """The logits less their maximum, so that their exponentials cannot overflow."""
        return self.values - float(self.values[self.argmax])

    @cached_property
    def _logsumexp(self) -> float:
        return float(np.log(np.exp(self._shifted).sum()))


def _draw(row: LogitsRow, state: SamplingState, choices: range) -> tuple[Token, ...]:
    """One token for each of the choices."""
    sampling = state.sampling
    processed = row
    if sampling.needs_logits_processors:
        processed = LogitsRow(apply_logits_processors(torch.from_numpy(row.values), state).numpy())

    if sampling.temperature == 0:
        token_ids = [processed.argmax for _ in choices]
    else:
        cdf = np.cumsum(processed.weights(sampling))
        keys = [stream_key(sampling.seed, choice) for choice in choices]
        points = uniforms(keys, [state.position] * len(keys)) * cdf[-1]
        token_ids = np.searchsorted(cdf, points, side="right").tolist()

    if sampling.top_logprobs is None:
        return tuple(Token(token_id) for token_id in token_ids)
    # Logprobs are the model's own, so they come from the row as it was before the processors.
    return tuple(row.with_logprobs(token_id, sampling.top_logprobs) for token_id in token_ids)


def _beam_candidates(row: LogitsRow, state: SamplingState) -> tuple[Token, ...]:
    alternatives = row.top(state.sampling.top_logprobs or 0)
    without_stops = row.values.copy()
    without_stops[[i for i in state.sampling.stop_token_ids if i < len(without_stops)]] = -np.inf
    width = state.num_branches
    best = row.ranked(np.union1d(_largest(row.values, width), _largest(without_stops, width)))
    return tuple(Token(token_id, logprob, alternatives) for token_id, logprob in best)


def _largest(values: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The indices of the largest values, in no order."""
    count = min(count, len(values))
    return np.argpartition(values, -count)[-count:] if count else np.empty(0, np.intp)
