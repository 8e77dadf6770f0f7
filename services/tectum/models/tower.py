"""The encoder's half of a family."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from tectum.protocol.plan import Pixels

if TYPE_CHECKING:
    from torch import Tensor

Shape = tuple[int, int, int]  # Frames or tiles, height and width.


class Tower(Protocol):
    def rows_for(self, shape: Shape, layout: tuple[int, ...]) -> int | None:
        """The rows of a unit with such pixels, or None if the tower cannot take it."""

    def encode(self, units: Sequence[Pixels]) -> "Sequence[Tensor]":
        """A [rows, embedding width] tensor for each unit, the same whatever shares its batch."""
