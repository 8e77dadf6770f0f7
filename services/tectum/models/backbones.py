"""The plain language models that are served alone, and that others name in their text_config."""

from typing import Any

from tectum.models.spec import DecoderSpec, llama_spec, require_setting

# By model_type, how each differs from Llama.
_DIFFERENCES: dict[str, dict[str, bool]] = {
    "llama": {},
    "mistral": {},
    "qwen2": {"qkv_bias": True},
    "qwen3": {"qk_norms": True},
}


def backbone_spec(config: dict[str, Any], *, tied_embeddings: bool) -> DecoderSpec:
    require_setting(config, "model_type", *_DIFFERENCES)
    return llama_spec(config, tied_embeddings=tied_embeddings, **_DIFFERENCES[config["model_type"]])
