from dataclasses import replace

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.spec import llama_spec, read_config, require_setting
from tectum.models.towers.qwen.spec import QwenVlSpec, TowerTraits, with_tower

_TRAITS = TowerTraits(
    mlp=("fc1", "fc2"),
    merger_norm="ln_q",
    merger_mlp=("mlp.0", "mlp.2"),
    patch_bias=False,
    timestamps=False,
    clip_budget=False,
    interleaved_mrope=False,
)


def read_spec(checkpoint: Checkpoint) -> QwenVlSpec:
    config = read_config(checkpoint)
    require_setting(config, "model_type", "qwen2_vl", "qwen2_5_vl")
    text, vision = config["text_config"], config["vision_config"]
    decoder = llama_spec(text, tied_embeddings=config["tie_word_embeddings"], qkv_bias=True)
    if config["model_type"] == "qwen2_vl":  # Its tower's hidden_size is the decoder's.
        size = vision["embed_dim"]
        traits = _TRAITS
        overrides = {"hidden_size": size, "intermediate_size": int(size * vision["mlp_ratio"])}
    else:
        require_setting(vision, "hidden_act", "silu")
        traits = replace(_TRAITS, mlp=("gate_proj", "up_proj", "down_proj"), layer_norms=False)
        overrides = {"activation": "GATED_SILU"}
    return with_tower(
        decoder, checkpoint, config, traits, default_mrope_section=[16, 24, 24], **overrides
    )
