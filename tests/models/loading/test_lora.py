"""Adapters that must be refused at start-up."""

import pytest

from tectum.models.loading.weights import open_weights
from tectum.runtime.errors import StartupError
from tectum.runtime.settings import Settings
from tests.support import tiny_families
from tests.support.fine_tunes import adapter
from tests.support.reference import Reference


def load(reference, folder, max_rank=None):
    loader, _ = open_weights(reference.ours, Settings(kernels="reference"))
    with loader.adapting({"mine": str(folder)}, max_rank):
        reference.ours.load_decoder(loader)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"target_modules": ["qkv"]}, "changes base_model.model.model.visual.blocks.0.attn.qkv"),
        ({"target_modules": ["lm_head"]}, "changes base_model.model.lm_head"),
        ({"modules_to_save": ["merger"]}, "changes .*merger"),
        ({"bias": "lora_only"}, r"changes .*\.bias"),
        ({"use_dora": True}, "sets use_dora"),
        ({"init_lora_weights": "pissa"}, "changes the base weights"),
        ({"r": 32}, r"rank is 32, over 16 \(--max-lora-rank\)"),
    ],
)
def test_an_adapter_that_we_cannot_run_is_refused_with_the_reason(tiny, tmp_path, config, cause):
    reference = Reference(tiny("qwen2_5_vl"))
    adapter(reference.model(), tmp_path, **config)
    with pytest.raises(StartupError, match=f"adapter 'mine' cannot be served: .*{cause}"):
        load(reference, tmp_path, 16)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (
            {"intermediate_size": 80},
            r"gate_proj is \[80, 4\] times \[4, 64\], but this model's is \[96, 64\]",
        ),
        ({"num_hidden_layers": 4}, r"layers\.3\..*, which this model does not have"),
    ],
)
def test_an_adapter_for_another_model_is_refused(tiny_llama, tmp_path, other, cause):
    adapter(
        Reference(tiny_families.llama(tmp_path / "other", **other)).model(), tmp_path / "adapter"
    )
    with pytest.raises(StartupError, match=cause):
        load(Reference(tiny_llama), tmp_path / "adapter")


def test_a_folder_that_is_no_adapter_is_refused(tiny_llama):
    with pytest.raises(StartupError, match=r"has no adapter_config\.json"):
        load(Reference(tiny_llama), tiny_llama)
