"""The processes of one gateway (`--api-server-count`), each of which answers for all of them.

They ask each other over Linux's abstract sockets, which need no file and end with their process.
"""

import asyncio
import contextlib
import enum
import json
import socket
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Metric, generate_latest

from tectum.runtime.errors import StartupError, Unavailable
from tectum.runtime.settings import Settings

_ANSWER_SECONDS = 5
_POLL_SECONDS = 0.05
# Every process has its own view of these same things. All other samples are parts of a sum.
_NOT_SUMMED: dict[str, Callable[[list[float]], float]] = {
    "tectum_pods_ready": min,
    "vllm:kv_cache_usage_perc": max,
}


class Topic(enum.Enum):
    IS_READY = b"r"  # The answer is empty if it is not.
    METRICS = b"m"
    STATUS = b"s"


class Siblings:
    def __init__(self, settings: Settings, registry: CollectorRegistry) -> None:
        self.answers: dict[Topic, Callable[[], bytes]] = {
            Topic.METRICS: lambda: _encode(registry.collect())
        }
        self._settings = settings

    async def listen(self) -> None:
        settings = self._settings
        try:
            address = self._address(settings.api_server_rank)
            self._server = await asyncio.start_unix_server(self._answer, address)
        except OSError:
            raise StartupError(f"another gateway has the port {settings.port} (--port)") from None

    async def ask_all(self, topic: Topic) -> list[bytes | None]:
        """This process's answer too, in the order of their ranks. One that is silent gives None.

        One that has not yet started, or has drained and ended, gives an empty answer.
        """
        ranks = range(self._settings.api_server_count)
        return await asyncio.gather(*(self._ask(rank, topic) for rank in ranks))

    async def wait_until_all_are_ready(self) -> None:
        while not all(await self.ask_all(Topic.IS_READY)):  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    async def metrics_page(self) -> bytes:
        answers = await self.ask_all(Topic.METRICS)
        if None in answers:  # Without its part, the counters would seem to have been reset.
            raise Unavailable(f"gateway process {answers.index(None)} did not answer")
        return generate_latest(_Totals([answer for answer in answers if answer]))

    async def _ask(self, rank: int, topic: Topic) -> bytes | None:
        if rank == self._settings.api_server_rank:
            return self._own_answer(topic)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                reader, writer = await asyncio.open_unix_connection(
                    sock=_connect(self._address(rank))
                )
                with contextlib.closing(writer):
                    writer.write(topic.value)
                    return await reader.read()
        except ConnectionRefusedError:
            return b""
        except OSError:  # A timeout is one too.
            return None

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            topic = Topic(await asyncio.wait_for(reader.read(1), _ANSWER_SECONDS))
            writer.write(self._own_answer(topic))

    def _own_answer(self, topic: Topic) -> bytes:
        """While it loads, it has nothing to say on most topics."""
        return self.answers[topic]() if topic in self.answers else b""

    def _address(self, rank: int) -> str:
        host = zlib.crc32(self._settings.host.encode())  # A name may be too long for an address.
        return f"\0tectum-gateway-{host}-{self._settings.port}-{rank}"


def _connect(address: str) -> socket.socket:
    """uvloop cannot connect to an abstract address. A local connection never has to wait."""
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    connection.setblocking(False)
    try:
        connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def _encode(metrics: Iterable[Metric]) -> bytes:
    return json.dumps(
        [
            (m.name, m.documentation, m.type, [(s.name, s.labels, s.value) for s in m.samples])
            for m in metrics
        ]
    ).encode()


@dataclass(frozen=True)
class _Totals:
    """A collector of the metrics of all processes together."""

    encoded: list[bytes]

    def collect(self) -> Iterable[Metric]:
        metrics: dict[str, Metric] = {}
        values: dict[tuple[str, str, tuple[tuple[str, str], ...]], list[float]] = {}
        for one_process in self.encoded:
            for name, help, kind, samples in json.loads(one_process):
                metrics.setdefault(name, Metric(name, help, kind))
                for sample, labels, value in samples:
                    values.setdefault((name, sample, tuple(labels.items())), []).append(value)
        for (name, sample, labels), parts in values.items():
            metrics[name].add_sample(sample, dict(labels), _NOT_SUMMED.get(name, sum)(parts))
        return metrics.values()
