"""Variants of each architecture, layouts on disk, and checkpoints that must be refused."""

import json
import shutil
import socket
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.tensor_files import TensorFiles
from tectum.models.registry import RegisteredModel
from tectum.runtime.errors import StartupError
from tests.support import tiny_families, tiny_models, tiny_tokenizers
from tests.support.in_process import InProcess
from tests.support.media import picture
from tests.support.reference import TOLERANCE, Case, Reference, greedy

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SHORT = {"original_max_position_embeddings": 256}
PARTIAL_YARN = {"rope_type": "yarn", "factor": 4.0, "partial_rotary_factor": 0.25}
VARIANTS = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "linear rope": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.5}}),
    "llama3 rope": ("llama", {"rope_scaling": LLAMA3 | SHORT}),
    "yarn": ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0} | SHORT}),
    "opt-350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 32}),
    "weights of experts not renormalized": ("qwen3_moe", {"norm_topk_prob": False}),
    "some plain MLPs": (
        "qwen3_moe",
        {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "stacked experts": ("qwen3_moe", {"experts": "stacked"}),
    "gated attention with biases": ("qwen3_5", {"attention_bias": True}),
    "partial yarn": ("qwen3_5", {"rope_parameters": PARTIAL_YARN | SHORT}),
    "other heads of linear attention": (
        "qwen3_5_moe",
        {"linear_num_value_heads": 6, "linear_key_head_dim": 64, "linear_conv_kernel_dim": 3},
    ),
}


def assert_matches_in_process(folder, case, back_ends=("auto",)):
    reference = Reference(folder)
    expected = greedy(reference.model(), reference.inputs(case), 4)
    for kernels in back_ends:
        ours = InProcess(reference.ours, dtype="float32", kernels=kernels)
        torch.testing.assert_close(
            ours.logits(case, expected.token_ids), expected.logits, rtol=0, atol=TOLERANCE
        )


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_matches_transformers_on_both_back_ends(tmp_path, name):
    family, config = VARIANTS[name]
    folder = tiny_families.FAMILIES[family](tmp_path, **config)
    assert_matches_in_process(folder, Case(("1234567890" * 30,)), ["auto", "reference"])


@pytest.mark.parametrize("name", tiny_families.WITH_MEDIA)
@pytest.mark.parametrize("original_names", [True, False])
def test_a_checkpoint_that_transformers_saves_today_matches_too(
    tiny, tmp_path, name, original_names
):
    reference = Reference(tiny(name))
    reference.model().save_pretrained(tmp_path, save_original_format=original_names)
    reference.processor.save_pretrained(tmp_path)
    case = Case((picture(0, (100, 130)), picture(1), "and", picture(2), "Describe them."))
    assert_matches_in_process(tmp_path, case, ["auto" if original_names else "reference"])


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize("original_names", [True, False])
def test_a_save_of_only_the_language_model_matches_too(tiny, tmp_path, name, original_names):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(name))
    model.save_pretrained(tmp_path, save_original_format=original_names)
    tiny_tokenizers.qwen3_5(tmp_path)
    assert not RegisteredModel(Checkpoint(tmp_path)).family.takes_media
    assert_matches_in_process(tmp_path, Case(("1234567890" * 3,)))


