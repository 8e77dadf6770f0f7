"""Beam search, with the scoring and the stopping rule of transformers' defaults."""

from collections.abc import Sequence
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

    @property
    def candidates_per_beam(self) -> int:
        """Enough that n continuations remain even if every stop token is among them."""
        return max(2, 1 + len(self._sampling.stop_token_ids)) * self._sampling.n

    def advance(self, candidates: Sequence[Sequence[Token]]) -> list[tuple[int, Token]]:
        """From each beam's best tokens, the next beams as (parent, token). Empty at the end."""
        width = self._sampling.n
        length = len(self._beams[0].tokens) + 1
        normalizer = length**self._sampling.length_penalty
        ranked = []
        for parent, (beam, tokens) in enumerate(zip(self._beams, candidates, strict=True)):
            ranked += [(beam.score + token.logprob, parent, token) for token in tokens]
        ranked.sort(key=lambda candidate: -candidate[0])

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
        self._beams = beams
        self._finished = sorted(self._finished, key=lambda done: -done.score)[:width]

        if not beams:
            return []
        is_full = len(self._finished) == width
        if is_full and beams[0].score / normalizer <= self._finished[-1].score:
            return []  # Even the best live beam is no better than the worst finished one.
        return survivors

    def results(self) -> list[ChoiceToken]:
        """The finished beams as choices, best first."""
        return [
            ChoiceToken(choice, token, done.finish if index == len(done.tokens) else None)
            for choice, done in enumerate(self._finished)
            for index, token in enumerate(done.tokens, start=1)
        ]
