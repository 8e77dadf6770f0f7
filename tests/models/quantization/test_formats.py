"""A quantized checkpoint gives the logits of its weights as plain floats, and stays packed."""

from functools import partial

import pytest
import torch

from tectum.models.layers.experts import SharedExpert
from tectum.models.layers.mlp import GATED_NAMES, Mlp
from tectum.models.layers.ranks import ALONE, Ranks
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.loader import Loader
from tectum.models.quantization.methods import method_of
from tectum.models.registry import RegisteredModel
from tectum_kernels import Activation
from tectum_kernels.cpu import CpuBackend
from tectum_kernels.gpu import GpuBackend
from tests.support import fine_tunes, tiny_families, tiny_gemmas
from tests.support.gptqmodel_writer import gptqmodel
from tests.support.in_process import InProcess
from tests.support.media import picture
from tests.support.quantized import (
    TEXT_LAYERS,
    block_fp8,
    compressed_tensors,
    fp8,
    gptq,
    int4,
    stored,
    write_copy,
)
from tests.support.reference import TOLERANCE, Case

TEXT, IMAGE = Case(("Why is the sky blue?",)), Case((picture(0, (90, 60)), "What is it?"))
ANSWER = list(range(40, 72))


def compressed(scheme, pattern=TEXT_LAYERS, **options):
    return partial(compressed_tensors, schemes={pattern: scheme}, **options)


def fp8_by_layer(source, folder):
    """The method "fp8" stores such a layer just as compressed-tensors does."""
    written, plain = compressed_tensors(source, folder, {TEXT_LAYERS: fp8("tensor")})
    config = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    return write_copy(written, folder / "fp8", stored(written), quantization_config=config), plain


def with_g_idx(source, folder):
    """The package no longer writes a weight_g_idx, so this one only reverses the groups."""
    written, plain = compressed_tensors(source, folder, {TEXT_LAYERS: int4()})
    tensors = stored(written)
    for name in [name for name in tensors if name.endswith(".weight_scale")]:
        tensors[name] = tensors[name].flip(1)
        g_idx = torch.arange(tensors[name].shape[1]).flip(0).repeat_interleave(32)
        tensors[name.replace("_scale", "_g_idx")] = g_idx.int()
    return write_copy(written, folder / "reversed", tensors), plain


FORMATS = {
    "block FP8": block_fp8,
    "the method fp8, by layer": fp8_by_layer,
    "4 bits with a g_idx": with_g_idx,
    "4 bits": compressed(int4(), scale_dtype=torch.bfloat16),
    "4 bits with zero points": compressed(int4(symmetric=False)),
    "4 bits by output": compressed(int4(None, symmetric=False)),
    "FP8 by output": compressed(fp8(), scale_dtype=torch.bfloat16),
    "FP8 by layer": compressed(fp8("tensor")),
    "FP8 in blocks that do not divide": compressed(fp8("block", block_structure=[48, 48])),
    "a format for each of two fused layers": partial(
        compressed_tensors, schemes={r".*(q|up)_proj": int4(), r".*(k|gate)_proj": fp8()}
    ),
    "GPTQ": gptq,
    "GPTQ by output": partial(gptq, group_size=-1),
    "GPTQ with a short last group": partial(gptq, group_size=48),
    "GPTQ in activation order": partial(gptq, desc_act=True),
    "GPTQ without some layers": partial(
        gptq, pattern=r".*(q|gate|down)_proj", dynamic={r"-:.*(k|v|o|up)_proj": {}}
    ),
    "AWQ": fine_tunes.awq,
}


