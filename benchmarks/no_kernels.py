"""The host's part of a GPU's decode steps, on a back end whose kernels do nothing.

`bench_host.py` runs this file with each release's own Python, from the root of its own checkout.
So it imports only what today's code and the last release have in common.
"""

import gc
import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tectum.protocol.sampling import Sampling
from tectum_kernels import Transfers
from tectum_kernels.gpu import GpuBackend
from tests.support.offline import Job, Offline

STREAMS, STEPS, BLOCK = 256, 48, 16
# From Qwen2.5-VL-7B's generation_config.json.
DEFAULTS = Sampling(STEPS + 12, temperature=1e-6, repetition_penalty=1.05)
META = torch.device("meta")


class MetaTime(TorchDispatchMode):
    """The time that torch's meta device takes to work out shapes, which is no part of a step.

    Entering this mode costs an operation some microseconds, as a real launch would.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seconds = 0.0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        started = time.perf_counter()
        result = function(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple | list) else result
        if isinstance(first, Tensor) and first.is_meta:
            self.seconds += time.perf_counter() - started
        return result


class NoTransfers(Transfers):
    """An upload costs the host its copy to pinned memory. A download gives some token's id."""

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_meta else tensor.clone().to(META)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        return lambda: torch.randint(1000, tensor.shape, dtype=tensor.dtype)


class NoKernels(GpuBackend):
    def __init__(self) -> None:
        super().__init__(torch.bfloat16, META)
        self.transfers = NoTransfers(META)

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        return lambda: None


def load(folder: Path) -> Offline:
    registry: Any = importlib.import_module("tectum.models.registry")
    model_class = vars(registry).get("RegisteredModel") or registry.Model
    shapes = json.loads((folder / "shapes.json").read_text())
    tensors = {
        name: torch.empty(shape, dtype=torch.bfloat16, device=META)
        for name, shape in shapes.items()
    }
    return Offline(model_class(registry.Checkpoint(folder)), NoKernels(), tensors)


def step_seconds(offline: Offline, context: int) -> float:
    """The mean time of a step in which every stream decodes."""
    offline.start(context=32768, tokens=8192, blocks=32768, sequences=STREAMS)
    # One seed gives them a common prefix, which saves prefilling. Their blocks end at all times.
    jobs = [Job(DEFAULTS, context + number % BLOCK) for number in range(STREAMS)]
    step, seconds = offline.engine.step, []

    def timed_step() -> None:
        with MetaTime() as meta:
            started = time.perf_counter()
            done = step()
            elapsed = time.perf_counter() - started
        if done.tokens == len(done.work) == STREAMS:
            seconds.append(elapsed - meta.seconds)

    offline.engine.step = timed_step
    offline.run(jobs)
    steady = seconds[-STEPS - 2 : -2]  # Requests end in the last steps.
    assert len(steady) == STEPS
    return float(sum(steady) / STEPS)


def main() -> None:
    """Answers each context length on its stdin with the seconds of a step."""
    torch.set_num_threads(1)
    triton.JITFunction.run = lambda *_, **__: None
    offline = load(Path(sys.argv[1]))
    gc.freeze()
    for context in sys.stdin:
        print(step_seconds(offline, int(context)), flush=True)


if __name__ == "__main__":
    main()
