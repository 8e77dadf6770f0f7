"""The real routing code on a large simulated fleet, against round robin."""

import heapq
import itertools
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from cachetools import LRUCache

from tectum.gateway.fleet import routing


@dataclass(eq=False)
class SimulatedPod:
    address: str
    cache: LRUCache[bytes, bool] = field(default_factory=lambda: LRUCache(64))
    load: int = 0
    served: int = 0
    peak: int = 0


@dataclass(frozen=True)
class RoutingOutcome:
    hit_rate: float
    busiest_over_mean: float  # In work served.
    peak_load: int


Policy = Callable[[Sequence[SimulatedPod], bytes], SimulatedPod]


def fleet(count: int) -> list[SimulatedPod]:
    return [SimulatedPod(f"10.0.{number // 250}.{number % 250}:50051") for number in range(count)]


def round_robin() -> Policy:
    turns = itertools.count()
    return lambda pods, key: pods[next(turns) % len(pods)]


def simulate(count: int, policy: Policy, jobs_per_pod: int, mean_load: int = 6) -> RoutingOutcome:
    """A key is a conversation or a picture. One in ten jobs is for one of five popular keys."""
    rng = random.Random(0)
    pods = fleet(count)
    hits = 0
    now = 0.0
    jobs = jobs_per_pod * count
    running: list[tuple[float, int, SimulatedPod]] = []
    for job in range(jobs):
        now += rng.expovariate(count * mean_load)
        while running and running[0][0] <= now:
            heapq.heappop(running)[2].load -= 1
        key = b"%d" % (rng.randrange(5) if rng.random() < 0.1 else rng.randrange(jobs // 5))
        pod = policy(pods, key)
        if pod.cache.get(key):
            hits += 1
        pod.cache[key] = True
        pod.load += 1
        pod.served += 1
        pod.peak = max(pod.peak, pod.load)
        heapq.heappush(running, (now + rng.expovariate(1), job, pod))
    served = [pod.served for pod in pods]
    return RoutingOutcome(
        hits / jobs, max(served) / statistics.fmean(served), max(pod.peak for pod in pods)
    )


def compare(count: int, slack: int, jobs_per_pod: int) -> dict[str, RoutingOutcome]:
    policies: dict[str, Policy] = {
        "Tectum": lambda pods, key: routing.pick(pods, key, slack),
        "round robin": round_robin(),
        "hashing alone": lambda pods, key: routing.by_preference(pods, key)[0],
    }
    return {name: simulate(count, policy, jobs_per_pod) for name, policy in policies.items()}


def share_moved_by_one_more_encoder(encoders: int, keys: int) -> float:
    after = fleet(encoders + 1)
    moved = 0
    for key in (b"%d" % number for number in range(keys)):
        old, new = (routing.pick(pods, key, routing.UNIT_SLACK) for pods in (after[:-1], after))
        if old is not new:
            moved += 1
    return moved / keys
