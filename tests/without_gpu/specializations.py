"""Records which variants of our Triton kernels a workload asks for, and compiles and runs none.

Triton compiles a kernel anew for each set of constants, for an integer that is 1, a multiple of 16
or too large for 32 bits, and for a pointer that is or is not aligned to 16 bytes. The keys here
come from its own binder, so they differ exactly where its cache's keys would.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature


@dataclass(frozen=True)
class Specialization:
    kernel: str
    arguments: tuple[tuple[str, str], ...]  # Each parameter, and what the compiler is told of it.
    options: str


@contextmanager
def recorded_launches() -> Iterator[list[Specialization]]:
    """Each launch inside the block joins this list in place of running.

    Tensors may be on the meta device, or on the host, where a kernel's output stays unwritten.
    """
    launches = []

    def record(kernel, *arguments, grid, warmup, **keywords):
        bound, kinds, options = _binder(kernel)(*arguments, **keywords)
        described = tuple(zip(bound, map(str, kinds), strict=True))
        launches.append(Specialization(kernel.__name__, described, str(options)))

    with mock.patch.object(triton.JITFunction, "run", record):
        yield launches


def cold_launches(warm_up: list[Specialization], workload: list[Specialization]) -> list[str]:
    """What `workload` would compile after `warm_up`, and how it differs from the nearest there."""
    warm, cold = set(warm_up), []
    for launch in dict.fromkeys(workload):
        if launch in warm:
            continue
        own = {*launch.arguments, ("options", launch.options)}
        differences = [
            own - {*other.arguments, ("options", other.options)}
            for other in warm
            if other.kernel == launch.kernel
        ]
        reason = sorted(min(differences, key=len)) if differences else "never launched"
        cold.append(f"{launch.kernel}: {reason}")
    return cold


@functools.cache
def _binder(kernel):
    backend = make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(kernel.signature, kernel.params, backend)
