"""FP8 and 4-bit checkpoints against bfloat16, at the shapes of Qwen2-VL-2B's language model.

The weights are random, and go through the real loader, engine and sampler. As in published
checkpoints, the lm_head stays in bfloat16.
"""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.bench_qwen3_5 import in_turn, random_tensors, spread
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.sampling import Sampling
from tectum.runtime.host import keep_freed_memory, usable_cores
from tectum_kernels import LinearWeights, cpu
from tests.support import published
from tests.support.offline import Job, Offline

Tensors = dict[str, torch.Tensor]
PROMPT_TOKENS = 256
ANSWER_TOKENS = 16
STREAMS = 8


def random_bytes(rows: int, columns: int, highest: int = 255) -> torch.Tensor:
    """Each row is a window on one pool. Loading makes a real copy of every row."""
    pool = torch.randint(highest + 1, (4 * rows + columns,), dtype=torch.uint8)
    return pool.as_strided((rows, columns), (4, 1))


def block_fp8(outputs: int, inputs: int) -> Tensors:
    codes = random_bytes(outputs, inputs, highest=254)
    codes = codes.masked_fill(codes == 0x7F, 0)  # That code is NaN.
    scales = torch.full((outputs // 128, inputs // 128), inputs**-0.5 / 100)
    return {"weight": codes.view(torch.float8_e4m3fn), "weight_scale_inv": scales}


def four_bits(outputs: int, inputs: int, group_size: int) -> Tensors:
    scales = torch.randn(outputs, inputs // group_size).bfloat16() * inputs**-0.5 / 4
    packed = random_bytes(outputs, inputs // 2).view(torch.int32)
    return {"weight_packed": packed, "weight_scale": scales}


def compressed_tensors(group_size: int) -> tuple[dict[str, Any], Callable[[int, int], Tensors]]:
    groups = {"all": {"weights": {"num_bits": 4, "group_size": group_size}}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return config | {"config_groups": groups}, partial(four_bits, group_size=group_size)


FORMATS = {
    "block FP8": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, block_fp8),
    "4 bits in groups of 128": compressed_tensors(128),
    "4 bits in groups of 32": compressed_tensors(32),
}


class CountingBackend(cpu.CpuBackend):
    layer_bytes = 0

    def pack(self, *arguments: Any) -> LinearWeights:
        packed = super().pack(*arguments)
        if packed.out_features != published.QWEN2_VL_2B.config["vocab_size"]:
            self.layer_bytes += packed.weight.nbytes
        return packed


def load(
    kernels: str | None,
    config: dict[str, Any] | None = None,
    stored_as: Callable[[int, int], Tensors] | None = None,
) -> Offline:
    source = published.QWEN2_VL_2B
    tensors: Tensors = {}
    for name, tensor in random_tensors(source).items():
        if stored_as and name.startswith("model.layers.") and name.endswith("_proj.weight"):
            layer = name.removesuffix(".weight")
            tensors |= {f"{layer}.{part}": each for part, each in stored_as(*tensor.shape).items()}
        else:
            tensors[name] = tensor
    with tempfile.TemporaryDirectory() as folder:
        quantized = replace(source, config=source.config | {"quantization_config": config})
        model = RegisteredModel(Checkpoint(quantized.write_configs(Path(folder))))
        offline = Offline(model, CountingBackend(torch.bfloat16, kernels), tensors, tower=False)
    return offline.start(context=2 * PROMPT_TOKENS)


_seeds = itertools.count()  # Every prompt is new, so the prefix cache serves none.


def step_seconds(offline: Offline, streams: int) -> float:
    jobs = [Job(Sampling(ANSWER_TOKENS), 8, seed=next(_seeds)) for _ in range(streams)]
    offline.run(jobs)
    return float(statistics.median(b - a for a, b in itertools.pairwise(jobs[0].times[1:])))


def prefill_seconds(offline: Offline) -> float:
    offline.run([job := Job(Sampling(1), PROMPT_TOKENS, seed=next(_seeds))])
    return float(job.times[1] - job.times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", choices=cpu.instruction_sets())
    kernels = parser.parse_args().kernels
    keep_freed_memory()
    torch.set_num_threads(1)
    cpu.set_thread_count(usable_cores())
    plain = load(kernels)
    others = {name: load(kernels, *stored) for name, stored in FORMATS.items()}
    print(f"{plain.backend.name}, {usable_cores()} threads")
    for name, other in others.items():
        share = other.backend.layer_bytes / plain.backend.layer_bytes
        print(f"{name}: the layers take {share:.1%} of their size in bfloat16")
    measures: dict[str, Callable[[Offline], float]] = {
        "a step of one stream": partial(step_seconds, streams=1),
        f"a step of {STREAMS} streams": partial(step_seconds, streams=STREAMS),
        f"a prefill of {PROMPT_TOKENS} tokens": prefill_seconds,
    }
    for what, measure in measures.items():
        base, *rest = in_turn(*(partial(measure, side) for side in (plain, *others.values())))
        print(f"{what} takes {statistics.median(base) * 1e3:.0f} ms in bfloat16")
        for name, times in zip(others, rest, strict=True):
            speedups = (before / after for before, after in zip(base, times, strict=True))
            print(f"  {name}: {spread(speedups)} times as fast", flush=True)


if __name__ == "__main__":
    main()
