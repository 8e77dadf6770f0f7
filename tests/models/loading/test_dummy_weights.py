"""--load-format dummy: every family runs from its configs alone."""

import math
import shutil

import pytest
import torch

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.dummy_weights import DummyWeights
from tectum.models.loading.weights import open_weights
from tectum.models.registry import RegisteredModel
from tectum.protocol.sampling import Sampling
from tectum.runtime.errors import StartupError
from tectum.runtime.settings import Settings
from tectum_kernels.reference import ReferenceBackend
from tests.support.offline import TINY_UNITS, Job, Offline
from tests.support.published import PUBLISHED
from tests.support.tiny_families import FAMILIES

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_finite_logprobs_without_weight_files(tiny, tmp_path, name):
    weights = shutil.ignore_patterns("*.safetensors*", "*.bin*")
    model = RegisteredModel(Checkpoint(shutil.copytree(tiny(name), tmp_path / "m", ignore=weights)))
    offline = Offline(model, ReferenceBackend(torch.float32), DummyWeights(CPU, torch.float32))
    units = [TINY_UNITS[name]] if name in TINY_UNITS else []
    (tokens,) = offline.start().run([Job(Sampling(2, top_logprobs=0), 5, units)])
    assert offline.decoder.has_lm_head
    assert [math.isfinite(chosen.token.logprob) for chosen in tokens] == [True, True]


def test_a_product_keeps_the_variance_of_its_input():
    weight = DummyWeights(CPU, torch.float32).make("mlp.down_proj.weight", (512, 2048))
    assert (weight @ torch.ones(2048)).std() == pytest.approx(1, rel=0.2)


def test_the_values_depend_on_the_name_alone():
    def make(name):
        return DummyWeights(CPU, torch.float32).make(name, (4, 4))

    assert torch.equal(make("a.weight"), make("a.weight"))
    assert not torch.equal(make("a.weight"), make("b.weight"))


def test_a_quantized_model_is_refused_rather_than_run_as_floats(tmp_path):
    folder = PUBLISHED["Qwen2-VL-2B-Instruct-AWQ"].write_configs(tmp_path)
    with pytest.raises(StartupError, match="--load-format dummy makes only plain floats"):
        open_weights(RegisteredModel(Checkpoint(folder)), Settings(load_format="dummy"))
