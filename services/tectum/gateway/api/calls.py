"""Open API calls: each one's admission, trace and ending, and what it waits for in the gateway."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from tectum.gateway.api.admission import Admission
from tectum.gateway.media.sources import CountBytes
from tectum.gateway.metrics import GatewayMetrics
from tectum.protocol.sampling import Sampling
from tectum.runtime import logs, tracing
from tectum.runtime.errors import Unavailable
from tectum.runtime.settings import Settings
from tectum.runtime.stalls import StallWatch, Waiting, Watched

logger = logging.getLogger(__name__)

T = TypeVar("T")

_REMEDIES = {
    "media": "check the media's host, or add gateways if their cores are busy decoding",
    "pod": "check that decode pods, and encoders with the same weights, are ready",
}


class Call:
    def __init__(self, count_bytes: CountBytes, metrics: GatewayMetrics) -> None:
        self.id = logs.request_id.get()
        self.watched = Watched()
        self.count_bytes = count_bytes
        self.metrics = metrics
        self.is_running = False  # It has had its first token.
        self.waits: dict[object, tuple[str, float]] = {}  # A call's prompts wait side by side.
        self._input_tokens = self._output_tokens = 0
        self._finishes: list[str] = []

    @contextmanager
    def waiting(self, reason: str) -> Iterator[None]:
        self.waits[key := object()] = (reason, time.monotonic())
        try:
            yield
        finally:
            del self.waits[key]

    def describe(self, operation: str, model: str) -> None:
        """With OpenTelemetry's names for generative AI."""
        self.watched.span.update_name(f"{operation} {model}")
        self._set(
            {
                "operation.name": operation,
                "provider.name": "tectum",
                "request.model": model,
                "response.id": self.id,
            }
        )

    def describe_sampling(self, sampling: Sampling) -> None:
        names = {
            "max_tokens": sampling.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "choice.count": sampling.n,
        }
        self._set({f"request.{name}": value for name, value in names.items()})

    def count_answer(self, prompt_tokens: int, completion_tokens: int, finishes: list[str]) -> None:
        self._input_tokens += prompt_tokens
        self._output_tokens += completion_tokens
        self._finishes += finishes
        for finish in finishes:
            self.metrics.finishes[finish] += 1
        self._set(
            {
                "usage.input_tokens": self._input_tokens,
                "usage.output_tokens": self._output_tokens,
                "response.finish_reasons": self._finishes,
            }
        )

    def _set(self, attributes: Mapping[str, Any]) -> None:
        self.watched.span.set_attributes({f"gen_ai.{name}": v for name, v in attributes.items()})


async def with_client(max_wait: float, exchange: Awaitable[T]) -> T:
    """Read from the client or write to it, waiting no longer than for anything else."""
    try:
        async with asyncio.timeout(max_wait):
            return await exchange
    except TimeoutError:
        raise Unavailable(
            f"the request made no progress for {max_wait:g} s (--max-wait), waiting on client: "
            "the client stopped sending or reading"
        ) from None


class Calls:
    def __init__(self, settings: Settings, admission: Admission, metrics: GatewayMetrics) -> None:
        self.admission = admission
        self.stalls = StallWatch(settings.stall_after, _REMEDIES, self._waiting)
        self.max_wait = settings.max_wait
        self._metrics = metrics
        self._open: set[Call] = set()

    @property
    def running(self) -> int:
        return sum(call.is_running for call in self._open)

    @contextmanager
    def open(self, name: str, headers: Mapping[str, str]) -> Iterator[Call]:
        code, began = "OK", time.monotonic()
        try:
            with tracing.serving(name, headers), self.admission.hold() as count_bytes:
                self._open.add(call := Call(count_bytes, self._metrics))
                try:
                    yield call
                finally:
                    self._open.remove(call)
        except BaseException as error:
            code = tracing.code_of(error)
            raise
        finally:
            self._metrics.endings[code] += 1
            logger.debug("%s ended with %s after %.3f s", name, code, time.monotonic() - began)

    def _waiting(self) -> Iterator[Waiting]:
        for call in self._open:
            for reason, since in list(call.waits.values())[:1]:
                yield Waiting(call.watched, reason, since, partial(self._explain, reason))

    def _explain(self, reason: str) -> str:
        others = sum(any(r == reason for r, _ in call.waits.values()) for call in self._open) - 1
        doing = (
            "its media are being fetched or decoded" if reason == "media" else "no pod can take it"
        )
        return f"{doing}, and {others} other requests are in the same state"
