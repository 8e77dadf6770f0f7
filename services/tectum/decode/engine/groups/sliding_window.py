"""Layers with a sliding window keep only the last W tokens, and free the blocks that they pass.

A prefix may be reused if its last W tokens are still cached. The keys and values of `block_size`
tokens in all of these layers fill several of the pool's blocks, which together are one *entry* of
the sequence's table and of the prefix cache.
"""

from tectum.decode.engine.block_pool import BlockPool
from tectum.decode.engine.groups.base import CacheGroup
from tectum.decode.engine.groups.full_attention import FullAttentionGroup
from tectum.decode.engine.request import Request, Sequence
from tectum.decode.engine.runner_api import BlockCopy, CopyKind
from tectum.protocol.limits import DecodeLimits
from tectum.runtime.arithmetic import ceil_div


class SlidingWindowGroup(CacheGroup):
    def __init__(self, pool: BlockPool, limits: DecodeLimits, full: FullAttentionGroup) -> None:
        super().__init__(pool, limits.block_size)
        self._limits = limits
        self._entry_blocks = limits.sliding_blocks
        self._full = full

    def blocks_to_catch_up(self, request: Request) -> int:
        sequences = request.sequences
        rows_to_go = max(s.length - s.num_computed_tokens for s in sequences)
        most = self._limits.blocks_for_windows(
            request.prompt_length,
            max(s.length for s in sequences),
            len(sequences),
            chunk=min(rows_to_go, request.longest_chunk),
        )
        return max(0, most - len({block for s in sequences for block in s.window_table}))

    def blocks_to_write(self, sequence: Sequence, end: int) -> int:
        copies = self._entry_blocks if self._next_row_is_shared(sequence) else 0
        return copies + self._blocks_missing(sequence, end)

    def prepare_write(self, sequence: Sequence, end: int) -> BlockCopy | None:
        table, copy = sequence.window_table, None
        if self._next_row_is_shared(sequence):  # Copy on write.
            entry = self._entry(sequence, sequence.num_computed_tokens // self._block_size)
            shared = table[entry]
            table[entry] = [self._pool.allocate() for _ in shared]
            copy = BlockCopy(CopyKind.COPY, tuple(shared), tuple(table[entry]))
            self._pool.release_table(shared)
        table += [self._pool.allocate() for _ in range(self._blocks_missing(sequence, end))]
        return copy

    def truncate(self, sequence: Sequence, end: int) -> None:
        kept = self._entry(sequence, ceil_div(end, self._block_size)).start
        while len(sequence.window_table) > kept:
            self._pool.release(sequence.window_table.pop())

    def commit(self, request: Request, sequence: Sequence) -> None:
        table = sequence.window_table
        for index in self._newly_full(sequence):
            if index >= sequence.window_start:
                blocks = tuple(table[self._entry(sequence, index)])
                self._pool.cache(_entry_hash(sequence.block_hashes[index]), blocks)
        self._slide(request, sequence, sequence.num_computed_tokens)

    def longest_hit(self, request: Request, sequence: Sequence, hit: int, limit: int) -> int:
        if hit > sequence.num_computed_tokens:
            request.shared_rows = hit
        while hit > sequence.num_computed_tokens:
            if all(self._find(request, sequence, i, hit) for i in self._lacks(sequence, hit)):
                break
            hit = self._full.last_end_of_hit(request, sequence, hit - 1)
        return hit

    def reuse(self, request: Request, sequence: Sequence, rows: int) -> None:
        table, lacking = sequence.window_table, self._lacks(sequence, rows)
        self._slide(request, sequence, rows)
        half_done = self._entry(sequence, lacking.start).start
        self._pool.release_table(table[half_done:])
        del table[half_done:]
        for index in lacking:
            table += map(self._pool.share, self._find(request, sequence, index, rows))

    def _slide(self, request: Request, sequence: Sequence, row: int) -> None:
        """Free the entries that neither this row nor any later one attends to."""
        start = self._first_needed(row)
        if start == sequence.window_start:
            return
        passed = self._entry(sequence, start).start
        for place, block in enumerate(sequence.window_table[:passed]):
            index = sequence.window_start + place // self._entry_blocks
            self._pool.release(block, evict_first=not self._is_before_a_branch(request, index))
        del sequence.window_table[:passed]
        sequence.window_start = start

    def _is_before_a_branch(self, request: Request, index: int) -> bool:
        """Whether a later prompt is likely to part from this one within a window of the entry.

        Entries take most of a token's room. If all were kept alike, one long prompt would push
        every other prefix out of the cache, for the sake of rows at which no hit will ever end.
        """
        # Questions about one document part from each other somewhat before their ends.
        near_end = request.prompt_length - self._limits.sliding_window
        points = (*request.plan.branch_points, request.shared_rows, near_end, request.prompt_length)
        # A hit may end as much as a block before the point itself.
        return any(self._first_needed(p) - 1 <= index <= p // self._block_size for p in points)

    def _first_needed(self, row: int) -> int:
        """The index of the entry that has the first key to which this row attends."""
        return max(0, row + 1 - self._limits.sliding_window) // self._block_size

    def _lacks(self, sequence: Sequence, hit: int) -> range:
        """The entries that the sequence must take from the cache in order to go on from there."""
        first = max(self._first_needed(hit), sequence.num_computed_tokens // self._block_size)
        return range(first, ceil_div(hit, self._block_size))

    def _find(self, request: Request, sequence: Sequence, index: int, hit: int) -> tuple[int, ...]:
        return self._pool.find(_entry_hash(self._full.hash_in_hit(request, sequence, index, hit)))

    def _entry(self, sequence: Sequence, index: int) -> slice:
        """Where in the table it is."""
        first = (index - sequence.window_start) * self._entry_blocks
        return slice(first, first + self._entry_blocks)

    def _blocks_missing(self, sequence: Sequence, end: int) -> int:
        entries = ceil_div(end, self._block_size) - sequence.window_start
        return max(0, entries * self._entry_blocks - len(sequence.window_table))

    def _next_row_is_shared(self, sequence: Sequence) -> bool:
        index, offset = divmod(sequence.num_computed_tokens, self._block_size)
        first = self._entry(sequence, index).start
        return offset > 0 and self._pool.is_shared(sequence.window_table[first])


def _entry_hash(block_hash: bytes) -> bytes:
    return b"window" + block_hash
