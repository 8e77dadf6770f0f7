"""compressed-tensors checkpoints, as LLM Compressor writes them: 4-bit integers, and FP8."""

from tectum.models.quantization.method import (
    WHOLE,
    Config,
    Fp8Layout,
    Int4Layout,
    LayerTensors,
    QuantizationMethod,
    ScaleBlock,
    WeightLayout,
    fitting_block,
    require,
    require_fp8_block,
    require_group,
    require_table,
    require_unset,
)

# FP8 weights are called naive-quantized when the activations are not quantized too.
_FORMATS = ("pack-quantized", "float-quantized", "naive-quantized")


class CompressedTensors(QuantizationMethod):
    name = "compressed-tensors"
    packed_parts = ("weight_packed", "weight_scale")

    def __init__(self, config: Config) -> None:
        require_unset(config, "transform_config", "moe_sparsity_config")
        # In the dense format, pruned weights are zeros like any others.
        require(require_table(config, "sparsity_config"), "format", "dense", default="dense")
        self._int4_schemes: list[tuple[ScaleBlock, Config]] = []
        self._fp8_blocks: list[ScaleBlock] = []
        # A layer's tensors do not tell its group, so every FP8 group must be W8A8 for any to be.
        self._fp8_activations = True
        groups = require_table(config, "config_groups")
        for group in (require_table(groups, name) for name in groups):
            # A group without weights quantizes only activations, or the KV cache.
            if weights := require_table(group, "weights"):
                stored_as = require(group, "format", *_FORMATS, default=config.get("format"))
                if stored_as == "pack-quantized":
                    self._int4_schemes.append((_int4_block(weights), weights))
                else:
                    self._fp8_blocks.append(_fp8_block(weights))
                    self._fp8_activations &= _has_fp8_activations(group)
        self.blocks = [block for block, _ in self._int4_schemes] + self._fp8_blocks

    def layout(self, layer: LayerTensors) -> WeightLayout:
        if not layer.has("weight_packed"):
            block = fitting_block(layer, "weight_scale", self._fp8_blocks)
            return Fp8Layout("weight_scale", block, self._fp8_activations)
        _, group_size = fitting_block(layer, "weight_scale", (b for b, _ in self._int4_schemes))
        # A tensor that every scheme has is asked for even if it is missing, which is then refused.
        schemes = [weights for _, weights in self._int4_schemes]
        has_zeros = [weights.get("symmetric") is False for weights in schemes]
        has_g_idx = [weights.get("actorder") in (True, "group", "dynamic") for weights in schemes]
        is_asymmetric = all(has_zeros) or (any(has_zeros) and layer.has("weight_zero_point"))
        return Int4Layout(
            levels="weight_packed",
            zeros="weight_zero_point" if is_asymmetric else None,
            scales="weight_scale",
            group_size=group_size,
            g_idx="weight_g_idx" if all(has_g_idx) or layer.has("weight_g_idx") else None,
        )


def _int4_block(weights: Config) -> ScaleBlock:
    require(weights, "type", "int", default="int")
    require(weights, "num_bits", 4, default=8)
    if _strategy(weights, "group", "channel") == "channel":
        return 1, WHOLE
    return require_group(weights)


def _fp8_block(weights: Config) -> ScaleBlock:
    require(weights, "type", "float", default="int")
    require(weights, "num_bits", 8, default=8)
    require(weights, "symmetric", True, default=True)
    match _strategy(weights, "tensor", "channel", "group", "block"):
        case "tensor":
            return WHOLE, WHOLE
        case "channel":
            return 1, WHOLE
        case "group":
            return require_fp8_block("the block of a group", [1, weights.get("group_size")])
    return require_fp8_block("block_structure", weights.get("block_structure"))


def _has_fp8_activations(group: Config) -> bool:
    activations = group.get("input_activations")
    if not isinstance(activations, dict):
        return False
    return activations.get("type") == "float" and activations.get("num_bits", 8) == 8


def _strategy(weights: Config, *supported: str) -> str:
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == WHOLE else "group"
    return str(require(weights, "strategy", *supported, default=implied))
