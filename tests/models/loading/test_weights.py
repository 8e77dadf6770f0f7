import pytest
import torch

from tectum.models.loading import weights
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.runtime.errors import StartupError
from tectum.runtime.settings import Settings
from tectum_kernels import Int8Weight, cpu
from tectum_kernels.gpu import GpuBackend


@pytest.fixture
def open_weights(tiny_vlm):
    threads = torch.get_num_threads()
    model = RegisteredModel(Checkpoint(tiny_vlm))
    yield lambda for_tower, **flags: weights.open_weights(
        model, Settings(**flags), for_tower=for_tower
    )
    torch.set_num_threads(threads)


@pytest.mark.parametrize("for_tower", [False, True])
@pytest.mark.parametrize("flag", ["quantization", "encoder_quantization"])
def test_each_flag_rounds_only_its_own_half_of_the_model(open_weights, flag, for_tower):
    loader, identity = open_weights(for_tower, **{flag: "int8"})
    is_rounded = isinstance(loader.rounded(torch.ones(1, 64)), Int8Weight)
    assert is_rounded == (for_tower == (flag == "encoder_quantization"))
    assert identity.encoder_quantization == ("int8" if is_rounded and for_tower else "")


def test_an_int8_tower_is_refused_on_a_gpu(open_weights, monkeypatch):
    gpu = GpuBackend(torch.bfloat16, torch.device("meta"))
    monkeypatch.setattr(weights, "choose_backend", lambda *_: gpu)
    with pytest.raises(StartupError, match="--encoder-quantization int8 is for CPUs"):
        open_weights(True, encoder_quantization="int8")


@pytest.mark.parametrize("build", cpu.instruction_sets())
def test_a_build_without_an_8_bit_dot_product_gets_a_notice(open_weights, caplog, build):
    open_weights(True, encoder_quantization="int8", kernels=build)
    assert ("gains less" in caplog.text) == (build in ("avx2", "avx512", "neon", "portable"))
