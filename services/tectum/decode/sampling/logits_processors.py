"""Logit bias, penalties, grammar masks and min_tokens, for a batch of logits on any device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from tectum.decode.engine.runner_api import SamplingState

Upload = Callable[[Tensor], Tensor]


def apply_logits_processors(
    logits: Tensor, states: Sequence[SamplingState], upload: Upload = Tensor.cpu
) -> Tensor:
    """A processed copy. `upload` takes a tensor from the host to the device of the logits."""
    logits = logits.clone()
    _apply_logit_bias(logits, states, upload)
    _apply_repetition_penalty(logits, states, upload)
    _apply_presence_and_frequency_penalties(logits, states, upload)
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


def _apply_logit_bias(logits: Tensor, states: Sequence[SamplingState], upload: Upload) -> None:
    edits = _SparseEdits(logits)
    for row, state in enumerate(states):
        biases = state.sampling.logit_bias
        edits.add(row, list(biases), list(biases.values()))
    if edits:
        indices, bias = edits.uploaded(upload)
        logits.view(-1)[indices] += bias


def _apply_repetition_penalty(
    logits: Tensor, states: Sequence[SamplingState], upload: Upload
) -> None:
    edits = _SparseEdits(logits)
    for row, state in enumerate(states):
        if state.sampling.repetition_penalty != 1:
            # A prompt may hold a token, such as an image's, that the output layer does not have.
            prompt = state.prompt_token_ids[state.prompt_token_ids < logits.shape[1]]
            edits.add(row, prompt, state.sampling.repetition_penalty)
            edits.add(row, state.output_token_ids, state.sampling.repetition_penalty)
    if edits:
        indices, penalty = edits.uploaded(upload)
        flat = logits.view(-1)
        # A token that is listed twice is written twice with one value, so it is penalized once.
        flat[indices] *= torch.where(flat[indices] > 0, 1 / penalty, penalty)


def _apply_presence_and_frequency_penalties(
    logits: Tensor, states: Sequence[SamplingState], upload: Upload
) -> None:
    edits = _SparseEdits(logits)
    for row, state in enumerate(states):
        sampling = state.sampling
        if sampling.presence_penalty or sampling.frequency_penalty:
            token_ids, counts = np.unique(state.output_token_ids, return_counts=True)
            penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
            edits.add(row, token_ids, penalties)
    if edits:
        indices, penalty = edits.uploaded(upload)
        logits.view(-1)[indices] -= penalty


def _apply_grammar_masks(logits: Tensor, states: Sequence[SamplingState], upload: Upload) -> None:
    for row, state in enumerate(states):
        if state.grammar_mask is not None:
            forbidden = upload(torch.from_numpy(~state.grammar_mask))
            logits[row].masked_fill_(forbidden, -torch.inf)


def _apply_min_tokens(logits: Tensor, states: Sequence[SamplingState], upload: Upload) -> Tensor:
    edits = _SparseEdits(logits)
    for row, state in enumerate(states):
        if state.num_output_tokens < state.sampling.min_tokens:
            edits.add(row, list(state.sampling.stop_token_ids), -np.inf)
    if not edits:
        return logits
    indices, minus_infinity = edits.uploaded(upload)
    without_stops = logits.view(-1).index_put((indices,), minus_infinity).view_as(logits)
    # A grammar that has ended allows only stop tokens, and then it overrules min_tokens.
    can_go_on = without_stops.amax(1, keepdim=True) > -torch.inf
    return torch.where(can_go_on, without_stops, logits)
