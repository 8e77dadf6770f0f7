"""On the real runner, drafts change no bit of an answer, whether they are right or wrong."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.plan import OPEN_END, Plan, consecutive_positions
from tectum.protocol.sampling import Sampling
from tectum_kernels.cpu import CpuBackend
from tests.support import fine_tunes
from tests.support.drafts import EAGER_TO_DRAFT, draft_from, were_accepted_and_rejected
from tests.support.offline import TINY_UNITS, Forced, Job, Offline

SEEDED = Sampling(40, top_logprobs=3, seed=1)
SAMPLINGS = [
    replace(SEEDED, temperature=0),
    replace(SEEDED, n=2, top_p=0.8, repetition_penalty=1.5, frequency_penalty=0.5),
    Sampling(40, logit_bias={3: 4.0}, min_tokens=20, stop_token_ids=frozenset(range(40))),
    replace(SEEDED, max_tokens=30, grammar="forced"),
]


def by_choice(answers):
    return [sorted(tokens, key=lambda chosen: chosen.choice) for tokens in answers]


@pytest.mark.parametrize(
    "run",
    [
        "qwen3_vl-bfloat16",
        "qwen3_5_moe-bfloat16",
        "qwen3_5-float32-fp8",
        "gemma4_e2b-bfloat16",
        "mllama-float32",
    ],
)
def test_every_cache_group_gives_the_same_tokens_and_logprobs(tiny, monkeypatch, run):
    name, dtype, *fp8 = run.split("-")
    offline = Offline(RegisteredModel(Checkpoint(tiny(name))), CpuBackend(getattr(torch, dtype)))
    forced = Forced(range(50, 80), offline.spec.decoder.vocab_size)
    jobs = [
        Job(sampling, 9 + 5 * seed, [TINY_UNITS[name]] * (seed % 2), seed=seed)
        for seed, sampling in enumerate(SAMPLINGS)
    ]
    jobs[-1].matcher = forced
    expected = by_choice(offline.start(fp8=bool(fp8)).run(jobs))
    draft_from(monkeypatch, jobs)
    for pool in ({}, {"blocks": 11, "states": 4}):
        offline.start(fp8=bool(fp8), speculative=EAGER_TO_DRAFT, **pool)
        assert by_choice(offline.run(jobs)) == expected
        assert were_accepted_and_rejected(offline.engine)
        assert bool(offline.engine.scheduler.preemptions) == bool(pool)
        offline.engine.scheduler.check()


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5", "gemma3"])
def test_a_later_turn_finds_only_accepted_rows_in_the_prefix_cache(tiny, monkeypatch, name):
    offline = Offline(RegisteredModel(Checkpoint(tiny(name))), CpuBackend(torch.bfloat16))
    first, second = Job(SEEDED, 9), Job(replace(SEEDED, max_tokens=4), 50)
    token_ids = np.arange(50, dtype=np.int32)

    def plan(job):
        positions = consecutive_positions(job.text_tokens).repeat(
            offline.spec.decoder.position_axes, 0
        )
        return Plan(token_ids[: job.text_tokens].copy(), positions, branch_points=(OPEN_END,))

    monkeypatch.setattr(offline, "plan", plan)
    (answer,) = offline.start().run([first])
    token_ids[9:49] = [chosen.token.id for chosen in answer]
    expected = offline.start().run([second])
    draft_from(monkeypatch, [first, second])
    offline.start(speculative=EAGER_TO_DRAFT).run([first])
    assert were_accepted_and_rejected(offline.engine)
    assert offline.run([second]) == expected
    assert offline.engine.prompt_tokens["hit"] == 48


def test_ngrams_draft_for_an_adapter_up_to_the_end_of_the_context(tiny, tmp_path):
    adapters = {"mine": fine_tunes.plain_adapter(tiny("qwen2"), tmp_path)}
    model = RegisteredModel(Checkpoint(tiny("qwen2")))
    offline = Offline(model, CpuBackend(torch.bfloat16), adapters=adapters)
    two_tokens = replace(SEEDED, max_tokens=55, logit_bias={5: 100.0, 6: 100.0}, temperature=5)
    jobs = [Job(two_tokens, 9, adapter="mine"), Job(two_tokens, 9, seed=1)]
    expected = offline.start(context=64).run(jobs)
    assert offline.start(context=64, speculative=EAGER_TO_DRAFT).run(jobs) == expected
    assert were_accepted_and_rejected(offline.engine)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5", "gemma3"])
def test_steps_with_drafts_are_replayed_without_python(tiny, monkeypatch, name):
    offline = Offline(RegisteredModel(Checkpoint(tiny(name))), CpuBackend(torch.bfloat16))
    jobs = [Job(SEEDED, 9)]
    offline.start(sequences=1).run(jobs)
    draft_from(monkeypatch, jobs)
    run_layers, rows_run = offline.decoder.run_layers, []

    def counted(residual, *rest):
        rows_run.append(len(residual))
        run_layers(residual, *rest)

    monkeypatch.setattr(offline.decoder, "run_layers", counted)
    offline.start(sequences=1, speculative=EAGER_TO_DRAFT).run(jobs)
    assert rows_run.count(6) == 1 < offline.engine.speculated["drafts"]
