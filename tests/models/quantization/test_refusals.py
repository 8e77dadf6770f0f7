"""A method or a variant that would be read wrongly is refused at start-up, by name."""

import json
import subprocess

import pytest
import torch

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.quantization.methods import method_of
from tectum.models.registry import RegisteredModel
from tectum.runtime.errors import StartupError
from tests.support import quantized
from tests.support.in_process import InProcess
from tests.support.published import SHARED_CHECKPOINTS
from tests.support.server import TECTUM

GPTQ = {"quant_method": "gptq", "bits": 4}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
LAYER = "model.layers.1.mlp.down_proj"


def compressed(format="pack-quantized", **weights):
    group = {"weights": {"num_bits": 4, "group_size": 32} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"a": group}}


def with_config(folder, config):
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return Checkpoint(folder)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'; supported: 'awq', 'compressed-t"),
        ({"bits": 4}, "quant_method is None"),
        ("fp8", "quantization_config is 'fp8', not an object"),
        (GPTQ | {"bits": 8}, "bits is 8; supported: 4"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 3}}}, "bits is 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"group_size": 12}, "group_size is 12; supported: a multiple of 8"),
        (FP8 | {"fmt": "e5m2"}, "fmt is 'e5m2'"),
        (FP8 | {"weight_block_size": [128]}, r"weight_block_size is \[128\]"),
        (compressed(num_bits=8), "num_bits is 8; supported: 4"),
        (compressed("int-quantized", num_bits=8), "format is 'int-quantized'"),
        (compressed("nvfp4-pack-quantized", type="float"), "format is 'nvfp4-pack-quantized'"),
        (compressed(strategy="tensor_group"), "strategy is 'tensor_group'"),
        (compressed() | {"transform_config": {"config_groups": {}}}, "transform_config is"),
        (
            compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}},
            "'sparse-24-bitmask'",
        ),
    ],
)
def test_an_unknown_method_or_variant(tmp_path, config, cause):
    with pytest.raises(StartupError, match=cause):
        method_of(with_config(tmp_path, config))


def test_the_flag_must_agree_with_the_checkpoint(tmp_path):
    assert method_of(with_config(tmp_path, GPTQ), "gptq_marlin").name == "gptq"
    with pytest.raises(
        StartupError, match="is int8, but the model is quantized already, with gptq"
    ):
        method_of(with_config(tmp_path, GPTQ), "int8")
    with pytest.raises(StartupError, match="is fp8, but the model is not quantized"):
        method_of(with_config(tmp_path, None), "fp8")


def test_serve_refuses_from_the_config_alone(tiny_llama, tmp_path):
    config = {"quantization_config": {"quant_method": "hqq"}}
    folder = quantized.write_copy(tiny_llama, tmp_path / "model", {}, **config)
    ended = subprocess.run([TECTUM, "serve", folder], capture_output=True, text=True, timeout=60)
    assert ended.returncode
    assert "quant_method is 'hqq'" in ended.stderr
    assert "loading the language model" not in ended.stderr


@pytest.mark.parametrize(
    ("write", "change", "cause"),
    [
        (quantized.block_fp8, {"weight_scale_inv": None}, "is float8_e4m3fn, .* needs its scales"),
        (quantized.block_fp8, {"weight_scale_inv": torch.ones(2, 2)}, r"config implies \[2, 3\]"),
        (quantized.block_fp8, {"weight": torch.ones(64, 96)}, "is float32, not float8_e4m3fn"),
        (quantized.gptq, {"qzeros": None}, "no tensor .*qzeros; that module has"),
        (quantized.gptq, {"g_idx": torch.arange(96).int()}, "groups from 0 to 95, but .* has 3"),
    ],
)
def test_tensors_that_do_not_fit_the_config(tiny_llama, tmp_path, write, change, cause):
    folder, _ = write(tiny_llama, tmp_path)
    tensors = quantized.stored(folder) | {f"{LAYER}.{part}": each for part, each in change.items()}
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    with pytest.raises(StartupError, match=cause):
        InProcess(RegisteredModel(Checkpoint(quantized.write_copy(folder, tmp_path / "odd", kept))))


@pytest.mark.skipif(not SHARED_CHECKPOINTS.is_dir(), reason="../shared/checkpoints is missing")
def test_published_settings_inside_a_text_config_are_found():
    method = method_of(Checkpoint(SHARED_CHECKPOINTS / "Kimi-K2.5"))
    assert (method.name, method.blocks) == ("compressed-tensors", [(1, 32)])
