"""Choosing tokens from one row of logits, on the host. It sees no other row, and has no state."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from tectum.decode.engine.request import GrammarMatcher
from tectum.decode.sampling.logits_processors import History, shape
from tectum.protocol.digest import digest
from tectum.protocol.sampling import Sampling, Token


class Logits:
    def __init__(self, values: NDArray[np.float32], shaped: "Logits | None" = None) -> None:
        self._values = values
        self._shaped = shaped

    def shaped(
        self,
        sampling: Sampling,
        prompt: NDArray[np.int32],
        generated: list[int],
        matcher: GrammarMatcher | None,
    ) -> "Logits":
        history = History(sampling, prompt, generated, matcher)
        (values,) = shape(torch.from_numpy(self._values)[None], [history], lambda tensor: tensor)
        return Logits(self._values, Logits(values.numpy()))

    def draw(self, sampling: Sampling, choice: int, position: int) -> Token:
        source = self._shaped or self
        if sampling.temperature == 0:
            token_id = source._likeliest
        else:
            bounds = np.cumsum(source._weights(sampling))
            point = uniform(sampling.seed, choice, position) * bounds[-1]
            token_id = int(np.searchsorted(bounds, point, side="right"))
        if sampling.top_logprobs is None:
            return Token(token_id)
        return self.score(token_id, sampling.top_logprobs)

    def score(self, token_id: int, alternatives: int) -> Token:
        logprob = self._logprob(token_id) if token_id < len(self._values) else -np.inf
        return Token(token_id, logprob, self._top(alternatives))

    def best(self, sampling: Sampling, count: int) -> list[Token]:
        alternatives = self._top(sampling.top_logprobs or 0)
        return [Token(token_id, logprob, alternatives) for token_id, logprob in self._top(count)]

    def _weights(self, sampling: Sampling) -> NDArray[np.float64]:
        """Unnormalized probabilities. Tokens tied with the last one kept are kept too."""
        with np.errstate(over="ignore"):
            weights = np.exp(self._shifted.astype(np.float64) / sampling.temperature)
        if sampling.min_p:
            weights[weights < sampling.min_p] = 0  # The likeliest weighs 1.
        if 0 < sampling.top_k < len(weights):
            weights[self._values < np.partition(self._values, -sampling.top_k)[-sampling.top_k]] = 0
        if sampling.top_p < 1:
            descending = np.sort(weights)[::-1]
            mass = np.cumsum(descending)
            weights[weights < descending[np.searchsorted(mass, sampling.top_p * mass[-1])]] = 0
        return weights

    def _top(self, count: int) -> tuple[tuple[int, float], ...]:
        count = min(count, len(self._values))
        if count == 0:
            return ()
        ids = np.argpartition(self._shifted, -count)[-count:]
        ranked = sorted(ids.tolist(), key=lambda token_id: (-self._values[token_id], token_id))
        return tuple((token_id, self._logprob(token_id)) for token_id in ranked)

    def _logprob(self, token_id: int) -> float:
        return float(self._shifted[token_id] - self._log_total)

    @cached_property
    def _likeliest(self) -> int:
        token_id = int(self._values.argmax())  # argmax finds a NaN, if there is one.
        if not np.isfinite(self._values[token_id]):
            raise FloatingPointError(f"the model produced a logit of {self._values[token_id]}")
        return token_id

    @cached_property
    def _shifted(self) -> NDArray[np.float32]:
        return self._values - float(self._values[self._likeliest])

    @cached_property
    def _log_total(self) -> float:
        return float(np.log(np.exp(self._shifted).sum()))


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so a resumed request draws it again."""
    bits = digest(seed.to_bytes(8), choice.to_bytes(8), position.to_bytes(8))
    return (int.from_bytes(bits[:8]) >> 11) / 2**53
