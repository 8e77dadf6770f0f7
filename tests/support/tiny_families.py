"""Tiny random checkpoints of every family, laid out as the real ones were published:
flat configs, old tensor names, and shards."""

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.loading.tensor_files import TensorFiles
from tests.support import tiny_gemmas, tiny_tokenizers
from tests.support.tiny_checkpoints import OLD_LLAVA_NAMES, build, write_json, write_shards

_TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
# The heads have their published sizes, and as many of their features turn.
_QWEN3_5_TEXT = _TEXT | {
    "num_hidden_layers": 4,
    "head_dim": 256,
    "attn_output_gate": True,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
_COLOURS = {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]}
_OLD_QWEN_NAMES = {r"model\.visual": "visual", r"model\.language_model": "model"}


def qwen2_vl(folder):
    vision = {"depth": 2, "embed_dim": 48, "mlp_ratio": 2, "num_heads": 2, "hidden_size": 64}
    return _old_qwen_vl(folder, "Qwen2VL", "qwen2_vl", vision, tie_word_embeddings=True)


def qwen2_5_vl(folder, **text):
    vision = {
        "depth": 3,
        "hidden_size": 48,
        "intermediate_size": 70,
        "num_heads": 2,
        "out_hidden_size": text.get("hidden_size", 64),
        "window_size": 56,
        "fullatt_block_indexes": [1],
        "tokens_per_second": 3,
    }
    return _old_qwen_vl(folder, "Qwen2_5_VL", "qwen2_5_vl", vision, **text)


def _old_qwen_vl(folder, name, model_type, vision, **text):
    config = _TEXT | _qwen_tokens(folder) | text
    eighth = config["hidden_size"] // config["num_attention_heads"] // 16
    config |= {
        "vision_config": vision | {"in_chans": 3, "spatial_patch_size": 14},
        "rope_theta": 100.0,  # Low, so that every axis turns enough to be noticed.
        "rope_scaling": {"type": "mrope", "mrope_section": [2 * eighth, 3 * eighth, 3 * eighth]},
        "sliding_window": 32768,
        "use_sliding_window": False,
    }
    images = {"min_pixels": 3136, "max_pixels": 64 * 28**2, "patch_size": 14, "merge_size": 2}
    types = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": f"{name}Processor"}
    write_json(folder / "preprocessor_config.json", images | types | _COLOURS)
    return build(folder, f"{name}ForConditionalGeneration", model_type, config, _OLD_QWEN_NAMES)


def qwen3_vl(folder):
    rope = {"mrope_interleaved": True, "mrope_section": [6, 3, 3], "rope_type": "default"}
    text = _TEXT | {"head_dim": 24, "rope_scaling": rope, "rope_theta": 100}
    config = _qwen3_vl_config(folder, _qwen_tokens(folder), text, tied=True)
    return build(folder, "Qwen3VLForConditionalGeneration", "qwen3_vl", config, {})


def qwen3_vl_moe(folder, experts="transposed", **text):
    rope = {"mrope_interleaved": True, "mrope_section": [24, 20, 20], "rope_type": "default"}
    text = _TEXT | _EXPERTS | {"head_dim": 128, "rope_scaling": rope, "rope_theta": 100} | text
    config = _qwen3_vl_config(folder, _qwen_tokens(folder), text, tied=False)
    architecture = "Qwen3VLMoeForConditionalGeneration"
    return build(folder, architecture, "qwen3_vl_moe", config, {}, experts=experts)


def qwen3_5(folder, **text):
    """Two layers of full attention, so that a block has several pages."""
    text = _QWEN3_5_TEXT | {"num_hidden_layers": 6, "full_attention_interval": 3} | text
    return _qwen3_5(folder, "Qwen3_5", "qwen3_5", text, tied=True)


def qwen3_5_moe(folder, experts="stacked", **text):
    """As in the published one, a key head of linear attention serves two value heads."""
    own = {"linear_num_value_heads": 4, "shared_expert_intermediate_size": 96}
    text = _QWEN3_5_TEXT | _EXPERTS | own | text
    del text["intermediate_size"]
    return _qwen3_5(folder, "Qwen3_5Moe", "qwen3_5_moe", text, tied=False, experts=experts)


