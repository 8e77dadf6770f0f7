"""Time the GPU path, in one run: attention against the fused kernels that are at hand, a recurrent
layer and experts on Qwen3.5-35B-A3B's shapes, quantized layers, and Qwen2.5-VL-7B's shapes with
random weights against transformers."""

import argparse
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.bench_gpu.options import KERNEL_PARTS
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.sampling import Sampling
from tectum.runtime.arithmetic import ceil_div
from tectum_kernels import (
    Activation,
    DeltaRuleWeights,
    Fp8Weight,
    Int4Weight,
    KvPages,
    PagedBatch,
    StateBatch,
    StatePages,
    Weight,
)
from tectum_kernels.gpu import GpuBackend
from tectum_kernels.gpu.flash import installed_flash
from tectum_kernels.gpu.flash_linear import installed_flash_linear
from tests.support import tiny_families
from tests.support.offline import Job, Offline
from tests.support.published import QWEN2_5_VL_7B

PAGE = 256  # Every version of flash-attn takes it.


@dataclass(frozen=True)
class BenchSizes:
    rounds: int = 3
    calls: int = 20
    prompt: int = 4096
    answer: int = 128
    frame_pairs: int = 88
    frame_side: int = 448
    # Heads, key heads, head size, rows, and whether it is causal.
    attention: tuple[tuple[int, int, int, int, bool], ...] = (
        (16, 16, 80, 1024, False),
        (16, 16, 80, 16384, False),
        (16, 16, 72, 4096, False),
        (28, 4, 128, 8192, True),
        (16, 2, 256, 8192, True),
    )
    # Sequences, and the rows of each.
    steps: tuple[tuple[int, int], ...] = ((1, 1), (64, 1), (1, 8192))
    # Key heads, value heads and head size.
    delta_net: tuple[int, int, int] = (16, 32, 128)
    # Experts, top k, hidden size and intermediate size.
    experts: tuple[int, int, int, int] = (256, 8, 2048, 512)
    # Outputs and inputs. Even in 4 bits, it is larger than an H100's L2 cache.
    quantized_layer: tuple[int, int] = (37888, 3584)


SMOKE_SIZES = BenchSizes(
    rounds=1,
    calls=1,
    prompt=6,
    answer=3,
    frame_pairs=1,
    frame_side=56,
    attention=((2, 2, 72, 20, False), (4, 2, 64, 20, True)),
    steps=((1, 2),),
    delta_net=(1, 2, 16),
    experts=(2, 1, 16, 16),
    quantized_layer=(16, 128),
)


def seconds(call: Callable[[], object], rounds: int, calls: int = 1) -> float:
    def once() -> float:
        started = time.perf_counter()
        for _ in range(calls):
            call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return (time.perf_counter() - started) / calls

    once()  # Compiles.
    return statistics.median(once() for _ in range(rounds))


def attention(
    backend: GpuBackend,
    sizes: BenchSizes,
    heads: int,
    kv_heads: int,
    size: int,
    rows: int,
    causal: bool,
) -> None:
    dtype, device = backend.dtype, backend.device
    q, k, v = (
        torch.randn(rows, n * size, dtype=dtype, device=device) for n in (heads, kv_heads, kv_heads)
    )
    slot_mapping = torch.arange(rows, dtype=torch.int32, device=device)
    page_count = ceil_div(rows, PAGE)
    keys, values = q.new_zeros(2, kv_heads, page_count * PAGE * size)
    pages = KvPages(keys, values, PAGE, size)
    backend.write_cache(k, v, slot_mapping, pages)
    batch = PagedBatch(
        row_starts=slot_mapping.new_tensor([0, rows]),
        page_table=slot_mapping[None, :page_count],
        key_ranges=torch.stack([torch.zeros_like(slot_mapping), slot_mapping + 1], 1),
        most_rows=rows,
        key_counts=slot_mapping.new_tensor([rows]),
    )

    def time_of(side: GpuBackend) -> float:
        call = (
            partial(side.paged_attention, q, pages, batch)
            if causal
            else partial(side.varlen_attention, q, k, v, [rows], size)
        )
        return seconds(call, sizes.rounds, sizes.calls)

    others = {}
    if device.type == "cuda" and (flash := installed_flash(torch.cuda.get_device_capability()[0])):
        others[flash.name] = time_of(GpuBackend(dtype, device, flash))
    tq, tk, tv = (x.view(1, rows, -1, size).transpose(1, 2).contiguous() for x in (q, k, v))
    fused = partial(
        functional.scaled_dot_product_attention, tq, tk, tv, is_causal=causal, enable_gqa=True
    )
    for kernel in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        try:
            with sdpa_kernel(kernel):
                others[f"torch's {kernel.name.lower()}"] = seconds(fused, sizes.rounds, sizes.calls)
        except RuntimeError:  # It has no kernel for this shape.
            continue
    ours = time_of(GpuBackend(dtype, device))
    flop = (2 if causal else 4) * heads * rows**2 * size  # A causal mask halves the work.
    rate = flop / ours / 1e12
    print(f"{'paged prefill' if causal else 'vision'} {heads}x{rows}x{size}: {rate:.0f} TFLOP/s")
    for name, theirs in others.items():
        print(f"    {theirs / ours:.2f} times the speed of {name}")


