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
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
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
from tectum.bench.workloads import Message, media_part, picture, prose, user
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.tensor_files import TensorFiles
from tectum.models.loading.weights import open_weights
from tectum.models.registry import RegisteredModel
from tectum.protocol.sampling import Sampling
from tectum.runtime.host import keep_freed_memory, usable_cores
from tectum.runtime.settings import Settings
from tectum_kernels import cpu
from tests.support import published, tiny_families, tiny_tokenizers
from tests.support.offline import Job, Offline

LOG = Path("build/qwen3_5.log")
PHOTO_SIZE = (1024, 768)
QUESTION = "Describe it."
ROUNDS = 3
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
        for stored, part in tiny_families.in_layout(experts, name, tensor).items()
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


def memory_bandwidth() -> float:
    """Bytes a second that all cores read together from 1 GiB, at the very best of two ways."""
    threads = usable_cores()
    torch.set_num_threads(1)
    cpu.set_thread_count(threads)
    backend = cpu.CpuBackend(torch.float32)
    weights, row = backend.pack(torch.ones(2**16, 2**12)), torch.ones(1, 2**12)
    parts = weights.weight.chunk(threads)
    with ThreadPoolExecutor(threads) as pool:
        by_torch = min(seconds(lambda: list(pool.map(torch.sum, parts))) for _ in range(15))
    by_our_product = min(seconds(lambda: backend.linear(row, weights)) for _ in range(15))
    return weights.weight.nbytes / min(by_torch, by_our_product)


def new_photo() -> Message:
    file = io.BytesIO()
    picture(*PHOTO_SIZE).save(file, "JPEG", quality=90)
    return media_part("image_url", "image/jpeg", file.getvalue())


async def served_times(url: str, name: str, *, with_photo: bool) -> tuple[float, float]:
    """The seconds for one token of a stream, and to the first token about a new photo."""
    steps, photos = [], []
    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as http:
        server = ChatEndpoint(http, name)

        async def duration(message: Message, tokens: int) -> float:
            reply = await server.chat([message], tokens)
            return reply.ended_at - reply.sent_at

        await duration(user(prose(8)), 4)
        for _ in range(ROUNDS):
            # Most random tokens are outside the small tokenizer, so they bring no text to time.
            first, whole = [await duration(user(prose(8)), n) for n in (1, 1 + 2 * ANSWER_TOKENS)]
            steps.append((whole - first) / (2 * ANSWER_TOKENS))
            if with_photo:
                photos.append(await duration(user(new_photo(), QUESTION), 1))
    return statistics.median(steps), statistics.median(photos or [math.nan])


def our_times(model: RegisteredModel, *, with_photo: bool) -> tuple[float, float]:
    folder = str(model.checkpoint.folder)
    with serving_tectum(LOG, folder, "--max-model-len=4096", "--device=cpu") as (url, _):
        return asyncio.run(served_times(url, folder, with_photo=with_photo))


def their_times(folder: Path, dtype: torch.dtype, photo_rounds: int) -> tuple[float, float]:
    """As `served_times`, but in this process, which spares transformers the cost of a server."""
    torch.set_num_threads(usable_cores())
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    processor = transformers.AutoProcessor.from_pretrained(folder)

    def answer(tokens: int, *parts: Message, **options: Any) -> None:
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": list(parts)}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        model.generate(
            **inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens, **options
        )

    def first_token(photo: Message) -> float:
        file = io.BytesIO(base64.b64decode(photo["image_url"]["url"].partition(",")[2]))
        image, question = {"type": "image", "image": Image.open(file)}, _text(QUESTION)
        return seconds(lambda: answer(1, image, question))

    times: list[float] = []

    def note_time(*_: object, **__: object) -> torch.Tensor:
        """Stops early: without instructions for bfloat16, its convolution takes seconds a step."""
        times.append(time.perf_counter())
        return torch.tensor([len(times) >= 3 and times[-1] - times[0] > 10])

    answer(ANSWER_TOKENS, _text(prose(8)), stopping_criteria=[note_time])
    step = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
    return step, min((first_token(new_photo()) for _ in range(photo_rounds)), default=math.inf)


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
    before = memory_bandwidth()
    step, _ = our_times(model, with_photo=False)
    available = max(before, memory_bandwidth())
    rate = (weights + state) / step
    print(
        f"one stream reads {weights / MIB:.0f} MiB of weights and {state / MIB:.0f} MiB of state "
        f"in {step * 1e3:.1f} ms: {rate / 1e9:.1f} GB/s, or {rate / available:.0%} of the "
        f"measured bandwidth, {available / 1e9:.1f} GB/s"
    )


def versus_transformers(scratch: Path) -> None:
    model = small_model(scratch)
    rows = {"tectum, bfloat16": our_times(model, with_photo=True)}
    for dtype in (torch.float32, torch.bfloat16):
        name = f"transformers, {str(dtype).removeprefix('torch.')}"
        rows[name] = their_times(model.checkpoint.folder, dtype, 2 if is_worth_trying(dtype) else 0)
    print(
        f"{'':26}{'tokens/s':>10}  s to the first token of a {PHOTO_SIZE[0]}x{PHOTO_SIZE[1]} photo"
    )
    for name, (step, photo) in rows.items():
        note = f"{photo:.2f}" if photo < math.inf else "not run: its products are far slower"
        print(f"{name:26}{1 / step:10.1f}  {note}")
    ours, *theirs = rows.values()
    step, photo = (
        min(times) / our for our, times in zip(ours, zip(*theirs, strict=True), strict=True)
    )
    print(f"over transformers' best: {step:.2f} times the rate, and {photo:.2f} times as soon")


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
