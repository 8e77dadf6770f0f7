"""The real models would load: their configs and tensor shapes, with no weights behind them."""

import math
import re
from collections import UserDict

import pytest
import torch

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.loader import Loader
from tectum.models.quantization.awq import awq_group_size
from tectum.models.registry import RegisteredModel
from tectum.runtime.errors import StartupError
from tectum_kernels.cpu import CpuBackend
from tests.support.published import PUBLISHED, SHARED_CHECKPOINTS

WITH_AN_INDEX = [name for name, model in PUBLISHED.items() if model.total_bytes]
# Experts are packed one at a time, and the models with "-A3B" in their name have thousands.
NAMES = [pytest.param(name, marks=pytest.mark.slow if "-A3B" in name else ()) for name in PUBLISHED]
# LLaVA takes its features from the last layer but one.
NEVER_RUN = re.compile(r"vision_tower\.vision_model\.(post_layernorm|encoder\.layers\.23)\..*")

needs_shared = pytest.mark.skipif(
    not SHARED_CHECKPOINTS.is_dir(),
    reason="it needs the published files themselves, and ../shared/checkpoints is missing",
)


class MetaTensors(UserDict):
    """From names and shapes, tensors that take no memory. It notes which ones are read."""

    def __init__(self, shapes):
        super().__init__(shapes)
        self.read = set()

    def __getitem__(self, name):
        self.read.add(name)
        dtype = torch.int32 if name.endswith((".qweight", ".qzeros")) else torch.bfloat16
        return torch.empty(self.data[name], dtype=dtype, device="meta")


def assert_loads(folder, shapes):
    """The loader itself refuses a tensor that is missing, or whose shape is not the config's."""
    model = RegisteredModel(Checkpoint(folder))
    tensors = MetaTensors(shapes)
    backend = CpuBackend(torch.bfloat16)
    backend.device = torch.device("meta")
    loader = Loader(tensors, backend, awq_group_size(model.checkpoint, None))
    model.load_tower(loader)
    model.load_decoder(loader)
    assert tensors.read == {name for name in shapes if not NEVER_RUN.fullmatch(name)}


@pytest.mark.parametrize("name", NAMES)
def test_every_published_tensor_finds_its_place_and_every_parameter_is_filled(name, tmp_path):
    assert_loads(PUBLISHED[name].write_configs(tmp_path), PUBLISHED[name].shapes())


@pytest.mark.parametrize("name", WITH_AN_INDEX)
def test_the_shapes_add_up_to_the_published_size(name):
    elements = sum(math.prod(shape) for shape in PUBLISHED[name].shapes().values())
    assert 2 * elements == PUBLISHED[name].total_bytes


@needs_shared
@pytest.mark.parametrize("name", NAMES)
def test_the_published_files_themselves_load_the_same_tensors(name):
    folder = SHARED_CHECKPOINTS / name
    shapes = PUBLISHED[name].shapes()
    assert_loads(folder, shapes)
    if name in WITH_AN_INDEX:
        index = Checkpoint(folder).read_json("model.safetensors.index.json")
        assert index["weight_map"].keys() == shapes.keys()
        assert index["metadata"]["total_size"] == PUBLISHED[name].total_bytes


@needs_shared
def test_the_names_for_qwen3_5_are_those_of_a_real_save():
    def kinds(names):
        return {re.sub(r"\.\d+\.", ".N.", name) for name in names if ".experts." not in name}

    saved = (SHARED_CHECKPOINTS / "Qwen3.5-35B-A3B/tensor-names.txt").read_text().split()
    ours = [name for name in PUBLISHED["Qwen3.5-35B-A3B"].shapes() if ".visual." not in name]
    assert kinds(ours) == kinds(saved)


@needs_shared
def test_a_published_fp8_checkpoint_is_refused_before_any_weight_is_read():
    model = RegisteredModel(Checkpoint(SHARED_CHECKPOINTS / "Qwen3.5-122B-A10B-FP8"))
    with pytest.raises(StartupError, match="quant_method is 'fp8'; supported: 'awq'"):
        awq_group_size(model.checkpoint, None)
