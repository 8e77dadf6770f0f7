"""Measure what metrics and tracing cost `decode_16`.

Two servers take turns: one exports every span and is scraped, and one does neither. Their rates
are noisier than the difference, so the processor time outside the kernels' threads is compared
too, as if all of it delayed the steps. Updating the metrics cannot be turned off, so that part is
timed alone.
"""

import asyncio
import os
import statistics
import threading
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import psutil

from benchmarks.race import race
from benchmarks.servers import serving_tectum
from tectum.runtime.host import usable_cores
from tectum.runtime.http_get import http_get
from tectum.runtime.metrics import SECONDS, Metrics

PAIRS, STREAMS = 24, 16


def start_collector() -> tuple[grpc.Server, int]:
    discard: Any = grpc.unary_unary_rpc_method_handler(lambda request, context: b"")
    name = "opentelemetry.proto.collector.trace.v1.TraceService"
    collector = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(name, {"Export": discard})]
    )
    port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    return collector, port


def thread_seconds(pid: int) -> dict[int, float]:
    """Of each thread of the three services. Linux only."""
    files = [
        f
        for child in psutil.Process(pid).children()
        for f in Path(f"/proc/{child.pid}/task").glob("*/schedstat")
    ]
    return {int(file.parent.name): int(file.read_text().split()[0]) / 1e9 for file in files}


def measure(url: str, pid: int, *, scraped: bool) -> tuple[float, float]:
    """Tokens a second, and the processor time outside the kernels as a share of the time taken."""
    before, started = thread_seconds(pid), time.monotonic()
    scrape = threading.Timer(0.5, http_get, [url.removeprefix("http://"), "/metrics"])
    if scraped:
        scrape.start()
    rate = asyncio.run(race(url, ["decode_16"], runs=1))["decode_16"]["median"]
    taken = time.monotonic() - started
    time.sleep(0.3)  # For the last spans to leave.
    spent = sorted(now - before.get(thread, 0) for thread, now in thread_seconds(pid).items())
    return rate, sum(spent[: -usable_cores()]) / taken


def main() -> None:
    collector, port = start_collector()
    os.environ["OTEL_BSP_SCHEDULE_DELAY"] = "200"
    tracing = f"--otlp-traces-endpoint=http://127.0.0.1:{port}"
    with (
        serving_tectum(Path("build/plain.log")) as plain,
        serving_tectum(Path("build/traced.log"), tracing) as traced,
    ):
        pairs = []
        for pair in range(PAIRS):
            order = [plain, traced] if pair % 2 else [traced, plain]
            results = {side: measure(*side, scraped=side == traced) for side in order}
            pairs.append((*results[plain], *results[traced]))
    collector.stop(0)

    low, slower, high = statistics.quantiles(1 - ours / base for base, _, ours, _ in pairs)
    print(f"the rate falls by {slower:+.1%} (quartiles {low:+.1%} and {high:+.1%})")
    low, extra, high = statistics.quantiles(ours - base for _, base, _, ours in pairs)
    print(f"extra processor time: {extra:+.1%} (quartiles {low:+.1%} and {high:+.1%})")
    histogram = Metrics().histogram("seconds", "", SECONDS)
    update = timeit.timeit(lambda: histogram.observe(0.05), number=10**5) / 10**5
    # Each token updates one histogram, and each step three.
    updates = update * (1 + 3 / STREAMS) * statistics.median(pair[0] for pair in pairs)
    print(f"updating the metrics: {updates:+.2%}")


if __name__ == "__main__":
    main()
