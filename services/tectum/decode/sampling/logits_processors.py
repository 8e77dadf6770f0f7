"""Logit bias, penalties, grammar masks and min_tokens."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tectum.decode.engine.runner_api import SamplingState

Upload = Callable[[Tensor], Tensor]
States = Mapping[int, SamplingState]  # By row.


def apply_logits_processors(row: Tensor, state: SamplingState) -> Tensor:
    """A processed copy of one row that is on the host."""
    logits, states = row[None].clone(), {0: state}
    _apply_logit_bias(logits, states, Tensor.cpu)
    _apply_penalties(logits[0], state)
    _apply_grammar_masks(logits, states, Tensor.cpu)
    return _apply_min_tokens(logits, states, Tensor.cpu)[0]


def apply_constraints(logits: Tensor, states: States, upload: Upload) -> Tensor:
    """A copy with all but the penalties, which a device's sampler applies as it reads the logits.

    `upload` takes a tensor from the host to the device.
    """
    logits = logits.clone()
    _apply_logit_bias(logits, states, upload)
    _apply_grammar_masks(logits, states, upload)
    return _apply_min_tokens(logits, states, upload)


class _SparseEdits:
    """An amount for some tokens of some rows, gathered so that one operation applies them all."""

    def __init__(self, logits: Tensor) -> None:
        self._vocab_size = logits.shape[1]
        self._indices: list[NDArray[np.int64]] = []
        self._amounts: list[NDArray[np.float32]] = []

    def __bool__(self) -> bool:
        return bool(self._indices)

    def add(self, row: int, token_ids: Sequence[int] | NDArray[Any], amounts: ArrayLike) -> None:
        if len(token_ids):
            self._indices.append(np.asarray(token_ids, np.int64) + row * self._vocab_size)
            self._amounts.append(np.full(len(token_ids), amounts, np.float32))

    def uploaded(self, upload: Upload) -> tuple[Tensor, Tensor]:
        """Indices into the flattened logits, and the amount for each."""
        indices = torch.from_numpy(np.concatenate(self._indices))
        amounts = torch.from_numpy(np.concatenate(self._amounts))
        return upload(indices), upload(amounts)


def _apply_logit_bias(logits: Tensor, states: States, upload: Upload) -> None:
    edits = _SparseEdits(logits)
    for row, state in states.items():
        biases = state.sampling.logit_bias
        edits.add(row, list(biases), list(biases.values()))
    if edits:
        indices, bias = edits.uploaded(upload)
        logits.view(-1)[indices] += bias


def _apply_penalties(row: Tensor, state: SamplingState) -> None:
    sampling, output = state.sampling, np.array(state.output_token_ids, np.int64)
    if sampling.repetition_penalty != 1:
        # A prompt may hold a token, such as an image's, that the output layer does not have.
        prompt = state.prompt_token_ids[state.prompt_token_ids < len(row)]
        seen = torch.from_numpy(np.concatenate([prompt, output]))
        penalty = torch.tensor(sampling.repetition_penalty, dtype=torch.float32)
        # A token that is listed twice is written twice with one value, so it is penalized once.
        row[seen] *= torch.where(row[seen] > 0, 1 / penalty, penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        token_ids, counts = np.unique(output, return_counts=True)
        penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
        row[torch.from_numpy(token_ids)] -= torch.from_numpy(penalties).float()


def _apply_grammar_masks(logits: Tensor, states: States, upload: Upload) -> None:
    for row, state in states.items():
        if state.grammar_mask is not None:
            forbidden = upload(torch.from_numpy(~state.grammar_mask))
            logits[row].masked_fill_(forbidden, -torch.inf)


def _apply_min_tokens(logits: Tensor, states: States, upload: Upload) -> Tensor:
    edits = _SparseEdits(logits)
    for row, state in states.items():
        if state.num_output_tokens < state.sampling.min_tokens:
            edits.add(row, list(state.sampling.stop_token_ids), -np.inf)
    if not edits:
        return logits
    indices, minus_infinity = edits.uploaded(upload)
    without_stops = logits.view(-1).index_put((indices,), minus_infinity).view_as(logits)
    # A grammar that has ended allows only stop tokens, and then it overrules min_tokens.
    can_go_on = without_stops.amax(1, keepdim=True) > -torch.inf
    return torch.where(can_go_on, without_stops, logits)
