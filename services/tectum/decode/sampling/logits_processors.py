"""Biases, penalties and grammars, applied to a batch of logits on any device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tectum.decode.engine.request import GrammarMatcher
from tectum.protocol.sampling import Sampling


@dataclass(frozen=True, slots=True)
class History:
    """What shapes one row."""

    sampling: Sampling
    prompt: NDArray[np.int32]
    output_token_ids: list[int]
    matcher: GrammarMatcher | None


def shape(logits: Tensor, rows: Sequence[History], upload: Callable[[Tensor], Tensor]) -> Tensor:
    """A shaped copy. The edits of all rows are gathered first, so each kind is one operation."""
    values, width = logits.clone(), logits.shape[1]
    flat = values.view(-1)
    biases, repeats, penalties, stops = (_Edits(width) for _ in range(4))
    for row, history in enumerate(rows):
        sampling, prompt = history.sampling, history.prompt
        biases.add(row, [*sampling.logit_bias], [*sampling.logit_bias.values()])
        if sampling.repetition_penalty != 1:
            repeats.add(row, prompt[prompt < width], sampling.repetition_penalty)
            repeats.add(row, history.output_token_ids, sampling.repetition_penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            ids, counts = np.unique(history.output_token_ids, return_counts=True)
            penalties.add(row, ids, sampling.presence_penalty + sampling.frequency_penalty * counts)
        if len(history.output_token_ids) < sampling.min_tokens:
            stops.add(row, [*sampling.stop_token_ids], -np.inf)

    for places, bias in biases.uploaded(upload):
        flat[places] += bias
    for places, penalty in repeats.uploaded(upload):
        flat[places] *= torch.where(flat[places] > 0, 1 / penalty, penalty)
    for places, penalty in penalties.uploaded(upload):
        flat[places] -= penalty
    for row, history in enumerate(rows):
        if history.matcher:
            values[row].masked_fill_(
                upload(torch.from_numpy(~history.matcher.allowed_tokens())), -torch.inf
            )
    for places, never in stops.uploaded(upload):
        going_on = flat.index_put((places,), never).view_as(values)
        # A grammar that has ended overrules min_tokens.
        values = torch.where(going_on.amax(1, keepdim=True) > -torch.inf, going_on, values)
    return values


class _Edits:
    def __init__(self, width: int) -> None:
        self._width = width
        self._places: list[NDArray[Any]] = []
        self._amounts: list[NDArray[Any]] = []

    def add(self, row: int, token_ids: Sequence[int] | NDArray[Any], amounts: ArrayLike) -> None:
        if len(token_ids):
            self._places.append(np.asarray(token_ids, np.int64) + row * self._width)
            self._amounts.append(np.full(len(token_ids), amounts, np.float32))

    def uploaded(self, upload: Callable[[Tensor], Tensor]) -> list[tuple[Tensor, Tensor]]:
        """One pair of places and amounts, or none."""
        if not self._places:
            return []
        places, amounts = (
            upload(torch.from_numpy(np.concatenate(parts)))
            for parts in (self._places, self._amounts)
        )
        return [(places, amounts)]
