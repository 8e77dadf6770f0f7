import pytest
import torch

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.protocol.sampling import Sampling
from tectum_kernels.cpu import CpuBackend
from tests.support.offline import Job, Offline


@pytest.mark.parametrize(
    "name",
    ["qwen3_5", "qwen3_5_moe", "qwen3_vl_moe", "qwen3_moe", "gemma3", "gemma4_e2b", "gemma4_moe"],
)
def test_decode_steps_are_replayed_without_python_and_give_the_same_bits(tiny, monkeypatch, name):
    offline = Offline(RegisteredModel(Checkpoint(tiny(name))), CpuBackend(torch.bfloat16))
    run_layers, rows_run = offline.decoder.run_layers, []

    def counted(residual, *rest):
        rows_run.append(len(residual))
        run_layers(residual, *rest)

    def answer(eager):
        rows_run.clear()
        job = Job(Sampling(12, temperature=0, top_logprobs=2), text_tokens=9)
        return offline.start(eager=eager).run([job]), rows_run.count(1)

    monkeypatch.setattr(offline.decoder, "run_layers", counted)
    (eager, eager_steps), (replayed, captures) = answer(eager=True), answer(eager=False)
    assert (eager_steps, captures) == (11, 1)
    assert replayed == eager
