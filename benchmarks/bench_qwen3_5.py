"""Qwen3.5 at its real shapes, with random weights: against the memory's bandwidth, against
transformers, and with experts against a dense model. Linux only."""

import argparse
import asyncio
import base64
import io
import itertools
import math
import multiprocessing
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import httpx
import torch
import torchvision  # noqa: F401  Before Tectum can hide it from transformers.
import transformers
from PIL import Image
from safetensors.torch import save_file

from benchmarks.race import ChatEndpoint
from benchmarks.servers import serving_tectum
from tectum.bench.media_workloads import media_part, picture
from tectum.bench.workloads import Message, prose, user
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.tensor_files import TensorFiles
from tectum.models.loading.weights import open_weights
from tectum.models.registry import RegisteredModel
from tectum.protocol.sampling import Sampling
from tectum.runtime.host import keep_freed_memory, usable_cores
from tectum.runtime.settings import Settings
from tectum_kernels import cpu
from tests.support import published, tiny_checkpoints, tiny_families, tiny_tokenizers
from tests.support.offline import Job, Offline

LOG = Path("build/qwen3_5.log")
PHOTO_SIZE = (1024, 768)
QUESTION = "Describe it."
ROUNDS = 5
ANSWER_TOKENS = 32
MIB = 2**20


@cache
def noise(mean: float, deviation: float) -> torch.Tensor:
    values = torch.randn(2**24, generator=torch.Generator().manual_seed(0))
    return (mean + deviation * values).bfloat16()


def random_tensors(model: Any) -> dict[str, torch.Tensor]:
    """For a `PublishedModel`. Drawing billions of numbers would take minutes, so each row is a
    window on one pool of them. Loading makes a real copy of every row."""
    tensors = {}
    for number, (name, shape) in enumerate(model.shapes().items()):
        strides = [61, *torch.empty(shape[1:], device="meta").stride()]
        if ".experts." in name:
            pool, strides = noise(0, shape[2] ** -0.5), [30011, 61, 1]
        elif len(shape) > 1:
            pool = noise(0, math.prod(shape[1:]) ** -0.5)
        else:  # The decoder's other norms multiply by 1 + w.
            is_plain_norm = re.search(r"(visual|linear_attn)\..*weight", name)
            pool = noise(1 if is_plain_norm else 0, 0.1)
        tensors[name] = pool.as_strided(shape, strides, 997 * number)
    return tensors


