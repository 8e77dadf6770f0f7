"""LoRA on DeltaNet, gated attention, routers and experts, against PEFT."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.lora import LoraAdapter
from tectum.models.loading.tensor_files import TensorFiles
from tectum.runtime.errors import StartupError
from tests.support import tiny_families
from tests.support.fine_tunes import EVERY_TEXT_LAYER, adapter, plain_adapter
from tests.support.in_process import InProcess
from tests.support.reference import TOLERANCE, Case, Reference, greedy

CASE = Case(("Why is the sky blue?",))
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ADAPTERS = {
    "dense": ("qwen3_5", {}),
    "part of a fused product": ("qwen3_5", {"target_modules": ["in_proj_a", "q_proj"], "r": 3}),
    "everything": (
        "qwen3_5_moe",
        {
            "target_modules": rf"{EVERY_TEXT_LAYER}|.*\.shared_expert_gate",
            "target_parameters": [*STACKS, "mlp.gate.weight"],
            "rank_pattern": {"experts.down_proj": 3},
            "alpha_pattern": {"gate_up_proj": 9, "mlp.gate.weight": 7},
        },
    ),
    "first stack": ("qwen3_vl_moe", {"target_modules": [], "target_parameters": STACKS[:1]}),
    "second stack": (
        "qwen3_vl_moe",
        {"target_modules": [], "target_parameters": STACKS[1:], "use_rslora": True},
    ),
    "all-linear": ("qwen3_moe", {"target_modules": "all-linear"}),
}


def assert_equals(adapted, reference, folder):
    expected = greedy(adapted, reference.inputs(CASE), 8)
    ours = InProcess(reference.ours, {"mine": str(folder)}, dtype="float32")
    tuned, base = (ours.logits(CASE, expected.token_ids, name) for name in ("mine", ""))
    torch.testing.assert_close(tuned, expected.logits, rtol=0, atol=TOLERANCE)
    assert (tuned - base).abs().max() > 50 * TOLERANCE


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_that_peft_saves_gives_pefts_logits(tiny, tmp_path, name):
    family, config = ADAPTERS[name]
    reference = Reference(tiny(family))
    assert_equals(adapter(reference.model(), tmp_path, **config), reference, tmp_path)


def test_an_adapter_of_some_experts_modules_equals_merging_it(tiny, tmp_path):
    """PEFT saved such adapters while transformers still had a module for each expert."""
    source, file = tiny("qwen3_moe"), tmp_path / "adapter/adapter_model.safetensors"
    plain_adapter(source, file.parent)
    left_out = ("experts.2.", "experts.5.gate_proj")
    factors = {
        name: factor.clone()
        for name, factor in TensorFiles([file]).items()
        if not any(part in name for part in left_out)
    }
    save_file(factors, file)
    weights = dict(TensorFiles(Checkpoint(source).weight_files()))
    for name, lora_a in factors.items():
        if name.endswith("lora_A.weight"):  # Its alpha equals its rank.
            layer = name.removeprefix("base_model.model.").replace("lora_A.", "")
            weights[layer] = weights[layer] + factors[name.replace("lora_A", "lora_B")] @ lora_a
    merged = shutil.copytree(source, tmp_path / "merged")
    tiny_families.write_shards(merged, weights)
    assert_equals(Reference(merged).model(), Reference(source), file.parent)


def test_the_rank_limit_is_for_one_expert(tiny, tmp_path):
    model = Reference(tiny("qwen3_moe")).model()
    adapter(model, tmp_path, target_modules=[], target_parameters=STACKS)
    product = ("model.layers.0.mlp.experts", 8, "down_proj", {"down_proj": 64}, 48)
    lora_a, lora_b = LoraAdapter("mine", str(tmp_path), 4).claim_experts(*product)
    assert (lora_a.shape, lora_b.shape) == ((8, 4, 48), (8, 64, 4))
    with pytest.raises(StartupError, match=r"rank is 4, over 3 \(--max-lora-rank\)"):
        LoraAdapter("mine", str(tmp_path), 3).claim_experts(*product)


def test_an_adapter_for_other_experts_is_refused(tiny, tmp_path):
    other = tiny_families.qwen3_moe(tmp_path / "other", moe_intermediate_size=32)
    adapter(Reference(other).model(), tmp_path, target_modules=[], target_parameters=STACKS)
    with pytest.raises(StartupError, match=r"experts.*does not have as .*\[64, 32\] times"):
        InProcess(Reference(tiny("qwen3_moe")).ours, {"mine": str(tmp_path)})
