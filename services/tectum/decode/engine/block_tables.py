"""Block tables: growth, forks, copy-on-write, prefix reuse and swapping.

Asking how many blocks something takes is separate from taking them. No tensor is touched here:
copies are noted in `pending_copies`, and the runner makes them in order before the step.
"""

from collections.abc import Iterable

from tectum.decode.engine.block_pool import BlockPool
from tectum.decode.engine.request import Request, RequestStatus, Sequence
from tectum.decode.engine.runner_api import BlockCopy, CopyKind
from tectum.runtime.arithmetic import ceil_div


class KvCacheManager:
    def __init__(self, block_size: int, num_blocks: int, num_swap_blocks: int) -> None:
        self.block_size = block_size
        self.pool = BlockPool(num_blocks)
        self.swap = BlockPool(num_swap_blocks)
        self.pending_copies: list[tuple[Request, BlockCopy]] = []

    def can_append(self, sequence: Sequence) -> bool:
        """The usual case in decoding: the next row falls in a block that is the sequence's own."""
        index, offset = divmod(sequence.num_computed_tokens, self.block_size)
        return offset > 0 and not self.pool.is_shared(sequence.block_table[index])

    def blocks_to_write(self, sequence: Sequence, end: int) -> int:
        """How many blocks `prepare_write` would take."""
        missing = ceil_div(end, self.block_size) - len(sequence.block_table)
        copies = 1 if self._next_row_is_shared(sequence) else 0
        return max(0, missing) + copies

    def prepare_write(self, request: Request, sequence: Sequence, end: int) -> None:
        """Give the sequence blocks of its own for its next rows, up to `end`."""
        if self._next_row_is_shared(sequence):  # Copy on write.
            index = sequence.num_computed_tokens // self.block_size
            shared, own = sequence.block_table[index], self.pool.allocate()
            sequence.block_table[index] = own
            self.pending_copies.append((request, BlockCopy(CopyKind.COPY, (shared,), (own,))))
            self.pool.release(shared)
        while len(sequence.block_table) * self.block_size < end:
            sequence.block_table.append(self.pool.allocate())

    def _next_row_is_shared(self, sequence: Sequence) -> bool:
        index, offset = divmod(sequence.num_computed_tokens, self.block_size)
        return offset > 0 and self.pool.is_shared(sequence.block_table[index])

    def blocks_to_catch_up(self, request: Request) -> int:
        """How many more blocks the request needs to hold every token that it already has."""
        missing = 0
        for table in request.tables:
            missing += ceil_div(table.length, self.block_size) - len(table.block_table)
        if request.forks_again:  # The prompt's full blocks will be shared, so they count once.
            missing -= (len(request.sequences) - 1) * (request.prompt_length // self.block_size)
        if request.status is RequestStatus.SWAPPED:
            missing += len(self.blocks_of(request))
        return missing

    def blocks_of(self, request: Request) -> set[int]:
        return {block for table in request.tables for block in table.block_table}

    def reuse_cached(self, sequence: Sequence, limit: int) -> None:
        """Skip ahead over blocks that the cache already has, to row `limit` at most."""
        first = sequence.num_computed_tokens // self.block_size
        for index in range(first, limit // self.block_size):
            block = self.pool.find(sequence.block_hashes[index])
            if block is None:
                return
            self.pool.share(block)
            if index < len(sequence.block_table):  # It replaces the block that was half done.
                self.pool.release(sequence.block_table[index])
                sequence.block_table[index] = block
            else:
                sequence.block_table.append(block)
            sequence.num_computed_tokens = (index + 1) * self.block_size

    def mark_computed(self, sequence: Sequence, end: int) -> None:
        """Record that the rows before `end` are written, and cache the blocks that are full."""
        sequence.num_computed_tokens = end
        while sequence.num_cached_blocks < end // self.block_size:
            index = sequence.num_cached_blocks
            self.pool.cache_block(sequence.block_table[index], sequence.block_hashes[index])
            sequence.num_cached_blocks += 1

    def fork(self, parent: Sequence, child: Sequence) -> Sequence:
        """Let a child with no blocks share all that the parent has computed."""
        child.block_table = [self.pool.share(block) for block in parent.block_table]
        child.num_computed_tokens = parent.num_computed_tokens
        child.num_cached_blocks = parent.num_cached_blocks
        return child

    def free(self, request: Request, tables: Iterable[Sequence]) -> None:
        pool = self.swap if request.status is RequestStatus.SWAPPED else self.pool
        for table in tables:
            _release_tail_first(pool, table.block_table)
            table.block_table = []
            table.candidates = ()  # The row that gave them must be computed again.
            table.num_computed_tokens = 0
            table.num_cached_blocks = 0

    def swap_out(self, request: Request) -> None:
        self._relocate(request, CopyKind.SWAP_OUT, self.pool, self.swap)
        request.status = RequestStatus.SWAPPED

    def swap_in(self, request: Request) -> None:
        self._relocate(request, CopyKind.SWAP_IN, self.swap, self.pool)
        request.status = RequestStatus.RESIDENT

    def _relocate(self, request: Request, kind: CopyKind, old: BlockPool, new: BlockPool) -> None:
        """Blocks that the request's sequences shared stay shared."""
        targets: dict[int, int] = {}
        for table in request.tables:
            for block in table.block_table:
                if block in targets:
                    new.share(targets[block])
                else:
                    targets[block] = new.allocate()
            _release_tail_first(old, table.block_table)
            table.block_table = [targets[block] for block in table.block_table]
            table.num_cached_blocks = 0
        copy = BlockCopy(kind, tuple(targets), tuple(targets.values()))
        self.pending_copies.append((request, copy))

    def check(self, requests: Iterable[Request]) -> None:
        """Assert that these requests' tables account for every block that is in use."""
        resident: list[int] = []
        swapped: list[int] = []
        for request in requests:
            held = swapped if request.status is RequestStatus.SWAPPED else resident
            for table in request.tables:
                held += table.block_table
        self.pool.check(resident)
        self.swap.check(swapped)


def _release_tail_first(pool: BlockPool, blocks: list[int]) -> None:
    """The tail is then evicted first: it is useless without the blocks before it."""
    for block in reversed(blocks):
        pool.release(block)
