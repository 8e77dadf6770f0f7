"""Measure the default model's start-up, its memory over many requests, and what video costs."""

import asyncio
import io
import statistics
import time
from pathlib import Path

import av
import httpx
import numpy as np
import psutil
from PIL import Image

from benchmarks.race import ChatEndpoint
from benchmarks.servers import serving_tectum
from tectum.bench.media_workloads import clip, picture
from tectum.bench.workloads import Message, prose, user
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.runtime.settings import DEFAULT_MODEL
from tectum.runtime.video_frames import FrameConverter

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


def phone_video(size: tuple[int, int], frames: int, x265_tags: str) -> bytes:
    """Ten-bit HEVC of a grainy scene that pans."""
    rng = np.random.default_rng(0)
    coarse = Image.fromarray(rng.integers(48, 208, (9, 16, 3), dtype=np.uint8))
    scene = np.asarray(coarse.resize(size, Image.Resampling.BICUBIC))
    scene = scene + rng.integers(0, 8, scene.shape, dtype=np.uint8)
    options = {"preset": "ultrafast", "x265-params": f"log-level=none:{x265_tags}"}
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx265", rate=30, options=options)
        stream.width, stream.height, stream.pix_fmt = *size, "yuv420p10le"
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(np.roll(scene, 4 * number, axis=1))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def seconds_to_show(data: bytes) -> tuple[float, float]:
    """Processor time to decode a video and convert two frames a second, and to convert alone."""
    started, converting = time.process_time(), 0.0
    converter = FrameConverter(None, 2**28)
    with av.open(io.BytesIO(data), "r") as container:
        container.streams.video[0].thread_count = 1
        for number, frame in enumerate(container.decode(video=0)):
            if number % 15 == 0:
                before = time.process_time()
                converter.to_image(frame)
                converting += time.process_time() - before
    return time.process_time() - started, converting


def hdr() -> None:
    hlg = "transfer=arib-std-b67:colorprim=bt2020:colormatrix=bt2020nc"
    for size, frames in (((64, 64), 1), ((1920, 1080), 60), ((3840, 2160), 60)):
        videos = [phone_video(size, frames, tags) for tags in ("colormatrix=bt709", hlg)]
        plain, tagged = (min(seconds_to_show(data) for _ in range(3)) for data in videos)
        print(
            f"{frames} frames of {size[0]}x{size[1]}: HLG takes {tagged[0]:.3f} s, which is "
            f"{tagged[0] / plain[0]:.2f} times SDR's ({tagged[1] / plain[1]:.2f} to convert alone)"
        )


if __name__ == "__main__":
    hdr()
    asyncio.run(memory())
    asyncio.run(frames())
