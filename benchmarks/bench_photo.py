"""The gateway's processor time for a 12-megapixel JPEG, beside the last release's, in one run.

It covers the whole path, from the HTTP body to the pixels that the encoder is sent, in the gateway
and in its workers. The model is tiny, but its preprocessing is Qwen2.5-VL's default.
"""

import contextlib
import json
import os
import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import httpx
import psutil
from PIL.Image import Resampling

from benchmarks.bench_gpu.meters import service_processes
from benchmarks.photos import photo_part, upright_iphone_metadata
from benchmarks.servers import serving_tectum
from tectum.models.resizing import is_native
from tests.support import tiny_families
from tests.support.released import RELEASED, install

ROUNDS = 15
MAX_PIXELS = 12845056
# The system forgets the processor time of a child that it reaps itself, as it does the workers. In
# both servers, this has their parent wait for them instead.
_SITE_CUSTOMIZE = """
import contextlib, os, signal

def reap(*_):
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass

def set_handler(number, handler, original=signal.signal):
    is_ignoring_children = (number, handler) == (signal.SIGCHLD, signal.SIG_IGN)
    return original(number, reap if is_ignoring_children else handler)

signal.signal = set_handler
"""


def write_model(folder: Path) -> Path:
    """Its tower attends only within windows, or it would take minutes over such a photo."""

    def amend(name: str, **changes: object) -> None:
        file = folder / name
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    tiny_families.qwen2_5_vl(
        folder, num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1
    )
    vision = json.loads((folder / "config.json").read_text())["vision_config"]
    amend("config.json", vision_config=vision | {"fullatt_block_indexes": []})
    amend("preprocessor_config.json", max_pixels=MAX_PIXELS)
    return folder


def processor_seconds(serve_pid: int) -> float:
    """Of the gateway and its workers, those that have ended included."""
    processes = service_processes(psutil.Process(serve_pid))["gateway"]
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def measure(url: str, serve_pid: int, part: dict[str, Any]) -> tuple[float, object]:
    """The seconds for one photo that no cache holds, and the logprobs of its answer."""
    request = {
        "messages": [{"role": "user", "content": [part]}],
        "cache_salt": secrets.token_hex(),
        "max_tokens": 1,
        "temperature": 0,
        "logprobs": True,
        "top_logprobs": 5,
    }
    before = processor_seconds(serve_pid)
    response = httpx.post(f"{url}/v1/chat/completions", json=request, timeout=300, trust_env=False)
    time.sleep(0.1)  # Freeing its memory counts too.
    after = processor_seconds(serve_pid)
    logprobs = response.raise_for_status().json()["choices"][0]["logprobs"]["content"]
    alternatives = [each["logprob"] for each in logprobs[0]["top_logprobs"]]
    return after - before, alternatives


def compare(servers: dict[str, tuple[str, int]], title: str, part: dict[str, Any]) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in servers}
    answers, order = {}, list(servers)
    for _ in range(1 + ROUNDS):  # The first starts the workers.
        for name in order:
            taken, answers[name] = measure(*servers[name], part)
            seconds[name].append(taken)
        order.reverse()
    release, today = (statistics.fmean(seconds[name][1:]) for name in (RELEASED, "today"))
    megabytes = len(part["image_url"]["url"]) * 3 / 4 / 1e6
    print(
        f"{title} ({megabytes:.1f} MB): {RELEASED} {release * 1e3:.0f} ms, "
        f"today {today * 1e3:.0f} ms, ratio {today / release:.2f}; the logprobs are "
        f"{'the same' if answers[RELEASED] == answers['today'] else 'DIFFERENT'}",
        flush=True,
    )


def main() -> None:
    if not is_native(Resampling.BICUBIC):
        print("Pillow resizes: our C++ is not built, or this Pillow rounds in another way")
    pythons = {RELEASED: str(install().python), "today": sys.executable}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as running:
        model = str(write_model(Path(scratch) / "model"))
        (Path(scratch) / "sitecustomize.py").write_text(_SITE_CUSTOMIZE)
        os.environ["PYTHONPATH"] = scratch
        servers = {
            name: running.enter_context(
                serving_tectum(Path(f"build/photo-{name}.log"), model, python=python)
            )
            for name, python in pythons.items()
        }
        print(
            f"Processor time of the gateway and its workers, the mean of {ROUNDS} photos, with "
            f"Qwen2.5-VL's default preprocessing (max_pixels {MAX_PIXELS}, bicubic)"
        )
        # The two usual sizes of a phone's photo. Sides are rounded to multiples of 28.
        compare(servers, "4032x3024, used as it is", photo_part(4032, 3024))
        compare(servers, "4000x3000, resized to 4004x2996", photo_part(4000, 3000))
        tagged = photo_part(4032, 3024, **upright_iphone_metadata())
        compare(servers, "4032x3024, turned and converted from Display P3", tagged)


if __name__ == "__main__":
    main()
