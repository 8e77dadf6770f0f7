"""Guesses that a sequence goes on as it did where its last few tokens stood before."""

from array import array
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tectum.decode.engine.config import SpeculativeConfig
from tectum.protocol.plan import Plan

_Integers = TypeVar("_Integers", int, NDArray[np.int64])

_NOT_TEXT = -1  # Stands for media placeholders, and pads the start.
_MOST_SLOTS = 2**19 - 1
_MOST_DOUBT = 16
_FEWEST_WORTH_AN_ARRAY = 8  # Most steps add a token or a few, for which numpy is the slower way.


class NgramProposer:
    """One sequence's tokens, and a hash table of the place that last followed each n-gram.

    An n-gram takes the slot of any earlier one with its hash, so the table never grows. What a slot
    says is checked against the tokens, so a collision can only lose a guess.
    """

    def __init__(self, config: SpeculativeConfig, plan: Plan, max_tokens: int) -> None:
        self._lengths = range(config.prompt_lookup_min, config.prompt_lookup_max + 1)
        self._tokens = array("i", [_NOT_TEXT] * config.prompt_lookup_max)
        ngrams = len(self._lengths) * (len(plan.token_ids) + max_tokens)
        self._places = np.zeros(min(4 * ngrams + 1, _MOST_SLOTS), np.int32)
        self._distance = 0  # How far back the last guess was found.
        # How many tokens more than `prompt_lookup_min` must match, because guesses have failed.
        self._doubt = 0
        self._extend(_text_of(plan))
        self._answer_start = len(self._tokens)

    def catch_up(self, output_token_ids: list[int]) -> None:
        self._extend(array("i", output_token_ids[len(self._tokens) - self._answer_start :]))

    def guess(self, draft: Sequence[int], caution: int) -> int | None:
        """The token after the sequence and the draft. `caution` more tokens must match for it."""
        tokens = self._tokens
        tokens.extend(draft)
        place = self._find(self._lengths.start + self._doubt + caution)
        token_id = tokens[place] if place else None
        del tokens[len(tokens) - len(draft) :]
        return token_id

    def note_outcome(self, accepted: int, rejected: int) -> None:
        if rejected > accepted:
            self._doubt = min(self._doubt + 1, _MOST_DOUBT)
        elif not rejected:
            self._doubt = max(self._doubt - 1, 0)

    def _find(self, shortest_match: int) -> int:
        """A place that follows the same tokens as the end does, or 0."""
        tokens, end, longest = self._tokens, len(self._tokens), self._lengths[-1]
        slots = self._slots(reversed(tokens[-longest:]))
        candidates = [(n, self._places.item(s)) for n, s in zip(self._lengths, slots, strict=True)]
        if self._distance:
            # A passage that is being copied is a better source than a later one with its n-gram.
            candidates.append((longest, end - self._distance))
        for n, place in reversed(candidates):
            match = max(n, shortest_match)
            is_text = place >= match and tokens[place] != _NOT_TEXT
            if is_text and tokens[place - match : place] == tokens[end - match :]:
                self._distance = end - place
                return place
        return 0

    def _extend(self, token_ids: "array[int]") -> None:
        start, count, longest = len(self._tokens), len(token_ids), self._lengths[-1]
        self._tokens += token_ids
        if count < _FEWEST_WORTH_AN_ARRAY:
            for place in range(start, start + count):
                for slot in self._slots(reversed(self._tokens[place - longest : place])):
                    self._places[slot] = place
            return
        recent = np.array(self._tokens[start - longest :], np.int64)
        before = (recent[first : first + count] for first in reversed(range(longest)))
        places = np.arange(start, start + count, dtype=np.int32)
        for slots in self._slots(before):
            self._places[slots] = places

    def _slots(self, latest_first: Iterable[_Integers]) -> list[_Integers]:
        """For each length, the slot of the n-gram that ends so. Arrays give those of many."""
        hashes: list[_Integers] = []
        for token_id in latest_first:
            shorter = hashes[-1] if hashes else 1
            hashes.append((shorter * 0x9E3779B1 + token_id) & 0x7FFFFFFF)
        return [value % len(self._places) for value in hashes[self._lengths.start - 1 :]]


def _text_of(plan: Plan) -> "array[int]":
    token_ids = plan.token_ids.astype(np.int32)
    for span in plan.spans:
        token_ids[span.start : span.end] = _NOT_TEXT
    for cross_span in plan.cross_spans:
        token_ids[cross_span.start : cross_span.start + 1] = _NOT_TEXT
    return array("i", token_ids.tobytes())
