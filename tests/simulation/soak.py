"""Run many seeds of the simulator on every core. `make soak` calls this."""

import argparse
import multiprocessing
from collections import Counter

from tectum.runtime.host import usable_cores
from tests.simulation.world import simulate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int)
    parser.add_argument("seeds", type=int)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    seen = Counter()
    with multiprocessing.Pool(usable_cores()) as pool:
        for done, happened in enumerate(pool.imap_unordered(simulate, seeds, 100), start=1):
            seen += happened
            if done % 10_000 == 0:
                print(f"{done} seeds", flush=True)
    for what, count in sorted(seen.items()):
        print(f"{count:>10}  {what}")
    print(f"All {len(seeds)} seeds passed.")


if __name__ == "__main__":
    main()
