"""Reads a config whose layer_types mix sliding and full attention, each with its own RoPE."""

from typing import Any

from tectum.models.rotary import ROPE_TYPES, RotarySpec, rotary_spec
from tectum.models.spec import DecoderSpec, SlidingWindowSpec, require_setting
from tectum.runtime.errors import StartupError

_FULL, _SLIDING = "full_attention", "sliding_attention"


def sliding_and_full_spec(
    config: dict[str, Any], *, tied_embeddings: bool, sliding_spans: bool, full_spans: bool
) -> DecoderSpec:
    """The last two keywords say which kinds of layer have `bidirectional_spans`."""
    kinds = config["layer_types"]
    if _FULL not in kinds or not set(kinds) <= {_FULL, _SLIDING}:
        raise StartupError(
            f"the model's layer_types are {sorted(set(kinds))}; supported: {_FULL!r}, "
            f"with or without {_SLIDING!r}"
        )
    window = None
    if _SLIDING in kinds:
        layers = tuple(index for index, kind in enumerate(kinds) if kind == _SLIDING)
        attention = _attention_of(config, _SLIDING)
        window = SlidingWindowSpec(layers, config["sliding_window"], *attention, sliding_spans)
    kv_heads, head_size, rotary = _attention_of(config, _FULL)
    return DecoderSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        layers=len(kinds),
        heads=config["num_attention_heads"],
        kv_heads=kv_heads,
        head_size=head_size,
        norm_epsilon=config["rms_norm_eps"],
        # These configs state the context as it is after any scaling of the rotary embedding.
        max_positions=config["max_position_embeddings"],
        qkv_bias=config["attention_bias"],
        output_bias=config["attention_bias"],
        mlp_bias=False,
        tied_embeddings=tied_embeddings,
        rotary=rotary,
        sliding_window=window,
        bidirectional_spans=full_spans,
    )


def _attention_of(config: dict[str, Any], kind: str) -> tuple[int, int, RotarySpec]:
    """The KV heads, the head size and the rotary embedding of one kind of layer."""
    by_layer = {int(index): own for index, own in (config.get("per_layer_config") or {}).items()}
    first, *rest = (
        by_layer.get(index, {}) for index, each in enumerate(config["layer_types"]) if each == kind
    )
    if any(own != first for own in rest) or first.keys() - {"head_dim", "num_key_value_heads"}:
        raise StartupError(
            f"the model's per_layer_config is not supported: it may set only head_dim and "
            f"num_key_value_heads, and must set them alike in all {kind} layers"
        )
    config = config | first
    rope = config["rope_parameters"][kind]
    require_setting(rope, "rope_type", *ROPE_TYPES, "proportional")
    if rope["rope_type"] != "proportional":
        require_setting(rope, "partial_rotary_factor", None, 1)
    require_setting(rope, "mscale", None)
    require_setting(rope, "truncate", None, True)
    head_size = config["head_dim"]
    return config["num_key_value_heads"], head_size, rotary_spec(rope, head_size)