def assert_same_logits(quantized, plain, case=TEXT, adapter=None):
    adapters = {"mine": adapter} if adapter else {}
    ours, expected = (
        InProcess(RegisteredModel(Checkpoint(folder)), adapters, dtype="float32").logits(
            case, ANSWER, adapter="mine" if adapter else ""
        )
        for folder in (quantized, plain)
    )
    assert stored(quantized).keys() - stored(plain).keys(), "nothing was quantized"
    torch.testing.assert_close(ours, expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("name", FORMATS)
def test_dense_layers_with_biases_and_an_adapter(tiny, tmp_path, name):
    adapter = fine_tunes.plain_adapter(tiny("qwen2"), tmp_path / "adapter")
    assert_same_logits(*FORMATS[name](tiny("qwen2"), tmp_path), adapter=adapter)


@pytest.fixture(scope="module")
def with_experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    return tiny_families.qwen3_5_moe(folder, "modules", moe_intermediate_size=64)


@pytest.mark.parametrize(
    "name",
    [
        "block FP8",
        "4 bits with zero points",
        "FP8 by output",
        "a format for each of two fused layers",
        "GPTQ in activation order",
    ],
)
def test_experts_and_deltanet(with_experts, tmp_path, name):
    quantized, plain = FORMATS[name](with_experts, tmp_path)
    assert any(".experts.7." in each for each in stored(quantized).keys() - stored(plain).keys())
    adapter = fine_tunes.plain_adapter(with_experts, tmp_path / "adapter")
    assert_same_logits(quantized, plain, adapter=adapter)


@pytest.mark.parametrize("layout", ["stacked", "transposed"])
def test_stacks_of_experts_in_block_fp8(tmp_path, layout):
    source = tiny_families.qwen3_vl_moe(tmp_path / "source", layout, moe_intermediate_size=96)
    quantized, plain = block_fp8(source, tmp_path)
    assert any(name.endswith("experts.gate_up_proj_scale_inv") for name in stored(quantized))
    assert_same_logits(quantized, plain)


# Every matrix of a tower that is a linear layer, and of its projector.
TOWERS = r".*(vis|merger|projector|connector)(?!.*(pos_emb|position|embedding$|_weight$|_table$)).*"


@pytest.mark.parametrize(
    "family",
    [
        *("qwen2_5_vl", "qwen3_vl", "glm_ocr", "mllama", "llava_next_video"),
        *("gemma3", "gemma4_e2b", "gemma4_moe"),
    ],
)
def test_a_tower_and_its_language_model(tiny, tmp_path, family):
    source = tiny(family)
    if family == "gemma4_moe":
        source = tiny_gemmas.gemma4_moe(tmp_path / "source", "modules")
    schemes = {TOWERS: fp8(), TEXT_LAYERS: int4(None, symmetric=False)}
    quantized, plain = compressed_tensors(source, tmp_path, schemes)
    assert any("vis" in name for name in stored(quantized).keys() - stored(plain).keys())
    assert_same_logits(quantized, plain, IMAGE)


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantized_lm_head_is_used_even_if_the_config_ties_it(tiny_llama, tmp_path, tied):
    tensors = stored(tiny_llama)
    source = write_copy(tiny_llama, tmp_path / "source", tensors, tie_word_embeddings=tied)
    assert_same_logits(*compressed_tensors(source, tmp_path, {"lm_head": int4(symmetric=False)}))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"group_size": 32, "desc_act": True, "sym": False},
        {"group_size": 64, "format": "gptq_v2", "dynamic": {"-:.*k_proj": {}}},
        {"group_size": 32, "method": "awq", "format": "gemm", "sym": False},
    ],
    ids=["gptq", "gptq_v2", "awq"],
)
def test_what_gptqmodel_writes(tmp_path, settings):
    source = tiny_families.qwen2(tmp_path / "source", hidden_size=128, intermediate_size=256)
    assert_same_logits(*gptqmodel(source, tmp_path, **settings))


def loader_of(folder, dtype=torch.float32, ranks=ALONE):
    return Loader(stored(folder), CpuBackend(dtype), method_of(Checkpoint(folder)), ranks)


@pytest.mark.parametrize(
    ("write", "is_w8a8"),
    [
        (block_fp8, True),
        (compressed(fp8("channel")), True),
        (compressed(fp8("channel") | {"input_activations": None}), False),
    ],
)
def test_only_a_w8a8_checkpoint_lets_a_gpu_round_activations(tiny, tmp_path, write, is_w8a8):
    folder, _ = write(tiny("qwen2"), tmp_path)
    backend = GpuBackend(torch.bfloat16, torch.device("meta"))
    loader = Loader(stored(folder), backend, method_of(Checkpoint(folder)))
    layer = loader.linear({"model.layers.0.mlp.down_proj": 64}, 96, bias=False)
    assert layer.weights.fp8_activations == is_w8a8


def test_more_ranks_than_groups_split_an_mlp_and_a_shared_expert(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Ranks, "all_reduce", lambda _, part: part)
    quantized, plain = block_fp8(tiny("qwen2"), tmp_path)  # Its MLP has three groups.
    name, x = "model.layers.0.mlp", torch.randn(3, 64)

    def share(loader):
        total = Mlp(loader, name, GATED_NAMES, (64, 96, 64), Activation.GATED_SILU, bias=False)(x)
        SharedExpert(loader, name, 64, 96).add_to(total, x, torch.ones(3, 1), ())
        return total

    shares = [share(loader_of(quantized, ranks=Ranks(rank, 4))) for rank in range(4)]
    torch.testing.assert_close(sum(shares), share(loader_of(plain)), rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("name", [name for name in FORMATS if "fused" not in name])
def test_shards_that_cut_through_groups_add_up_to_the_layer(tiny, tmp_path, name):
    quantized, plain = FORMATS[name](tiny("qwen2"), tmp_path)
    layer, x = "model.layers.0.mlp.down_proj", torch.randn(3, 96)
    expected = x @ stored(plain)[f"{layer}.weight"].float().T
    for outputs in (slice(0, 20), slice(20, 64)):
        parts = [
            loader_of(quantized).linear(
                {layer: 64}, 96, bias=False, output_shards=[outputs], input_shard=inputs
            )(x[:, inputs])
            for inputs in (slice(0, 16), slice(16, 80), slice(80, 96))
        ]
        torch.testing.assert_close(sum(parts), expected[:, outputs], rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("write", "share"),
    [
        (partial(block_fp8, block=(128, 128)), 0.55),
        (FORMATS["FP8 by output"], 0.55),
        (FORMATS["4 bits with zero points"], 0.35),
        (FORMATS["GPTQ in activation order"], 0.35),
        (fine_tunes.awq, 0.35),
    ],
)
def test_layers_stay_a_fraction_of_their_bfloat16_size(tmp_path, write, share):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_key_value_heads": 4}
    quantized, plain = (
        loader_of(folder, torch.bfloat16).linear(
            {"model.layers.0.mlp.up_proj": 256}, 128, bias=False
        )
        for folder in write(tiny_families.qwen2(tmp_path / "source", **sizes), tmp_path)
    )
    assert plain.weights.weight.nbytes == 256 * 128 * 2
    assert quantized.weights.weight.nbytes < share * plain.weights.weight.nbytes
