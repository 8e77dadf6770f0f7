from dataclasses import replace
from typing import Any

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.spec import (
    DecoderSpec,
    ModelSpec,
    RecurrentSpec,
    experts_spec,
    llama_spec,
    read_config,
    require_setting,
)
from tectum.models.towers.qwen.spec import TowerTraits, with_tower
from tectum.runtime.errors import StartupError

_FULL, _RECURRENT = "full_attention", "linear_attention"


def read_spec(checkpoint: Checkpoint) -> ModelSpec:
    config = read_config(checkpoint)
    text = config.get("text_config", config)
    require_setting(text, "model_type", "qwen3_5_text", "qwen3_5_moe_text")
    if config["architectures"][0].endswith("ForCausalLM"):
        # Text has the same position on all three axes, so M-RoPE is then the plain embedding.
        return ModelSpec(_decoder_spec(text, tied_embeddings=text["tie_word_embeddings"]))
    require_setting(config, "model_type", "qwen3_5", "qwen3_5_moe")
    return with_tower(
        _decoder_spec(text, tied_embeddings=config["tie_word_embeddings"]),
        checkpoint,
        config,
        TowerTraits(),
        default_mrope_section=[11, 11, 10],
        deepstack_visual_indexes=(),
    )


def _decoder_spec(text: dict[str, Any], *, tied_embeddings: bool) -> DecoderSpec:
    require_setting(text, "attn_output_gate", None, True)
    decoder = llama_spec(
        {"intermediate_size": 0} | text,  # With experts there is no plain MLP to give a size for.
        tied_embeddings=tied_embeddings,
        qk_norms=True,
        partial_rotary=True,
    )
    return replace(
        decoder,
        norm_offset=1,
        gated_attention=True,
        recurrent=_recurrent_spec(text),
        experts=experts_spec(text, renormalize=True),
    )


def _recurrent_spec(text: dict[str, Any]) -> RecurrentSpec | None:
    kinds = text["layer_types"]
    if _FULL not in kinds or not set(kinds) <= {_FULL, _RECURRENT}:
        raise StartupError(
            f"the model's layer_types are {sorted(set(kinds))}; supported: {_FULL!r}, "
            f"with or without {_RECURRENT!r}"
        )
    key_heads, value_heads = text["linear_num_key_heads"], text["linear_num_value_heads"]
    if value_heads % key_heads:
        raise StartupError(
            f"the model's linear_num_value_heads is {value_heads}, which is not a multiple of its "
            f"linear_num_key_heads, {key_heads}"
        )
    if _RECURRENT not in kinds:
        return None
    return RecurrentSpec(
        layers=tuple(index for index, kind in enumerate(kinds) if kind == _RECURRENT),
        key_heads=key_heads,
        value_heads=value_heads,
        key_head_size=text["linear_key_head_dim"],
        value_head_size=text["linear_value_head_dim"],
        conv_width=text["linear_conv_kernel_dim"],
    )
