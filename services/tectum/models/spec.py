"""A model's shape, and the one adapter that reads it from a transformers config."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.rotary import ROPE_TYPES, RotarySpec, context_length, rotary_spec
from tectum.runtime.errors import StartupError

CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
CLIP_STD = [0.26862954, 0.26130258, 0.27577711]
# transformers' names for what the kernels can fuse into a linear layer.
ACTIVATIONS = {
    "relu": "RELU",
    "gelu": "GELU",
    "gelu_pytorch_tanh": "GELU_TANH",
    "quick_gelu": "QUICK_GELU",
}


@dataclass(frozen=True)
class RecurrentSpec:
    """Gated DeltaNet layers, which keep one state for a sequence instead of keys and values."""

    layers: tuple[int, ...]
    key_heads: int
    value_heads: int
    key_head_size: int
    value_head_size: int
    conv_width: int

    def conv_floats(self, ranks: int = 1) -> int:
        """Of one layer's state on one rank: the last rows of its queries, keys and values."""
        keys, values = self.key_heads * self.key_head_size, self.value_heads * self.value_head_size
        return (self.conv_width - 1) * (2 * keys + values) // ranks

    def delta_floats(self, ranks: int = 1) -> int:
        """The rest of that state: a matrix for each value head."""
        return self.value_heads // ranks * self.key_head_size * self.value_head_size


@dataclass(frozen=True)
class ExpertsSpec:
    """Layers whose MLP is a mixture of experts, of which a router picks `top_k` for each token."""

    layers: tuple[int, ...]
    count: int
    top_k: int
    intermediate_size: int
    renormalize: bool  # The chosen experts' weights are scaled to add up to 1.
    shared_size: int = 0  # The intermediate size of an expert that every token uses, if any.
    # The family publishes its stacked tensors as [experts, in, out], and not [experts, out, in].
    stored_transposed: bool = False


@dataclass(frozen=True)
class SlidingWindowSpec:
    """Layers in which a token attends only to the last `size` tokens, its own included."""

    layers: tuple[int, ...]
    size: int
    # In these layers, they stand in for the decoder's fields of the same names.
    kv_heads: int
    head_size: int
    rotary: RotarySpec
    bidirectional_spans: bool = False


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    max_positions: int
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    rotary: RotarySpec | None
    # The rotary embedding pairs a head's two halves. Otherwise it pairs neighbours, as in GPT-J.
    neox_style: bool = True
    qk_norms: bool = False  # Each head of the queries and keys has an RMSNorm.
    norm_offset: float = 0  # The RMSNorms multiply by this plus their weight.
    gated_attention: bool = False  # q_proj also gives a gate for each head's output.
    cross_layers: tuple[int, ...] = ()  # Cross-attention: to units, instead of to tokens.
    recurrent: RecurrentSpec | None = None
    experts: ExpertsSpec | None = None
    input_only_tokens: int = 0  # Past the vocabulary: they can be read but not generated.
    sliding_window: SlidingWindowSpec | None = None
    # In full attention, a token of an image or a frame also sees the later tokens of that unit.
    bidirectional_spans: bool = False
    # Layers that have no keys or values of their own, each with the earlier one whose it reads:
    # vLLM's kv_sharing_target_layer_name.
    kv_sharing: Mapping[int, int] = field(default_factory=dict)
    attention_scale: float | None = None  # In place of head_size**-0.5. It needs `qk_norms`.
    value_norm: bool = False  # Each head of the values has an RMSNorm with no weight.
    # Full attention has no v_proj: its values are k_proj's outputs, before their norm and RoPE.
    keys_as_values: bool = False
    embedding_scale: float = 1  # Multiplies the embeddings of tokens, but not those of media.
    logit_soft_cap: float | None = None  # The logits become cap * tanh(logits / cap).
    may_lack_lm_head: bool = False  # A checkpoint for embeddings is often saved without one.

    def of_layer(self, index: int) -> "DecoderSpec":
        """With the heads and the rotary embedding that this layer has."""
        window = self.sliding_window
        if window is None or index not in window.layers:
            return self
        return replace(
            self,
            kv_heads=window.kv_heads,
            head_size=window.head_size,
            rotary=window.rotary,
            bidirectional_spans=window.bidirectional_spans,
            keys_as_values=False,
        )

    @property
    def has_bidirectional_spans(self) -> bool:
        """In any layer. A unit's tokens must then all be computed in one step."""
        return any(self.of_layer(index).bidirectional_spans for index in range(self.layers))

    @property
    def input_vocab_size(self) -> int:
        return self.vocab_size + self.input_only_tokens

    @property
    def position_axes(self) -> int:
        return self.rotary.axes if self.rotary else 1

    @property
    def recurrent_layers(self) -> tuple[int, ...]:
        return self.recurrent.layers if self.recurrent else ()

    @property
    def pages_per_block(self) -> int:
        """A KV block has a page for each self-attention layer, or for each cross-attention one."""
        self_attention_layers = self.layers - len(self.cross_layers) - len(self.recurrent_layers)
        return max(self_attention_layers, len(self.cross_layers))

    @property
    def cross_packing(self) -> int:
        """The pages that a block has for each cross-attention layer. Such layers are few, so
        several pages each are needed to fill the block."""
        return self.pages_per_block // len(self.cross_layers) if self.cross_layers else 1


