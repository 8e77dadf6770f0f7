"""Measure the default model's start-up, its memory over many requests, and its cost per frame."""

import asyncio
import statistics
import time
from pathlib import Path

import httpx
import psutil

from benchmarks.race import ChatEndpoint
from benchmarks.servers import serving_tectum
from tectum.bench.workloads import Message, clip, picture, prose, user
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.runtime.settings import DEFAULT_MODEL

LOG = Path("build/footprint.log")
# So small that the first requests fill them, and they can hide no growth.
SMALL_CACHES = [
    "--max-model-len=1024",
    "--kv-cache-memory-bytes=32MiB",
    "--swap-space=0",
    "--encoder-cache-bytes=256KiB",
    "--pixel-cache-bytes=2MiB",
]


def connect(url: str) -> ChatEndpoint:
    return ChatEndpoint(
        httpx.AsyncClient(base_url=url, timeout=600, trust_env=False), DEFAULT_MODEL
    )


async def send(server: ChatEndpoint, requests: int) -> None:
    """Sixteen at a time. One in fifty has a new clip."""
    numbers = iter(range(requests))

    async def client() -> None:
        for number in numbers:
            media: list[Message] = [] if number % 50 else [clip([picture(640, 360)])]
            await server.chat([user(*media, prose(number % 16))], 4)

    await asyncio.gather(*(client() for _ in range(16)))


async def memory() -> None:
    started = time.monotonic()
    with serving_tectum(LOG, *SMALL_CACHES) as (url, pid):
        print(f"ready in {time.monotonic() - started:.1f} s")
        server, sent = connect(url), 0
        for requests in (500, 1000, 1000):
            await send(server, requests)
            sent += requests
            sizes = [child.memory_full_info() for child in psutil.Process(pid).children()]
            print(
                f"after {sent} requests: {sum(size.pss for size in sizes) / 2**20:.0f} MiB, or "
                f"{sum(size.rss for size in sizes) / 2**20:.0f} with shared libraries counted twice"
            )


async def frames() -> None:
    spec = RegisteredModel(Checkpoint.find(DEFAULT_MODEL, with_weights=False)).spec.decoder
    with serving_tectum(LOG) as (url, _):
        server = connect(url)
        for count in (6, 60):
            clips = (clip([picture(640, 360) for _ in range(count)]) for _ in range(3))
            replies = [await server.chat([user(video, "What happens?")], 1) for video in clips]
            seconds = statistics.median(reply.first_token_s for reply in replies)
            attention = (
                2 * replies[0].prompt_tokens ** 2 * spec.heads * spec.head_size * spec.layers
            )
            print(
                f"{count} frames: {seconds / count:.3f} s a frame to the first token, with "
                f"{attention / count / 1e9:.1f} GFLOP a frame of the decoder's attention"
            )


if __name__ == "__main__":
    asyncio.run(memory())
    asyncio.run(frames())
