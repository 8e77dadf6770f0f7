"""Whatever a model keeps of a sequence, nothing that the scheduler does changes a bit of it."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from tectum.decode.runner.executor import Executor
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.sampling import Sampling
from tectum_kernels.cpu import CpuBackend
from tests.support.offline import TINY_UNITS, Job, Offline

SEEDED = Sampling(40, top_logprobs=3, seed=1)
RUNS = [
    "qwen3_5_moe-float32",
    "qwen3_5_moe-bfloat16",
    "qwen3_5_moe-bfloat16-fp8",
    "gemma3-float32",
    "gemma3-bfloat16",
    "gemma4_moe-float32",
    "gemma4_moe-bfloat16-fp8",
    "gemma4_e2b-bfloat16",
    "glm_ocr-bfloat16",
    "mllama-float32-fp8",
]


def by_choice(answers):
    return [sorted(tokens, key=lambda chosen: chosen.choice) for tokens in answers]


@pytest.fixture(scope="module", params=RUNS)
def offline(request, tiny):
    """Its `answers` are those to some jobs, on the latest engine that was started."""
    family, dtype, *fp8 = request.param.split("-")
    offline = Offline(RegisteredModel(Checkpoint(tiny(family))), CpuBackend(getattr(torch, dtype)))
    offline.start = partial(offline.start, fp8=bool(fp8))
    jobs = [
        Job(SEEDED, 37, [TINY_UNITS[family]] * 2, seed=0),
        Job(replace(SEEDED, n=3), 21, seed=1),
        Job(replace(SEEDED, n=2, use_beam_search=True), 30, seed=2),
        Job(SEEDED, 45, seed=3),
    ]
    offline.answers = lambda: by_choice(offline.run(jobs))
    offline.alone = by_choice(offline.start(eager=True).run([job])[0] for job in jobs)
    offline.prompt_lengths = [len(offline.plan(job).token_ids) for job in jobs]
    return offline


def test_in_a_batch_and_then_from_the_cache(offline):
    assert offline.start().answers() == offline.alone
    assert offline.engine.prompt_tokens["hit"] == 0
    assert offline.answers() == offline.alone
    granule = 1 if offline.spec.decoder.recurrent else 16  # A snapshot may be at any row.
    hits = [(length - 1) // granule * granule for length in offline.prompt_lengths]
    assert offline.engine.prompt_tokens["hit"] == sum(hits)


def test_in_tiny_chunks_and_in_other_blocks(offline):
    assert offline.start(tokens=3, block_size=48).answers() == offline.alone


@pytest.mark.parametrize(("how", "swap_blocks"), [("swap", 4096), ("recompute", 0)])
def test_after_preemption(offline, how, swap_blocks):
    offline.start(blocks=12, states=3, swap_blocks=swap_blocks)
    assert offline.answers() == offline.alone
    assert offline.engine.scheduler.preemptions[how] > 0


def test_when_batches_fail_after_writing_to_the_cache(offline, monkeypatch):
    def fail_if_wide(self, rows, compute_logits=Executor.compute_logits):
        if len(rows) > 3:
            failures.append(rows)
            raise MemoryError
        return compute_logits(self, rows)

    failures = []
    monkeypatch.setattr(Executor, "compute_logits", fail_if_wide)
    assert offline.start().answers() == offline.alone
    assert failures
