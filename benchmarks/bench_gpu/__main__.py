"""Measure serving, and then the kernels, on a GPU.

Each part has its own process and a time limit, so one that fails or hangs hides no other.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time

from benchmarks.bench_gpu.options import KERNEL_PARTS, SERVING_PARTS, add_serving_options


def run_part(part: str, arguments: list[str], timeout: float) -> bool:
    """Whether it succeeded. Nothing that it started outlives it."""
    module = "serving" if part in SERVING_PARTS else "kernels"
    command = [sys.executable, "-u", "-m", f"{__package__}.{module}", part, *arguments]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0)
    try:
        return process.wait(timeout) == 0
    except subprocess.TimeoutExpired:
        print(f"{part} took over {timeout:g} s (--timeout)", flush=True)
        return False
    finally:
        process.send_signal(signal.SIGINT)  # It then prints where it was, and the services' log.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def main() -> None:
    parts = (*SERVING_PARTS, *KERNEL_PARTS)
    parser = argparse.ArgumentParser(
        "make bench-gpu",
        description=__doc__,
        epilog="Any other flag goes to `tectum serve`, written as --flag=value.",
        allow_abbrev=False,
    )
    parser.add_argument("--only", nargs="+", action="extend", choices=parts, help="these parts")
    parser.add_argument("--timeout", type=float, default=420, help="the seconds for each part")
    _, serving_arguments = parser.parse_known_args(
        [word for word in sys.argv[1:] if word not in ("-h", "--help")]
    )
    add_serving_options(parser)
    options, _ = parser.parse_known_args()

    failed = []
    for part in options.only or parts:
        started = time.monotonic()
        print(f"== {part}", flush=True)
        arguments = serving_arguments if part in SERVING_PARTS else ["--smoke"] * options.smoke
        if not run_part(part, arguments, options.timeout):
            failed.append(part)
        print(f"== {part} took {time.monotonic() - started:.0f} s\n", flush=True)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