def _qwen3_5(folder, name, model_type, text, tied, experts="stacked"):
    tokens = _qwen_tokens(folder, tiny_tokenizers.qwen3_5)
    text = text | {"tie_word_embeddings": tied}
    config = _qwen3_vl_config(folder, tokens, text, tied, depth=2, deepstack_visual_indexes=[])
    architecture = f"{name}ForConditionalGeneration"
    return build(folder, architecture, model_type, config, {}, experts=experts, mtp=True)


def _qwen3_vl_config(folder, tokens, text, tied, **vision):
    """Also writes the settings of the processors."""
    vision = {
        "depth": 4,
        "hidden_size": 48,
        "intermediate_size": 72,
        "num_heads": 2,
        "out_hidden_size": text["hidden_size"],
        "num_position_embeddings": 25,
        "deepstack_visual_indexes": [0, 1, 2],
    } | vision
    shared = _COLOURS | {"patch_size": 16, "merge_size": 2, "processor_class": "Qwen3VLProcessor"}
    for file, kind, most in [
        ("preprocessor", {"image_processor_type": "Qwen2VLImageProcessorFast"}, 64),
        ("video_preprocessor", {"video_processor_type": "Qwen3VLVideoProcessor"}, 40),
    ]:
        size = {"shortest_edge": 4096, "longest_edge": most * 32**2}
        write_json(folder / f"{file}_config.json", shared | kind | {"size": size})
    text = {"vocab_size": tokens.pop("vocab_size")} | text
    return tokens | {"text_config": text, "vision_config": vision, "tie_word_embeddings": tied}


def _qwen_tokens(folder, write_tokenizer=tiny_tokenizers.qwen):
    tokenizer = write_tokenizer(folder)
    # Real tables are padded too.
    return qwen_token_ids(tokenizer) | {"vocab_size": tokenizer.get_vocab_size() + 5}


def qwen_token_ids(tokenizer):
    names = {
        "image": "image_pad",
        "video": "video_pad",
        "vision_start": "vision_start",
        "vision_end": "vision_end",
    }
    return {
        f"{role}_token_id": tokenizer.token_to_id(f"<|{name}|>") for role, name in names.items()
    }


def glm_ocr(folder):
    """As in the published one, the heads together are wider than the residual stream."""
    tokenizer = tiny_tokenizers.glm(folder)
    rope = {"rope_type": "default", "rope_theta": 100, "mrope_section": [4, 6, 6]}
    text = _TEXT | {
        "vocab_size": tokenizer.get_vocab_size() + 5,
        "head_dim": 32,
        "rope_parameters": rope | {"partial_rotary_factor": 1.0},
    }
    vision = {
        "depth": 2,
        "hidden_size": 48,
        "intermediate_size": 72,
        "num_heads": 2,
        "out_hidden_size": text["hidden_size"],
        "rms_norm_eps": 0.01,  # Large enough that a norm with any other would show.
    }
    images = {
        "image_processor_type": "Glm46VImageProcessor",
        "processor_class": "Glm46VProcessor",
        "size": {"shortest_edge": 112**2, "longest_edge": 2 * 24 * 28**2},
    }
    write_json(folder / "preprocessor_config.json", images | _COLOURS)
    config = {"text_config": text, "vision_config": vision}
    config["image_token_id"] = tokenizer.token_to_id("<|image|>")
    return build(folder, "GlmOcrForConditionalGeneration", "glm_ocr", config, {})


def mllama(folder):
    image_token = tiny_tokenizers.llama(folder).token_to_id("<|image|>")
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    text = _TEXT | {
        "vocab_size": image_token,
        "num_hidden_layers": 6,
        "cross_attention_layers": [1, 4],
        "rope_scaling": rope | {"original_max_position_embeddings": 64},
        "pad_token_id": 0,
    }
    vision = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "attention_heads": 2,
        "num_hidden_layers": 3,
        "num_global_layers": 2,
        "intermediate_layers_indices": [0, 2],
        "vision_output_dim": 96,
        "image_size": 56,
    }
    images = {"image_processor_type": "MllamaImageProcessor", "size": {"height": 56, "width": 56}}
    write_json(folder / "preprocessor_config.json", images | _COLOURS)
    config = {"image_token_index": image_token, "text_config": text, "vision_config": vision}
    return build(folder, "MllamaForConditionalGeneration", "mllama", config, OLD_LLAVA_NAMES)


