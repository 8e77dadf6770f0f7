"""The real models would load: their configs and tensor shapes, with no weights behind them."""

import json
import math
import re
from collections import UserDict

import pytest
import torch
import transformers

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.loader import Loader
from tectum.models.quantization.methods import method_of
from tectum.models.registry import FAMILIES, RegisteredModel
from tectum_kernels.cpu import CpuBackend
from tests.support.published import PUBLISHED, SHARED_CHECKPOINTS

WITH_AN_INDEX = [name for name, model in PUBLISHED.items() if model.total_bytes]
# Its 12,288 experts are stored one by one, and take 20 s to pack.
NAMES = [pytest.param(name, marks=pytest.mark.slow if "122B" in name else ()) for name in PUBLISHED]
# LLaVA takes its features from the last layer but one.
NEVER_RUN = re.compile(r"vision_tower\.vision_model\.(post_layernorm|encoder\.layers\.23)\..*")

needs_shared = pytest.mark.skipif(
    not SHARED_CHECKPOINTS.is_dir(),
    reason="it needs the published files themselves, and ../shared/checkpoints is missing",
)


@pytest.fixture(autouse=True)
def whole_layers_at_once(monkeypatch):
    """Chunks save no memory here, and each operation on the meta device is slow."""
    monkeypatch.setattr("tectum.models.loading.unpacking._LEVELS_AT_ONCE", 2**40)


class MetaTensors(UserDict):
    """From names and shapes, tensors that take no memory. It notes which ones are read."""

    def __init__(self, shapes):
        super().__init__(shapes)
        self.read = set()

    def __getitem__(self, name):
        self.read.add(name)
        dtype = torch.int32 if name.endswith((".qweight", ".qzeros")) else torch.bfloat16
        if f"{name}_scale_inv" in self.data:
            dtype = torch.float8_e4m3fn
        # A model may read a lone number as it loads, which it cannot do on the meta device.
        device = "cpu" if self.data[name] in ((), (1,)) else "meta"
        return torch.ones(self.data[name], dtype=dtype, device=device)


def assert_loads(folder, shapes):
    """The loader itself refuses a tensor that is missing, or whose shape is not the config's."""
    model = RegisteredModel(Checkpoint(folder))
    tensors = MetaTensors(shapes)
    backend = CpuBackend(torch.bfloat16)
    backend.device = torch.device("meta")
    loader = Loader(tensors, backend, method_of(model.checkpoint))
    if model.family.takes_media:
        model.load_tower(loader)
    model.load_decoder(loader)
    unused = filter(NEVER_RUN.fullmatch, shapes) if "llava" in model.family.folder else ()
    assert tensors.read == shapes.keys() - unused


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
def test_the_names_for_gemma_3_are_those_of_a_real_save():
    saved = (SHARED_CHECKPOINTS / "gemma-3-4b-it/tensor-names.txt").read_text().split()
    ours = {re.sub(r"\.\d+\.", ".N.", name) for name in PUBLISHED["gemma-3-4b-it"].shapes()}
    assert ours == set(saved)


@needs_shared
@pytest.mark.parametrize("name", ["gemma-4-26B-A4B-it", "gemma-4-E2B-it"])
def test_the_tensors_for_gemma_4_are_those_of_transformers_but_for_audio(name):
    config = transformers.AutoConfig.from_pretrained(SHARED_CHECKPOINTS / name)
    with torch.device("meta"):
        theirs = transformers.Gemma4ForConditionalGeneration(config).state_dict()
    del theirs["lm_head.weight"]  # It is tied.
    shapes = {key: tuple(tensor.shape) for key, tensor in theirs.items() if "audio" not in key}
    assert PUBLISHED[name].shapes() == shapes


@needs_shared
def test_every_shared_config_of_a_family_that_we_serve_is_among_these():
    configs = {file.parent.name: file for file in SHARED_CHECKPOINTS.glob("*/config.json")}
    architectures = {
        name: json.loads(f.read_text())["architectures"] for name, f in configs.items()
    }
    assert {name for name, (first, *_) in architectures.items() if first in FAMILIES} == {
        *PUBLISHED
    }