def recurrent_layer(backend: GpuBackend, sizes: BenchSizes, sequences: int, rows: int) -> None:
    key_heads, heads, size = sizes.delta_net
    widths = [key_heads * size, key_heads * size, heads * size]
    conv_floats, delta_floats = 3 * sum(widths), heads * size**2
    # As in the 35B, a block is 40 pages of 2,048 floats.
    blocks = ceil_div(conv_floats + delta_floats, 40 * 2048)
    with backend.device:
        memory = torch.zeros(40, 2 * sequences * blocks, 2048)
        sources, targets = torch.randperm(memory.shape[1]).int().view(2, sequences, blocks)
        batch = StateBatch(rows * torch.arange(sequences + 1).int(), sources, targets, rows)
        x = torch.randn(sequences * rows, sum(widths), dtype=backend.dtype)
        a, b = torch.randn(2, sequences * rows, heads, dtype=backend.dtype)
        taps = torch.randn(4, sum(widths))
        weights = DeltaRuleWeights(torch.rand(heads), torch.randn(heads), size)
    queries, keys, values = x.split(widths, 1)
    arguments = queries, keys, values, a, b, weights, StatePages(memory, 0), batch
    own = GpuBackend(backend.dtype, backend.device)
    convolution = kernel_seconds(
        own, sizes, partial(own.causal_conv1d, x, taps, StatePages(memory, delta_floats), batch)
    )
    ours = kernel_seconds(own, sizes, partial(own.gated_delta_rule, *arguments))
    print(
        f"recurrent layer, {sequences} x {rows} rows: convolution {convolution * 1e6:.0f} us, "
        f"delta rule {ours * 1e6:.0f} us"
    )
    if rows > 1 and backend.device.type == "cuda" and (library := installed_flash_linear()):
        other = GpuBackend(backend.dtype, backend.device, None, library)
        theirs = seconds(partial(other.gated_delta_rule, *arguments), sizes.rounds, sizes.calls)
        print(f"    {theirs / ours:.2f} times the speed of {library.name}")


def experts(backend: GpuBackend, sizes: BenchSizes, rows: int) -> None:
    count, top_k, hidden, width = sizes.experts
    random = partial(torch.randn, dtype=backend.dtype, device=backend.device)
    gate_up = backend.pack_experts(random(count, 2 * width, hidden), count, Activation.GATED_SILU)
    down = backend.pack_experts(random(count, hidden, width), count)
    x = random(rows, hidden) / hidden
    logits, residual = random(rows, count).float(), random(rows, hidden).float()

    def layer() -> None:
        routing = backend.route(logits, top_k, renormalize=True)
        inner = backend.grouped_linear(x, gate_up, routing.expert_ids)
        backend.add_grouped_linear(residual, inner, down, routing)

    time_taken = kernel_seconds(backend, sizes, layer)
    used = len(torch.unique(logits.topk(top_k).indices))
    weights = 3 * hidden * width
    print(
        f"experts, {rows} rows: {time_taken * 1e6:.0f} us, "
        f"{used * weights * backend.dtype.itemsize / time_taken / 1e9:.0f} GB/s of {used} experts, "
        f"{2 * rows * top_k * weights / time_taken / 1e12:.1f} TFLOP/s"
    )


