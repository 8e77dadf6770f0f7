"""What is read from Gemma's configs, and which ones are refused."""

import pytest

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.runtime.errors import StartupError
from tests.support.published import PUBLISHED
from tests.support.tiny_checkpoints import write_json

GEMMA3, E2B, A4B = "gemma-3-4b-it", "gemma-4-E2B-it", "gemma-4-26B-A4B-it"


def spec_of(folder, name, text=None, **top):
    config = PUBLISHED[name].config | top
    config["text_config"] = config["text_config"] | (text or {})
    write_json(PUBLISHED[name].write_configs(folder) / "config.json", config)
    return RegisteredModel(Checkpoint(folder)).spec


def test_gemma_3s_context_is_not_stretched_again_by_its_linear_scaling(tmp_path):
    assert spec_of(tmp_path, GEMMA3).decoder.max_positions == 131072


def test_e2bs_last_layers_read_the_last_layer_of_their_kind_that_has_keys(tmp_path):
    sharing = spec_of(tmp_path, E2B).decoder.kv_sharing
    assert sharing == {index: 14 if index % 5 == 4 else 13 for index in range(15, 35)}


@pytest.mark.parametrize(
    ("name", "text", "top", "message"),
    [
        (GEMMA3, {"attn_logit_softcapping": 50.0}, {}, "attn_logit_softcapping is 50.0"),
        (GEMMA3, {"use_bidirectional_attention": True}, {}, "use_bidirectional_attention is True"),
        (GEMMA3, {"num_hidden_layers": 2}, {}, r"layer_types are \['sliding_attention'\]"),
        (GEMMA3, {}, {"mm_tokens_per_image": 100}, "is 100, but its 64 x 64 patches"),
        (A4B, {"use_bidirectional_attention": "all"}, {}, "use_bidirectional_attention is 'all'"),
        (A4B, {"per_layer_config": {"5": {"head_dim": 128}}}, {}, "alike in all full_attention"),
        (A4B, {}, {"vision_config": None}, "no vision_config.*Gemma4ForCausalLM"),
        (E2B, {"num_kv_shared_layers": 35}, {}, "is 35, which leaves no full_attention layer"),
        (E2B, {"vocab_size_per_layer_input": 1000}, {}, "vocab_size_per_layer_input is 1000"),
    ],
)
def test_what_would_not_run_as_in_transformers_is_refused(tmp_path, name, text, top, message):
    with pytest.raises(StartupError, match=message):
        spec_of(tmp_path, name, text, **top)