def with_table_renamed(source, folder, head, *, tied):
    """A copy in which the one tensor that remains of embed_tokens and the lm_head is `head`."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*", "*.bin"))
    tensors = dict(TensorFiles(Checkpoint(source).weight_files()))
    (table,) = (name for name in tensors if name.endswith("embed_tokens.weight"))
    kept = {name: tensors[name] for name in tensors if name != table and "lm_head" not in name}
    tiny_families.write_shards(folder, kept | {head or table: tensors[table]})
    config = Checkpoint(source).read_json("config.json") | {"tie_word_embeddings": tied}
    tiny_families.write_json(folder / "config.json", config)
    return RegisteredModel(Checkpoint(folder))


# Llama 3.2 Vision is never tied: its table has more rows than its lm_head.
@pytest.mark.parametrize("name", ["smolvlm", *sorted(set(tiny_families.FAMILIES) - {"mllama"})])
def test_a_tied_model_may_store_its_table_under_either_name(tiny, tiny_vlm, tmp_path, name):
    source = tiny_vlm if name == "smolvlm" else tiny(name)
    head = "language_model.lm_head.weight" if name == "llava_next_video" else "lm_head.weight"
    usual, renamed = (
        InProcess(with_table_renamed(source, tmp_path / folder, kept, tied=True)).decoder
        for folder, kept in [("usual", None), ("renamed", head)]
    )
    batch = SimpleNamespace(token_ids=torch.arange(9), positions=np.arange(9)[None], media=[])
    assert torch.equal(renamed.logits(renamed.embed(batch)), usual.logits(usual.embed(batch)))


def test_only_a_tied_model_may_lack_its_table(tiny_llama, tmp_path):
    with_table_renamed(tiny_llama, tmp_path / "tied", "lm_head.weight", tied=True)
    assert_matches_in_process(tmp_path / "tied", Case(("1234567890",)))
    untied = with_table_renamed(tiny_llama, tmp_path / "untied", "lm_head.weight", tied=False)
    with pytest.raises(StartupError, match=r"no tensor model\.embed_tokens\.weight"):
        InProcess(untied)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"architectures": ["GPT2LMHeadModel"]},
            "GPT2LMHeadModel is not supported.*LlamaForCausalLM.*Qwen3VL",
        ),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'; supported: 'silu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type is 'dynamic'"),
        ({"sliding_window": 16}, "sliding_window is 16"),
        (
            {"quantization_config": {"quant_method": "hqq"}},
            "quant_method is 'hqq'; supported: 'awq'",
        ),
        ({"quantization_config": {"quant_method": "awq", "version": "GEMV"}}, "version is 'gemv'"),
        ({"num_hidden_layers": 4}, "no tensor model.layers.3"),
        ({"intermediate_size": 80}, r"is \[96, 64\]; the config implies \[80, 64\]"),
    ],
)
def test_a_checkpoint_that_would_run_wrongly_is_refused(tiny_llama, tmp_path, change, cause):
    config = shutil.copytree(tiny_llama, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(StartupError, match=cause):
        InProcess(RegisteredModel(Checkpoint(config.parent)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layer_types": ["sliding_attention", "full_attention"] * 2}, "layer_types are .*sliding"),
        ({"layer_types": ["linear_attention"] * 4}, r"layer_types are \['linear_attention'\]"),
        ({"linear_num_value_heads": 3}, "linear_num_value_heads is 3, which is not a multiple"),
        ({"attn_output_gate": False}, "attn_output_gate is False"),
        ({"num_experts_per_tok": 9}, "num_experts_per_tok is 9, but it has 8 experts"),
        ({"head_dim": 128}, r"mrope_section \[11, 11, 10\] does not fit its 16 frequencies"),
    ],
)
def test_a_hybrid_model_that_would_run_wrongly_is_refused(tiny, tmp_path, change, cause):
    config = Checkpoint(tiny("qwen3_5_moe")).read_json("config.json")
    config["text_config"] |= change
    tiny_families.write_json(tmp_path / "config.json", config)
    with pytest.raises(StartupError, match=cause):
        RegisteredModel(Checkpoint(tmp_path))


def test_a_missing_or_damaged_shard_is_named(tiny_llama, tmp_path):
    shard = max(shutil.copytree(tiny_llama, tmp_path / "model").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(StartupError, match=f"{shard.name} is damaged"):
        InProcess(RegisteredModel(Checkpoint(shard.parent)))
    shard.unlink()
    with pytest.raises(StartupError, match=f"{shard.name} is missing"):
        InProcess(RegisteredModel(Checkpoint(shard.parent)))


def test_digests_follow_the_contents_not_the_folder(tiny_vlm, tmp_path):
    original = Checkpoint(tiny_vlm)
    copy = Checkpoint(shutil.copytree(tiny_vlm, tmp_path / "copy"))
    retrained = Checkpoint(tiny_models.smolvlm(tmp_path / "other", seed=1))
    assert original.config_digest() == copy.config_digest() == retrained.config_digest()
    assert original.weights_digest() == copy.weights_digest() != retrained.weights_digest()


def test_a_hub_that_never_answers_is_given_up(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(StartupError, match="could not be downloaded"):
            Checkpoint.find("some/model", with_weights=False, endpoint=endpoint, cache_dir=tmp_path)
        assert silent.accept()[0].recv(20) == b"GET /api/models/some"
