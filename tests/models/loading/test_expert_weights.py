"""Experts and DeltaNet layers in each layout and format that checkpoints have."""

import shutil

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.tensor_files import TensorFiles
from tectum.models.registry import RegisteredModel
from tectum.runtime.errors import StartupError
from tests.support import fine_tunes, tiny_families
from tests.support.in_process import InProcess
from tests.support.reference import TOLERANCE, Case

CASE, ANSWER = Case(("Why is the sky blue?",)), list(range(40, 72))


def logits(folder, **settings):
    model = RegisteredModel(Checkpoint(folder))
    return InProcess(model, dtype="float32", **settings).logits(CASE, ANSWER)


@pytest.mark.parametrize(
    ("name", "layouts", "size"),
    [
        ("qwen3_5_moe", ["modules"], 32),
        # The hidden size is 64, so one of the two stacks is square, and looks the same transposed.
        ("qwen3_vl_moe", ["modules", "transposed"], 32),
        ("qwen3_vl_moe", ["transposed"], 64),
    ],
)
def test_every_layout_of_the_same_experts_gives_the_same_bits(tmp_path, name, layouts, size):
    def logits_from(layout):
        build = tiny_families.FAMILIES[name]
        return logits(build(tmp_path / layout, layout, moe_intermediate_size=size))

    expected = logits_from("stacked")
    for layout in layouts:
        assert torch.equal(logits_from(layout), expected), layout


def test_transposed_stacks_are_refused_in_a_family_that_never_has_them(tmp_path):
    folder = tiny_families.qwen3_5_moe(tmp_path, "transposed")
    with pytest.raises(StartupError, match=r"gate_up_proj is \[8, 64, 96\]; .* \[8, 96, 64\]"):
        logits(folder)


def test_no_view_of_a_stack_is_held_once_its_expert_is_packed(tiny, monkeypatch):
    """What was read through a view stays resident for as long as the view lives."""
    read, views, most_alive = TensorFiles.__getitem__, [], []

    def watched(tensors, name):
        tensor = read(tensors, name)
        if ".experts." in name:
            views.append(StorageWeakRef(tensor.untyped_storage()))
            most_alive.append(sum(not view.expired() for view in views))
        return tensor

    monkeypatch.setattr(TensorFiles, "__getitem__", watched)
    InProcess(RegisteredModel(Checkpoint(tiny("qwen3_5_moe"))))
    layers, stacks, experts = 4, 2, 8
    assert len(views) >= layers * stacks * experts
    assert max(most_alive) <= 2  # The one being opened, and the one before it.


@pytest.fixture(scope="module")
def awq_and_plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awq")
    source = tiny_families.qwen3_5_moe(folder / "source", "modules", moe_intermediate_size=64)
    return fine_tunes.awq(source, folder)


def test_awq_experts_and_deltanet_equal_their_dequantized_weights(awq_and_plain):
    quantized, plain = awq_and_plain
    names = TensorFiles(Checkpoint(quantized).weight_files())
    for ending in ("experts.7.down_proj.qweight", "in_proj_z.qweight", "in_proj_a.weight"):
        assert any(name.endswith(ending) for name in names)
    torch.testing.assert_close(logits(quantized), logits(plain), rtol=0, atol=TOLERANCE)


def test_a_layer_whose_experts_differ_in_format_is_refused(awq_and_plain, tmp_path):
    quantized, plain = (dict(TensorFiles(Checkpoint(f).weight_files())) for f in awq_and_plain)
    odd = "model.language_model.layers.1.mlp.experts.3.down_proj"
    mixed = {name: tensor for name, tensor in quantized.items() if not name.startswith(odd)}
    folder = shutil.copytree(awq_and_plain[0], tmp_path / "mixed")
    tiny_families.write_shards(folder, mixed | {f"{odd}.weight": plain[f"{odd}.weight"]})
    with pytest.raises(StartupError, match=r"only some of .*layers\.1\.mlp\.experts are quantized"):
        logits(folder)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "qwen3_vl_moe"])
def test_int8_stays_close_to_the_floats(tiny, name):
    exact, rounded = logits(tiny(name)), logits(tiny(name), quantization="int8")
    # The median over tokens, because rounding sends a few of them to other experts.
    error = ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).median()
    assert 0.001 < error < 0.1


def test_int8_rounds_the_experts_and_not_their_router(tiny):
    model = RegisteredModel(Checkpoint(tiny("qwen3_5_moe")))
    mixture = InProcess(model, quantization="int8").decoder._layers[0]._mlp
    layers = (mixture._gate_up_proj, mixture._down_proj, mixture._gates)
    assert [layer.weights.bits for layer in layers] == [8, 8, 0]
