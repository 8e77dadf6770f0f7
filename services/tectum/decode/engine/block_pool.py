"""Reference-counted KV blocks, and the prefix cache that they fall into.

An entry of the cache is one block, or several that are of use only together. Two entries have the
same hash only if they would hold the same contents.
"""

from array import array
from bisect import bisect_right
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence

from tectum.protocol.digest import digest
from tectum.protocol.plan import Plan, Unit


class BlockPool:
    """A block is in use, or idle with contents that a later prompt may want, or empty."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.evictions = 0
        self._references: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        # A stack, so that a lightly used pool keeps to the memory that it has already touched.
        self._empty = list(reversed(range(size)))
        self._by_hash: dict[bytes, tuple[int, ...]] = {}
        self._hashes: dict[int, bytes] = {}
        self._on_evict: dict[bytes, Callable[[], None]] = {}

    @property
    def in_use(self) -> int:
        return len(self._references)

    @property
    def available(self) -> int:
        return self.size - len(self._references)

    @property
    def usage(self) -> float:
        return self.in_use / self.size

    def allocate(self) -> int:
        if not self._empty:
            self._evict(self._hashes[next(iter(self._idle))])
        block = self._empty.pop()
        self._references[block] = 1
        return block

    def _evict(self, content_hash: bytes) -> None:
        for block in self._by_hash.pop(content_hash):
            del self._hashes[block]
            if block in self._idle:
                del self._idle[block]
                self._empty.append(block)
                self.evictions += 1
        if notify := self._on_evict.pop(content_hash, None):
            notify()

    def share(self, block: int) -> int:
        self._idle.pop(block, None)
        self._references[block] = self._references.get(block, 0) + 1
        return block

    def is_shared(self, block: int) -> bool:
        """Whether another table or the cache has it too, so that it must not be written."""
        return self._references[block] > 1 or block in self._hashes

    def release(self, block: int, *, evict_first: bool = False) -> None:
        self._references[block] -= 1
        if self._references[block]:
            return
        del self._references[block]
        if block in self._hashes:
            self._idle[block] = None
            if evict_first:
                self._idle.move_to_end(block, last=False)
        else:
            self._empty.append(block)

    def release_table(self, table: list[int]) -> None:
        """Empty it, last block first. A tail is useless alone, and is then evicted first."""
        while table:
            self.release(table.pop())

    def cache(
        self,
        content_hash: bytes,
        blocks: tuple[int, ...],
        on_evict: Callable[[], None] | None = None,
    ) -> None:
        """Offer computed blocks to later prompts. An earlier copy stays only if it is in use.

        An idle one is older, so it would be evicted sooner, and the content would be lost with it.
        """
        earlier = self.find(content_hash)
        if not all(block in self._idle for block in earlier):
            return
        for block in earlier:
            del self._hashes[block], self._idle[block]
            self._empty.append(block)
        self._by_hash[content_hash] = blocks
        self._hashes.update(dict.fromkeys(blocks, content_hash))
        if on_evict:
            self._on_evict[content_hash] = on_evict

    def touch(self, content_hash: bytes) -> None:
        """Count an entry as just used, if it is there."""
        for block in self.find(content_hash):
            self.release(self.share(block))

    def find(self, content_hash: bytes) -> tuple[int, ...]:
        """An entry's blocks, or none."""
        return self._by_hash.get(content_hash, ())

    def check(self, held: Iterable[int]) -> None:
        """Assert that the books balance, given every reference that anyone holds."""
        assert Counter(held) == self._references, "reference counts differ from the tables"
        blocks = sorted([*self._references, *self._idle, *self._empty])
        assert blocks == list(range(self.size)), "a block is lost or counted twice"
        assert self._hashes.keys().isdisjoint(self._empty), "an empty block is in the cache"
        cached = [block for blocks in self._by_hash.values() for block in blocks]
        assert sorted(cached) == sorted(self._hashes), "a block is in two entries of the cache"


def root_hash(plan: Plan) -> bytes:
    """The parent of a first block: what all of the prompt's rows depend on."""
    cross = (b"%d %d %d %b" % (s.start, s.end, s.keys, s.unit.key) for s in plan.cross_spans)
    return digest(plan.adapter.encode(), plan.cache_salt, *cross)


def block_hash(
    parent: bytes,
    token_ids: Sequence[int],
    positions: Sequence[Sequence[int]],
    plan: Plan,
    rows: range,
) -> bytes:
    """Covers the units in these rows too, since a placeholder's token id says nothing of them."""
    numbers = array("i", token_ids)  # Each axis is as long, so one field can hold them all.
    for axis in positions:
        numbers.extend(axis)
    fields = [parent, numbers.tobytes()]
    index = bisect_right(plan.spans, rows.start, key=lambda span: span.end)
    while index < len(plan.spans) and plan.spans[index].start < rows.stop:
        span = plan.spans[index]
        fields += [span.unit.key, span.start.to_bytes(4)]
        index += 1
    return digest(*fields)


def cross_hash(plan: Plan, unit: Unit) -> bytes:
    return digest(b"cross", plan.adapter.encode(), unit.key)
