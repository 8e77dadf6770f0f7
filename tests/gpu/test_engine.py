"""Each family through the engine, against the reference back end in float32."""

import functools
import runpy
from dataclasses import replace

import pytest
import torch

from tectum.decode.runner.dummy_steps import profile_run
from tectum.decode.runner.kv_layout import KvLayout
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.sampling import Sampling
from tectum_kernels.reference import ReferenceBackend
from tests.support import fine_tunes, quantized, tiny_families
from tests.support.drafts import EAGER_TO_DRAFT, draft_from, were_accepted_and_rejected
from tests.support.offline import TINY_UNITS, Forced, Job, Offline

FAMILIES = tiny_families.FAMILIES | {"smolvlm": tiny_families.smolvlm}
# These are quantized, and have an adapter.
WITH_EXPERTS = functools.partial(
    tiny_families.qwen3_5_moe, experts="modules", moe_intermediate_size=64
)
IN_ACTIVATION_ORDER = functools.partial(quantized.gptq, desc_act=True)
QUANTIZED = {
    "awq": (tiny_families.qwen2, fine_tunes.awq),
    "awq_moe": (WITH_EXPERTS, fine_tunes.awq),
    "fp8": (tiny_families.qwen2, quantized.block_fp8),
    "fp8_moe": (WITH_EXPERTS, quantized.block_fp8),
    "gptq": (tiny_families.qwen2, IN_ACTIVATION_ORDER),
    "gptq_moe": (WITH_EXPERTS, IN_ACTIVATION_ORDER),
}
# The interpreter is slow, so it takes each kind of layer once.
INTERPRETED = {
    ("qwen3_vl", torch.float32, False),
    ("mllama", torch.float16, True),
    ("awq", torch.float32, False),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def checkpoint(name):
        """The model, and an adapter for it."""
        folder = tmp_path_factory.mktemp(name)
        if name in FAMILIES:
            return RegisteredModel(Checkpoint(FAMILIES[name](folder))), {}
        build, quantize = QUANTIZED[name]
        source = build(folder / "source")
        adapters = {"mine": fine_tunes.plain_adapter(source, folder / "adapter")}
        return RegisteredModel(Checkpoint(quantize(source, folder)[0])), adapters

    return checkpoint


def logprobs(answers):
    return torch.tensor([chosen.token.logprob for tokens in answers for chosen in tokens])


def token_ids(tokens):
    return [chosen.token.id for chosen in tokens]


@pytest.mark.parametrize("name", [*FAMILIES, *QUANTIZED])
@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_a_mixed_batch_matches(backend, checkpoint, name, eager):
    if backend.device.type != "cuda" and (name, backend.dtype, eager) not in INTERPRETED:
        pytest.skip("it needs a GPU")
    compare_a_mixed_batch(backend, checkpoint, name, eager)


@pytest.mark.slow  # For the interpreter. On a GPU the test above has these cases.
@pytest.mark.parametrize(
    ("name", "dtype", "eager"),
    [
        ("qwen3_5_moe", torch.float32, False),
        ("awq_moe", torch.float16, True),
        ("fp8_moe", torch.float32, False),
        ("gptq", torch.float32, False),
        ("gemma4_moe", torch.float32, False),
        ("gemma4_e2b", torch.float32, False),
    ],
)
def test_the_other_kinds_of_layer_match(backend, checkpoint, name, eager):
    compare_a_mixed_batch(backend, checkpoint, name, eager)


@pytest.mark.parametrize("dtype", [torch.float32])
@pytest.mark.parametrize("name", ["qwen2", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_an_fp8_cache_errs_no_more_than_the_references(backend, checkpoint, name):
    """A last bit may round a key to another code, so the two sides need not agree closely."""
    model, _ = checkpoint(name)
    sampling = Sampling(4, temperature=0, top_logprobs=0, grammar="forced")

    def run(side, fp8):
        job = Job(sampling, 30, matcher=Forced(range(40, 45), model.spec.decoder.vocab_size))
        return logprobs(Offline(model, side).start(fp8=fp8).run([job]))

    reference = ReferenceBackend(torch.float32)
    exact = run(reference, False)
    assert 0 < (run(backend, True) - exact).norm() < 2 * (run(reference, True) - exact).norm()


def route_to_every_expert(side):
    """In 16 bits a near tie may go to either expert, which changes far more than rounding does.

    With no choice to make, only the arithmetic is compared. float32 checks the choices.
    """
    route = side.route
    side.route = lambda logits, _, **options: route(logits, logits.shape[1], **options)


def compare_a_mixed_batch(backend, checkpoint, name, eager):
    on_gpu = backend.device.type == "cuda"
    model, adapters = checkpoint(name)
    sampling = Sampling(40 if on_gpu else 4, temperature=0, top_logprobs=0)
    units = [TINY_UNITS[name]] if name in TINY_UNITS else []
    jobs = [
        Job(sampling, 14),
        Job(sampling, 5, units, next(iter(adapters), ""), 1),
        Job(sampling, 4, seed=2),
    ]

    def run(side, jobs):
        if backend.dtype is not torch.float32:
            route_to_every_expert(side)
        return Offline(model, side, adapters=adapters).start(tokens=24, eager=eager).run(jobs)

    exact = run(ReferenceBackend(torch.float32), jobs)
    if backend.dtype is torch.float32:
        ours = run(backend, jobs)
        assert [*map(token_ids, ours)] == [*map(token_ids, exact)]
        torch.testing.assert_close(logprobs(ours), logprobs(exact), rtol=0, atol=1e-3)
        return
    forced = [
        replace(
            job,
            sampling=replace(sampling, grammar="forced"),
            matcher=Forced(token_ids(tokens), model.spec.decoder.vocab_size),
        )
        for job, tokens in zip(jobs, exact, strict=True)
    ]
    ours, rounded = (
        logprobs(run(side, forced)) - logprobs(exact)
        for side in (backend, ReferenceBackend(backend.dtype))
    )
    # The reference rounds each layer's result once. A GPU also rounds each product.
    assert ours.norm() < 3 * rounded.norm()


@pytest.mark.parametrize("swap_blocks", [0, 64], ids=["recompute", "swap"])
@pytest.mark.parametrize("dtype", [torch.float32])
@pytest.mark.parametrize("name", ["mllama", "qwen3_5_moe"])
def test_preempted_and_forked_requests_match(backend, checkpoint, swap_blocks, name):
    if backend.device.type != "cuda":
        pytest.skip("it needs a GPU")
    model, _ = checkpoint(name)
    jobs = [
        Job(
            Sampling(60, n=1 + seed % 2, temperature=0),
            9,
            [TINY_UNITS[name]] * (seed < 3),
            seed=seed,
        )
        for seed in range(6)
    ]
    exact = Offline(model, ReferenceBackend(torch.float32)).start().run(jobs)
    small = Offline(model, backend).start(blocks=16, swap_blocks=swap_blocks, states=2)
    assert small.run(jobs) == exact
    assert small.engine.scheduler.preemptions["swap" if swap_blocks else "recompute"]


@pytest.mark.parametrize("dtype", [torch.float32])
@pytest.mark.parametrize(
    "name",
    ["qwen2", *(pytest.param(n, marks=pytest.mark.slow) for n in ("mllama", "qwen3_5", "gemma3"))],
)
def test_right_and_wrong_drafts_leave_the_answer_as_it_is(backend, checkpoint, monkeypatch, name):
    model, _ = checkpoint(name)
    max_tokens = 40 if backend.device.type == "cuda" else 7
    sampling = Sampling(max_tokens, temperature=0, top_logprobs=0, frequency_penalty=1)
    jobs = [Job(sampling, 13, [TINY_UNITS[name]] if name == "mllama" else [])]
    exact = Offline(model, ReferenceBackend(torch.float32)).start().run(jobs)
    draft_from(monkeypatch, jobs, wrong_every=5)
    offline = Offline(model, backend).start(speculative=EAGER_TO_DRAFT)
    ours = offline.run(jobs)
    assert [*map(token_ids, ours)] == [*map(token_ids, exact)]
    torch.testing.assert_close(logprobs(ours), logprobs(exact), rtol=0, atol=1e-3)
    assert were_accepted_and_rejected(offline.engine)


@pytest.mark.parametrize("dtype", [torch.float32])
def test_the_step_that_sizes_the_cache_runs_with_an_adapter_too(backend, checkpoint):
    model, adapters = checkpoint("awq")
    decoder = Offline(model, backend, adapters=adapters).decoder
    steps, embed = [], decoder.embed
    decoder.embed = lambda batch: steps.append(batch) or embed(batch)
    layout = KvLayout(decoder.spec, decoder.backend, 16)
    profile_run(decoder, layout, DecodeLimits(64, 2, 5, 16, 0, 0), 0, eager=True)
    assert [(len(s.token_ids), bool(s.adapters)) for s in steps] == [(6, False), (6, True)]


def test_the_benchmark_runs_on_small_shapes(monkeypatch, capsys):
    """As a command, but in this process, so that it has no more packages than these tests do."""
    monkeypatch.setattr("sys.argv", ["bench_gpu", "--smoke"])
    runpy.run_module("benchmarks.bench_gpu.kernels", run_name="__main__")
    assert "of the measured bandwidth" in capsys.readouterr().out
