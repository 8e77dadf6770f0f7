"""LoRA adapters: which rows of a step use which, and what they add to a layer's product."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

NO_ADAPTER = -1

Factors = tuple[Tensor, Tensor]  # A is [rank, in]. B is [out, rank], and includes the scaling.


@dataclass(frozen=True, slots=True)
class LoraBatch:
    adapter_ids: Tensor  # int32 [rows]: each row's adapter, or NO_ADAPTER.
    # The same again: each adapter in the step, with its rows. A captured step cannot have these.
    rows: Sequence[tuple[int, Tensor]] | None = None

    def moved(self, move: Callable[[Tensor], Tensor]) -> "LoraBatch":
        """The same batch with `move` applied to each tensor, as for a copy to the device."""
        rows = self.rows and [(adapter_id, move(own)) for adapter_id, own in self.rows]
        return LoraBatch(move(self.adapter_ids), rows)


# All adapters of one layer. It gives x @ A.T @ B.T in float32, or None in place of all zeros. The
# rows with no adapter are exactly zero, so they keep their bits.
Loras = Callable[[Tensor, LoraBatch], Tensor | None]
