"""A prompt as the engine sees it: tokens, positions and units, with nothing left to a family."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # [frames, height, width, RGB]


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


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    token_ids: NDArray[np.int32]
    # [axes, tokens]: one axis for ordinary rotary embeddings, three for M-RoPE. Generated tokens
    # count on from the largest position, on every axis.
    positions: NDArray[np.int32]
    spans: tuple[Span, ...] = ()
    # Units that are read through cross-attention. They take KV pages but no prompt tokens.
    cross_units: tuple[Unit, ...] = ()
    adapter: str = ""  # Empty for the base model.
    cache_salt: bytes = b""

    @property
    def units(self) -> list[Unit]:
        return [*self.cross_units, *(span.unit for span in self.spans)]

    @property
    def nbytes(self) -> int:
        return self.token_ids.nbytes + self.positions.nbytes


def consecutive_positions(length: int) -> NDArray[np.int32]:
    return np.arange(length, dtype=np.int32)[None]