def write_checkpoint(folder: Path, model: Any, experts: str = "stacked") -> RegisteredModel:
    """With random weights, and a small tokenizer."""
    tokens = tiny_families.qwen_token_ids(tiny_tokenizers.qwen3_5(folder))
    replace(model, config=model.config | tokens).write_configs(folder)
    tensors = {
        stored: part.clone(memory_format=torch.contiguous_format)
        for name, tensor in random_tensors(model).items()
        for stored, part in tiny_checkpoints.in_layout(experts, name, tensor).items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    os.sync()  # So that the disk is idle by the time that anything is timed.
    return RegisteredModel(Checkpoint(folder))


@cache
def small_model(scratch: Path) -> RegisteredModel:
    return write_checkpoint(scratch / "0.8B", published.QWEN3_5_0_8B)


def few_layers(layers: int, *, dense: bool = False) -> Any:
    """The 35B's language model, cut short. A dense one's MLP is as wide as the experts in use."""
    # The real lm_head would be most of so short a step, and would hide what the experts cost.
    changes = {"num_hidden_layers": layers, "full_attention_interval": layers, "vocab_size": 4096}
    text = published.QWEN3_5_35B.config["text_config"] | changes
    kind = {"architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text"}
    if dense:
        del text["num_experts"]
        routed = text.pop("num_experts_per_tok") * text.pop("moe_intermediate_size")
        text["intermediate_size"] = routed + text.pop("shared_expert_intermediate_size")
        kind = {"architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text"}
    head = {"lm_head.weight": (text["vocab_size"], text["hidden_size"])}
    return published.PublishedModel(text | kind, published.qwen3_5_text(text) | head)


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def bandwidth_meter() -> Callable[[], float]:
    """It gives the bytes a second that all cores read from 1 GiB, in the better of two ways."""
    threads = usable_cores()
    torch.set_num_threads(1)
    cpu.set_thread_count(threads)
    backend = cpu.CpuBackend(torch.float32)
    weights, row = backend.pack(torch.ones(2**16, 2**12)), torch.ones(1, 2**12)
    parts = weights.weight.chunk(threads)

    def measure() -> float:
        with ThreadPoolExecutor(threads) as pool:
            ways = (lambda: list(pool.map(torch.sum, parts)), lambda: backend.linear(row, weights))
            times = [statistics.median(seconds(way) for _ in range(5)) for way in ways]
        return weights.weight.nbytes / min(times)

    return measure


def new_photo() -> Message:
    file = io.BytesIO()
    picture(*PHOTO_SIZE).save(file, "JPEG", quality=90)
    return media_part("image_url", "image/jpeg", file.getvalue())


class Served:
    """Tectum, through its three services and HTTP."""

    def __init__(self, url: str, name: str) -> None:
        self._url, self._name = url, name

    def step_seconds(self) -> float:
        # Most random tokens are outside the small tokenizer, so they bring no text to time.
        first, whole = (self._duration(user(prose(8)), n) for n in (1, 1 + ANSWER_TOKENS))
        return (whole - first) / ANSWER_TOKENS

    def photo_seconds(self) -> float:
        return self._duration(user(new_photo(), QUESTION), 1)

    def _duration(self, message: Message, tokens: int) -> float:
        async def ask() -> float:
            async with httpx.AsyncClient(base_url=self._url, timeout=600, trust_env=False) as http:
                reply = await ChatEndpoint(http, self._name).chat([message], tokens)
            return reply.ended_at - reply.sent_at

        return asyncio.run(ask())


@contextmanager
def served(model: RegisteredModel) -> Iterator[Served]:
    folder = str(model.checkpoint.folder)
    with serving_tectum(LOG, folder, "--max-model-len=4096", "--device=cpu") as (url, _):
        server = Served(url, folder)
        server.step_seconds()  # To warm it up.
        yield server


class InTransformers:
    """In this process, which spares transformers the cost of a server."""

    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self._model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
        self._processor = transformers.AutoProcessor.from_pretrained(folder)

    def step_seconds(self) -> float:
        times: list[float] = []

        def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter())
            return scores

        self._answer(8, _text("Hello."), logits_processor=[note_time])
        return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))

    def photo_seconds(self) -> float:
        file = io.BytesIO(base64.b64decode(new_photo()["image_url"]["url"].partition(",")[2]))
        image = {"type": "image", "image": Image.open(file)}
        return seconds(lambda: self._answer(1, image, _text(QUESTION)))

    def _answer(self, tokens: int, *parts: Message, **options: Any) -> None:
        inputs = self._processor.apply_chat_template(
            [{"role": "user", "content": list(parts)}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        self._model.generate(
            **inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens, **options
        )


def in_turn(*measures: Callable[[], float]) -> list[tuple[float, ...]]:
    """Each one's result in each round. With turns, other load on the machine hits all alike."""
    rounds = [[measure() for measure in measures] for _ in range(ROUNDS)]
    return list(zip(*rounds, strict=True))


def spread(ratios: Iterable[float]) -> str:
    ordered = sorted(ratios)
    return f"{statistics.median(ordered):.2f} ({ordered[0]:.2f} to {ordered[-1]:.2f})"


def _text(text: str) -> Message:
    return {"type": "text", "text": text}


def bandwidth(scratch: Path) -> None:
    model = small_model(scratch)
    spec, tensors = model.spec.decoder, TensorFiles(model.checkpoint.weight_files())
    assert spec.recurrent
    # The embeddings count once, as the lm_head that is tied to them.
    weights = sum(tensors[name].nbytes for name in tensors if ".visual." not in name)
    floats = spec.recurrent.conv_floats() + spec.recurrent.delta_floats()
    state = 4 * floats * len(spec.recurrent.layers)
    with served(model) as server:
        available, steps = in_turn(bandwidth_meter(), server.step_seconds)
    shares = ((weights + state) / step / rate for step, rate in zip(steps, available, strict=True))
    print(
        f"one stream reads {weights / MIB:.0f} MiB of weights and {state / MIB:.0f} MiB of state "
        f"in {statistics.median(steps) * 1e3:.1f} ms, which is {spread(shares)} of the measured "
        f"bandwidth, {statistics.median(available) / 1e9:.1f} GB/s"
    )


def versus_transformers(scratch: Path) -> None:
    model = small_model(scratch)
    torch.set_num_threads(usable_cores())
    dtypes = (torch.float32, torch.bfloat16)
    theirs = {dtype: InTransformers(model.checkpoint.folder, dtype) for dtype in dtypes}
    steps = {dtype: theirs[dtype].step_seconds for dtype in dtypes}
    photos = {dtype: theirs[dtype].photo_seconds for dtype in dtypes if is_worth_trying(dtype)}
    with served(model) as server:
        for name, ours, others in [
            ("a decode step", server.step_seconds, steps),
            (
                f"a {PHOTO_SIZE[0]}x{PHOTO_SIZE[1]} photo's first token",
                server.photo_seconds,
                photos,
            ),
        ]:
            our_times, *their_times = in_turn(ours, *others.values())
            print(f"{name} takes {statistics.median(our_times):.3f} s")
            for dtype, times in zip(others, their_times, strict=True):
                ratios = (their / our for their, our in zip(times, our_times, strict=True))
                print(
                    f"  transformers in {dtype} takes {statistics.median(times):.3f} s, "
                    f"or {spread(ratios)} times as long"
                )


def is_worth_trying(dtype: torch.dtype) -> bool:
    """For a photo. On a processor with no instructions for a dtype, one would take minutes."""

    def product_seconds(dtype: torch.dtype) -> float:
        x = torch.randn(768, 768, dtype=dtype)
        return min(seconds(lambda: torch.nn.functional.linear(x, x)) for _ in range(5))

    return product_seconds(dtype) < 2.5 * product_seconds(torch.float32)


def experts(scratch: Path) -> None:
    cpu.set_thread_count(usable_cores())
    torch.set_num_threads(1)

    def load(model: Any) -> Any:
        registered = RegisteredModel(Checkpoint(model.write_configs(scratch)))
        return Offline(registered, cpu.CpuBackend(torch.bfloat16), random_tensors(model))

    sparse, dense = load(few_layers(4)), load(few_layers(4, dense=True))

    def step_seconds(offline: Any, seed: int) -> float:
        # Sampling makes each token a new one, so that the routing changes from step to step.
        job = Job(Sampling(2 * ANSWER_TOKENS, temperature=5, seed=seed), 8, seed=seed)
        offline.run([job])
        return float(statistics.median(b - a for a, b in itertools.pairwise(job.times[1:])))

    chosen: list[set[int]] = []
    route = sparse.backend.route

    def watched_route(logits: torch.Tensor, top_k: int, *, renormalize: bool) -> Any:
        routing = route(logits, top_k, renormalize=renormalize)
        chosen.append(set(routing.expert_ids[-1].tolist()))
        return routing

    with mock.patch.object(sparse.backend, "route", watched_route):
        step_seconds(sparse.start(eager=True), 0)
    next_step = chosen[sparse.spec.decoder.layers :]
    repeated = statistics.mean(len(a & b) / len(a) for a, b in zip(chosen, next_step, strict=False))

    sparse.start()
    dense.start()
    rounds = [(step_seconds(sparse, seed), step_seconds(dense, seed)) for seed in range(7)]
    with_experts, without = (statistics.median(side) for side in zip(*rounds, strict=True))
    ratio = statistics.median(ours / other for ours, other in rounds)
    print(
        f"a step of {sparse.spec.decoder.layers} layers takes {with_experts * 1e3:.1f} ms with "
        f"experts and {without * 1e3:.1f} ms dense: {ratio:.2f} times as long. "
        f"{repeated:.0%} of a step's experts were in use the step before"
    )


def load_and_measure(folder: Path) -> tuple[float, float]:
    """The rise in this process's peak memory, in bytes, and the seconds that loading took."""

    def status(field: str) -> int:
        words = Path("/proc/self/status").read_text().split()
        return 1024 * int(words[words.index(field) + 1])

    model = RegisteredModel(Checkpoint(folder))
    loader, _ = open_weights(model, Settings(device="cpu"))
    before = status("VmRSS:")
    taken = seconds(lambda: model.load_decoder(loader))
    return status("VmHWM:") - before, taken


def loading(scratch: Path) -> None:
    for layout, name in [("stacked", "stacked"), ("modules", "one tensor each")]:
        checkpoint = write_checkpoint(scratch / layout, few_layers(2), layout).checkpoint
        size = sum(file.stat().st_size for file in checkpoint.weight_files())
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
            peak, taken = new_process.submit(load_and_measure, checkpoint.folder).result()
        print(
            f"loading {size / MIB:.0f} MiB with experts {name}: {taken:.0f} s, "
            f"and a peak of {peak / size:.2f} times that"
        )
        shutil.rmtree(checkpoint.folder)


PARTS = {
    "bandwidth": bandwidth,
    "transformers": versus_transformers,
    "experts": experts,
    "loading": loading,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    keep_freed_memory()  # As the services do. It helps torch alike.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{cpu.instruction_sets()[0]}, {usable_cores()} threads, torch {torch.__version__}")
    LOG.parent.mkdir(exist_ok=True)
    # The checkpoints take 5 GB, and the usual place for temporary files may be in memory.
    with tempfile.TemporaryDirectory(dir=LOG.parent) as scratch:
        for name in arguments.only:
            PARTS[name](Path(scratch))
            sys.stdout.flush()


if __name__ == "__main__":
    main()
