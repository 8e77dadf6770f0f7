"""Measure a live session over time: its memory over many frames, and its delay when overloaded."""

import argparse
import contextlib
import socket
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import psutil

from tectum.runtime.settings import DEFAULT_MODEL
from tests.support import tiny_families
from tests.support.live import jpeg, started
from tests.support.media import user
from tests.support.server import eventually, serving

LOG = Path("build/live.log")
MIB = 2**20
FRAMES = 50_000
READINGS = 5
CHANGE_EVERY = 5
# These caches fill early, so that what grows afterwards is a leak.
SMALL_CACHES = (
    "--encoder-cache-bytes=1MiB",
    "--kv-cache-memory-bytes=16MiB",
    "--max-model-len=2048",
)
OVERLOAD = 10
OVERLOAD_SECONDS = 90
CAMERA_SIZE = (640, 360)


def report(line: str) -> None:
    print(line, file=sys.__stdout__, flush=True)


@lru_cache(1)
def camera_frame(seed: int) -> bytes:
    return bytes(jpeg(seed, CAMERA_SIZE))


def resident(server: Any) -> str:
    """The private memory of each service with its children, which for the gateway are workers."""
    readings = []
    for name, service in sorted(server.children().items()):
        family = [service, *service.children(recursive=True)]
        total = 0
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                total += process.memory_full_info().uss
        readings.append(f"{name} {total / MIB:.0f} MiB")
    return ", ".join(readings)


def memory(*, waits_for_each: bool) -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(tiny_families.qwen2_vl(Path(scratch)), *SMALL_CACHES) as server,
    ):
        with started(server) as session:
            session.send("ask", id="q", text="What now?", every=1, max_tokens=4)
            for batch in range(READINGS):
                indices = range(batch * FRAMES // READINGS, (batch + 1) * FRAMES // READINGS)
                for index in indices:
                    seed = index // CHANGE_EVERY if waits_for_each else index
                    session.socket.send(camera_frame(seed))
                    if waits_for_each:
                        assert session.receive("frame")["index"] == index
                if not waits_for_each:
                    assert [session.receive("frame")["index"] for _ in indices] == [*indices]
                session.passed.clear()
                kept = server.metrics()["tectum_live_frames_total:kept"]
                report(f"  {indices.stop} frames, {kept:.0f} kept: {resident(server)}")
            session.socket.socket.shutdown(socket.SHUT_RDWR)
        eventually(lambda: not server.metrics()["tectum_live_sessions"])
        server.wait_until_nothing_is_held()
        report(f"  after the client has vanished, nothing is held: {resident(server)}")


def overload() -> None:
    with serving(DEFAULT_MODEL) as server, started(server) as session:

        def text_seconds() -> float:
            began = time.monotonic()
            server.chat(user("What is the capital of France?"))
            return time.monotonic() - began

        def frame_seconds(seed: int) -> float:
            file, began = camera_frame(seed), time.monotonic()
            session.show(file)
            return time.monotonic() - began

        alone = statistics.median(text_seconds() for _ in range(5))
        per_frame = statistics.median(map(frame_seconds, range(5)))
        count = round(OVERLOAD * OVERLOAD_SECONDS / per_frame)
        files = [camera_frame(seed) for seed in range(100, 100 + count)]
        sent_at: dict[int, float] = {}

        def film() -> None:
            began = time.monotonic()
            for number, file in enumerate(files):
                time.sleep(max(0, began + number * per_frame / OVERLOAD - time.monotonic()))
                sent_at[len(session.files)] = time.monotonic()
                session.send_frame(file)

        ages, beside = [], []
        with ThreadPoolExecutor(1) as thread:
            filming = thread.submit(film)
            while not filming.done():
                beside.append(text_seconds())
                answer = session.ask(max_tokens=1)
                ages.append(time.monotonic() - sent_at[answer["frames"][-1]])
            filming.result()
        third = len(ages) // 3
        first, last = statistics.mean(ages[:third]), statistics.mean(ages[-third:])
        kept = server.metrics()["tectum_live_frames_total:kept"]
        report(f"  a frame takes {per_frame:.2f} s; {count} were sent, and {kept:.0f} kept")
        report(
            f"  the newest frame's age at each of {len(ages)} answers: {first:.2f} s in the first "
            f"third, {last:.2f} s in the last ({last / first:.2f} times), {max(ages):.2f} s at most"
        )
        report(
            f"  {len(beside)} text requests beside it took {statistics.median(beside) / alone:.1f} "
            f"times as long as alone, and {max(beside) / alone:.1f} times at most"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["memory", "overload"])
    only = parser.parse_args().only
    if only != "memory":
        report(f"The default model, fed {OVERLOAD} times as fast as it takes frames:")
        overload()
    if only != "overload":
        report(f"A tiny model, with a change every {CHANGE_EVERY} frames and each one awaited:")
        memory(waits_for_each=True)
        report("The same, with every frame different and none awaited:")
        memory(waits_for_each=False)


if __name__ == "__main__":
    LOG.parent.mkdir(exist_ok=True)
    with LOG.open("w") as log, contextlib.redirect_stdout(log):  # A server prints its log.
        main()
