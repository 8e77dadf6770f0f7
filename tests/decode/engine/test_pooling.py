"""Requests that pool, among others that generate and take their blocks."""

import random

from tectum.decode.engine.events import Pooled, Tokens
from tectum.decode.engine.request import RequestStatus
from tectum.protocol.pooling import Pooling, PoolingMode
from tests.decode.engine.harness import Harness, plan_of, text, unit


def alone(plan, pooling):
    harness = Harness()
    request_id = harness.add(plan, 1, pooling=pooling)
    harness.finish(besides=[request_id])
    (pooled,) = harness.of(Pooled)
    return pooled.vector.tolist()


def test_only_the_last_tokens_mode_takes_its_prompt_from_the_cache():
    harness, plan = Harness(), plan_of(text(13))
    harness.add(plan)
    harness.finish()
    modes = (PoolingMode.LAST, PoolingMode.MEAN)
    ids = [harness.add(plan, 1, pooling=Pooling(mode)) for mode in modes]
    assert harness.step() == dict(zip(ids, [1, 13], strict=True))
    assert [pooled.cached_tokens for pooled in harness.of(Pooled)] == [12, 0]
    assert [pooled.vector[1] for pooled in harness.of(Pooled)] == [12, 6]  # The rows' numbers.


def test_chunks_and_preemption_neither_skip_a_row_nor_count_one_twice():
    interrupted = set()
    for seed in range(150):
        rng = random.Random(seed)
        harness = Harness(
            num_blocks=12, max_num_batched_tokens=rng.randint(3, 9), num_swap_blocks=seed % 2 * 12
        )
        pooled = []
        for _ in range(60):
            if rng.random() < 0.25:
                pieces = [text(rng.randint(1, 9), rng.randint(0, 1)), unit(seed), text(9)]
                plan = plan_of(*pieces[: rng.randint(1, 3)])
                if rng.random() < 0.5:
                    harness.add(plan, 20, priority=-rng.randint(0, 1))
                else:
                    pooling = Pooling(rng.choice(list(PoolingMode)))
                    pooled.append(harness.add(plan, 1, pooling=pooling))
            harness.deliver()
            harness.step()
            interrupted |= {r.status for r in harness.engine.requests if r.pooler}
        harness.finish(besides=pooled)
        for request_id in pooled:
            plan, sampling = harness.jobs[request_id]
            (event,) = harness.of(Pooled, request_id)
            assert event.vector.tolist() == alone(plan, sampling.pooling), f"seed {seed}"
            assert (harness.error(request_id), harness.of(Tokens, request_id)) == (None, [])
    assert interrupted == set(RequestStatus)
