from dataclasses import replace

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.spec import llama_spec, read_config, require_setting
from tectum.models.towers.qwen.spec import QwenVlSpec, TowerTraits, with_tower

_TRAITS = TowerTraits(
    mlp=("gate_proj", "up_proj", "down_proj"),
    layer_norms=False,
    qk_norms=True,
    interleaved_mrope=False,
)


def read_spec(checkpoint: Checkpoint) -> QwenVlSpec:
    config = read_config(checkpoint)
    require_setting(config["vision_config"], "hidden_act", "silu")
    require_setting(config["vision_config"], "attention_bias", True)
    decoder = llama_spec(config["text_config"], tied_embeddings=config["tie_word_embeddings"])
    spec = with_tower(
        replace(decoder, neox_style=False),
        checkpoint,
        config,
        _TRAITS,
        default_mrope_section=[8, 12, 12],
        activation="GATED_SILU",
    )
    # Its processor counts an image's pixels once for each frame of a patch, as if it were a clip.
    assert spec.media
    rows = spec.media.largest_unit_rows // spec.frames_per_patch
    media = replace(spec.media, largest_unit_rows=rows)
    return replace(spec, media=media, video_pixels=spec.image_pixels)
