"""Prometheus metrics. Most are read from their owner at scrape time, so it need not know them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from prometheus_client import Gauge, Histogram, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import CollectorRegistry

# These buckets reach from a decode step on a GPU to a long video on a CPU.
SECONDS = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    20,
    40,
    80,
    160,
    320,
)
COUNTS = tuple(2**power for power in range(15))

ByLabel = Callable[[], Mapping[str, float]]


@dataclass(eq=False)
class _CallbackCollector:
    """Reads a metric's values from their owner each time that it is scraped."""

    family: type[CounterMetricFamily | GaugeMetricFamily]
    name: str
    help: str
    label: str | None
    read: ByLabel

    def collect(self) -> Iterator[Metric]:
        family = self.family(self.name, self.help, labels=[self.label] if self.label else [])
        for value, count in self.read().items():
            family.add_metric([value], count)
        yield family


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()
        self.registry = CollectorRegistry()

    def gauge(self, name: str, help: str, read: Callable[[], float]) -> None:
        Gauge(name, help, registry=self.registry).set_function(read)

    def gauges(self, name: str, help: str, label: str, read: ByLabel) -> None:
        self.registry.register(_CallbackCollector(GaugeMetricFamily, name, help, label, read))

    def counter(self, name: str, help: str, read: Callable[[], float]) -> None:
        self.registry.register(
            _CallbackCollector(CounterMetricFamily, name, help, None, lambda: {"": read()})
        )

    def counters(self, name: str, help: str, label: str, read: ByLabel) -> None:
        self.registry.register(_CallbackCollector(CounterMetricFamily, name, help, label, read))

    def histogram(self, name: str, help: str, buckets: Sequence[float], *labels: str) -> Histogram:
        return Histogram(name, help, labels, buckets=buckets, registry=self.registry)

    def vllm_gauges(
        self,
        model: str,
        waiting: Callable[[], float],
        running: Callable[[], float],
        kv_usage: Callable[[], float],
    ) -> None:
        """What cluster routers and autoscalers read, under the names that they know."""
        for name, help, read in [
            ("num_requests_waiting", "Live requests that are not running.", waiting),
            ("num_requests_running", "Requests that are running.", running),
            ("kv_cache_usage_perc", "The part of the KV cache in use, from 0 to 1.", kv_usage),
        ]:
            gauge = Gauge(f"vllm:{name}", help, ["model_name"], registry=self.registry)
            gauge.labels(model).set_function(read)
