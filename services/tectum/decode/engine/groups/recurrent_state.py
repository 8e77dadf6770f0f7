"""Recurrent layers keep one state for a sequence, and may reuse a prefix that ends at a snapshot.

A state takes a fixed number of the pool's blocks. A step reads it and writes the next one beside
it, and they change places only on commit, so a step that fails has changed nothing.

A snapshot is a state that has been left to the prefix cache, together with the KV block in which
its prefix ends. It can therefore be at any row, such as the very end of an image. It costs no copy
of the state, which is never written again.
"""

from bisect import bisect_right
from functools import partial

from tectum.decode.engine.block_pool import BlockPool
from tectum.decode.engine.groups.base import CacheGroup
from tectum.decode.engine.request import Request, Sequence
from tectum.protocol.digest import digest


class RecurrentStateGroup(CacheGroup):
    def __init__(self, pool: BlockPool, block_size: int, state_blocks: int) -> None:
        super().__init__(pool, block_size)
        self._state_blocks = state_blocks
        # The row of each snapshot, by the hash of the full blocks before it and then by its own.
        self._snapshots: dict[bytes, dict[bytes, int]] = {}
        self.num_snapshots = 0

    def blocks_to_catch_up(self, request: Request) -> int:
        held = sum(len(s.state) + len(s.next_state) for s in request.sequences)
        return 2 * self._state_blocks * len(request.sequences) - held

    def blocks_to_write(self, sequence: Sequence, end: int) -> int:
        return self._state_blocks - len(sequence.next_state)

    def prepare_write(self, sequence: Sequence, end: int) -> None:
        if not sequence.next_state:
            sequence.next_state += [self._pool.allocate() for _ in range(self._state_blocks)]

    def owns_state(self, sequence: Sequence) -> bool:
        """Whether its state is neither a fork's nor a snapshot, and so will be its next target."""
        return bool(sequence.state) and not self._pool.is_shared(sequence.state[0])

    def commit(self, request: Request, sequence: Sequence) -> None:
        if not self.owns_state(sequence):
            self._pool.release_table(sequence.state)
        sequence.state, sequence.next_state = sequence.next_state, sequence.state
        row = sequence.num_computed_tokens
        if row < request.prompt_length and row in (*request.snapshot_rows, request.shared_rows):
            self._take_snapshot(request, sequence)

    def drop_scratch(self, sequence: Sequence) -> None:
        self._pool.release_table(sequence.next_state)

    def finish(self, request: Request, sequence: Sequence) -> None:
        # The next turn comes after the answer, however long ago the prompt was prefilled.
        for row in request.snapshot_rows:
            self._pool.touch(self._hash(request, sequence, row))
        if request.plan.answer_may_continue and request.sampling.n == 1:
            self._take_snapshot(request, sequence)

    def next_snapshot(self, request: Request, sequence: Sequence) -> tuple[int, bytes] | None:
        """The row and the hash of the next one that the plan asks for."""
        rows = request.snapshot_rows
        index = bisect_right(rows, sequence.num_computed_tokens)
        if index == len(rows):
            return None
        return rows[index], self._hash(request, sequence, rows[index])

    def last_row_of_chunk(self, request: Request, sequence: Sequence, end: int) -> int:
        """A step leaves only the state after its last row, so a chunk ends at a snapshot."""
        rows = (*request.snapshot_rows, request.shared_rows)
        return min((row for row in rows if sequence.num_computed_tokens < row < end), default=end)

    def longest_hit(self, request: Request, sequence: Sequence, hit: int, limit: int) -> int:
        size, start = self._block_size, sequence.num_computed_tokens
        found = start
        for index in reversed(range(start // size, hit // size + 1)):
            snapshots = self._snapshots.get(request.hash_before(sequence, index), {})
            for row in set(snapshots.values()):
                if found < row <= limit and self._hash(request, sequence, row) in snapshots:
                    found = row
            if found > start:
                break
        # Another prompt went on as this one does, for well past the snapshot. It is at such a place
        # that more will part, as questions about one document do, so the next will have one there.
        is_planned = any(hit <= row < hit + size for row in request.snapshot_rows)
        if found + size < hit < request.prompt_length and not is_planned:
            request.shared_rows = hit
        return found

    def reuse(self, request: Request, sequence: Sequence, rows: int) -> None:
        blocks = self._pool.find(self._hash(request, sequence, rows))
        self._pool.release_table(sequence.state)
        sequence.state += map(self._pool.share, blocks[: self._state_blocks])
        if rows % self._block_size:
            self._place(sequence.block_table, rows // self._block_size, blocks[-1])

    def _take_snapshot(self, request: Request, sequence: Sequence) -> None:
        row = sequence.num_computed_tokens
        index, offset = divmod(row, self._block_size)
        content_hash = self._hash(request, sequence, row)
        if self._pool.find(content_hash):
            return
        blocks = (*sequence.state, sequence.block_table[index]) if offset else (*sequence.state,)
        parent = request.hash_before(sequence, index)
        self._snapshots.setdefault(parent, {})[content_hash] = row
        self.num_snapshots += 1
        self._pool.cache(content_hash, blocks, on_evict=partial(self._forget, parent, content_hash))

    def _forget(self, parent: bytes, content_hash: bytes) -> None:
        self.num_snapshots -= 1
        del self._snapshots[parent][content_hash]
        if not self._snapshots[parent]:
            del self._snapshots[parent]

    def _hash(self, request: Request, sequence: Sequence, row: int) -> bytes:
        return digest(b"state", request.prefix_hash(sequence, row - row % self._block_size, row))
