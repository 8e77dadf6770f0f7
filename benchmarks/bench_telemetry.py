"""Measure what metrics and tracing cost `decode_16`.

Two servers take turns: one exports every span and is scraped each second, and one does neither.
Updating the metrics cannot be turned off, so that part is timed alone and added.
"""

import asyncio
import statistics
import threading
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

from benchmarks.race import race
from benchmarks.servers import serving_tectum
from tectum.runtime.http_get import http_get
from tectum.runtime.metrics import SECONDS, Metrics

PAIRS, STREAMS = 40, 16


def start_collector() -> tuple[grpc.Server, int]:
    discard: Any = grpc.unary_unary_rpc_method_handler(lambda request, context: b"")
    name = "opentelemetry.proto.collector.trace.v1.TraceService"
    collector = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(name, {"Export": discard})]
    )
    port = collector.add_insecure_port("127.0.0.1:0")
    collector.start()
    return collector, port


def tokens_per_second(url: str, *, scraped: bool) -> float:
    done = threading.Event()

    def scrape() -> None:
        while scraped and not done.wait(1):
            http_get(url.removeprefix("http://"), "/metrics")

    threading.Thread(target=scrape).start()
    try:
        return float(asyncio.run(race(url, ["decode_16"], runs=1))["decode_16"]["median"])
    finally:
        done.set()


def main() -> None:
    collector, port = start_collector()
    with (
        serving_tectum(Path("build/plain.log")) as (plain, _),
        serving_tectum(
            Path("build/traced.log"), f"--otlp-traces-endpoint=http://127.0.0.1:{port}"
        ) as (traced, _),
    ):
        pairs = []
        for pair in range(PAIRS):
            order = [plain, traced][:: 1 if pair % 2 else -1]
            rates = {url: tokens_per_second(url, scraped=url == traced) for url in order}
            pairs.append((rates[plain], rates[traced]))
    collector.stop(0)

    costs = sorted(1 - observed / unobserved for unobserved, observed in pairs)
    histogram = Metrics().histogram("seconds", "", SECONDS)
    update = timeit.timeit(lambda: histogram.observe(0.05), number=10**5) / 10**5
    # Each token updates one histogram, and each step three.
    updates = update * (1 + 3 / STREAMS) * statistics.median(rate for rate, _ in pairs)
    print(
        f"tracing and scraping: {statistics.median(costs):+.2%} "
        f"(from {costs[0]:+.1%} to {costs[-1]:+.1%})"
    )
    print(f"updating the metrics: {updates:+.2%}")


if __name__ == "__main__":
    main()
