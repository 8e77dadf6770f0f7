"""Sampling on the device, running ahead and graphs, on C++ kernels whose bits are fixed."""

import itertools
from dataclasses import replace

import pytest
import torch

from tectum.decode.engine.speculator import Speculator
from tectum.decode.runner.graphs import PAD_SLOT_ID
from tectum.decode.runner.run_ahead import RunAhead
from tectum.models.loading import gpu_memory
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.sampling import Sampling
from tectum.runtime.errors import RequestError, StartupError
from tectum_kernels.cpu import CpuBackend
from tectum_kernels.gpu import GpuBackend
from tests.support.drafts import EAGER_TO_DRAFT, draft_from, were_accepted_and_rejected
from tests.support.offline import TINY_UNITS, Forced, Job, Offline
from tests.support.tiny_families import opt

GIB = 2**30
SAMPLINGS = [
    Sampling(60, temperature=0, top_logprobs=3),
    Sampling(50, top_k=7, seed=1),
    Sampling(33, top_p=0.6, temperature=0.7, top_logprobs=0, n=3),
    Sampling(64, min_p=0.1, top_k=30, top_p=0.9, repetition_penalty=1.5),
    Sampling(
        40, presence_penalty=1, frequency_penalty=0.5, logit_bias={3: 4.0}, temperature=1e-300
    ),
    Sampling(70, min_tokens=20, stop_token_ids=frozenset(range(40)), temperature=1e300),
    Sampling(6, n=2, use_beam_search=True),
    Sampling(30, grammar="forced", top_logprobs=1),
]


class AsIfOnDevice(CpuBackend):
    is_asynchronous = True
    replay_sizes = GpuBackend.replay_sizes  # So that most steps are padded.
    piecewise_sizes = (8, 16, 32)

    def record(self, step):
        step()
        return step

    def write_cache(self, keys, values, slots, pages):
        """The CPU's own steps have no padding, so its kernel refuses a slot of -1."""
        real = slots != PAD_SLOT_ID
        super().write_cache(keys[real], values[real], slots[real], pages)