def quantized_layer(backend: GpuBackend, sizes: BenchSizes, rows: int) -> None:
    outputs, inputs = sizes.quantized_layer
    levels = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    scales = torch.rand(outputs, inputs // 128)
    weights: dict[str, Weight] = {
        "FP8": Fp8Weight(levels.view(torch.float8_e4m3fn), scales, 128),
        "4 bits": Int4Weight(levels, levels[:, ::128], scales),
    }
    x = torch.randn(rows, inputs, dtype=backend.dtype, device=backend.device)

    def time_of(weight: Weight) -> float:
        return kernel_seconds(backend, sizes, partial(backend.linear, x, backend.pack(weight)))

    plain = time_of(levels.to(backend.dtype))
    for name, weight in weights.items():
        print(f"{name}, {rows} rows: {plain / time_of(weight):.2f} times the speed of 16 bits")


def kernel_seconds(backend: GpuBackend, sizes: BenchSizes, call: Callable[[], object]) -> float:
    """As a CUDA graph, because Python takes longer to launch a small kernel than it runs.

    What fits in the L2 cache stays there between calls, so a single row looks faster than it is.
    """

    def step() -> None:
        for _ in range(sizes.calls):
            call()

    return seconds(backend.record(step), sizes.rounds) / sizes.calls


def their_times(model: Any, sizes: BenchSizes) -> dict[str, float]:
    def generate(tokens: int) -> None:
        model.generate(text[:, :4], do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)

    device, side = model.device, sizes.frame_side // 14
    text = torch.randint(100, (1, sizes.prompt), device=device)
    video = text.new_full((1, sizes.frame_pairs * side**2 // 4), model.config.video_token_id)
    watch = partial(
        model,
        video,
        logits_to_keep=1,
        position_ids=torch.arange(video.shape[1], device=device).expand(3, 1, -1),
        pixel_values_videos=torch.randn(sizes.frame_pairs * side**2, 3 * 2 * 14**2, device=device),
        video_grid_thw=text.new_tensor([[sizes.frame_pairs, side, side]]),
    )
    first, whole = (seconds(partial(generate, n), sizes.rounds) for n in (1, sizes.answer))
    return {
        "prefill": seconds(partial(model, text, logits_to_keep=1), sizes.rounds),
        "decode": (whole - first) / (sizes.answer - 1),
        "video": seconds(watch, sizes.rounds),
    }


def our_times(offline: Any, sizes: BenchSizes) -> dict[str, float]:
    def median(answer: int, prompt: int, units: int = 0) -> float:
        """Of the time to the first token, or between tokens if there are more."""
        shapes, samples = [(2, sizes.frame_side, sizes.frame_side)] * units, []
        for seed in range(1 + sizes.rounds):  # The first compiles, and none finds a cache.
            job = Job(
                Sampling(answer, temperature=0),
                prompt,
                shapes,
                seed=seed + answer * 100 + units * 10,
            )
            offline.run([job])
            arrival, first_token, last_token = job.times[0], job.times[1], job.times[-1]
            if answer == 1:
                samples.append(last_token - arrival)
            else:
                samples.append((last_token - first_token) / (answer - 1))
        return float(statistics.median(samples[1:]))

    return {
        "prefill": median(1, sizes.prompt),
        "decode": median(sizes.answer, 4),
        "video": median(1, 4, sizes.frame_pairs),
    }


def kernel_cases(part: str, backend: GpuBackend, sizes: BenchSizes) -> list[Callable[[], None]]:
    if part == "attention":
        return [partial(attention, backend, sizes, *shape) for shape in sizes.attention]
    if part == "recurrent":
        return [partial(recurrent_layer, backend, sizes, *step) for step in sizes.steps]
    layer = experts if part == "experts" else quantized_layer
    # A back end keeps its graphs' memory, so each case has its own.
    return [
        partial(layer, GpuBackend(backend.dtype, backend.device), sizes, sequences * rows)
        for sequences, rows in sizes.steps
    ]


def against_transformers(backend: GpuBackend, model: RegisteredModel, sizes: BenchSizes) -> None:
    config = transformers.AutoConfig.from_pretrained(model.checkpoint.folder)
    with backend.device:
        theirs = transformers.AutoModelForImageTextToText.from_config(config, dtype=backend.dtype)
    tensors = theirs.eval().state_dict()
    offline = Offline(model, backend, tensors).start(context=32768, tokens=8192, blocks=4096)
    ours = our_times(offline, sizes)
    with torch.inference_mode():
        for name, time_taken in their_times(theirs, sizes).items():
            print(
                f"{name}: {ours[name] * 1e3:.1f} ms, "
                f"{time_taken / ours[name]:.2f} times the speed of transformers"
            )

    read = sum(
        t.nbytes for name, t in tensors.items() if "visual" not in name and "embed" not in name
    )
    source = torch.zeros(read // 8, dtype=torch.int32, device=backend.device)
    bandwidth = 2 * source.nbytes / seconds(source.clone, sizes.rounds, sizes.calls)
    print(
        f"one stream reads its weights at {read / ours['decode'] / bandwidth:.0%} "
        f"of the measured bandwidth, {bandwidth / 1e9:.0f} GB/s"
    )


def choose_backend(dtype: torch.dtype) -> GpuBackend:
    if os.getenv("TRITON_INTERPRET") == "1":
        return GpuBackend(dtype, torch.device("cpu"))
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    flash = installed_flash(torch.cuda.get_device_capability()[0])
    backend = GpuBackend(dtype, torch.device("cuda", 0), flash)
    print(f"{torch.cuda.get_device_name()}, {backend.name}, torch {torch.__version__}")
    return backend


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=KERNEL_PARTS, help="(default: all)")
    parser.add_argument("--smoke", action="store_true", help="only see that it runs, on tiny sizes")
    arguments = parser.parse_args()
    # Triton's interpreter has no bfloat16.
    backend = choose_backend(torch.float16 if arguments.smoke else torch.bfloat16)
    sizes = SMOKE_SIZES if arguments.smoke else BenchSizes()

    def whole_model() -> None:
        with tempfile.TemporaryDirectory() as scratch:
            if arguments.smoke:
                folder = tiny_families.qwen2_5_vl(Path(scratch), num_hidden_layers=1)
            else:
                folder = QWEN2_5_VL_7B.write_configs(Path(scratch))
            against_transformers(backend, RegisteredModel(Checkpoint(folder)), sizes)

    failures = 0
    for part in [arguments.part] if arguments.part else KERNEL_PARTS:
        for case in [whole_model] if part == "transformers" else kernel_cases(part, backend, sizes):
            try:
                case()
            except Exception:
                traceback.print_exc()
                failures += 1
    if failures:
        sys.exit(f"{failures} cases failed")


if __name__ == "__main__":
    main()
