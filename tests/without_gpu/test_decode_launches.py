"""What decode asks of a GPU once it is ready: no compiling, few idle programs, small uploads."""

import itertools
import statistics

import pytest
import torch
import triton

from tectum.decode.runner.dummy_steps import warm_up
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.sampling import Sampling
from tectum.runtime.arithmetic import ceil_div
from tectum_kernels import KvPages, PagedBatch
from tectum_kernels.gpu import GpuBackend
from tests.support import fine_tunes
from tests.support.offline import TINY_UNITS, Forced, Job
from tests.without_gpu.meta_engine import META, MetaEngine
from tests.without_gpu.specializations import cold_launches, recorded_launches

SAMPLINGS = [
    Sampling(3, temperature=0),
    Sampling(9, top_k=5, top_p=0.9, presence_penalty=1),
    Sampling(5, repetition_penalty=1.05, top_logprobs=2, logit_bias={3: 1.0}),
    Sampling(1),
]


def varied_jobs(name, vocab_size):
    """Lone requests, and then a crowd: short and long, with and without units and an adapter."""
    units = [TINY_UNITS[name]] if name in TINY_UNITS else []
    lengths_and_arrivals = zip([4, 150, 17, 33, 5, 70, 16], [0, 4, 18, 18, 19, 19, 21], strict=True)
    jobs = [
        Job(SAMPLINGS[n % 4], length, units * (n % 3), "mine" * (n % 2), n, arrives_at)
        for n, (length, arrives_at) in enumerate(lengths_and_arrivals)
    ]
    return [*jobs, Job(Sampling(2, grammar="any"), 6, matcher=Forced([0, 0, 0], vocab_size))]


@pytest.mark.parametrize(
    ("name", "eager"),
    [
        ("qwen2_5_vl", False),
        ("qwen3_5_moe", False),
        ("gemma4_e2b", False),
        ("mllama", True),
        ("awq", True),
    ],
)
def test_a_varied_workload_needs_no_kernel_that_the_warm_up_did_not(tiny, tmp_path, name, eager):
    folder = tiny("qwen2" if name == "awq" else name)
    adapters = {"mine": fine_tunes.plain_adapter(folder, tmp_path / "adapter")}
    if name == "awq":
        folder = fine_tunes.awq(folder, tmp_path)[0]
    model = RegisteredModel(Checkpoint(folder))
    with recorded_launches():
        # The cache is so large that its strides need 64 bits.
        engine = MetaEngine(model, adapters).start(
            tokens=48, sequences=4, blocks=2**18, block_size=1024, eager=eager
        )
    with recorded_launches() as warm:
        warm_up(engine.executor, engine.engine.config.limits)
    with recorded_launches() as workload:
        engine.run(varied_jobs(name, model.spec.decoder.vocab_size))
    assert {"_attend", "_draw_token", "_lora_expand"} <= {launch.kernel for launch in workload}
    assert cold_launches(warm, workload) == []


def test_steps_with_prefills_and_adapters_replay_graphs(tiny, tmp_path, monkeypatch):
    folder = tiny("qwen2_5_vl")
    adapters = {"mine": fine_tunes.plain_adapter(folder, tmp_path / "adapter")}
    model = RegisteredModel(Checkpoint(folder))
    with recorded_launches():
        engine = MetaEngine(model, adapters).start(tokens=48, sequences=4)
        engine.executor.capture_graphs()
        monkeypatch.setattr(engine.backend, "record", None)
        monkeypatch.setattr(type(engine.decoder), "__call__", None)  # The step without graphs.
        answers = engine.run(jobs := varied_jobs("qwen2_5_vl", model.spec.decoder.vocab_size))
    assert [*map(len, answers)] == [job.sampling.max_tokens for job in jobs]


def test_what_a_decode_step_uploads_does_not_depend_on_the_context(tiny, monkeypatch):
    def bytes_of_decodes(context):
        transfers, sizes = engine.backend.transfers, []
        upload, step = type(transfers).upload, engine.start(context=2048, tokens=2048).engine.step

        def counting(tensor):
            sizes[-1] += tensor.nbytes
            return upload(transfers, tensor)

        monkeypatch.setattr(transfers, "upload", counting)
        engine.engine.step = lambda: sizes.append(0) or step()
        engine.run([Job(Sampling(40, repetition_penalty=1.05), context)])
        monkeypatch.undo()
        return sizes[2:]  # After the prefill, and the decode that fills the seat.

    with recorded_launches():
        engine = MetaEngine(RegisteredModel(Checkpoint(tiny("qwen2"))))
        assert bytes_of_decodes(16) == bytes_of_decodes(1600)


@pytest.mark.parametrize(
    "spans",
    [
        [(0, 8192), *[(1500, 1501)] * 255],
        [(24000, 24001), *[(500 + n, 501 + n) for n in range(255)]],
        [(n, n + 2) for n in range(256)],
        [(1500, 1501)],
    ],
    ids=["a prefill among decodes", "a video among decodes", "short prefills", "one stream"],
)
def test_at_least_half_of_attentions_programs_have_work(monkeypatch, spans):
    """On Qwen2.5-VL-7B's heads. tests/gpu checks that the programs do all of the work."""
    grids = []

    def record(kernel, *arguments, grid, warmup, **constants):
        if kernel.__name__ == "_attend":
            grids.append(
                (grid[0], dict(zip(kernel.arg_names, arguments, strict=False)) | constants)
            )

    monkeypatch.setattr(triton.JITFunction, "run", record)
    rows = [end - start for start, end in spans]
    starts = torch.tensor([0, *itertools.accumulate(rows)], dtype=torch.int32)
    ranges = torch.empty(sum(rows), 2, dtype=torch.int32)
    batch = PagedBatch(starts, ranges, ranges, max(rows), decodes=rows.count(1))
    backend = GpuBackend(torch.bfloat16, META)
    queries, cache = (
        torch.empty(n, 28 * 128, dtype=backend.dtype, device=META) for n in (sum(rows), 4)
    )
    backend.paged_attention(queries, KvPages(cache, cache, 16, 128), batch)

    assert len(grids) == len({count == 1 for count in rows})
    for programs, given in grids:
        if given["parts"] is None:
            tasks = sum(ceil_div(7 * count, given["BLOCK_M"]) for count in rows if count > 1)
        else:
            keys = [end for start, end in spans if end - start == 1]
            split = max(16, ceil_div(sum(keys), given["shares"]))
            assert split < 1.5 * statistics.median(keys)  # The video slows no program.
            tasks = sum(ceil_div(count, split) for count in keys)
        assert 4 * tasks <= programs <= 2 * 4 * tasks
