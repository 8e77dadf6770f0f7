import json
import shutil

import pytest
import torch
import transformers

from tectum.models.checkpoint import Checkpoint
from tectum.models.registry import Model
from tectum.runtime.errors import StartupError
from tectum_kernels.cpu import CpuBackend
from tectum_kernels.reference import ReferenceBackend
from tests.support import tiny_models
from tests.support.in_process import InProcess

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}


@pytest.mark.parametrize(
    "variant",
    [
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.5}},
        {"rope_parameters": LLAMA3_ROPE},
    ],
    ids=["tied", "biases", "linear rope", "llama3 rope"],
)
def test_logits_equal_those_of_transformers_on_both_back_ends(tmp_path, variant):
    folder = tiny_models.llama(tmp_path, **variant)
    token_ids = torch.randint(49152, (1, 300))
    with torch.no_grad():
        expected = transformers.LlamaForCausalLM.from_pretrained(folder)(token_ids).logits[0, -50:]
    for backend in (CpuBackend(torch.float32), ReferenceBackend(torch.float32)):
        logits = InProcess(Model(Checkpoint(folder)), backend).logits(token_ids[0].tolist(), 50)
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            {"architectures": ["GPT2LMHeadModel"]},
            "GPT2LMHeadModel is not supported.*LlamaForCausalLM",
        ),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'; supported: 'silu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type is 'dynamic'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"intermediate_size": 80}, r"is \[72, 48\]; the config implies \[80, 48\]"),
    ],
)
def test_a_checkpoint_that_would_run_wrongly_is_refused(tiny_llama, tmp_path, change, cause):
    config = shutil.copytree(tiny_llama, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(StartupError, match=cause):
        InProcess(Model(Checkpoint(config.parent)), CpuBackend(torch.float32))


def test_digests_follow_the_contents_not_the_folder(tiny_vlm, tmp_path):
    original = Checkpoint(tiny_vlm)
    copy = Checkpoint(shutil.copytree(tiny_vlm, tmp_path / "copy"))
    retrained = Checkpoint(tiny_models.smolvlm(tmp_path / "other", seed=1))
    assert original.config_digest() == copy.config_digest() == retrained.config_digest()
    assert original.weights_digest() == copy.weights_digest() != retrained.weights_digest()
