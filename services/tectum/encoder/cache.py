"""The cache's accounting: which units are wanted, being computed or cached, and who pins them.

Room is reserved before pixels are asked for, and a lease pins its unit until it is fetched,
given up or expired. Nothing here knows tensors or gRPC, so a simulator can drive it.
"""

import enum
import itertools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from tectum.protocol.limits import check_unit_fits
from tectum.protocol.plan import Pixels, Unit
from tectum.runtime.errors import Overloaded, RequestError


class Notice(enum.Enum):
    SEND_PIXELS = enum.auto()
    READY = enum.auto()
    ENDED = enum.auto()  # The last notice of a lease, unless it gets an error instead.


@dataclass(frozen=True, slots=True)
class CacheConfig:
    capacity: int
    lease_seconds: float = 30.0
    max_leases: int = 16384
    max_in_progress: int = 16  # Bounds the pixels held, which can be far larger than embeddings.


@dataclass(slots=True, eq=False)
class _Entry:
    unit: Unit
    leases: list[int] = field(default_factory=list)
    supplier: int | None = None  # The lease that has been asked for pixels and not yet sent them.
    computing: bool = False
    embedding: bytes | None = None


class EncoderCache:
    def __init__(
        self,
        config: CacheConfig,
        clock: Callable[[], float],
        notify: Callable[[int, Notice | RequestError], None],
    ) -> None:
        self.config = config
        self.used = 0
        self.peak = 0
        self.hits = 0
        self.misses = 0
        self.evictions = 0
        self._clock = clock
        self._notify = notify
        self._lease_ids = itertools.count(1)
        self._entries: dict[bytes, _Entry] = {}
        self._leases: dict[int, _Entry] = {}
        self._deadlines: OrderedDict[int, float] = OrderedDict()  # Soonest first.
        self._without_room: OrderedDict[_Entry, None] = OrderedDict()
        self._in_progress: set[_Entry] = set()
        self._supplied: dict[_Entry, Pixels] = {}
        self._unpinned: OrderedDict[_Entry, None] = OrderedDict()  # Least recently used first.
        self._unpinned_bytes = 0

    @property
    def lease_count(self) -> int:
        return len(self._leases)

    @property
    def pinned_bytes(self) -> int:
        return self.used - self._unpinned_bytes

    @property
    def cached_units(self) -> int:
        return len(self._entries) - self.queued_units

    @property
    def units_in_progress(self) -> int:
        return len(self._in_progress)

    @property
    def queued_units(self) -> int:
        return len(self._without_room) + len(self._in_progress)

    def wait_reason(self, lease: int) -> str | None:
        """Why the lease's unit is not ready."""
        entry = self._leases.get(lease)
        if entry is None or entry.embedding is not None:
            return None
        if entry in self._without_room and len(self._in_progress) < self.config.max_in_progress:
            return "cache_room"
        return "tower" if entry.supplier is None else "pixels"

    def acquire(self, unit: Unit) -> int:
        """Take a lease on a unit. Its first notice may come before this returns."""
        check_unit_fits(unit, self.config.capacity, "--encoder-cache-bytes")
        if len(self._leases) >= self.config.max_leases:
            raise Overloaded(f"the encoder holds its limit of {self.config.max_leases} leases")
        entry = self._entries.get(unit.key)
        if entry is None:
            entry = self._entries[unit.key] = _Entry(unit)
            self._without_room[entry] = None
        elif entry in self._unpinned:
            self._take_unpinned(entry)
        lease = next(self._lease_ids)
        entry.leases.append(lease)
        self._leases[lease] = entry
        if entry.embedding is not None:
            self.hits += 1
            self._await_holder(lease, Notice.READY)
        self._grant_room()
        return lease

    def supply(self, lease: int, pixels: Pixels) -> None:
        entry = self._leases.get(lease)
        if entry is not None and entry.supplier == lease:
            entry.supplier = None
            del self._deadlines[lease]
            self._supplied[entry] = pixels

    def take_batch(self, max_rows: int) -> list[tuple[Unit, Pixels]]:
        """The oldest units that have pixels, at least one if any. Each must be stored or failed."""
        batch: list[tuple[Unit, Pixels]] = []
        rows = 0
        for entry in list(self._supplied):
            rows += entry.unit.rows
            if batch and rows > max_rows:
                break
            entry.computing = True
            batch.append((entry.unit, self._supplied.pop(entry)))
        return batch

    def store(self, key: bytes, embedding: bytes) -> None:
        entry = self._entries[key]
        entry.embedding = embedding
        entry.computing = False
        self._in_progress.remove(entry)
        self.misses += 1
        self.hits += max(0, len(entry.leases) - 1)  # The other leases shared this one's work.
        for lease in entry.leases:
            self._await_holder(lease, Notice.READY)
        if not entry.leases:
            self._unpin(entry)
        self._grant_room()

    def fail(self, key: bytes, error: RequestError) -> None:
        entry = self._entries[key]
        for lease in entry.leases:
            del self._leases[lease]
            self._notify(lease, error)
        self._forget(entry)
        self._grant_room()

    def fetch(self, key: bytes, lease: int) -> bytes | None:
        """The embedding, if it is here, whatever became of the lease. This ends the lease."""
        entry = self._entries.get(key)
        if entry is None or entry.embedding is None:
            return None
        if self._leases.get(lease) is entry:
            self.release(lease)
        return entry.embedding

    def release(self, lease: int) -> None:
        entry = self._leases.pop(lease, None)
        if entry is None:
            return
        entry.leases.remove(lease)
        self._deadlines.pop(lease, None)
        self._notify(lease, Notice.ENDED)
        if entry.leases:
            if entry.supplier == lease:
                self._ask_for_pixels(entry)
        elif entry.embedding is not None:
            self._unpin(entry)
        elif not entry.computing:
            self._forget(entry)
        self._grant_room()

    def expire(self) -> None:
        """End the leases whose holders neither sent pixels nor fetched in time."""
        while (deadline := self.next_expiry()) is not None and deadline <= self._clock():
            self.release(next(iter(self._deadlines)))

    def next_expiry(self) -> float | None:
        return next(iter(self._deadlines.values()), None)

    def _grant_room(self) -> None:
        """Reserves room strictly in order of arrival, so small units cannot starve a large one."""
        capacity = self.config.capacity
        while self._without_room and len(self._in_progress) < self.config.max_in_progress:
            entry = next(iter(self._without_room))
            if self.pinned_bytes + entry.unit.nbytes > capacity:
                return
            while self.used + entry.unit.nbytes > capacity:
                oldest = next(iter(self._unpinned))
                self._take_unpinned(oldest)
                self._forget(oldest)
                self.evictions += 1
            del self._without_room[entry]
            self._in_progress.add(entry)
            self.used += entry.unit.nbytes
            self.peak = max(self.peak, self.used)
            self._ask_for_pixels(entry)

    def _ask_for_pixels(self, entry: _Entry) -> None:
        entry.supplier = entry.leases[0]
        self._await_holder(entry.supplier, Notice.SEND_PIXELS)

    def _await_holder(self, lease: int, notice: Notice) -> None:
        """Tells the lease's holder to act, and expires the lease if it does not in time."""
        self._deadlines[lease] = self._clock() + self.config.lease_seconds
        self._notify(lease, notice)

    def _unpin(self, entry: _Entry) -> None:
        self._unpinned[entry] = None
        self._unpinned_bytes += entry.unit.nbytes

    def _take_unpinned(self, entry: _Entry) -> None:
        del self._unpinned[entry]
        self._unpinned_bytes -= entry.unit.nbytes

    def _forget(self, entry: _Entry) -> None:
        del self._entries[entry.unit.key]
        self._in_progress.discard(entry)
        self._supplied.pop(entry, None)
        if entry in self._without_room:
            del self._without_room[entry]
        else:
            self.used -= entry.unit.nbytes

    def check(self) -> None:
        """Assert that the totals agree with the entries and the leases."""
        entries = self._entries.values()
        with_room = [entry for entry in entries if entry not in self._without_room]
        assert self.used == sum(entry.unit.nbytes for entry in with_room) <= self.config.capacity
        assert self._unpinned_bytes == sum(entry.unit.nbytes for entry in self._unpinned)
        assert self._leases.keys() == {lease for entry in entries for lease in entry.leases}
        for entry in entries:
            assert (entry in self._unpinned) == (not entry.leases and not entry.computing)
