"""Run many seeds of both simulators on every core. `make soak` calls this."""

import argparse
import multiprocessing
import sys
import traceback
from collections import Counter
from functools import partial

from tectum.runtime.host import usable_cores
from tests.simulation.fleet_world import simulate_fleet
from tests.simulation.world import simulate

# A fleet takes ten times as long as one engine, so only one seed in so many gets one.
FLEET_EVERY = 10


def run_seed(seed, first_seed):
    """What happened, or None if the seed failed. One long run should find every failure."""
    with_fleet = (seed - first_seed) % FLEET_EVERY == 0
    try:
        return simulate(seed) + (simulate_fleet(seed) if with_fleet else Counter())
    except Exception:
        print(f"Seed {seed} failed:\n{traceback.format_exc()}", flush=True)
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("seeds", type=int)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    seen = Counter()
    failures = 0
    with multiprocessing.Pool(usable_cores()) as pool:
        results = pool.imap_unordered(partial(run_seed, first_seed=seeds.start), seeds, 100)
        for done, happened in enumerate(results, start=1):
            if happened is None:
                failures += 1
            else:
                seen += happened
            if done % 10_000 == 0:
                print(f"{done} seeds", flush=True)
    for what, count in sorted(seen.items()):
        print(f"{count:>10}  {what}")
    if failures:
        sys.exit(f"{failures} of {len(seeds)} seeds failed.")
    print(f"All {len(seeds)} seeds passed.")


if __name__ == "__main__":
    main()
