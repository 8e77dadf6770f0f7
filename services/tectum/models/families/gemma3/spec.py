import math
from dataclasses import dataclass, replace
from typing import Any

from tectum.models.layer_types import sliding_and_full_spec
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.spec import (
    DecoderSpec,
    MediaSpec,
    ModelSpec,
    TowerSpec,
    read_config,
    read_processor,
    require_setting,
    tower_spec,
)
from tectum.runtime.errors import StartupError


@dataclass(frozen=True, kw_only=True)
class Gemma3Spec(ModelSpec):
    tower: TowerSpec
    image_size: int
    tokens_per_side: int
    processor: dict[str, Any]


def read_spec(checkpoint: Checkpoint) -> ModelSpec:
    config = read_config(checkpoint)
    if config["architectures"][0].endswith("ForCausalLM"):
        text = config.get("text_config", config)
        return ModelSpec(_decoder_spec(text, config["tie_word_embeddings"], has_images=False))
    require_setting(config, "model_type", "gemma3")
    vision = config["vision_config"]
    require_setting(vision, "model_type", "siglip_vision_model")
    size = {"height": vision["image_size"], "width": vision["image_size"]}
    processor = read_processor(
        checkpoint,
        "image",
        do_pan_and_scan=False,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
        pan_and_scan_max_num_crops=4,
        pan_and_scan_min_crop_size=256,
        pan_and_scan_min_ratio_to_activate=1.2,
        resample=2,
        size=size,
    )
    require_setting(processor, "size", size)
    tokens, patches = config["mm_tokens_per_image"], vision["image_size"] // vision["patch_size"]
    side = math.isqrt(tokens)
    if side**2 != tokens or patches % side:
        raise StartupError(
            f"the model's mm_tokens_per_image is {tokens}, but its {patches} x {patches} patches "
            "cannot be pooled into a square of so many"
        )
    decoder = _decoder_spec(config["text_config"], config["tie_word_embeddings"], has_images=True)
    return Gemma3Spec(
        decoder,
        MediaSpec(decoder.hidden_size, tokens),
        tower=tower_spec(vision, processor),
        image_size=vision["image_size"],
        tokens_per_side=side,
        processor=processor,
    )


def _decoder_spec(text: dict[str, Any], tied: bool, *, has_images: bool) -> DecoderSpec:
    require_setting(text, "model_type", "gemma3_text")
    require_setting(text, "hidden_activation", "gelu_pytorch_tanh")
    require_setting(text, "use_bidirectional_attention", False, None)
    require_setting(text, "attn_logit_softcapping", None)
    require_setting(text, "final_logit_softcapping", None)
    decoder = sliding_and_full_spec(
        text, tied_embeddings=tied, sliding_spans=has_images, full_spans=has_images
    )
    return replace(
        decoder,
        qk_norms=True,
        norm_offset=1,
        attention_scale=text["query_pre_attn_scalar"] ** -0.5,
        embedding_scale=decoder.hidden_size**0.5,
    )
