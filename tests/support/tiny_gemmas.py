"""Tiny random Gemmas in the published layouts, whose window is shorter than any test's prompt."""

import torch

from tests.support import tiny_tokenizers
from tests.support.tiny_checkpoints import OLD_LLAVA_NAMES, build, lively, write_json

# Gemma 3's image, of 16 tokens, is shorter than this. Gemma 4's, of up to 70, is longer.
WINDOW = 24
_SLIDING, _FULL = "sliding_attention", "full_attention"
_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "sliding_window": WINDOW,
}
_GEMMA3_TEXT = _TEXT | {
    "num_hidden_layers": 6,
    "sliding_window_pattern": 3,
    "head_dim": 128,
    "query_pre_attn_scalar": 168,  # As in the 27B, it is not the head size.
    "rope_theta": 1000.0,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
# The heads have their published sizes. The last layer's queries reach only the rows that give
# logits, so a full layer must come before it too, or its mask within an image would not matter.
_GEMMA4_TEXT = _TEXT | {
    "num_hidden_layers": 5,
    "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 8.0,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        _FULL: {"rope_type": "proportional", "rope_theta": 1000.0, "partial_rotary_factor": 0.25},
    },
}
E2B_TEXT = {
    "num_hidden_layers": 6,
    "layer_types": [_SLIDING, _FULL, _SLIDING, _FULL, _SLIDING, _FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "use_bidirectional_attention": None,
    "hidden_size_per_layer_input": 32,
}
_GEMMA4_VISION = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "patch_size": 4,
    "position_embedding_size": 3360,  # For one line of 1,120 tokens.
    "standardize": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}
_AUDIO = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "output_proj_dims": 16,
    "subsampling_conv_channels": [8, 4],
}


def gemma3(folder, **text):
    tokenizer = tiny_tokenizers.gemma3(folder)
    _write_stop_tokens(folder, tokenizer, "<end_of_turn>")
    images = {
        "image_processor_type": "Gemma3ImageProcessor",
        "size": {"height": 32, "width": 32},
        "do_pan_and_scan": None,
    }
    write_json(folder / "preprocessor_config.json", images)
    write_json(folder / "processor_config.json", {"image_seq_length": 16})
    vision = {
        "model_type": "siglip_vision_model",
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 4,
        "vision_use_head": False,
    }
    config = {
        "text_config": _GEMMA3_TEXT | _vocabulary(tokenizer) | text,
        "vision_config": vision,
        "mm_tokens_per_image": 16,
        "image_token_index": tokenizer.token_to_id("<image_soft_token>"),
        "boi_token_index": tokenizer.token_to_id("<start_of_image>"),
        "eoi_token_index": tokenizer.token_to_id("<end_of_image>"),
    }
    architecture = "Gemma3ForConditionalGeneration"
    return build(folder, architecture, "gemma3", config, OLD_LLAVA_NAMES, values=_values)


def gemma3_text(folder, **text):
    tokenizer = tiny_tokenizers.gemma3(folder)
    _write_stop_tokens(folder, tokenizer, "<end_of_turn>")
    config = _GEMMA3_TEXT | _vocabulary(tokenizer) | text
    return build(folder, "Gemma3ForCausalLM", "gemma3_text", config, {}, values=_values)


def gemma4(folder, **text):
    """Like the 31B: no v_proj in full layers, and images that attend both ways."""
    return _gemma4(folder, tiny_tokenizers.gemma4(folder), text)


def gemma4_moe(folder, experts="stacked", **text):
    """Like the 26B-A4B, which is the same with experts beside each MLP."""
    own = {"num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 64}
    text = own | {"enable_moe_block": True} | text
    return _gemma4(folder, tiny_tokenizers.gemma4(folder), text, experts=experts)


def gemma4_e2b(folder, **text):
    """Per-layer embeddings, shared KV, causal images, a clipped tower, and an audio tower."""
    tokenizer = tiny_tokenizers.gemma4(folder, "gemma-4-E2B-it")
    vision = {"use_clipped_linears": True, "standardize": False}
    return _gemma4(folder, tokenizer, E2B_TEXT | text, vision, _AUDIO)


def gemma4_text(folder, **text):
    config = _gemma4_text_config(folder, tiny_tokenizers.gemma4(folder), text)
    return build(folder, "Gemma4ForCausalLM", "gemma4_text", config, {}, values=_gemma4_values)


def lora_targets(name):
    """For PEFT: every linear layer in the language model's blocks."""
    modules = r"(self_attn|mlp)\.\w+_proj|router\.proj|per_layer_(input_gate|projection)"
    targets = {"target_modules": rf".*language_model\.layers\.\d+\.({modules})"}
    if name == "gemma4_moe":
        targets["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    return targets


def _gemma4(folder, tokenizer, text, vision=None, audio=None, experts="stacked"):
    sizes = {"patch_size": 4, "pooling_kernel_size": 3, "max_soft_tokens": 70}
    processors = {
        "processor_class": "Gemma4Processor",
        "image_processor": sizes | {"image_processor_type": "Gemma4ImageProcessor"},
        "video_processor": sizes | {"video_processor_type": "Gemma4VideoProcessor"},
        "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
    }
    write_json(folder / "processor_config.json", processors)
    config = {
        "text_config": _gemma4_text_config(folder, tokenizer, text),
        "vision_config": _GEMMA4_VISION | (vision or {}),
        "audio_config": audio,
    }
    for kind in ("image", "video", "audio"):
        config[f"{kind}_token_id"] = tokenizer.token_to_id(f"<|{kind}|>")
    architecture = "Gemma4ForConditionalGeneration"
    return build(folder, architecture, "gemma4", config, {}, experts=experts, values=_gemma4_values)


def _gemma4_text_config(folder, tokenizer, text):
    _write_stop_tokens(folder, tokenizer, "<turn|>", "<|tool_response>")
    vocabulary = _vocabulary(tokenizer)
    vocabulary["vocab_size_per_layer_input"] = vocabulary["vocab_size"]
    return _GEMMA4_TEXT | vocabulary | text


def _vocabulary(tokenizer):
    return {"vocab_size": tokenizer.get_vocab_size() + 5}  # Gemma 3's table is padded too.


def _write_stop_tokens(folder, tokenizer, *tokens):
    ids = [tokenizer.token_to_id(token) for token in ("<eos>", *tokens)]
    write_json(folder / "generation_config.json", {"eos_token_id": ids, "pad_token_id": 0})


def _values(name, tensor):
    if name.endswith("model.norm.weight"):
        # Without these signs, the tied lm_head would answer each token with the same token.
        offset = 1 - tensor  # A fresh norm multiplies by 1.
        return torch.randn_like(tensor).sign() * (offset + lively(name, tensor)) - offset
    return lively(name, tensor)


def _gemma4_values(name, tensor):
    if name.endswith(("put_min", "put_max")):  # Each bound clips a few values in a hundred.
        return (2 + 0.2 * torch.randn_like(tensor)) * (-1 if name.endswith("min") else 1)
    if name.endswith("k_norm.weight"):  # As in the real weights, this scales the attention.
        return lively(name, tensor) * 1.5 * len(tensor) ** -0.5
    if name.endswith("position_embedding_table"):
        return 0.5 * torch.randn_like(tensor)
    if name.endswith("std_bias"):  # It meets features that were multiplied by about 7.
        return 3 * torch.randn_like(tensor)
    if name.endswith("std_scale"):
        return 1 + 0.2 * torch.randn_like(tensor)
    return _values(name, tensor)
