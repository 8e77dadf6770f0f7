"""Full attention keeps every token's keys and values, and may reuse any prefix of full blocks."""

from tectum.decode.engine.groups.base import CacheGroup
from tectum.decode.engine.request import Request, Sequence
from tectum.decode.engine.runner_api import BlockCopy, CopyKind
from tectum.runtime.arithmetic import ceil_div


class FullAttentionGroup(CacheGroup):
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

    def commit(self, request: Request, sequence: Sequence) -> None:
        while sequence.num_cached_blocks < sequence.num_computed_tokens // self._block_size:
            index = sequence.num_cached_blocks
            self._pool.cache(sequence.block_hashes[index], (sequence.block_table[index],))
            sequence.num_cached_blocks += 1

    def longest_hit(self, request: Request, sequence: Sequence, hit: int, limit: int) -> int:
        index = sequence.num_computed_tokens // self._block_size
        while index < hit // self._block_size and self._pool.find(sequence.block_hashes[index]):
            index += 1
        return index * self._block_size

    def reuse(self, request: Request, sequence: Sequence, rows: int) -> None:
        size = self._block_size
        for index in range(sequence.num_computed_tokens // size, rows // size):
            (block,) = self._pool.find(sequence.block_hashes[index])
            self._place(sequence.block_table, index, block)

    def _next_row_is_shared(self, sequence: Sequence) -> bool:
        index, offset = divmod(sequence.num_computed_tokens, self._block_size)
        return offset > 0 and self._pool.is_shared(sequence.block_table[index])
