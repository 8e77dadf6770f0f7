"""Reference-counted KV blocks, and the prefix cache that finished blocks fall into."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block is in use, or idle with contents that a later prompt may want, or empty."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.evictions = 0
        self._references: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        # A stack, so that a lightly used pool keeps to the memory that it has already touched.
        self._empty = list(reversed(range(size)))
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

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
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_hash[self._hashes.pop(block)]
            self.evictions += 1
        self._references[block] = 1
        return block

    def share(self, block: int) -> int:
        self._idle.pop(block, None)
        self._references[block] = self._references.get(block, 0) + 1
        return block

    def is_shared(self, block: int) -> bool:
        return self._references[block] > 1

    def release(self, block: int) -> None:
        self._references[block] -= 1
        if self._references[block]:
            return
        del self._references[block]
        if block in self._hashes:
            self._idle[block] = None
        else:
            self._empty.append(block)

    def publish(self, block: int, content_hash: bytes) -> None:
        """Offer a full, computed block to later prompts. The first copy of any content stays."""
        if content_hash not in self._by_hash:
            self._by_hash[content_hash] = block
            self._hashes[block] = content_hash

    def find(self, content_hash: bytes) -> int | None:
        return self._by_hash.get(content_hash)

    def check(self, held: Iterable[int]) -> None:
        """Assert that the books balance, given every reference that anyone holds."""
        assert Counter(held) == self._references, "reference counts differ from the tables"
        blocks = sorted([*self._references, *self._idle, *self._empty])
        assert blocks == list(range(self.size)), "a block is lost or counted twice"
        assert self._hashes.keys().isdisjoint(self._empty), "an empty block is in the cache"
