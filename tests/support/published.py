"""Facts about published checkpoints: the settings that shape them, and their tensors.

Configs keep the layout that each was published in, since reading it is part of what is tested.
Tensors are patterns: `{a,b}` stands for each of its choices, and `{0..3}` for 0, 1, 2 and 3.
"""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

# The published files themselves. A fresh clone lacks them.
SHARED_CHECKPOINTS = Path(__file__).resolve().parents[3] / "shared/checkpoints"


@dataclass(frozen=True)
class PublishedModel:
    config: dict
    patterns: dict  # From a pattern of tensor names to their shape.
    processor: dict = field(default_factory=dict)
    total_bytes: int | None = None  # In bfloat16, as the checkpoint's own index gives it.

    def shapes(self):
        shapes = {}
        for pattern, shape in self.patterns.items():
            shapes |= dict.fromkeys(expand(pattern), shape)
        return shapes

    def write_configs(self, folder):
        (folder / "config.json").write_text(json.dumps(self.config))
        (folder / "preprocessor_config.json").write_text(json.dumps(self.processor))
        return folder


def expand(pattern):
    braces = re.search(r"\{(.*?)\}", pattern)
    if not braces:
        return [pattern]
    first, dots, last = braces[1].partition("..")
    choices = range(int(first), int(last) + 1) if dots else braces[1].split(",")
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    return [f"{before}{choice}{rest}" for choice in choices for rest in expand(after)]


def _under(prefix, patterns):
    return {f"{prefix}.{name}": shape for name, shape in patterns.items()}


def _with_bias(name, outputs, *inputs):
    """A linear layer or a convolution. With no inputs, a LayerNorm."""
    return {f"{name}.weight": (outputs, *inputs), f"{name}.bias": (outputs,)}


def _attention(name, hidden, queries, keys):
    return {
        f"{name}.q_proj.weight": (queries, hidden),
        f"{name}.{{k,v}}_proj.weight": (keys, hidden),
        f"{name}.o_proj.weight": (hidden, queries),
    }


def _norms_and_mlp(hidden, intermediate):
    return {
        "{input,post_attention}_layernorm.weight": (hidden,),
        "mlp.{gate,up}_proj.weight": (intermediate, hidden),
        "mlp.down_proj.weight": (hidden, intermediate),
    }


def _qwen2_text(vocabulary, hidden, intermediate, keys):
    layer = {
        **_norms_and_mlp(hidden, intermediate),
        **_attention("self_attn", hidden, hidden, keys),
        "self_attn.q_proj.bias": (hidden,),
        "self_attn.{k,v}_proj.bias": (keys,),
    }
    return {
        "model.embed_tokens.weight": (vocabulary, hidden),
        "model.norm.weight": (hidden,),
        **_under("model.layers.{0..27}", layer),
    }


