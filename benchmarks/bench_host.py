"""The host's time for a GPU's decode step, today and in the last release, in one run.

It needs no GPU: `no_kernels.py` runs the real engine and runner, on Qwen2.5-VL-7B's shapes and with
its default sampling, on a back end whose kernels do nothing.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.support.published import QWEN2_5_VL_7B
from tests.support.released import RELEASED, install

ROUNDS = 5
CONTEXTS = (500, 1500, 24000)
_WORKER = Path(__file__).with_name("no_kernels.py")


@contextlib.contextmanager
def worker(python: Path, tree: Path, model: Path) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        [python, "-P", _WORKER, model],
        env=os.environ | {"PYTHONPATH": str(tree)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process


def step_seconds(process: subprocess.Popen[str], context: int) -> float:
    assert process.stdout
    print(context, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main() -> None:
    release = install()
    before: dict[int, list[float]] = {context: [] for context in CONTEXTS}
    now: dict[int, list[float]] = {context: [] for context in CONTEXTS}
    with contextlib.ExitStack() as stack:
        model = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        QWEN2_5_VL_7B.write_configs(model)
        (model / "shapes.json").write_text(json.dumps(QWEN2_5_VL_7B.shapes()))
        old = stack.enter_context(worker(release.python, release.tree, model))
        new = stack.enter_context(worker(Path(sys.executable), _WORKER.parents[1], model))
        for number in range(ROUNDS):
            for context in CONTEXTS:
                now[context].append(step_seconds(new, context))
                if context < CONTEXTS[-1] or number == 0:  # The release takes a minute over that.
                    before[context].append(step_seconds(old, context))

    print(f"The host's time for a step of 256 streams, as the median of {ROUNDS} rounds")
    for context in CONTEXTS:
        ours, theirs = statistics.median(now[context]), statistics.median(before[context])
        print(
            f"{context:>6} tokens of context: {ours * 1e3:.2f} ms, and {theirs * 1e3:.1f} ms in "
            f"{RELEASED}: {ours / theirs:.3f} times"
        )
    growth = statistics.median(now[CONTEXTS[-1]]) / statistics.median(now[CONTEXTS[0]])
    print(f"At {CONTEXTS[-1]} tokens a step takes {growth:.2f} times as long as at {CONTEXTS[0]}")


if __name__ == "__main__":
    main()
