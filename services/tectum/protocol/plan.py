"""A prompt as the engine sees it: tokens, positions and units, with nothing left to a family."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

OPEN_END = 2**31 - 1
MAX_BRANCH_POINTS = 16


@dataclass(frozen=True, slots=True, eq=False)
class Pixels:
    """All that the vision tower is given for one unit."""

    rgb: NDArray[np.uint8]  # [frames or tiles, height, width, 3]
    layout: tuple[int, ...] = ()  # Whatever else the family's tower needs to know.


@dataclass(frozen=True, slots=True)
class Unit:
    """The smallest piece of media that the vision tower can encode alone."""

    key: bytes  # A hash of everything that the embedding depends on.
    rows: int
    nbytes: int  # Of the embedding, so that room can be reserved before it exists.


@dataclass(frozen=True, slots=True)
class Span:
    """The run of prompt tokens that a unit's embedding stands in for."""

    start: int
    unit: Unit

    @property
    def end(self) -> int:
        return self.start + self.unit.rows


@dataclass(frozen=True, slots=True)
class CrossSpan:
    """A unit that is read through cross-attention. It takes KV blocks but no prompt tokens.

    Tokens from `start` to `end` attend to its first `keys` rows. Tokens before a plan's first
    cross span attend to every row of every unit.
    """

    start: int
    end: int  # OPEN_END takes in the generated tokens.
    keys: int
    unit: Unit


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    """vLLM's nearest is a TokensPrompt with its multimodal placeholders."""

    token_ids: NDArray[np.int32]
    # [axes, tokens]: one axis for ordinary rotary embeddings, three for M-RoPE. Generated tokens
    # count on from the largest position, on every axis.
    positions: NDArray[np.int32]
    spans: tuple[Span, ...] = ()
    cross_spans: tuple[CrossSpan, ...] = ()
    adapter: str = ""  # Empty for the base model.
    cache_salt: bytes = b""
    # The lengths of the prefixes that later prompts are likely to share, in order. OPEN_END
    # stands for the prompt together with its answer.
    branch_points: tuple[int, ...] = ()

    @property
    def answer_may_continue(self) -> bool:
        return OPEN_END in self.branch_points

    @property
    def cross_units(self) -> list[Unit]:
        return [span.unit for span in self.cross_spans]

    @property
    def units(self) -> list[Unit]:
        return [*self.cross_units, *(span.unit for span in self.spans)]

    @property
    def longest_span(self) -> int:
        return max((span.unit.rows for span in self.spans), default=0)

    @property
    def nbytes(self) -> int:
        return self.token_ids.nbytes + self.positions.nbytes


def consecutive_positions(length: int) -> NDArray[np.int32]:
    return np.arange(length, dtype=np.int32)[None]
