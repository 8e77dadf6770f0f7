"""Full attention keeps every token's keys and values, and may reuse any prefix of full blocks.

Where a unit's tokens attend both ways, a hit may not end inside the unit. Most block boundaries
near an image are inside it, so a hit may also end exactly where a unit does. The last block is then
any cached one that begins with the same rows, and is copied before the rest is written over.
"""

from functools import partial

from tectum.decode.engine.block_pool import BlockPool
from tectum.decode.engine.groups.base import CacheGroup
from tectum.decode.engine.request import Request, Sequence
from tectum.decode.engine.runner_api import BlockCopy, CopyKind
from tectum.runtime.arithmetic import ceil_div


class FullAttentionGroup(CacheGroup):
    def __init__(self, pool: BlockPool, block_size: int) -> None:
        super().__init__(pool, block_size)
        # For the hash of a prefix that ends with a unit, that of a cached block in which it ends.
        self._unit_ends: dict[bytes, bytes] = {}

    def blocks_to_catch_up(self, request: Request) -> int:
        size = self._block_size
        missing = sum(ceil_div(s.length, size) - len(s.block_table) for s in request.sequences)
        if request.forks_again:  # The prompt's full blocks will be shared, so they count once.
            missing -= (len(request.sequences) - 1) * (request.prompt_length // size)
        return missing

    def blocks_to_write(self, sequence: Sequence, end: int) -> int:
        copies = 1 if self._next_row_is_shared(sequence) else 0
        if end <= len(sequence.block_table) * self._block_size:
            return copies
        return copies + ceil_div(end, self._block_size) - len(sequence.block_table)

    def prepare_write(self, sequence: Sequence, end: int) -> BlockCopy | None:
        copy = None
        if self._next_row_is_shared(sequence):  # Copy on write.
            index = sequence.num_computed_tokens // self._block_size
            shared, own = sequence.block_table[index], self._pool.allocate()
            sequence.block_table[index] = own
            self._pool.release(shared)
            copy = BlockCopy(CopyKind.COPY, (shared,), (own,))
        while len(sequence.block_table) * self._block_size < end:
            sequence.block_table.append(self._pool.allocate())
        return copy

    def truncate(self, sequence: Sequence, end: int) -> None:
        while len(sequence.block_table) > ceil_div(end, self._block_size):
            self._pool.release(sequence.block_table.pop())

    def commit(self, request: Request, sequence: Sequence) -> None:
        size = self._block_size
        for index in self._newly_full(sequence):
            block_hash = sequence.block_hashes[index]
            forget = None
            if rows := request.uncuttable_span_ends(index * size, (index + 1) * size - 1):
                ends = [request.prefix_hash(sequence, index * size, row) for row in rows]
                self._unit_ends.update(dict.fromkeys(ends, block_hash))
                forget = partial(self._forget, ends, block_hash)
            self._pool.cache(block_hash, (sequence.block_table[index],), on_evict=forget)

    def longest_hit(self, request: Request, sequence: Sequence, hit: int, limit: int) -> int:
        size = self._block_size
        index = sequence.num_computed_tokens // size
        while index < hit // size and self._pool.find(sequence.block_hashes[index]):
            index += 1
        return self.last_end_of_hit(request, sequence, min(hit, (index + 1) * size - 1))

    def last_end_of_hit(self, request: Request, sequence: Sequence, row: int) -> int:
        """The last row up to this one at which a hit may end, if the full blocks are all cached."""
        while row > sequence.num_computed_tokens:
            block_start = row - row % self._block_size
            for end in reversed(request.uncuttable_span_ends(block_start, row)):
                if request.prefix_hash(sequence, block_start, end) in self._unit_ends:
                    return end
            span = request.uncuttable_span_at(block_start)
            if span is None:
                return block_start
            row = span.start
        return row

    def hash_in_hit(self, request: Request, sequence: Sequence, index: int, hit: int) -> bytes:
        """The hash under which the cache has one of the blocks of a hit of so many rows."""
        if index < hit // self._block_size:
            return sequence.block_hashes[index]
        return self._unit_ends[request.prefix_hash(sequence, index * self._block_size, hit)]

    def reuse(self, request: Request, sequence: Sequence, rows: int) -> None:
        size = self._block_size
        # Any other hit that ends inside a block ends at a snapshot, which brings that block along.
        ends_with_unit = request.uncuttable_span_ends(rows - 1, rows)
        end = ceil_div(rows, size) if ends_with_unit else rows // size
        for index in range(sequence.num_computed_tokens // size, end):
            (block,) = self._pool.find(self.hash_in_hit(request, sequence, index, rows))
            self._place(sequence.block_table, index, block)

    def _forget(self, ends: list[bytes], block_hash: bytes) -> None:
        for end in ends:
            if self._unit_ends.get(end) == block_hash:
                del self._unit_ends[end]

    def _next_row_is_shared(self, sequence: Sequence) -> bool:
        index, offset = divmod(sequence.num_computed_tokens, self._block_size)
        return offset > 0 and self._pool.is_shared(sequence.block_table[index])