def jobs_for(name, model):
    units, forced = [TINY_UNITS[name]], Forced(range(50, 80), model.spec.decoder.vocab_size)
    return [
        Job(
            sampling,
            5 + 3 * seed,
            units * (seed % 2),
            seed=seed,
            arrives_at=7 * (seed // 3),
            matcher=forced if sampling.grammar else None,
        )
        for seed, sampling in enumerate(SAMPLINGS)
    ]


def numbers(answers):
    tokens = [
        chosen.token for answer in answers for chosen in sorted(answer, key=lambda c: c.choice)
    ]
    ids = [(token.id, [i for i, _ in token.alternatives]) for token in tokens]
    return ids, [
        p for token in tokens for p in (token.logprob, *(p for _, p in token.alternatives))
    ]


@pytest.mark.parametrize("name", ["qwen3_vl", "mllama", "qwen3_5_moe", "gemma4"])
@pytest.mark.parametrize(
    "pool",
    [{}, {"blocks": 18, "states": 4}, {"blocks": 18, "states": 4, "swap_blocks": 999}],
    ids=["roomy", "recompute", "swap"],
)
def test_the_device_draws_the_hosts_tokens_while_it_runs_ahead(
    tiny, monkeypatch, caplog, name, pool
):
    model, taken, take = RegisteredModel(Checkpoint(tiny(name))), [], RunAhead.take
    expected = numbers(
        Offline(model, CpuBackend(torch.float32)).start(eager=True).run(jobs_for(name, model))
    )

    def counting(self, seats, continuations):
        logits = take(self, seats, continuations)
        if logits is not None:
            taken.extend(self._batch.last_rows[seats] % 16)
        return logits

    monkeypatch.setattr(RunAhead, "take", counting)
    ours = Offline(model, AsIfOnDevice(torch.float32)).start(**pool)
    ids, logprobs = numbers(ours.run(jobs_for(name, model)))
    assert ids == expected[0]
    assert logprobs == pytest.approx(expected[1], abs=1e-5)
    assert len(taken) > len(ids) / 2
    assert "could not be run ahead" not in caplog.text
    assert 0 in taken  # A row that opened a block.
    assert bool(sum(ours.engine.scheduler.preemptions.values())) == bool(pool)


@pytest.mark.parametrize("name", ["qwen3_vl", "mllama", "qwen3_5_moe", "gemma4"])
def test_drafts_between_steps_that_run_ahead_change_nothing(tiny, monkeypatch, caplog, name):
    model, taken, take = RegisteredModel(Checkpoint(tiny(name))), [], RunAhead.take
    offline, jobs = Offline(model, AsIfOnDevice(torch.float32)), jobs_for(name, model)
    expected = numbers(offline.start().run(jobs))

    def counting(self, seats, continuations):
        taken.append(take(self, seats, continuations))
        return taken[-1]

    def add_drafts(self, step, add_drafts=Speculator.add_drafts):
        if next(steps) % 4 == 0:
            add_drafts(self, step)

    steps = itertools.count()
    draft_from(monkeypatch, jobs)
    monkeypatch.setattr(RunAhead, "take", counting)
    monkeypatch.setattr(Speculator, "add_drafts", add_drafts)
    assert numbers(offline.start(speculative=EAGER_TO_DRAFT).run(jobs)) == expected
    assert were_accepted_and_rejected(offline.engine)
    assert any(logits is not None for logits in taken)
    assert "could not be run ahead" not in caplog.text


def test_the_pages_that_attention_may_read_hold_nothing_of_an_old_state(tiny, monkeypatch):
    """flash-attn reads past a sequence's end, where a state's halves could be NaN in 16 bits."""
    model, backend = RegisteredModel(Checkpoint(tiny("qwen3_5"))), AsIfOnDevice(torch.bfloat16)
    attend, largest = backend.paged_attention, []

    def checking(queries, pages, batch):
        if pages.head_size != model.spec.decoder.head_size:  # The tower's, on scratch pages.
            return attend(queries, pages, batch)
        ends = batch.key_ranges[batch.row_starts[1:] - 1, 1]
        used = batch.page_table[16 * torch.arange(batch.page_table.shape[1]) < ends[:, None]]
        for cache in (pages.keys, pages.values):
            by_page = cache.unflatten(1, (-1, backend.page_elements(16, pages.head_size)))
            largest.append(by_page[:, used].abs().max())
        return attend(queries, pages, batch)

    monkeypatch.setattr(backend, "paged_attention", checking)
    offline = Offline(model, backend).start(blocks=18, states=4, eager=True)
    offline.run(jobs_for("qwen3_5", model))
    assert torch.stack(largest).max() < 1e3


def test_a_nan_fails_its_request_when_it_is_drawn_on_the_device(tiny_llama):
    offline = Offline(RegisteredModel(Checkpoint(tiny_llama)), AsIfOnDevice(torch.float32)).start()
    offline.decoder._norm._weight[0] = torch.nan
    with pytest.raises(RequestError, match="a logit of nan"):
        offline.run([Job(Sampling(5, top_p=0.5), 4)])


@pytest.mark.parametrize(
    ("name", "is_native"), [("qwen3", True), ("opt", True), ("post-norm", False)]
)
def test_a_replayed_step_gives_the_bits_of_a_plain_one(tiny, tmp_path, name, is_native):
    folder = tiny(name) if is_native else opt(tmp_path, do_layer_norm_before=False)
    offline = Offline(RegisteredModel(Checkpoint(folder)), CpuBackend(torch.bfloat16))
    jobs = [Job(replace(SAMPLINGS[0], max_tokens=9 * seed + 9), 5, seed=seed) for seed in range(3)]
    assert offline.start(eager=True).run(jobs) == offline.start().run(jobs)
    recorded = offline.executor.graphs._graphs
    # torch's own work cannot be recorded, so such a model keeps its Python.
    assert {
        size: step.__name__ == "replay" for (size, _, _), step in recorded.items()
    } == dict.fromkeys([1, 2, 3], is_native)


def test_the_cache_gets_what_the_model_and_the_encoder_leave(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (50 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "max_memory_reserved", lambda _: 19 * GIB)
    assert gpu_memory.bytes_left("cuda", 0.75, 6 * GIB) == (60 - 20 - 6) * GIB
    assert gpu_memory.bytes_left("cuda", 1, 0) == 49 * GIB
    with pytest.raises(
        StartupError, match=r"utilization 0.3 allows 24GiB.* 20GiB and the encoder 6GiB"
    ):
        gpu_memory.bytes_left("cuda", 0.3, 6 * GIB)
