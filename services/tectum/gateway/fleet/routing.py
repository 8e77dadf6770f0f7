"""Which pod gets what: consistent hashing with bounded loads.

Work with the same key goes to the same pod, whose caches then have it. Gateways agree on that pod
without talking to each other, because each choice is a pure function.
"""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from tectum.protocol.digest import digest

# Work goes elsewhere once its key's pod has this much more load than the least loaded pod.
REQUEST_SLACK = 4
UNIT_SLACK = 16


class Routable(Protocol):
    @property
    def address(self) -> str: ...

    @property
    def load(self) -> int: ...


P = TypeVar("P", bound=Routable)


def by_preference(pods: Sequence[P], key: bytes) -> list[P]:
    """Rendezvous hashing: a new pod takes only its own share of the keys."""
    return sorted(pods, key=lambda pod: digest(pod.address.encode(), key))


def pick(pods: Sequence[P], key: bytes, slack: int) -> P:
    """The first pod in the key's order of preference that is not overloaded."""
    loads = [pod.load for pod in pods]
    # The mean keeps one new, empty pod from drawing every key away from a busy fleet.
    limit = max(min(loads) + slack, sum(loads) / len(loads) + 1)
    return next(pod for pod in by_preference(pods, key) if pod.load < limit)
