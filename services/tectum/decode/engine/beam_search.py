"""Beam search, with the scoring and the stopping rule of transformers' defaults."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tectum.protocol.sampling import ChoiceToken, Finish, Sampling, Token, finish_after


@dataclass(frozen=True, slots=True)
class _Hypothesis:
    score: float
    tokens: tuple[Token, ...]
    finish: Finish | None = None


class BeamSearch:
    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._beams = [_Hypothesis(0.0, ())]
        self._finished: list[_Hypothesis] = []

    def advance(self, candidates: Sequence[Sequence[Token]]) -> list[tuple[int, Token]]:
        """The next beams as (parent, token), or none at the end.

        A beam's candidates are its n likeliest tokens, and its n likeliest that are not stop
        tokens, best first. No other token can end it or continue it.
        """
        width = self._sampling.n
        length = len(self._beams[0].tokens) + 1
        normalizer = length**self._sampling.length_penalty
        # There are about n * n candidates, of which the merge scores only those that are reached.
        ranked = heapq.merge(
            *(self._scored(parent, tokens) for parent, tokens in enumerate(candidates)),
            key=lambda candidate: -candidate[0],
        )

        beams, survivors = [], []
        for rank, (score, parent, token) in enumerate(ranked):
            finish = finish_after(token.id, length, self._sampling)
            if finish is None:
                beams.append(_Hypothesis(score, (*self._beams[parent].tokens, token)))
                survivors.append((parent, token))
                if len(beams) == width:
                    break
            elif rank < width:  # An ending counts only if it is among the step's best candidates.
                tokens = (*self._beams[parent].tokens, token)
                self._finished.append(_Hypothesis(score / normalizer, tokens, finish))
            elif length >= self._sampling.max_tokens:
                break
        self._beams = beams
        self._finished = sorted(self._finished, key=lambda done: -done.score)[:width]

        if not beams:
            return []
        is_full = len(self._finished) == width
        if is_full and beams[0].score / normalizer <= self._finished[-1].score:
            return []  # Even the best live beam is no better than the worst finished one.
        return survivors

    def _scored(self, parent: int, tokens: Sequence[Token]) -> Iterator[tuple[float, int, Token]]:
        score = self._beams[parent].score
        return ((score + token.logprob, parent, token) for token in tokens)

    def results(self) -> list[ChoiceToken]:
        """The finished beams as choices, best first."""
        return [
            ChoiceToken(choice, token, done.finish if index == len(done.tokens) else None)
            for choice, done in enumerate(self._finished)
            for index, token in enumerate(done.tokens, start=1)
        ]
