from dataclasses import replace

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.spec import ModelSpec, experts_spec, llama_spec, read_config, require_setting


def read_spec(checkpoint: Checkpoint) -> ModelSpec:
    config = read_config(checkpoint)
    require_setting(config, "model_type", "qwen3_moe")
    decoder = llama_spec(config, tied_embeddings=config["tie_word_embeddings"], qk_norms=True)
    experts = experts_spec(config, renormalize=config["norm_topk_prob"])
    return ModelSpec(replace(decoder, experts=experts))
