"""Measure peak memory: against the weights' size while loading, and against a clip's length."""

import json
import tempfile
from pathlib import Path
from typing import Any

import httpx
import psutil
import torchvision  # noqa: F401  Before Tectum can hide it from transformers.

from benchmarks.servers import serving_tectum
from tests.support import fine_tunes, media, tiny_families

LOG = Path("build/memory.log")
MIB = 2**20
LARGE = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "vocab_size": 151936,
}
CLIP_SECONDS = (44, 348)


def peaks(pid: int) -> dict[str, float]:
    """Each service's highest resident memory so far, in MiB. Linux only."""
    result = {}
    for child in psutil.Process(pid).children():
        status = Path(f"/proc/{child.pid}/status").read_text().split()
        name = child.cmdline()[child.cmdline().index("tectum") + 1]
        result[name] = int(status[status.index("VmHWM:") + 1]) / 1024
    return result


def loading(folder: Path) -> None:
    def peak_after_loading(model: Path) -> float:
        with serving_tectum(LOG, str(model), "--max-model-len=256") as (_, pid):
            return peaks(pid)["decode"]

    empty = peak_after_loading(tiny_families.qwen2(folder / "tiny"))
    source = tiny_families.qwen2(folder / "large", **LARGE)
    for name, model in [("bfloat16", source), ("AWQ", fine_tunes.awq(source, folder, 128)[0])]:
        size = sum(file.stat().st_size for file in model.glob("*.safetensors")) / MIB
        print(
            f"loading {size:.0f} MiB of {name}: "
            f"a peak of {(peak_after_loading(model) - empty) / size:.2f} times that"
        )


def long_video(folder: Path) -> None:
    model = tiny_families.qwen2_5_vl(folder / "qwen")
    flags = [
        "--max-num-batched-tokens=8192",
        "--embedding-window-bytes=256KiB",
        "--encoder-cache-bytes=256KiB",
    ]
    config = json.loads((model / "config.json").read_text())
    kv_bytes_per_token = config["num_hidden_layers"] * 2 * config["num_key_value_heads"] * 16 * 2
    for seconds in CLIP_SECONDS:
        clip = media.clip([media.picture(seed, (224, 224)) for seed in range(seconds)], 1, 1)
        body: dict[str, Any] = {"messages": [media.user(media.video_part(clip))], "max_tokens": 1}
        with serving_tectum(LOG, str(model), *flags) as (url, pid):
            answer = httpx.post(
                f"{url}/v1/chat/completions", json=body, timeout=600, trust_env=False
            )
            tokens, peak = answer.json()["usage"]["prompt_tokens"], peaks(pid)
        decode = peak["decode"] - tokens * kv_bytes_per_token / MIB
        print(
            f"{tokens} tokens: encoder {peak['encoder']:.0f} MiB, "
            f"decode without its KV {decode:.0f} MiB, gateway {peak['gateway']:.0f} MiB"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        long_video(Path(scratch))
        loading(Path(scratch))
