"""Block tables: growth, forks, copy-on-write, prefix reuse and swapping.

Asking how many blocks something takes is separate from taking them. No tensor is touched here:
copies are noted in `moves`, which the runner carries out in order before the step.
"""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from tectum.decode.engine.block_pool import BlockPool
from tectum.decode.engine.request import Request, Residence, Sequence
from tectum.runtime.arithmetic import ceil_div


class Route(enum.Enum):
    COPY = enum.auto()
    SWAP_OUT = enum.auto()
    SWAP_IN = enum.auto()


@dataclass(frozen=True, slots=True)
class Move:
    request: Request
    route: Route
    sources: list[int]
    targets: list[int]


class KvCache:
    def __init__(self, block_size: int, num_blocks: int, num_swap_blocks: int) -> None:
        self.block_size = block_size
        self.pool = BlockPool(num_blocks)
        self.swap = BlockPool(num_swap_blocks)
        self.moves: list[Move] = []

    def can_append(self, sequence: Sequence) -> bool:
        """The usual case in decoding: the next row falls in a block that is the sequence's own."""
        index, offset = divmod(sequence.computed, self.block_size)
        return offset > 0 and not self.pool.is_shared(sequence.blocks[index])

    def blocks_to_write(self, sequence: Sequence, end: int) -> int:
        """How many blocks `prepare_write` would take."""
        missing = ceil_div(end, self.block_size) - len(sequence.blocks)
        return max(0, missing) + self._next_row_is_shared(sequence)

    def prepare_write(self, request: Request, sequence: Sequence, end: int) -> None:
        """Give the sequence blocks of its own for its rows from `computed` to `end`."""
        if self._next_row_is_shared(sequence):
            index = sequence.computed // self.block_size
            shared, own = sequence.blocks[index], self.pool.allocate()
            sequence.blocks[index] = own
            self.moves.append(Move(request, Route.COPY, [shared], [own]))
            self.pool.release(shared)
        while len(sequence.blocks) * self.block_size < end:
            sequence.blocks.append(self.pool.allocate())

    def _next_row_is_shared(self, sequence: Sequence) -> bool:
        index, offset = divmod(sequence.computed, self.block_size)
        return offset > 0 and self.pool.is_shared(sequence.blocks[index])

    def blocks_to_catch_up(self, request: Request) -> int:
        """How many more blocks the request needs to hold every token that it already has."""
        missing = sum(ceil_div(t.length, self.block_size) - len(t.blocks) for t in request.tables)
        if request.regrouping:
            missing -= (len(request.sequences) - 1) * (request.prompt_length // self.block_size)
        if request.residence is Residence.SWAPPED:
            missing += len(self.blocks_of(request))
        return missing

    def blocks_of(self, request: Request) -> set[int]:
        return {block for table in request.tables for block in table.blocks}

    def reuse_cached(self, sequence: Sequence, limit: int) -> None:
        """Skip ahead over blocks that the cache already has, to row `limit` at most."""
        for index in range(sequence.computed // self.block_size, limit // self.block_size):
            block = self.pool.find(sequence.hashes[index])
            if block is None:
                return
            self.pool.share(block)
            # A finished block replaces the half-done one that this sequence was working on.
            for unfinished in sequence.blocks[index : index + 1]:
                self.pool.release(unfinished)
            sequence.blocks[index : index + 1] = [block]
            sequence.computed = (index + 1) * self.block_size

    def mark_computed(self, sequence: Sequence, end: int) -> None:
        sequence.computed = end
        while sequence.published < end // self.block_size:
            index = sequence.published
            self.pool.publish(sequence.blocks[index], sequence.hashes[index])
            sequence.published += 1

    def fork(self, parent: Sequence, child: Sequence) -> Sequence:
        """Let a child with no blocks share all that the parent has computed."""
        child.blocks = [self.pool.share(block) for block in parent.blocks]
        child.computed, child.published = parent.computed, parent.published
        return child

    def free(self, request: Request, tables: Iterable[Sequence]) -> None:
        pool = self.swap if request.residence is Residence.SWAPPED else self.pool
        for table in tables:
            _release_tail_first(pool, table.blocks)
            table.blocks, table.computed, table.published = [], 0, 0

    def swap_out(self, request: Request) -> None:
        self._relocate(request, Route.SWAP_OUT, self.pool, self.swap)
        request.residence = Residence.SWAPPED

    def swap_in(self, request: Request) -> None:
        self._relocate(request, Route.SWAP_IN, self.swap, self.pool)
        request.residence = Residence.RESIDENT

    def _relocate(self, request: Request, route: Route, old: BlockPool, new: BlockPool) -> None:
        """Blocks that the request's sequences shared stay shared."""
        places: dict[int, int] = {}
        for table in request.tables:
            for block in table.blocks:
                places[block] = new.share(places[block]) if block in places else new.allocate()
            _release_tail_first(old, table.blocks)
            table.blocks, table.published = [places[block] for block in table.blocks], 0
        self.moves.append(Move(request, route, list(places), list(places.values())))

    def check(self, requests: Iterable[Request]) -> None:
        resident: list[int] = []
        swapped: list[int] = []
        for request in requests:
            held = swapped if request.residence is Residence.SWAPPED else resident
            for table in request.tables:
                held += table.blocks
        self.pool.check(resident)
        self.swap.check(swapped)


def _release_tail_first(pool: BlockPool, blocks: list[int]) -> None:
    """The tail is then evicted first: it is useless without the blocks before it."""
    for block in reversed(blocks):
        pool.release(block)
