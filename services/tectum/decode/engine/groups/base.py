"""What the manager of the KV cache asks of a group in which each sequence has its own table."""

from abc import ABC, abstractmethod

from tectum.decode.engine.block_pool import BlockPool
from tectum.decode.engine.request import Request, Sequence
from tectum.decode.engine.runner_api import BlockCopy


class CacheGroup(ABC):
    """vLLM's nearest is a SingleTypeKVCacheManager.

    A group lists its tables in `Sequence.tables`. Swapping, freeing and checking them is then the
    same for all groups, and is the manager's work.
    """

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self._pool = pool
        self._block_size = block_size

    @abstractmethod
    def blocks_to_catch_up(self, request: Request) -> int:
        """How many more blocks the request needs to compute every token that it already has."""

    @abstractmethod
    def blocks_to_write(self, sequence: Sequence, end: int) -> int:
        """How many blocks `prepare_write` would take."""

    @abstractmethod
    def prepare_write(self, sequence: Sequence, end: int) -> BlockCopy | None:
        """Give the sequence room of its own for its next rows. A copy must be made before them."""

    @abstractmethod
    def commit(self, request: Request, sequence: Sequence) -> None:
        """A step has succeeded, and the sequence's `num_computed_tokens` has moved on."""

    @abstractmethod
    def longest_hit(self, request: Request, sequence: Sequence, hit: int, limit: int) -> int:
        """The most rows that this group can reuse too, if those before it can reuse `hit`."""

    @abstractmethod
    def reuse(self, request: Request, sequence: Sequence, rows: int) -> None:
        """Take from the cache what the sequence needs in order to go on from this row."""

    def truncate(self, sequence: Sequence, end: int) -> None:  # noqa: B027
        """Before a commit, free the room of the rows from `end` on, which were a wrong draft."""

    def drop_scratch(self, sequence: Sequence) -> None:  # noqa: B027
        """Free any room that holds nothing yet, which is not to be swapped or shared."""

    def finish(self, request: Request, sequence: Sequence) -> None:  # noqa: B027
        """The sequence has its last token, and is about to be freed."""

    def _newly_full(self, sequence: Sequence) -> range:
        """During a commit, the indices of the blocks that are yet to be offered to the cache."""
        return range(sequence.num_cached_blocks, sequence.num_computed_tokens // self._block_size)

    def _place(self, table: list[int], index: int, cached: int) -> None:
        """Put a cached block at the table's end, or in the place of one that was half done."""
        self._pool.share(cached)
        if index < len(table):
            self._pool.release(table[index])
            table[index] = cached
        else:
            table.append(cached)
