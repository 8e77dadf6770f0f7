"""What larger inputs cost the gateway, and when the first of sixteen photos is answered."""

import contextlib
import io
import os
import queue
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc
import psutil

from tectum.runtime.settings import DEFAULT_MODEL
from tests.stress import inputs
from tests.stress.clients import CHAT, post
from tests.support.media import picture, user
from tests.support.pdfs import file_part, pdf, writing
from tests.support.server import serving

SMALL_REPEATS = 5
PDF_REPEATS = 3
# Each has its path, its body for a size, and the smaller of its two sizes. Text is only tokenized,
# because the model's own attention is quadratic in it.
WORKLOADS: dict[str, tuple[str, Callable[[int], Any], int]] = {
    "messages": ("/tokenize", inputs.many_messages, 5000),
    "characters": ("/tokenize", lambda size: inputs.chat(user(inputs.prose(size))), 100_000),
    "frames": (
        CHAT,
        lambda size: inputs.video(size, mm_processor_kwargs={"max_pixels": 2**17}),
        152,
    ),
    "pixels": (CHAT, lambda size: inputs.photo(round(size**0.5), round(size**0.5)), 10**7),
}


def gateway_seconds(server: Any, path: str, body: Any) -> float:
    """A worker that has ended cannot be asked, so this is the machine's time less all others'."""
    others = [psutil.Process(), *(server.children()[role] for role in ("encoder", "decode"))]

    def so_far() -> float:
        machine = psutil.cpu_times()
        own = sum(sum(process.cpu_times()[:2]) for process in others)
        return float(machine.user + machine.nice + machine.system - own)

    before = so_far()
    post(server, body, path).raise_for_status()
    return so_far() - before


def scaling(server: Any) -> list[str]:
    lines = []
    for name, (path, body_for, size) in WORKLOADS.items():
        gateway_seconds(server, path, body_for(size))
        small = sum(gateway_seconds(server, path, body_for(size)) for _ in range(SMALL_REPEATS))
        small /= SMALL_REPEATS
        large = gateway_seconds(server, path, body_for(10 * size))
        lines.append(
            f"{size:>10,} {name}: {small:.2f} s; ten times: {large:.2f} s; {large / small:.1f}"
        )
    return lines


def report(pages: int, *, scanned: bool) -> bytes:
    """A4 pages, each with fifty lines of text or with one JPEG."""
    if not scanned:
        lines = [inputs.prose(80 + row) for row in range(50)]
        text = "".join(writing(line, y=780 - 14 * row, points=10) for row, line in enumerate(lines))
        return bytes(pdf([writing(f"Page {n}", y=800, points=10) + text for n in range(pages)]))
    file = io.BytesIO()
    first, *rest = (picture(n, (124, 175)).resize((1240, 1754)) for n in range(pages))
    first.save(file, "PDF", resolution=150, save_all=True, append_images=rest)
    return file.getvalue()


def two_pages_of_many(server: Any) -> list[str]:
    """The whole request's time, upload included, with nothing cached."""
    lines = []
    for scanned in (False, True):
        files = [report(pages, scanned=scanned) for pages in (2, 300)]
        parts = [file_part(files[0]), file_part(files[1], pages="150-151")]
        seconds: list[list[float]] = [[], []]
        for _ in range(PDF_REPEATS):
            for part, times in zip(parts, seconds, strict=True):
                began = time.monotonic()
                post(server, inputs.chat(user(part))).raise_for_status()
                times.append(time.monotonic() - began)
        short, long = map(statistics.median, seconds)
        lines.append(
            f"Two {'scanned' if scanned else 'typed'} pages: {short:.2f} s; of 300, in "
            f"{len(files[1]) / 1e6:.1f} MB: {long:.2f} s; {long / short:.2f}"
        )
    return lines


def seconds_to_first_answer(server: Any, photos: int) -> float:
    requests = [inputs.grpc_question(inputs.jpeg(2048, 1536, seed)) for seed in range(photos)]
    answered_at: queue.SimpleQueue[float] = queue.SimpleQueue()

    def wait_for(call: Any) -> None:
        with contextlib.suppress(grpc.RpcError):
            list(call)
            answered_at.put(time.monotonic())

    began = time.monotonic()
    calls = [server.stub.Generate(message) for message in requests]
    for call in calls:
        threading.Thread(target=wait_for, args=(call,)).start()
    seconds = answered_at.get(timeout=1800) - began
    for call in calls:
        call.cancel()
    return seconds


def main() -> None:
    # A server prints its log as it stops.
    with Path(os.devnull).open("w") as quiet, contextlib.redirect_stdout(quiet):
        with tempfile.TemporaryDirectory() as folder:
            model = inputs.long_context_model(Path(folder))
            with serving(model) as server:
                lines = scaling(server)
        with serving(DEFAULT_MODEL) as server:
            post(server, inputs.chat()).raise_for_status()
            alone, together = (seconds_to_first_answer(server, photos) for photos in (1, 16))
            pages = two_pages_of_many(server)
    print("The gateway's processor time, with its workers', and the ratio", *lines, sep="\n")
    print(*pages, sep="\n")
    print(f"One photo: {alone:.1f} s. The first of 16: {together:.1f} s; {together / alone:.2f}")


if __name__ == "__main__":
    main()
