"""What the kernels of recurrent layers are given: paged states, and a step's sequences."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

NO_STATE = -1


@dataclass(frozen=True, slots=True)
class StatePages:
    """Where one kernel of one layer keeps its part of every sequence's recurrent state.

    States live in the KV cache's blocks, so that one pool serves both. A state is a run of floats
    that fills the pages of its first block in order, then those of its second, and so on. Float i
    is at `memory[page % pages of a block, table[page // pages of a block], i % page size]`, where
    page is i // page size. The kernel's part begins at `offset`, and is in an order of the back
    end's own choosing. The page size and the offset are multiples of 16.
    """

    memory: Tensor  # float32 [pages of a block, blocks, page size], contiguous
    offset: int


@dataclass(frozen=True, slots=True)
class StateBatch:
    """For each sequence of a step: its rows, the state before them, and room for the one after.

    A source is never written, so a step can be run again, and several sequences may share one. All
    tensors are int32. A source that is all `NO_STATE` is a state of zeros. A target that is all
    `NO_STATE` is not written, which is for the rows that pad a captured step.
    """

    row_starts: Tensor  # [sequences + 1]
    sources: Tensor  # [sequences, blocks of a state]
    targets: Tensor  # [sequences, blocks of a state]
    most_rows: int  # Of any one sequence.
    # Set by `moved`, so that the lengths can be read with no wait for the device.
    host_row_starts: Tensor | None = field(default=None, repr=False, compare=False)

    def moved(self, move: Callable[[Tensor], Tensor]) -> "StateBatch":
        """The same batch with `move` applied to each tensor, as for a copy to the device."""
        tensors = (move(self.row_starts), move(self.sources), move(self.targets))
        on_host = self.row_starts if self.row_starts.is_cpu else self.host_row_starts
        return StateBatch(*tensors, self.most_rows, on_host)


@dataclass(frozen=True, slots=True)
class DeltaRuleWeights:
    """A state decays by exp(-decay_rate * softplus(a + dt_bias)) at each row."""

    decay_rate: Tensor  # float32 [value heads]: exp(A_log).
    dt_bias: Tensor  # float32 [value heads]
    key_head_size: int