@dataclass(frozen=True)
class TowerSpec:
    """A vision transformer, and how its input is normalized."""

    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    norm_epsilon: float
    activation: str  # The name of a kernel `Activation`.
    patch_size: int
    pixel_scale: float
    pixel_mean: list[float]
    pixel_std: list[float]


@dataclass(frozen=True)
class MediaSpec:
    # Values in a row of a unit's embedding. Deepstack features widen it past hidden_size.
    embedding_width: int
    largest_unit_rows: int


@dataclass(frozen=True)
class ModelSpec:
    decoder: DecoderSpec
    media: MediaSpec | None = None

    def embedding_row_bytes(self, dtype: str) -> int:
        width = self.media.embedding_width if self.media else 0
        return width * (4 if dtype == "float32" else 2)


def read_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """config.json as transformers understands it: defaults filled in, old names renamed."""
    from transformers import AutoConfig  # Slow, and `serve` itself never needs it.

    try:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False).to_dict()
    except Exception as error:
        raise StartupError(f"cannot read {checkpoint.folder / 'config.json'}: {error}") from None
    return dict(config)


def read_processor(
    checkpoint: Checkpoint, kind: Literal["image", "video"], **defaults: Any
) -> dict[str, Any]:
    """A processor's settings, from the published layout or from a recent save."""
    saved = checkpoint.read_json("processor_config.json").get(f"{kind}_processor")
    if not saved and kind == "video":
        saved = checkpoint.read_json("video_preprocessor_config.json")
    if not saved:
        saved = checkpoint.read_json("preprocessor_config.json")
    steps = dict.fromkeys(("do_normalize", "do_rescale", "do_resize"), True)
    settings = steps | {"rescale_factor": 1 / 255} | defaults
    settings |= {name: value for name, value in saved.items() if value is not None}
    require_setting(settings, "do_rescale", True)
    require_setting(settings, "do_resize", True)
    if not settings["do_normalize"]:
        settings |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    return settings


def require_setting(config: dict[str, Any], name: str, *supported: object) -> None:
    if config.get(name) not in supported:
        choices = ", ".join(map(repr, supported))
        raise StartupError(f"the model's {name} is {config.get(name)!r}; supported: {choices}")


def read_activation(config: dict[str, Any], name: str) -> str:
    require_setting(config, name, *ACTIVATIONS)
    return ACTIVATIONS[config[name]]


def tower_spec(config: dict[str, Any], processor: dict[str, Any], **overrides: Any) -> TowerSpec:
    """From a vision config with CLIP's names. `overrides` stand in for those that it lacks."""
    config = config | overrides
    return TowerSpec(
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        norm_epsilon=config["layer_norm_eps"],
        activation=config.get("activation") or read_activation(config, "hidden_act"),
        patch_size=config["patch_size"],
        pixel_scale=processor["rescale_factor"],
        pixel_mean=processor["image_mean"],
        pixel_std=processor["image_std"],
    )


def llama_spec(
    config: dict[str, Any],
    *,
    tied_embeddings: bool,
    qkv_bias: bool = False,
    qk_norms: bool = False,
    partial_rotary: bool = False,
) -> DecoderSpec:
    """From a config with Llama's names. The keywords are what a family has and no config states."""
    rope = config["rope_parameters"]
    require_setting(config, "hidden_act", "silu")
    require_setting(config, "sliding_window", None)
    require_setting(rope, "rope_type", *ROPE_TYPES)
    if not partial_rotary:
        require_setting(rope, "partial_rotary_factor", None, 1)
    require_setting(rope, "mscale", None)
    require_setting(rope, "truncate", None, True)
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rotary_size = int(head_size * (rope.get("partial_rotary_factor") or 1))
    bias = config.get("attention_bias", False)
    return DecoderSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        layers=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_size=head_size,
        norm_epsilon=config["rms_norm_eps"],
        max_positions=context_length(rope, config["max_position_embeddings"]),
        qkv_bias=bias or qkv_bias,
        output_bias=bias,
        mlp_bias=config.get("mlp_bias", False),
        tied_embeddings=tied_embeddings,
        rotary=rotary_spec(rope, rotary_size),
        qk_norms=qk_norms,
    )


def experts_spec(
    config: dict[str, Any], *, renormalize: bool, stored_transposed: bool = False
) -> ExpertsSpec | None:
    """None if the config leaves every layer with a plain MLP."""
    count = config.get("num_experts") or config.get("num_local_experts")
    step, plain = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    layers = [n for n in range(step - 1, config["num_hidden_layers"], step) if n not in plain]
    if not count or not layers:
        return None
    top_k = config["num_experts_per_tok"]
    if not 1 <= top_k <= count:
        raise StartupError(
            f"the model's num_experts_per_tok is {top_k}, but it has {count} experts"
        )
    return ExpertsSpec(
        layers=tuple(layers),
        count=count,
        top_k=top_k,
        intermediate_size=config["moe_intermediate_size"],
        renormalize=renormalize,
        shared_size=config.get("shared_expert_intermediate_size", 0),
        stored_transposed=stored_transposed,
    )
