from dataclasses import dataclass, replace
from typing import Any

from tectum.models.layer_types import sliding_and_full_spec
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.spec import (
    DecoderSpec,
    MediaSpec,
    ModelSpec,
    TowerSpec,
    experts_spec,
    read_config,
    read_processor,
    require_setting,
    tower_spec,
)
from tectum.runtime.errors import StartupError

# The values of max_soft_tokens that the models were trained with.
TOKEN_BUDGETS = (70, 140, 280, 560, 1120)


@dataclass(frozen=True, kw_only=True)
class Gemma4TextSpec(ModelSpec):
    per_layer_size: int  # The features that each layer gets from per-layer embeddings, if any.
    double_wide_mlp: bool  # The layers that share KV have twice the intermediate size.
    # These tokens are looked up as the pad token, in both tables of embeddings.
    media_token_ids: tuple[int, ...] = ()
    pad_token_id: int = 0


@dataclass(frozen=True, kw_only=True)
class Gemma4Spec(Gemma4TextSpec):
    tower: TowerSpec
    tower_head_size: int
    tower_theta: float
    pool: int  # A token stands for pool x pool patches.
    position_table_size: int  # The most patches along either edge.
    clipped_linears: bool  # The tower's linear layers clamp their inputs and outputs.
    standardize: bool  # The pooled features are shifted and scaled before the projection.
    image_processor: dict[str, Any]
    video_processor: dict[str, Any]

    @property
    def token_size(self) -> int:
        """The pixels along the edge of a token."""
        return self.tower.patch_size * self.pool


def read_spec(checkpoint: Checkpoint) -> Gemma4TextSpec:
    config = read_config(checkpoint)
    text = config.get("text_config", config)
    has_media = not config["architectures"][0].endswith("ForCausalLM")
    decoder = _decoder_spec(text, config["tie_word_embeddings"], has_media=has_media)
    per_layer_size, double_wide = text["hidden_size_per_layer_input"], text["use_double_wide_mlp"]
    if per_layer_size and text["vocab_size_per_layer_input"] != decoder.vocab_size:
        raise StartupError(
            f"the model's vocab_size_per_layer_input is {text['vocab_size_per_layer_input']}; "
            f"supported: its vocab_size, {decoder.vocab_size}"
        )
    if not has_media:
        return Gemma4TextSpec(decoder, per_layer_size=per_layer_size, double_wide_mlp=double_wide)

    require_setting(config, "model_type", "gemma4")
    vision = config["vision_config"]
    if not vision:
        raise StartupError(
            "the model has no vision_config; to serve it as a text model, set its architectures "
            'to ["Gemma4ForCausalLM"]'
        )
    images, video = _read_processors(checkpoint, vision)
    media_token_ids = [config[f"{kind}_token_id"] for kind in ("image", "video", "audio")]
    return Gemma4Spec(
        decoder,
        MediaSpec(decoder.hidden_size, max(TOKEN_BUDGETS)),
        per_layer_size=per_layer_size,
        double_wide_mlp=double_wide,
        media_token_ids=tuple(token_id for token_id in media_token_ids if token_id is not None),
        pad_token_id=text["pad_token_id"] or 0,
        tower=_tower_spec(vision, images),
        tower_head_size=vision["head_dim"],
        tower_theta=vision["rope_parameters"]["rope_theta"],
        pool=vision["pooling_kernel_size"],
        position_table_size=vision["position_embedding_size"],
        clipped_linears=vision["use_clipped_linears"],
        standardize=vision["standardize"],
        image_processor=images,
        video_processor=video,
    )


def _decoder_spec(text: dict[str, Any], tied: bool, *, has_media: bool) -> DecoderSpec:
    require_setting(text, "model_type", "gemma4_text")
    require_setting(text, "hidden_activation", "gelu_pytorch_tanh")
    require_setting(text, "use_bidirectional_attention", None, "vision")
    both_ways = has_media and text["use_bidirectional_attention"] == "vision"
    decoder = sliding_and_full_spec(
        text, tied_embeddings=tied, sliding_spans=both_ways, full_spans=False
    )
    experts = None
    if text["enable_moe_block"]:
        usual_names = text | {"num_experts_per_tok": text["top_k_experts"]}
        experts = experts_spec(usual_names, renormalize=True)
    return replace(
        decoder,
        qk_norms=True,
        experts=experts,
        kv_sharing=_kv_sharing(text["layer_types"], text["num_kv_shared_layers"]),
        attention_scale=1,
        value_norm=True,
        keys_as_values=text["attention_k_eq_v"],
        embedding_scale=decoder.hidden_size**0.5,
        logit_soft_cap=text["final_logit_softcapping"],
    )


def _kv_sharing(kinds: list[str], shared: int) -> dict[int, int]:
    """Each of the last layers reads the last layer of its kind that has keys and values."""
    own = max(0, len(kinds) - shared)
    sources = {kind: index for index, kind in enumerate(kinds[:own])}
    if missing := set(kinds) - sources.keys():
        raise StartupError(
            f"the model's num_kv_shared_layers is {shared}, which leaves no {min(missing)} layer "
            "with keys and values of its own"
        )
    return {index: sources[kinds[index]] for index in range(own, len(kinds))}


def _read_processors(
    checkpoint: Checkpoint, vision: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings for images, and those for video."""
    grid = {name: vision[name] for name in ("patch_size", "pooling_kernel_size")}
    shared = grid | {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "resample": 3}
    images = read_processor(checkpoint, "image", **shared, do_normalize=False, max_soft_tokens=280)
    video = read_processor(checkpoint, "video", **shared, max_soft_tokens=70, num_frames=32)
    for processor in (images, video):
        require_setting(processor, "max_soft_tokens", *TOKEN_BUDGETS)
        for name, value in grid.items():
            require_setting(processor, name, value)
    # The tower cannot tell a frame from an image.
    for name in ("image_mean", "image_std", "rescale_factor"):
        require_setting(video, name, images[name])
    return images, video


def _tower_spec(vision: dict[str, Any], processor: dict[str, Any]) -> TowerSpec:
    require_setting(vision, "hidden_activation", "gelu_pytorch_tanh")
    require_setting(vision, "num_key_value_heads", vision["num_attention_heads"])
    require_setting(vision["rope_parameters"], "rope_type", "axial")
    # The model takes its processor's pixels from [0, 1] to [-1, 1] itself. Here that is one step.
    mean, std = processor["image_mean"], processor["image_std"]
    centered = {
        "image_mean": [m + s / 2 for m, s in zip(mean, std, strict=True)],
        "image_std": [s / 2 for s in std],
    }
    return tower_spec(
        vision,
        processor | centered,
        layer_norm_eps=vision["rms_norm_eps"],
        activation="GATED_GELU_TANH",
    )
