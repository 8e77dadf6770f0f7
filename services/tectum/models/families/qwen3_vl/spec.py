from dataclasses import replace

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.spec import experts_spec, llama_spec, read_config, require_setting
from tectum.models.towers.qwen.spec import QwenVlSpec, TowerTraits, with_tower


def read_spec(checkpoint: Checkpoint) -> QwenVlSpec:
    config = read_config(checkpoint)
    require_setting(config, "model_type", "qwen3_vl", "qwen3_vl_moe")
    text = config["text_config"]
    # As in transformers, the experts' weights are renormalized whatever norm_topk_prob says.
    decoder = replace(
        llama_spec(text, tied_embeddings=config["tie_word_embeddings"], qk_norms=True),
        experts=experts_spec(text, renormalize=True, stored_transposed=True),
    )
    return with_tower(
        decoder, checkpoint, config, TowerTraits(), default_mrope_section=[24, 20, 20]
    )
