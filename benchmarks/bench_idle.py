"""Measure what `tectum serve` uses of a core once its requests have ended."""

import asyncio
import time
from pathlib import Path

import psutil

from benchmarks.race import race
from benchmarks.servers import serving_tectum

SECONDS = 30


def main() -> None:
    with serving_tectum(Path("build/idle.log")) as (url, pid):
        asyncio.run(race(url, ["photo"], runs=1))
        supervisor = psutil.Process(pid)
        processes = [supervisor, *supervisor.children()]
        for process in processes:
            process.cpu_percent()
        time.sleep(SECONDS)
        share = sum(process.cpu_percent() for process in processes)
    print(f"Idle for {SECONDS} s, the {len(processes)} processes used {share:.1f}% of a core.")


if __name__ == "__main__":
    main()
