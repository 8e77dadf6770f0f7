"""Serve one model with `tectum serve` and random weights, and measure it under each load."""

import argparse
import asyncio
import contextlib
import gc
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import uvloop

from benchmarks.bench_gpu.ceilings import measure_ceilings
from benchmarks.bench_gpu.dummy_models import MODELS
from benchmarks.bench_gpu.loads import Loads, LoadSizes
from benchmarks.bench_gpu.meters import Meters, nvml_utilization
from benchmarks.bench_gpu.options import add_serving_options
from tectum.runtime.addresses import free_ports
from tectum.runtime.http_get import http_get

_SMOKE_SIZES = LoadSizes(
    seconds=0,
    settle_seconds=0,
    prompt_tokens=8,
    prefill_tokens=64,
    streams_beside_media=2,
    photo=(96, 64),
    video=(64, 64),
    video_seconds=2,
    seconds_between_media=0,
)
_SPARE_SECONDS = 45  # For a load, beyond those that are measured.
_STOP_SECONDS = 8
_LOG_LINES = 60


@contextlib.contextmanager
def serving(folder: Path, flags: Sequence[str], log: Path) -> Iterator[tuple[int, int]]:
    """Yields the port and the process id of a server that is ready."""
    port, grpc_port = free_ports(2)
    command = [sys.executable, "-P", "-m", "tectum", "serve", str(folder), "--load-format=dummy"]
    command += ["--exit-with-stdin", f"--port={port}", f"--grpc-port={grpc_port}", *flags]
    with log.open("w") as output:
        server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output)
    try:
        while not http_get(f"127.0.0.1:{port}", "/readyz"):
            if server.poll() is not None:
                sys.exit("the server did not start")
            time.sleep(0.1)
        yield port, server.pid
    finally:
        server.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(_STOP_SECONDS)
        server.kill()


async def run_loads(loads: Loads, names: Sequence[str], seconds: float) -> list[str]:
    """Returns those that failed."""
    failed = []
    for name in names:
        try:
            async with asyncio.timeout(seconds + _SPARE_SECONDS):
                await loads.run(name)
        except Exception as error:
            cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            print(f"the load {name} failed: {''.join(traceback.format_exception(cause, limit=-2))}")
            failed.append(name)
    return failed


def measure(options: argparse.Namespace, flags: list[str], scratch: Path, log: Path) -> None:
    model, sizes = MODELS[options.model], LoadSizes(options.seconds)
    if options.smoke:
        model, sizes = model.tiny(), replace(_SMOKE_SIZES, seconds=options.seconds)
    sizes = replace(sizes, prompt_tokens=options.prompt_tokens or sizes.prompt_tokens)
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        name, gpu_busy = gpu.name, nvml_utilization(str(gpu.uuid))
        ceilings = measure_ceilings(torch.device("cuda", 0), 8192)
        torch.cuda.empty_cache()
    else:
        name, gpu_busy, ceilings = "CPU", None, measure_ceilings(torch.device("cpu"), 64)
        flags = ["--kernels=reference", "--threads=1", *flags]  # They need no build.
    print(
        f"{name}, torch {torch.__version__}: bandwidth {ceilings.bytes_per_second / 1e9:.0f} GB/s, "
        f"matrix rate {ceilings.flop_per_second / 1e12:.0f} TFLOP/s"
    )
    print(
        f"{model.name}: a step reads {model.step_bytes / 1e9:.2f} GB; "
        f"prompts of {sizes.prompt_tokens} tokens; {model.sampling}; flags {flags}"
    )

    folder = model.write(scratch / "model")
    gc.freeze()  # A collection of torch's objects would look like a pause of the server.
    started = time.monotonic()
    with serving(folder, flags, log) as (port, pid):
        print(f"ready after {time.monotonic() - started:.1f} s")
        loads = Loads(port, model, sizes, ceilings, Meters(port, pid, gpu_busy))
        failed = uvloop.run(run_loads(loads, options.loads, sizes.seconds))
    if failed:
        sys.exit(f"failed loads: {', '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", choices=MODELS)
    add_serving_options(parser)
    options, flags = parser.parse_known_args()
    if not (options.smoke or torch.cuda.is_available()):
        sys.exit("torch finds no GPU")
    with tempfile.TemporaryDirectory() as scratch:
        log = (options.logs or Path(scratch)) / f"{options.model}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text("")
        try:
            measure(options, flags, Path(scratch), log)
        except BaseException:
            lines = log.read_text(errors="replace").splitlines()
            print("the services' log ends:", *lines[-_LOG_LINES:], sep="\n")
            raise


if __name__ == "__main__":
    main()
