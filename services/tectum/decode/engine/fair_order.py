"""The order of the live requests, in which tenants and calls take turns.

A request's order is its turn, and then its place. Its turn is the number of sequences that its own
call has ahead of it, so every call's first request comes before any call's second. If there are
several tenants, the same is then done among them. With one request to a call and one tenant, all
turns are 0, and the order is that of arrival.

The request with the earliest place always has turn 0, and so is first whoever else comes and goes.
"""

from bisect import insort
from collections.abc import Iterable

from tectum.decode.engine.request import Request


class FairOrder:
    def __init__(self) -> None:
        # By tenant and then by call. Each list is sorted by place.
        self._tenants: dict[str, dict[str, list[Request]]] = {}
        self._num_requests = 0
        self._has_changed = False
        self._has_turns = False  # Some request's turn may not be 0.

    @property
    def num_calls(self) -> int:
        return sum(len(calls) for calls in self._tenants.values())

    def has_call(self, tenant: str, call: str) -> bool:
        return call in self._tenants.get(tenant, {})

    def num_requests_of(self, tenant: str) -> int:
        return sum(len(requests) for requests in self._tenants.get(tenant, {}).values())

    def share(self, request: Request, total: int) -> int:
        """The request's part of `total`, if every tenant and call wanted all of it."""
        calls = self._tenants[request.place.tenant]
        return max(1, total // len(self._tenants) // len(calls) // len(calls[request.call]))

    def add(self, request: Request) -> None:
        calls = self._tenants.setdefault(request.place.tenant, {})
        insort(calls.setdefault(request.call, []), request, key=lambda other: other.place.order)
        self._num_requests += 1
        self._has_changed = True

    def remove(self, request: Request) -> None:
        calls = self._tenants[request.place.tenant]
        calls[request.call].remove(request)
        if not calls[request.call]:
            del calls[request.call]
        if not calls:
            del self._tenants[request.place.tenant]
        self._num_requests -= 1
        self._has_changed = True

    def update(self) -> bool:
        """Give each request its turn. Returns whether the order may have changed."""
        if not self._has_changed:
            return False
        needs_turns = len(self._tenants) > 1 or self.num_calls < self._num_requests
        had_turns = self._has_turns
        self._has_changed = False
        self._has_turns = needs_turns
        if not (needs_turns or had_turns):
            return False
        for calls in self._tenants.values():
            for requests in calls.values():
                _number_turns(requests)
            if len(self._tenants) > 1:
                of_tenant = (request for requests in calls.values() for request in requests)
                _number_turns(sorted(of_tenant, key=lambda request: request.order))
        return True


def _number_turns(requests: Iterable[Request]) -> None:
    turn = 0
    for request in requests:
        request.order = (turn, request.place.order, request.id)
        turn += request.sampling.n
