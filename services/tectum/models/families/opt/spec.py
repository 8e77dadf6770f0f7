from dataclasses import dataclass

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.spec import DecoderSpec, ModelSpec, read_activation, read_config, require_setting


@dataclass(frozen=True, kw_only=True)
class OptSpec(ModelSpec):
    activation: str
    embedding_size: int
    # OPT-350m puts its norms after each part, and has no final one.
    norms_first: bool
    final_norm: bool


def read_spec(checkpoint: Checkpoint) -> OptSpec:
    config = read_config(checkpoint)
    require_setting(config, "layer_norm_elementwise_affine", True)
    heads = config["num_attention_heads"]
    bias = config["enable_bias"]
    decoder = DecoderSpec(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["ffn_dim"],
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=heads,
        head_size=config["hidden_size"] // heads,
        norm_epsilon=1e-5,
        max_positions=config["max_position_embeddings"],
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=bias,
        tied_embeddings=config["tie_word_embeddings"],
        rotary=None,
    )
    return OptSpec(
        decoder,
        activation=read_activation(config, "activation_function"),
        embedding_size=config["word_embed_proj_dim"],
        norms_first=config["do_layer_norm_before"],
        final_norm=config["do_layer_norm_before"] and not config.get("_remove_final_layer_norm"),
    )