def _awq(model, vision_config):
    """No AWQ index was at hand, so its tensors follow from the source's and the GEMM layout."""
    patterns = {}
    for name, shape in model.patterns.items():
        if re.fullmatch(r"model\.layers\..*_proj\.weight", name):
            layer = name.removesuffix(".weight")
            outputs, inputs = shape
            patterns[f"{layer}.qweight"] = (inputs, outputs // 8)
            patterns[f"{layer}.qzeros"] = (inputs // 128, outputs // 8)
            patterns[f"{layer}.scales"] = (inputs // 128, outputs)
        else:
            patterns[name] = shape
    method = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 128}
    config = model.config | {"quantization_config": method, "vision_config": vision_config}
    return replace(model, config=config, patterns=patterns, total_bytes=None)


_QWEN2_CONFIG = {
    "num_hidden_layers": 28,
    "rope_theta": 1e6,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "sliding_window": 32768,
    "use_sliding_window": False,
}

QWEN2_VL_2B = PublishedModel(
    config={
        "architectures": ["Qwen2VLForConditionalGeneration"],
        "model_type": "qwen2_vl",
        "vocab_size": 151936,
        "hidden_size": 1536,
        "intermediate_size": 8960,
        "num_attention_heads": 12,
        "num_key_value_heads": 2,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
        **_QWEN2_CONFIG,
        "vision_config": {
            "depth": 32,
            "embed_dim": 1280,
            "mlp_ratio": 4,
            "num_heads": 16,
            "hidden_size": 1536,
        },
    },
    # The names are those of a fine-tune of the 7B, less the lm_head, which the 2B ties.
    patterns={
        **_qwen2_text(151936, 1536, 8960, 256),
        "visual.patch_embed.proj.weight": (1280, 3, 2, 14, 14),
        **_with_bias("visual.blocks.{0..31}.norm{1,2}", 1280),
        **_with_bias("visual.blocks.{0..31}.attn.qkv", 3840, 1280),
        **_with_bias("visual.blocks.{0..31}.attn.proj", 1280, 1280),
        **_with_bias("visual.blocks.{0..31}.mlp.fc1", 5120, 1280),
        **_with_bias("visual.blocks.{0..31}.mlp.fc2", 1280, 5120),
        **_with_bias("visual.merger.ln_q", 1280),
        **_with_bias("visual.merger.mlp.0", 5120, 5120),
        **_with_bias("visual.merger.mlp.2", 1536, 5120),
    },
)

QWEN2_5_VL_7B = PublishedModel(
    config={
        "architectures": ["Qwen2_5_VLForConditionalGeneration"],
        "model_type": "qwen2_5_vl",
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "max_position_embeddings": 128000,
        "tie_word_embeddings": False,
        **_QWEN2_CONFIG,
        "vision_config": {
            "depth": 32,
            "hidden_size": 1280,
            "intermediate_size": 3420,
            "num_heads": 16,
            "out_hidden_size": 3584,
        },
    },
    patterns={
        **_qwen2_text(152064, 3584, 18944, 512),
        "lm_head.weight": (152064, 3584),
        "visual.patch_embed.proj.weight": (1280, 3, 2, 14, 14),
        "visual.blocks.{0..31}.norm{1,2}.weight": (1280,),
        **_with_bias("visual.blocks.{0..31}.attn.qkv", 3840, 1280),
        **_with_bias("visual.blocks.{0..31}.attn.proj", 1280, 1280),
        **_with_bias("visual.blocks.{0..31}.mlp.{gate,up}_proj", 3420, 1280),
        **_with_bias("visual.blocks.{0..31}.mlp.down_proj", 1280, 3420),
        "visual.merger.ln_q.weight": (1280,),
        **_with_bias("visual.merger.mlp.0", 5120, 5120),
        **_with_bias("visual.merger.mlp.2", 3584, 5120),
    },
    total_bytes=16_584_333_312,
)


def _qwen3_tower(depth, hidden, intermediate, outputs, *, deepstack):
    blocks, merged = f"blocks.{{0..{depth - 1}}}", 4 * hidden
    tower = {
        **_with_bias("patch_embed.proj", hidden, 3, 2, 16, 16),
        "pos_embed.weight": (2304, hidden),
        **_with_bias(f"{blocks}.norm{{1,2}}", hidden),
        **_with_bias(f"{blocks}.attn.qkv", 3 * hidden, hidden),
        **_with_bias(f"{blocks}.attn.proj", hidden, hidden),
        **_with_bias(f"{blocks}.mlp.linear_fc1", intermediate, hidden),
        **_with_bias(f"{blocks}.mlp.linear_fc2", hidden, intermediate),
        **_with_bias("merger.norm", hidden),
        **_with_bias("merger.linear_fc1", merged, merged),
        **_with_bias("merger.linear_fc2", outputs, merged),
    }
    if deepstack:
        tower |= _with_bias("deepstack_merger_list.{0..2}.norm", merged)
        tower |= _with_bias("deepstack_merger_list.{0..2}.linear_fc1", merged, merged)
        tower |= _with_bias("deepstack_merger_list.{0..2}.linear_fc2", outputs, merged)
    return _under("model.visual", tower)


_QWEN3_LAYER = {
    **_norms_and_mlp(2560, 9728),
    **_attention("self_attn", 2560, 4096, 1024),
    "self_attn.{q,k}_norm.weight": (128,),
}
QWEN3_VL_4B = PublishedModel(
    config={
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        "tie_word_embeddings": True,
        "text_config": {
            "vocab_size": 151936,
            "hidden_size": 2560,
            "intermediate_size": 9728,
            "num_hidden_layers": 36,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "rope_scaling": {
                "rope_type": "default",
                "mrope_section": [24, 20, 20],
                "mrope_interleaved": True,
            },
        },
        "vision_config": {
            "depth": 24,
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_heads": 16,
            "out_hidden_size": 2560,
            "patch_size": 16,
            "num_position_embeddings": 2304,
            "deepstack_visual_indexes": [5, 11, 17],
        },
    },
    patterns={
        "model.language_model.embed_tokens.weight": (151936, 2560),
        "model.language_model.norm.weight": (2560,),
        **_under("model.language_model.layers.{0..35}", _QWEN3_LAYER),
        **_qwen3_tower(24, 1024, 4096, 2560, deepstack=True),
    },
    total_bytes=8_875_631_616,
)

# No index of the next three was at hand. Their shapes follow from their configs, and their names
# are those of a re-save of Qwen3.5-35B-A3B, and of transformers.
_LARGE_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
_QWEN3_MOE_LAYER = {
    "{input,post_attention}_layernorm.weight": (2048,),
    **_attention("self_attn", 2048, 4096, 512),
    "self_attn.{q,k}_norm.weight": (128,),
    "mlp.gate.weight": (128, 2048),
    "mlp.experts.gate_up_proj": (128, 2048, 1536),
    "mlp.experts.down_proj": (128, 768, 2048),
}
QWEN3_VL_30B = PublishedModel(
    config={
        "architectures": ["Qwen3VLMoeForConditionalGeneration"],
        "model_type": "qwen3_vl_moe",
        "text_config": QWEN3_VL_4B.config["text_config"]
        | {
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 48,
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        },
        "vision_config": _LARGE_TOWER | {"out_hidden_size": 2048},
    },
    patterns={
        "{lm_head,model.language_model.embed_tokens}.weight": (151936, 2048),
        "model.language_model.norm.weight": (2048,),
        **_under("model.language_model.layers.{0..47}", _QWEN3_MOE_LAYER),
        **_qwen3_tower(27, 1152, 4304, 2048, deepstack=True),
    },
)


def qwen3_5_text(text):
    """The tensors of a Qwen3.5 language model with this text_config, less any lm_head."""
    hidden, layers = text["hidden_size"], range(text["num_hidden_layers"])
    queries, heads = 256 * text["num_attention_heads"], text["linear_num_value_heads"]
    channels = 128 * (2 * text["linear_num_key_heads"] + heads)
    full_attention = {
        **_attention("self_attn", hidden, queries, 256 * text["num_key_value_heads"]),
        "self_attn.q_proj.weight": (2 * queries, hidden),
        "self_attn.{q,k}_norm.weight": (256,),
    }
    linear_attention = {
        "linear_attn.in_proj_qkv.weight": (channels, hidden),
        "linear_attn.in_proj_z.weight": (128 * heads, hidden),
        "linear_attn.in_proj_{a,b}.weight": (heads, hidden),
        "linear_attn.conv1d.weight": (channels, 1, 4),
        "linear_attn.{A_log,dt_bias}": (heads,),
        "linear_attn.norm.weight": (128,),
        "linear_attn.out_proj.weight": (hidden, 128 * heads),
    }
    if experts := text.get("num_experts"):
        size, shared = text["moe_intermediate_size"], text["shared_expert_intermediate_size"]
        rest = {
            "{input,post_attention}_layernorm.weight": (hidden,),
            "mlp.gate.weight": (experts, hidden),
            "mlp.experts.gate_up_proj": (experts, 2 * size, hidden),
            "mlp.experts.down_proj": (experts, hidden, size),
            "mlp.shared_expert.{gate,up}_proj.weight": (shared, hidden),
            "mlp.shared_expert.down_proj.weight": (hidden, shared),
            "mlp.shared_expert_gate.weight": (1, hidden),
        }
    else:
        rest = _norms_and_mlp(hidden, text["intermediate_size"])
    patterns = {"embed_tokens.weight": (text["vocab_size"], hidden), "norm.weight": (hidden,)}
    for n in layers:
        is_full = (n + 1) % text["full_attention_interval"] == 0
        patterns |= _under(f"layers.{n}", rest | (full_attention if is_full else linear_attention))
    return _under("model.language_model", patterns)


_QWEN3_5_TEXT = {
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000000,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
_QWEN3_5_SMALL_TEXT = _QWEN3_5_TEXT | {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "linear_num_value_heads": 16,
}
_QWEN3_5_MOE_TEXT = _QWEN3_5_TEXT | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
QWEN3_5_0_8B = PublishedModel(
    config={
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": _QWEN3_5_SMALL_TEXT,
        "vision_config": {
            "depth": 12,
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_heads": 12,
            "out_hidden_size": 1024,
        },
    },
    processor={
        "size": {"shortest_edge": 65536, "longest_edge": 16777216},
        "patch_size": 16,
        "merge_size": 2,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "processor_class": "Qwen3VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessorFast",
    },
    patterns={
        **qwen3_5_text(_QWEN3_5_SMALL_TEXT),
        **_qwen3_tower(12, 768, 3072, 1024, deepstack=False),
    },
)
QWEN3_5_35B = PublishedModel(
    config={
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "model_type": "qwen3_5_moe",
        "text_config": _QWEN3_5_MOE_TEXT,
        "vision_config": _LARGE_TOWER | {"out_hidden_size": 2048},
    },
    patterns={
        "lm_head.weight": (248320, 2048),
        **qwen3_5_text(_QWEN3_5_MOE_TEXT),
        **_qwen3_tower(27, 1152, 4304, 2048, deepstack=False),
    },
)


def _block_fp8(config, patterns):
    """No FP8 index was at hand. Experts are taken to be modules, each with its own scales."""
    stored = {}
    for name, shape in patterns.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, _, stack = name.rpartition(".")
            count, outputs, inputs = shape
            module, fused = ("down_proj", 1) if stack == "down_proj" else ("{gate,up}_proj", 2)
            name, shape = (
                f"{experts}.{{0..{count - 1}}}.{module}.weight",
                (outputs // fused, inputs),
            )
        stored[name] = shape
        if re.fullmatch(r"model\.(language_model\.)?layers\..*_proj(_qkv|_z)?\.weight", name):
            stored[f"{name}_scale_inv"] = tuple(side // 128 for side in shape)
    method = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    return PublishedModel(config | {"quantization_config": method}, stored)


_QWEN3_5_122B_TEXT = _QWEN3_5_MOE_TEXT | {
    "hidden_size": 3072,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "linear_num_value_heads": 64,
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
}
QWEN3_5_122B_FP8 = _block_fp8(
    QWEN3_5_35B.config
    | {
        "text_config": _QWEN3_5_122B_TEXT,
        "vision_config": _LARGE_TOWER | {"out_hidden_size": 3072},
    },
    {
        "lm_head.weight": (248320, 3072),
        **qwen3_5_text(_QWEN3_5_122B_TEXT),
        **_qwen3_tower(27, 1152, 4304, 3072, deepstack=False),
    },
)
QWEN3_32B_FP8 = _block_fp8(
    {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_hidden_layers": 64,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    },
    {
        "{lm_head,model.embed_tokens}.weight": (151936, 5120),
        "model.norm.weight": (5120,),
        **_under("model.layers.{0..63}", _norms_and_mlp(5120, 25600)),
        **_attention("model.layers.{0..63}.self_attn", 5120, 8192, 1024),
        "model.layers.{0..63}.self_attn.{q,k}_norm.weight": (128,),
    },
)

_CROSS_LAYERS = [3, 8, 13, 18, 23, 28, 33, 38]
_CROSS = ",".join(str(n) for n in _CROSS_LAYERS)
_NOT_CROSS = ",".join(str(n) for n in range(40) if n not in _CROSS_LAYERS)
_MLLAMA_TEXT = {
    "embed_tokens.weight": (128264, 4096),
    "norm.weight": (4096,),
    **_under("layers.{0..39}", _norms_and_mlp(4096, 14336)),
    **_attention(f"layers.{{{_NOT_CROSS}}}.self_attn", 4096, 4096, 1024),
    **_attention(f"layers.{{{_CROSS}}}.cross_attn", 4096, 4096, 1024),
    f"layers.{{{_CROSS}}}.cross_attn.{{q,k}}_norm.weight": (128,),
    f"layers.{{{_CROSS}}}.cross_attn_{{attn,mlp}}_gate": (1,),
}
_MLLAMA_BLOCK = {
    **_with_bias("{input,post_attention}_layernorm", 1280),
    **_attention("self_attn", 1280, 1280, 1280),
    **_with_bias("mlp.fc1", 5120, 1280),
    **_with_bias("mlp.fc2", 1280, 5120),
}
_MLLAMA_TOWER = {
    "patch_embedding.weight": (1280, 3, 14, 14),
    "class_embedding": (1280,),
    "gated_positional_embedding.embedding": (1601, 1280),
    "gated_positional_embedding.tile_embedding.weight": (9, 4 * 1601 * 1280),
    "{pre,post}_tile_positional_embedding.embedding.weight": (9, 4 * 1280),
    "{gated,pre_tile,post_tile}_positional_embedding.gate": (1,),
    **_with_bias("layernorm_{pre,post}", 1280),
    **_under("transformer.layers.{0..31}", _MLLAMA_BLOCK),
    **_under("global_transformer.layers.{0..7}", _MLLAMA_BLOCK),
    "global_transformer.layers.{0..7}.gate_{attn,ffn}": (1,),
}
LLAMA_3_2_11B_VISION = PublishedModel(
    config={
        "architectures": ["MllamaForConditionalGeneration"],
        "model_type": "mllama",
        "text_config": {
            "vocab_size": 128256,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_hidden_layers": 40,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "cross_attention_layers": _CROSS_LAYERS,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8,
                "low_freq_factor": 1,
                "high_freq_factor": 4,
                "original_max_position_embeddings": 8192,
            },
        },
        "vision_config": {
            "hidden_size": 1280,
            "intermediate_size": 5120,
            "num_hidden_layers": 32,
            "num_global_layers": 8,
            "attention_heads": 16,
            "image_size": 560,
            "patch_size": 14,
            "max_num_tiles": 4,
            "intermediate_layers_indices": [3, 7, 15, 23, 30],
        },
    },
    processor={"size": {"height": 560, "width": 560}, "max_image_tiles": 4},
    patterns={
        "language_model.lm_head.weight": (128256, 4096),
        **_under("language_model.model", _MLLAMA_TEXT),
        **_under("vision_model", _MLLAMA_TOWER),
        **_with_bias("multi_modal_projector", 4096, 7680),
    },
    total_bytes=21_340_441_670,
)

_VICUNA_LAYER = _norms_and_mlp(4096, 11008) | _attention("self_attn", 4096, 4096, 4096)
_CLIP_TOWER = {
    "embeddings.class_embedding": (1024,),
    "embeddings.patch_embedding.weight": (1024, 3, 14, 14),
    "embeddings.position_embedding.weight": (577, 1024),
    **_with_bias("{pre_layrnorm,post_layernorm}", 1024),
    **_with_bias("encoder.layers.{0..23}.layer_norm{1,2}", 1024),
    **_with_bias("encoder.layers.{0..23}.self_attn.{q,k,v,out}_proj", 1024, 1024),
    **_with_bias("encoder.layers.{0..23}.mlp.fc1", 4096, 1024),
    **_with_bias("encoder.layers.{0..23}.mlp.fc2", 1024, 4096),
}
LLAVA_NEXT_VIDEO_7B = PublishedModel(
    config={
        "architectures": ["LlavaNextVideoForConditionalGeneration"],
        "model_type": "llava_next_video",
        "image_grid_pinpoints": [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]],
        "vision_feature_layer": -2,
        "text_config": {
            "model_type": "llama",
            "vocab_size": 32064,
            "hidden_size": 4096,
            "intermediate_size": 11008,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "rope_scaling": {"type": "linear", "rope_type": "linear", "factor": 2.5},
        },
        "vision_config": {
            "model_type": "clip_vision_model",
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_hidden_layers": 24,
            "num_attention_heads": 16,
            "image_size": 336,
            "patch_size": 14,
        },
    },
    processor={"size": {"shortest_edge": 336}},
    # The names are those of a fine-tune of a sibling model.
    patterns={
        "language_model.{lm_head,model.embed_tokens}.weight": (32064, 4096),
        "language_model.model.norm.weight": (4096,),
        **_under("language_model.model.layers.{0..31}", _VICUNA_LAYER),
        **_under("vision_tower.vision_model", _CLIP_TOWER),
        **_with_bias("multi_modal_projector.linear_1", 4096, 1024),
        **_with_bias("multi_modal_projector.linear_2", 4096, 4096),
        "image_newline": (4096,),
    },
)


def _gemma_layer(hidden, intermediate):
    norms = {"{pre,post}_feedforward_layernorm.weight": (hidden,)}
    return _norms_and_mlp(hidden, intermediate) | norms


def _gemma_attention(hidden, heads, kv_heads, head_size):
    attention = _attention("self_attn", hidden, heads * head_size, kv_heads * head_size)
    return attention | {"self_attn.{q,k}_norm.weight": (head_size,)}


_SIGLIP_TOWER = {
    **_with_bias("embeddings.patch_embedding", 1152, 3, 14, 14),
    "embeddings.position_embedding.weight": (4096, 1152),
    **_with_bias("post_layernorm", 1152),
    **_with_bias("encoder.layers.{0..26}.layer_norm{1,2}", 1152),
    **_with_bias("encoder.layers.{0..26}.self_attn.{q,k,v,out}_proj", 1152, 1152),
    **_with_bias("encoder.layers.{0..26}.mlp.fc1", 4304, 1152),
    **_with_bias("encoder.layers.{0..26}.mlp.fc2", 1152, 4304),
}
_SO400M = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_attention_heads": 16,
    "num_hidden_layers": 27,
}
GEMMA_3_4B = PublishedModel(
    config={
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        # The heads, the vocabulary and the context are left to transformers' defaults.
        "text_config": {
            "model_type": "gemma3_text",
            "hidden_size": 2560,
            "intermediate_size": 10240,
            "num_hidden_layers": 34,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            "sliding_window": 1024,
        },
        "vision_config": _SO400M | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
    },
    patterns={
        "language_model.model.embed_tokens.weight": (262208, 2560),
        "language_model.model.norm.weight": (2560,),
        **_under(
            "language_model.model.layers.{0..33}",
            _gemma_layer(2560, 10240) | _gemma_attention(2560, 8, 4, 256),
        ),
        **_under("vision_tower.vision_model", _SIGLIP_TOWER),
        "multi_modal_projector.mm_input_projection_weight": (1152, 2560),
        "multi_modal_projector.mm_soft_emb_norm.weight": (1152,),
    },
)


def _gemma4(text, vision, period, layer_of, more_patterns):
    """No index was at hand, so its tensors are named as in transformers' own model."""
    hidden, size = text["hidden_size"], vision["hidden_size"]
    is_full = [index % period == period - 1 for index in range(text["num_hidden_layers"])]
    kinds = ["full_attention" if full else "sliding_attention" for full in is_full]
    block = _gemma_layer(size, vision["intermediate_size"])
    block |= _gemma_attention(size, *[vision["num_attention_heads"]] * 2, vision["head_dim"])
    block = {name.replace("_proj.", "_proj.linear."): shape for name, shape in block.items()}
    if vision.get("use_clipped_linears"):
        bounds = "_proj.{input,output}_{min,max}"
        block |= {"self_attn.{q,k,v,o}" + bounds: (), "mlp.{gate,up,down}" + bounds: ()}
    patterns = {
        "language_model.embed_tokens.weight": (262144, hidden),
        "language_model.norm.weight": (hidden,),
        "vision_tower.patch_embedder.input_proj.weight": (size, 768),
        "vision_tower.patch_embedder.position_embedding_table": (2, 10240, size),
        **_under(f"vision_tower.encoder.layers.{{0..{vision['num_hidden_layers'] - 1}}}", block),
        "embed_vision.embedding_projection.weight": (hidden, size),
    }
    for index, full in enumerate(is_full):
        layer = layer_of(index, full) | {"layer_scalar": (1,)}
        patterns |= _under(f"language_model.layers.{index}", layer)
    config = {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "text_config": text | {"layer_types": kinds, "final_logit_softcapping": 30.0},
        "vision_config": vision | {"rope_parameters": {"rope_theta": 100, "rope_type": "default"}},
    }
    return PublishedModel(config, _under("model", patterns | more_patterns))


def _e2b_layer(index, is_full):
    head_size = 512 if is_full else 256
    layer = _gemma_layer(1536, 6144) | _gemma_attention(1536, 8, 1, head_size)
    if index >= 15:
        layer = _gemma_layer(1536, 12288) | {
            "self_attn.q_proj.weight": (8 * head_size, 1536),
            "self_attn.q_norm.weight": (head_size,),
            "self_attn.o_proj.weight": (1536, 8 * head_size),
        }
    return layer | {
        "per_layer_input_gate.weight": (256, 1536),
        "per_layer_projection.weight": (1536, 256),
        "post_per_layer_input_norm.weight": (1536,),
    }


def _a4b_layer(index, is_full):
    attention = _gemma_attention(2816, 16, *((2, 512) if is_full else (8, 256)))
    if is_full:
        attention["self_attn.k_proj.weight"] = attention.pop("self_attn.{k,v}_proj.weight")
    return {
        **_gemma_layer(2816, 2112),
        **attention,
        "router.proj.weight": (128, 2816),
        "router.scale": (2816,),
        "router.per_expert_scale": (128,),
        "experts.gate_up_proj": (128, 1408, 2816),
        "experts.down_proj": (128, 2816, 704),
        "pre_feedforward_layernorm_2.weight": (2816,),
        "post_feedforward_layernorm_{1,2}.weight": (2816,),
    }


GEMMA_4_E2B = _gemma4(
    {
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_hidden_layers": 35,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
    },
    {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_attention_heads": 12,
        "num_hidden_layers": 16,
        "head_dim": 64,
        "use_clipped_linears": True,
    },
    5,
    _e2b_layer,
    {
        "language_model.embed_tokens_per_layer.weight": (262144, 8960),
        "language_model.per_layer_model_projection.weight": (8960, 1536),
        "language_model.per_layer_projection_norm.weight": (256,),
    },
)
GEMMA_4_26B_A4B = _gemma4(
    {
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_hidden_layers": 30,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "use_bidirectional_attention": "vision",
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    _SO400M | {"num_key_value_heads": 16, "head_dim": 72, "standardize": True},
    6,
    _a4b_layer,
    {"vision_tower.std_{bias,scale}": (1152,)},
)

# The AWQ checkpoints leave most of the tower's config to transformers' defaults.
PUBLISHED = {
    "LLaVA-NeXT-Video-7B-hf": LLAVA_NEXT_VIDEO_7B,
    "Llama-3.2-11B-Vision-Instruct": LLAMA_3_2_11B_VISION,
    "Qwen2-VL-2B-Instruct": QWEN2_VL_2B,
    "Qwen2-VL-2B-Instruct-AWQ": _awq(QWEN2_VL_2B, {"hidden_size": 1536}),
    "Qwen2.5-VL-7B-Instruct": QWEN2_5_VL_7B,
    "Qwen2.5-VL-7B-Instruct-AWQ": _awq(QWEN2_5_VL_7B, {"hidden_size": 1280}),
    "Qwen3-VL-4B-Instruct": QWEN3_VL_4B,
    "Qwen3-VL-30B-A3B-Instruct": QWEN3_VL_30B,
    "Qwen3.5-0.8B": QWEN3_5_0_8B,
    "Qwen3.5-35B-A3B": QWEN3_5_35B,
    "Qwen3.5-122B-A10B-FP8": QWEN3_5_122B_FP8,
    "Qwen3-32B-FP8": QWEN3_32B_FP8,
    "gemma-3-4b-it": GEMMA_3_4B,
    "gemma-4-26B-A4B-it": GEMMA_4_26B_A4B,
    "gemma-4-E2B-it": GEMMA_4_E2B,
}
