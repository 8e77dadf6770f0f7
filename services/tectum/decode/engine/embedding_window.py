"""The embedding window: a bounded number of bytes through which media of any length streams."""

import itertools
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tectum.decode.engine.events import Event, Need, Settled
from tectum.decode.engine.request import Request
from tectum.decode.engine.runner_api import Embedding
from tectum.protocol.plan import Span


@dataclass(slots=True, eq=False)
class Reservation:
    ticket: int
    request: Request
    span: Span
    embedding: Embedding | None = None


class EmbeddingWindow:
    """A request's slots are always for its very next units, with no gaps.

    So room that it holds is never useless to it for want of an earlier unit.
    """

    def __init__(self, capacity: int, emit: Callable[[Event], None]) -> None:
        self.capacity = capacity
        self.used = 0
        self.peak = 0
        self._emit = emit
        self._slots: dict[Request, deque[Reservation]] = {}
        self._awaited: dict[int, Reservation] = {}
        self._tickets = itertools.count(1)

    @property
    def awaits_units(self) -> bool:
        return bool(self._awaited)

    def holds(self, request: Request) -> bool:
        return request in self._slots

    def held_by(self, request: Request) -> int:
        return sum(slot.span.unit.nbytes for slot in self._slots.get(request, ()))

    def awaited_by(self, request: Request) -> int:
        return sum(slot.embedding is None for slot in self._slots.get(request, ()))

    def next_unreserved(self, request: Request) -> Span | None:
        slots = self._slots.get(request)
        row = slots[-1].span.end if slots else request.cursor
        index = bisect_right(request.spans, row, key=lambda span: span.end)
        return request.spans[index] if index < len(request.spans) else None

    def has_room(self, span: Span) -> bool:
        return self.used + span.unit.nbytes <= self.capacity

    def reserve(self, request: Request, span: Span) -> None:
        slot = Reservation(next(self._tickets), request, span)
        self._slots.setdefault(request, deque()).append(slot)
        self._awaited[slot.ticket] = slot
        self.used += span.unit.nbytes
        self.peak = max(self.peak, self.used)
        self._ask(slot)

    def ask_again(self) -> None:
        for slot in self._awaited.values():
            self._ask(slot)

    def _ask(self, slot: Reservation) -> None:
        self._emit(Need(slot.request.id, slot.ticket, slot.span.unit.key))

    def deliver(self, ticket: int, embedding: Embedding) -> Request | None:
        """Fill a slot. A second reply, or a reply to a revoked ticket, is dropped."""
        slot = self._awaited.pop(ticket, None)
        if slot is None:
            return None
        slot.embedding = embedding
        self._emit(Settled(slot.request.id, ticket))
        return slot.request

    def arrived(self, request: Request) -> tuple[list[tuple[Span, Embedding]], Span | None]:
        """The embeddings that can be used now, and the first unit that is missing."""
        ready: list[tuple[Span, Embedding]] = []
        for slot in self._slots.get(request, ()):
            if slot.embedding is None:
                return ready, slot.span
            ready.append((slot.span, slot.embedding))
        return ready, self.next_unreserved(request)

    def free_passed(self, request: Request) -> None:
        """Free the units whose rows are now in the KV cache."""
        slots = self._slots.get(request)
        while slots and slots[0].span.end <= request.cursor:
            self._free(slots.popleft())

    def revoke_last(self, request: Request) -> None:
        self._free(self._slots[request].pop())

    def release(self, request: Request) -> None:
        while request in self._slots:
            self.revoke_last(request)

    def _free(self, slot: Reservation) -> None:
        self.used -= slot.span.unit.nbytes
        if not self._slots[slot.request]:
            del self._slots[slot.request]
        if self._awaited.pop(slot.ticket, None):
            self._emit(Settled(slot.request.id, slot.ticket))

    def check(self) -> None:
        slots = [slot for held in self._slots.values() for slot in held]
        assert self.used == sum(slot.span.unit.nbytes for slot in slots) <= self.capacity
        assert self._awaited.keys() == {slot.ticket for slot in slots if slot.embedding is None}
        for request, held in self._slots.items():
            upcoming = [span for span in request.spans if span.end > request.cursor]
            assert [slot.span for slot in held] == upcoming[: len(held)], "a gap in the window"
