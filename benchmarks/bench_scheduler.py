"""Time the scheduling of one step with 256 requests running and 10,000 waiting."""

import statistics
import time

import numpy as np

from tectum.decode.engine.block_tables import KvCacheManager
from tectum.decode.engine.embedding_window import EmbeddingWindow
from tectum.decode.engine.pacing import PrefillPacer
from tectum.decode.engine.request import Request
from tectum.decode.engine.scheduler import Scheduler
from tectum.decode.engine.step import Chunk
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.place import Place
from tectum.protocol.plan import Plan, consecutive_positions
from tectum.protocol.sampling import Sampling

RUNNING, STEPS = 256, 1000
LIMITS = DecodeLimits(
    max_model_len=8192,
    max_num_seqs=RUNNING,
    max_num_batched_tokens=8192,
    block_size=16,
    num_blocks=65536,
    window_bytes=2**26,
)


def scheduling_seconds(waiting: int) -> list[float]:
    kv = KvCacheManager(LIMITS, 0)
    window = EmbeddingWindow(LIMITS.window_bytes, lambda _: None)
    scheduler = Scheduler(LIMITS, 1, kv, window, PrefillPacer(0, LIMITS.max_num_batched_tokens))
    random = np.random.default_rng(0)
    for number in range(RUNNING + waiting):
        prompt = random.integers(0, 50_000, random.integers(100, 500), dtype=np.int32)
        plan = Plan(prompt, consecutive_positions(len(prompt)))
        scheduler.add(Request(number, plan, Sampling(4096), Place(number), LIMITS))

    seconds: list[float] = []
    while len(seconds) < STEPS:
        started = time.perf_counter()
        step = scheduler.schedule()
        elapsed = time.perf_counter() - started
        if len(step.work) == RUNNING:
            assert step.waits.total() == waiting
            seconds.append(elapsed)
        for request, chunks in step.work.items():
            scheduler.commit(request, chunks)
            if isinstance(chunks[0], Chunk) and chunks[0].samples:
                request.append(chunks[0].sequence, 1)
    return seconds


def main() -> None:
    print(f"Scheduling a step with {RUNNING} running, over {STEPS} steps")
    medians = []
    for waiting in (0, 10_000):
        seconds = scheduling_seconds(waiting)
        medians.append(statistics.median(seconds))
        slow = statistics.quantiles(seconds, n=100)[-1]
        print(f"{waiting:>6} waiting: median {medians[-1] * 1e3:.3f} ms, p99 {slow * 1e3:.3f} ms")
    print(f"ratio of medians: {medians[1] / medians[0]:.2f}")


if __name__ == "__main__":
    main()
