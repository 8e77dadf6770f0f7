"""The manager of the KV cache: one pool of blocks, from which every cache group takes.

Asking how many blocks something takes is separate from taking them. No tensor is touched here:
copies are noted in `pending_copies`, and the runner makes them in order before the step.
"""

from collections.abc import Iterable

from tectum.decode.engine.block_pool import BlockPool
from tectum.decode.engine.groups.base import CacheGroup
from tectum.decode.engine.groups.cross_attention import CrossAttentionGroup
from tectum.decode.engine.groups.full_attention import FullAttentionGroup
from tectum.decode.engine.groups.recurrent_state import RecurrentStateGroup
from tectum.decode.engine.groups.sliding_window import SlidingWindowGroup
from tectum.decode.engine.request import Request, RequestStatus, Sequence
from tectum.decode.engine.runner_api import BlockCopy, CopyKind
from tectum.protocol.limits import DecodeLimits


class KvCacheManager:
    def __init__(self, limits: DecodeLimits, num_swap_blocks: int) -> None:
        self.block_size = limits.block_size
        self.pool = BlockPool(limits.num_blocks)
        self.swap = BlockPool(num_swap_blocks)
        self.pending_copies: list[tuple[Request, BlockCopy]] = []
        self.cross = CrossAttentionGroup(self.pool)
        full = FullAttentionGroup(self.pool, limits.block_size)
        self._groups: list[CacheGroup] = [full]
        if limits.sliding_window:
            self._groups.append(SlidingWindowGroup(self.pool, limits, full))
        self.recurrent: RecurrentStateGroup | None = None
        if limits.state_blocks:
            # A snapshot may be at any row, and holds no window.
            assert not limits.sliding_window
            assert not limits.bidirectional_spans
            self.recurrent = RecurrentStateGroup(self.pool, limits.block_size, limits.state_blocks)
            self._groups.append(self.recurrent)

    @property
    def num_snapshots(self) -> int:
        return self.recurrent.num_snapshots if self.recurrent else 0

    def blocks_to_write(self, sequence: Sequence, end: int) -> int:
        """How many blocks `prepare_write` would take."""
        count = 0
        for group in self._groups:  # This runs for every decode, and a generator would be slower.
            count += group.blocks_to_write(sequence, end)
        return count

    def prepare_write(self, request: Request, sequence: Sequence, end: int) -> None:
        """Give the sequence blocks of its own for its next rows, up to `end`."""
        for group in self._groups:
            if copy := group.prepare_write(sequence, end):
                self.pending_copies.append((request, copy))

    def truncate(self, sequence: Sequence, end: int) -> None:
        """Free the blocks that `prepare_write` took only for rows from `end` on."""
        for group in self._groups:
            group.truncate(sequence, end)

    def commit(self, request: Request, sequence: Sequence, end: int) -> None:
        """Record that the rows before `end` are written, and offer them to later prompts."""
        sequence.num_computed_tokens = end
        if len(self._groups) == 1 and sequence.num_cached_blocks == end // self.block_size:
            return  # Full attention has nothing to do until a block is full.
        for group in self._groups:
            group.commit(request, sequence)
        sequence.num_cached_blocks = end // self.block_size

    def blocks_to_catch_up(self, request: Request) -> int:
        """How many more blocks the request needs to compute every token that it already has."""
        missing = self.cross.blocks_to_catch_up(request)
        missing += sum(group.blocks_to_catch_up(request) for group in self._groups)
        if request.status is RequestStatus.SWAPPED:
            missing += len(self.blocks_of(request))
        return missing

    def blocks_of(self, request: Request) -> set[int]:
        return {block for table in request.tables for block in table}

    def reuse_cached(self, request: Request, sequence: Sequence, limit: int) -> None:
        """Skip ahead over the rows that every group has in the cache, to row `limit` at most."""
        hit = limit
        for group in self._groups:
            hit = group.longest_hit(request, sequence, hit, limit)
        if hit > sequence.num_computed_tokens:
            for group in self._groups:
                group.reuse(request, sequence, hit)
            sequence.num_computed_tokens = hit

    def next_to_cache(self, request: Request, sequence: Sequence) -> tuple[int, bytes] | None:
        """The next row at which the sequence will add to the prefix cache, and under what hash."""
        if self.recurrent:
            return self.recurrent.next_snapshot(request, sequence)
        index = sequence.num_computed_tokens // self.block_size
        if index == len(sequence.block_hashes):  # A last, partial block has no hash.
            return None
        return (index + 1) * self.block_size, sequence.block_hashes[index]

    def fork(self, parent: Sequence, child: Sequence) -> Sequence:
        """Let a child with no blocks share all that the parent has computed."""
        self._drop_scratch([parent])
        for own, inherited in zip(child.tables, parent.tables, strict=True):
            own += map(self.pool.share, inherited)
        child.num_computed_tokens = parent.num_computed_tokens
        child.num_cached_blocks = parent.num_cached_blocks
        child.window_start = parent.window_start
        return child

    def finish(self, request: Request, sequence: Sequence) -> None:
        """The sequence has just sampled its last token. Later prompts may go on from it."""
        for group in self._groups:
            group.finish(request, sequence)

    def _drop_scratch(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            for group in self._groups:
                group.drop_scratch(sequence)

    def free(self, request: Request, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            self._release(request, sequence.tables)
            sequence.candidates = ()  # The row that gave them must be computed again.
            sequence.num_computed_tokens = 0
            sequence.window_start = 0
            sequence.num_cached_blocks = 0

    def free_all(self, request: Request) -> None:
        self._release(request, [table.blocks for table in request.cross_tables])
        request.num_cross_computed = 0
        self.free(request, request.sequences)

    def _release(self, request: Request, tables: Iterable[list[int]]) -> None:
        pool = self.swap if request.status is RequestStatus.SWAPPED else self.pool
        for table in tables:
            pool.release_table(table)

    def swap_out(self, request: Request) -> bool:
        """Returns whether the swap space had room."""
        self._drop_scratch(request.sequences)
        if len(self.blocks_of(request)) > self.swap.available:
            return False
        self._relocate(request, CopyKind.SWAP_OUT, self.pool, self.swap)
        request.status = RequestStatus.SWAPPED
        return True

    def swap_in(self, request: Request) -> None:
        self._relocate(request, CopyKind.SWAP_IN, self.swap, self.pool)
        request.status = RequestStatus.RESIDENT

    def _relocate(self, request: Request, kind: CopyKind, old: BlockPool, new: BlockPool) -> None:
        """Blocks that the request's sequences shared stay shared."""
        targets: dict[int, int] = {}
        for table in request.tables:
            for block in table:
                if block in targets:
                    new.share(targets[block])
                else:
                    targets[block] = new.allocate()
            moved = [targets[block] for block in table]
            old.release_table(table)
            table += moved
        for sequence in request.sequences:
            sequence.num_cached_blocks = 0
        copy = BlockCopy(kind, tuple(targets), tuple(targets.values()))
        self.pending_copies.append((request, copy))

    def check(self, requests: Iterable[Request]) -> None:
        """Assert that these requests' tables account for every block that is in use."""
        resident: list[int] = []
        swapped: list[int] = []
        for request in requests:
            held = swapped if request.status is RequestStatus.SWAPPED else resident
            for table in request.tables:
                held += table
        self.pool.check(resident)
        self.swap.check(swapped)
