"""The real routing code on a large simulated fleet, against round robin. Nothing here is timed."""

import heapq
import itertools
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from cachetools import LRUCache

from tectum.gateway.fleet import routing

DECODE_PODS, ENCODERS = 200, 50


@dataclass(eq=False)
class Pod:
    address: str
    cache: LRUCache[bytes, bool] = field(default_factory=lambda: LRUCache(64))
    load: int = 0
    served: int = 0
    peak: int = 0


@dataclass(frozen=True)
class Outcome:
    hit_rate: float
    busiest_over_mean: float  # In work served.
    peak_load: int


Policy = Callable[[Sequence[Pod], bytes], Pod]


def fleet(count: int) -> list[Pod]:
    return [Pod(f"10.0.{number // 250}.{number % 250}:50051") for number in range(count)]


def round_robin() -> Policy:
    turns = itertools.count()
    return lambda pods, key: pods[next(turns) % len(pods)]


def simulate(count: int, policy: Policy, jobs_per_pod: int, mean_load: int = 6) -> Outcome:
    """A key is a conversation or a picture. One in ten jobs is for one of five popular keys."""
    rng, pods, hits, now = random.Random(0), fleet(count), 0, 0.0
    jobs = jobs_per_pod * count
    running: list[tuple[float, int, Pod]] = []
    for job in range(jobs):
        now += rng.expovariate(count * mean_load)
        while running and running[0][0] <= now:
            heapq.heappop(running)[2].load -= 1
        key = b"%d" % (rng.randrange(5) if rng.random() < 0.1 else rng.randrange(jobs // 5))
        pod = policy(pods, key)
        hits += pod.cache.get(key, False)
        pod.cache[key] = True
        pod.load += 1
        pod.served, pod.peak = pod.served + 1, max(pod.peak, pod.load)
        heapq.heappush(running, (now + rng.expovariate(1), job, pod))
    served = [pod.served for pod in pods]
    return Outcome(
        hits / jobs, max(served) / statistics.fmean(served), max(pod.peak for pod in pods)
    )


def compare(count: int, slack: int, jobs_per_pod: int) -> dict[str, Outcome]:
    policies: dict[str, Policy] = {
        "Tectum": lambda pods, key: routing.pick(pods, key, slack),
        "round robin": round_robin(),
        "hashing alone": lambda pods, key: routing.by_preference(pods, key)[0],
    }
    return {name: simulate(count, policy, jobs_per_pod) for name, policy in policies.items()}


def share_moved_by_one_more_encoder(keys: int) -> float:
    after = fleet(ENCODERS + 1)
    moved = 0
    for key in (b"%d" % number for number in range(keys)):
        old, new = (routing.pick(pods, key, routing.UNIT_SLACK) for pods in (after[:-1], after))
        moved += old is not new
    return moved / keys


def main() -> None:
    print(f"{'':32}{'hit rate':>10}{'busiest / mean':>16}{'peak load':>11}")
    for tier, count, slack in [
        ("decode pods", DECODE_PODS, routing.REQUEST_SLACK),
        ("encoders", ENCODERS, routing.UNIT_SLACK),
    ]:
        for name, result in compare(count, slack, 200).items():
            label = f"{count} {tier}, {name}"
            print(
                f"{label:32}{result.hit_rate:10.1%}{result.busiest_over_mean:16.2f}{result.peak_load:11}"
            )
    moved = share_moved_by_one_more_encoder(100_000)
    print(
        f"One more encoder moves {moved:.2%} of the keys; "
        f"1/{ENCODERS + 1} is {1 / (ENCODERS + 1):.2%}."
    )


if __name__ == "__main__":
    main()
