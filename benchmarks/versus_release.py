"""Time today's `decode_1` and `decode_16` against the last release's, in one run.

A second server of the release runs too. It differs from the first by noise alone, so its ratio
shows how far from 1 a ratio can be without meaning anything.
"""

import asyncio
import contextlib
import io
import statistics
import sys
from pathlib import Path

from benchmarks.race import race
from benchmarks.servers import serving_tectum
from tests.support.released import RELEASED, install

ROUNDS = 12
WORKLOADS = ["decode_1", "decode_16"]


def measure(url: str) -> dict[str, float]:
    with contextlib.redirect_stdout(io.StringIO()):
        figures = asyncio.run(race(url, WORKLOADS, runs=1))
    return {workload: figures[workload]["median"] for workload in WORKLOADS}


def main() -> None:
    released_python = str(install().python)
    pythons = {"release": released_python, "release again": released_python}
    pythons["today"] = sys.executable
    rates: dict[str, list[dict[str, float]]] = {name: [] for name in pythons}
    with contextlib.ExitStack() as servers:
        urls = {}
        for name, python in pythons.items():
            log = Path(f"build/{name.replace(' ', '-')}.log")
            urls[name], _ = servers.enter_context(serving_tectum(log, python=python))
        order = list(urls)
        for _ in range(ROUNDS):
            for name in order:
                rates[name].append(measure(urls[name]))
            order.append(order.pop(0))  # Each server goes first equally often.

    print(f"Rates over those of {RELEASED} in the same round, for {ROUNDS} rounds")
    for workload in WORKLOADS:
        baseline = [figures[workload] for figures in rates["release"]]
        print(f"{workload}: the release decodes {statistics.median(baseline):.0f} tokens/s")
        for name in ("today", "release again"):
            pairs = zip(rates[name], baseline, strict=True)
            low, median, high = statistics.quantiles(ours[workload] / base for ours, base in pairs)
            print(f"  {name:14}{median:.3f} (quartiles {low:.3f} and {high:.3f})")


if __name__ == "__main__":
    main()
