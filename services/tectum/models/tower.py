"""The encoder's half of a family."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from tectum.protocol.plan import Pixels

if TYPE_CHECKING:
    from torch import Tensor


class Tower(Protocol):
    def rows_for(self, frames: int, height: int, width: int) -> int | None:
        """The rows of a unit of this size, or None if the tower cannot take it."""

    def encode(self, units: Sequence[Pixels]) -> "Sequence[Tensor]":
        """A [rows, embedding width] tensor for each unit, the same whatever shares its batch."""
