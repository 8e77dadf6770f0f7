"""The loads, each of which prints what it measured."""

import asyncio
import contextlib
import json
import random
import statistics
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.bench_gpu.ceilings import Ceilings
from benchmarks.bench_gpu.client import CHAT, COMPLETIONS, Stream, post
from benchmarks.bench_gpu.dummy_models import DummyModel, Json
from benchmarks.bench_gpu.meters import Meters, Reading
from benchmarks.photos import photo_part, video_part

_ANSWER_TOKENS = 4096
_SECONDS_TO_CLEAR = 15  # For the last load's requests to end.
_STEPS = "tectum_step_duration_seconds"


@dataclass(frozen=True)
class LoadSizes:
    seconds: float
    # Before a measurement. NVML's figure covers up to a second, which must all be under load.
    settle_seconds: float = 1
    prompt_tokens: int = 512
    prefill_tokens: int = 8192
    streams_beside_media: int = 64
    photo: tuple[int, int] = (1920, 1080)
    video: tuple[int, int] = (640, 360)
    video_seconds: int = 10
    seconds_between_media: float = 0.5


class Loads:
    def __init__(
        self, port: int, model: DummyModel, sizes: LoadSizes, ceilings: Ceilings, meters: Meters
    ) -> None:
        self._port = port
        self._model = model
        self._sizes = sizes
        self._ceilings = ceilings
        self._meters = meters
        self._words = model.words()
        self._random = random.Random(0)

    async def run(self, name: str) -> None:
        sizes = self._sizes
        await asyncio.wait_for(self._wait_until_idle(), _SECONDS_TO_CLEAR)
        if name == "prefill":
            await self._prefill()
        elif name == "photos":
            await self._media("photos of {}x{}".format(*sizes.photo), photo_part(*sizes.photo))
        elif name == "video":
            title = "videos of {} s at {}x{}".format(sizes.video_seconds, *sizes.video)
            await self._media(title, video_part(*sizes.video, sizes.video_seconds))
        else:
            await self._decode(int(name))

    async def _wait_until_idle(self) -> None:
        while True:
            metrics = await self._meters.metrics()
            if not (metrics["tectum_gateway_requests"] or metrics["tectum_decode_requests"]):
                return
            await asyncio.sleep(0.05)

    async def _decode(self, count: int) -> None:
        started = time.monotonic()
        async with self._streaming(count) as streams:
            ramp = time.monotonic() - started
            await asyncio.sleep(self._sizes.settle_seconds)
            async with self._meters.reading() as reading:
                await self._wait_out(reading, streams)
        period = _print_streams(f"streams: {count}", streams, reading)
        weights = self._model.step_bytes / period
        print(
            f"    weights read at {weights / 1e9:.0f} GB/s, "
            f"{weights / self._ceilings.bytes_per_second:.1%} of the bandwidth; "
            f"all had begun after {ramp:.2f} s"
        )
        print(f"    {reading.processor_text()}")

    async def _prefill(self) -> None:
        sizes = self._sizes
        body = json.dumps({"prompt": self._text(sizes.prefill_tokens), "max_tokens": 1}).encode()
        first, tokens = await self._timed(COMPLETIONS, body)
        await self._repeat(COMPLETIONS, body, sizes.settle_seconds)
        async with self._meters.reading() as reading:
            times = await self._repeat(COMPLETIONS, body, sizes.seconds)
        flop, median = self._model.prefill_flop(tokens), statistics.median(times)
        in_steps = reading.counters[f"{_STEPS}_sum"] / len(times)
        ceiling = self._ceilings.flop_per_second
        print(
            f"prefill of {tokens} tokens: {median * 1e3:.1f} ms at the client, "
            f"{flop / median / 1e12:.0f} TFLOP/s, "
            f"{flop / median / ceiling:.1%} of the matrix rate, {reading.idle_text()}"
        )
        print(f"    {in_steps * 1e3:.1f} ms of it in steps; the first took {first * 1e3:.0f} ms")
        print(f"    {reading.processor_text()}")

    async def _media(self, title: str, part: Json) -> None:
        sizes = self._sizes
        content = [part, {"type": "text", "text": self._text(8)}]
        request = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        body, pace = json.dumps(request).encode(), sizes.seconds_between_media
        first, tokens = await self._timed(CHAT, body)
        async with self._streaming(sizes.streams_beside_media) as streams:
            await self._repeat(CHAT, body, sizes.settle_seconds, pace)
            async with self._meters.reading() as reading:
                times = await self._repeat(CHAT, body, sizes.seconds, pace)
                await self._wait_out(reading, streams)
        _print_streams(f"{title} among {len(streams)} streams", streams, reading)
        tower = reading.counters["tectum_encoder_batch_duration_seconds_sum"] / len(times)
        print(
            f"    {len(times)} of {tokens} tokens: first token after "
            f"{statistics.median(times) * 1e3:.0f} ms, {tower * 1e3:.0f} ms in the tower; "
            f"the first, alone, took {first * 1e3:.0f} ms"
        )
        print(f"    {reading.processor_text()}")

    @contextlib.asynccontextmanager
    async def _streaming(self, count: int) -> AsyncIterator[list[Stream]]:
        """The block begins when every stream has its first token, and ends if one fails."""
        streams = [Stream() for _ in range(count)]
        options = {"stream": True, "max_tokens": _ANSWER_TOKENS, "ignore_eos": True}
        async with asyncio.TaskGroup() as group:
            tasks = []
            for stream in streams:
                message = {"role": "user", "content": self._text(self._sizes.prompt_tokens)}
                body = json.dumps({"messages": [message], **options}).encode()
                tasks.append(group.create_task(stream.run(self._port, body)))
            for stream in streams:
                await stream.started.wait()
            yield streams
            for task in tasks:
                task.cancel()

    async def _wait_out(self, reading: Reading, streams: Sequence[Stream]) -> None:
        """Until the time is up, or on a very slow server until some token has come."""
        await asyncio.sleep(reading.start + self._sizes.seconds - time.monotonic())
        if not any(each.arrivals and each.arrivals[-1][0] > reading.start for each in streams):
            streams[0].arrived.clear()
            await streams[0].arrived.wait()

    async def _timed(self, path: str, body: bytes) -> tuple[float, int]:
        """A request's seconds, and the tokens of its prompt."""
        started = time.monotonic()
        answer = await post(self._port, path, body)
        return time.monotonic() - started, answer["usage"]["prompt_tokens"]

    async def _repeat(self, path: str, body: bytes, seconds: float, pace: float = 0) -> list[float]:
        """The times of one request after another, which begin at least `pace` apart."""
        times: list[float] = []
        deadline = time.monotonic() + seconds
        while not times or time.monotonic() < deadline:
            taken, _ = await self._timed(path, body)
            times.append(taken)
            await asyncio.sleep(pace - taken)
        return times

    def _text(self, tokens: int) -> str:
        return "".join(self._random.choices(self._words, k=tokens))


def _print_streams(title: str, streams: Sequence[Stream], reading: Reading) -> float:
    """Returns the mean time between a stream's tokens."""
    times, waits, counts = np.array([each for stream in streams for each in stream.arrivals]).T
    inside = (reading.start < times) & (times <= reading.end)
    waits, counts = waits[inside], counts[inside].astype(int)
    # Tokens that travel together share their wait equally, as in the server's own metric.
    median, p99 = np.percentile(np.repeat(waits / counts, counts), [50, 99]) * 1e3
    tokens, steps = int(counts.sum()), max(1, reading.counters[f"{_STEPS}_count"])
    print(f"{title}: {tokens / reading.seconds:.0f} tokens/s, {reading.idle_text()}")
    print(
        f"    a step of {reading.mean('tectum_step_tokens'):.0f} tokens every "
        f"{reading.seconds / steps * 1e3:.2f} ms, which took {reading.mean(_STEPS) * 1e3:.2f} ms; "
        f"between tokens p50 {median:.2f} ms, p99 {p99:.2f} ms; "
        f"longest pause {waits.max() * 1e3:.0f} ms"
    )
    return float(waits.sum() / tokens)