def llava_next_video(folder):
    tokenizer = tiny_tokenizers.llava(folder)
    grids = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112], [168, 56], [56, 168]]}
    sizes = {"size": {"shortest_edge": 56}, "crop_size": {"height": 56, "width": 56}}
    shared = grids | sizes | _COLOURS | {"processor_class": "LlavaNextVideoProcessor"}
    write_json(
        folder / "preprocessor_config.json",
        shared | {"image_processor_type": "LlavaNextImageProcessor"},
    )
    write_json(
        folder / "video_preprocessor_config.json",
        shared | {"video_processor_type": "LlavaNextVideoVideoProcessor"},
    )
    counting = {
        "patch_size": 14,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    }
    write_json(folder / "processor_config.json", counting)
    text = {
        "model_type": "llama",
        "vocab_size": tokenizer.get_vocab_size() + 5,
        "rope_scaling": {"type": "linear", "factor": 2.5},
    }
    vision = {
        "model_type": "clip_vision_model",
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 2,
        "num_hidden_layers": 3,
        "image_size": 56,
        "patch_size": 14,
    }
    config = grids | {
        f"{kind}_token_index": tokenizer.token_to_id(f"<{kind}>") for kind in ("image", "video")
    }
    config |= {"text_config": _TEXT | text, "vision_config": vision}
    return build(
        folder,
        "LlavaNextVideoForConditionalGeneration",
        "llava_next_video",
        config,
        OLD_LLAVA_NAMES,
    )


def smolvlm(folder):
    """With no tokenizer, for tests that have no network. `tiny_models` has a complete one."""
    write_json(folder / "preprocessor_config.json", {"max_image_size": {"longest_edge": 32}})
    vision = {
        "hidden_size": 40,
        "intermediate_size": 56,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
    }
    text = _TEXT | {"model_type": "llama", "vocab_size": 300}
    config = {
        "text_config": text,
        "vision_config": vision,
        "image_token_id": 299,
        "pad_token_id": 0,
    }
    return build(folder, "SmolVLMForConditionalGeneration", "smolvlm", config, {})


def llama(folder, **overrides):
    config = _TEXT | {"vocab_size": tiny_tokenizers.llama(folder).get_vocab_size()}
    return build(folder, "LlamaForCausalLM", "llama", config | overrides, {})


def qwen2(folder, **overrides):
    config = _TEXT | {"vocab_size": _qwen_tokens(folder)["vocab_size"], "sliding_window": 32768}
    return build(folder, "Qwen2ForCausalLM", "qwen2", config | overrides, {})


def qwen3(folder):
    config = _TEXT | {"vocab_size": _qwen_tokens(folder)["vocab_size"], "head_dim": 24}
    return build(folder, "Qwen3ForCausalLM", "qwen3", config, {})


def qwen3_moe(folder, experts="modules", **overrides):
    config = _TEXT | _EXPERTS | {"head_dim": 128, "norm_topk_prob": True}
    config |= {"vocab_size": _qwen_tokens(folder)["vocab_size"]} | overrides
    return build(folder, "Qwen3MoeForCausalLM", "qwen3_moe", config, {}, experts=experts)


def opt(folder, **overrides):
    sizes = {"hidden_size": 64, "ffn_dim": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = sizes | {"vocab_size": tiny_tokenizers.opt(folder).get_vocab_size()} | overrides
    return build(
        folder, "OPTForCausalLM", "opt", config, {r"model\.": ""} if overrides else {}, pickled=True
    )


WITH_MEDIA = {
    family.__name__: family
    for family in (
        qwen2_vl,
        qwen2_5_vl,
        qwen3_vl,
        qwen3_vl_moe,
        qwen3_5,
        qwen3_5_moe,
        glm_ocr,
        mllama,
        llava_next_video,
        tiny_gemmas.gemma3,
        tiny_gemmas.gemma4,
        tiny_gemmas.gemma4_e2b,
        tiny_gemmas.gemma4_moe,
    )
}
FAMILIES = WITH_MEDIA | {f.__name__: f for f in (llama, qwen2, qwen3, qwen3_moe, opt)}


def retrain(folder):
    """Other weights, in the same files."""
    tensors = TensorFiles(Checkpoint(folder).weight_files())
    write_shards(folder, {name: tensor.flip(0) for name, tensor in tensors.items()})
