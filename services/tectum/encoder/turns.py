"""Whose unit the tower takes next.

Three quarters of its rows go to the requests in their order, so that of many photos the first is
done first. The last quarter goes round the tenants, and each tenant's calls, so that nobody waits
for the whole of a long video.
"""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from tectum.protocol.place import Place

T = TypeVar("T")

ORDERED_ROWS_PER_SHARED_ROW = 3


@dataclass(slots=True, eq=False)
class _Tenant:
    name: str
    last_turn: int = 0
    calls: dict[str, "Claimant"] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Claimant:
    """An API call that has leases on this encoder."""

    name: str
    tenant: _Tenant
    order: float
    last_turn: int = 0
    num_leases: int = 0


@dataclass(frozen=True, slots=True)
class Claim:
    """A call's wish for one unit."""

    claimant: Claimant
    rows: int
    number: int  # Rises with time, which keeps a call's units in the order of its prompt.

    def rank_in_order(self) -> tuple[float, int]:
        return self.claimant.order, self.number

    def rank_by_turn(self) -> tuple[int, int, int, float]:
        """Whoever has waited longest for a turn, and of those who have had none, the smallest."""
        claimant = self.claimant
        return claimant.tenant.last_turn, claimant.last_turn, self.rows, claimant.order


class TowerTurns(Generic[T]):
    def __init__(self, claim_of: Callable[[T], Claim]) -> None:
        self._claim_of = claim_of
        self._tenants: dict[str, _Tenant] = {}
        self._numbers = itertools.count(1)
        self._credit = (
            0  # Rows that went in order while others waited, and are not yet made up for.
        )

    def claim(self, place: Place, rows: int) -> Claim:
        tenant = self._tenants.setdefault(place.tenant, _Tenant(place.tenant))
        # A call keeps the order of its first lease. Its later ones would differ by their transit.
        claimant = tenant.calls.setdefault(place.call, Claimant(place.call, tenant, place.order))
        claimant.num_leases += 1
        return Claim(claimant, rows, next(self._numbers))

    def drop(self, claim: Claim) -> None:
        claimant = claim.claimant
        claimant.num_leases -= 1
        if not claimant.num_leases:
            del claimant.tenant.calls[claimant.name]
        if not claimant.tenant.calls:
            del self._tenants[claimant.tenant.name]

    def first_in_order(self, waiting: Collection[T]) -> T:
        return min(waiting, key=lambda item: self._claim_of(item).rank_in_order())

    def first_by_turn(self, waiting: Collection[T]) -> T:
        return min(waiting, key=lambda item: self._claim_of(item).rank_by_turn())

    def peek(self, waiting: Collection[T]) -> T:
        by_turn = self.first_by_turn(waiting)
        if self._credit >= ORDERED_ROWS_PER_SHARED_ROW * self._claim_of(by_turn).rows:
            return by_turn
        return self.first_in_order(waiting)

    def take(self, chosen: T, waiting: Collection[T]) -> None:
        """Record that the tower takes this one of the waiting."""
        claim = self._claim_of(chosen)
        if chosen is not self.first_in_order(waiting):
            self._credit = max(0, self._credit - ORDERED_ROWS_PER_SHARED_ROW * claim.rows)
        elif any(self._claim_of(other).claimant is not claim.claimant for other in waiting):
            self._credit += claim.rows
        else:
            self._credit = 0
        claim.claimant.last_turn = claim.claimant.tenant.last_turn = next(self._numbers)
