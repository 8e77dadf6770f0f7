"""The decode service's metrics."""

from collections import Counter

from prometheus_client import Histogram

from tectum.decode.engine import Engine
from tectum.decode.request import Wait
from tectum.decode.step import Step
from tectum.runtime.metrics import Metrics

_POWERS_OF_TWO = [2**power for power in range(15)]


class DecodeMetrics:
    def __init__(self, metrics: Metrics, engine: Engine) -> None:
        self._wait_seconds = {reason.value: 0.0 for reason in Wait}
        self._peak_tokens = 0
        pool, swap, window = engine.kv.pool, engine.kv.swap, engine.window
        for name, help, read in [
            ("decode_requests", "Live requests, running or waiting.", lambda: engine.live_count),
            ("kv_blocks", "Blocks in the KV cache.", lambda: pool.size),
            ("kv_blocks_in_use", "KV blocks held by live requests.", lambda: pool.in_use),
            ("swap_blocks_in_use", "Blocks that are swapped out.", lambda: swap.in_use),
            ("embedding_window_bytes", "Room reserved for embeddings.", lambda: window.used),
            ("embedding_window_peak_bytes", "The most ever reserved.", lambda: window.peak),
            ("step_peak_tokens", "The most tokens in any step.", lambda: self._peak_tokens),
        ]:
            metrics.gauge(f"tectum_{name}", help, read)
        metrics.counters(
            "tectum_preemptions_total",
            "Requests that gave their blocks to an earlier one.",
            "mode",
            lambda: {mode: engine.scheduler.preemptions[mode] for mode in ("swap", "recompute")},
        )
        metrics.counters(
            "tectum_request_wait_seconds_total",
            "Time that live requests spent without advancing.",
            "reason",
            lambda: self._wait_seconds,
        )
        self._tokens, self._requests = (
            Histogram(name, help, buckets=_POWERS_OF_TWO, registry=metrics.registry)
            for name, help in [
                ("tectum_step_tokens", "Tokens computed in a step."),
                ("tectum_step_requests", "Requests that shared a step."),
            ]
        )

    def count_step(self, step: Step) -> None:
        if step.work:
            self._peak_tokens = max(self._peak_tokens, step.tokens)
            self._tokens.observe(step.tokens)
            self._requests.observe(len(step.work))

    def count_waits(self, waits: Counter[Wait], seconds: float) -> None:
        for reason, requests in waits.items():
            self._wait_seconds[reason] += requests * seconds
