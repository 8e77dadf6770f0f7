"""FP8 checkpoints: a scale for each block, as Qwen and DeepSeek publish them, or for each layer."""

from tectum.models.quantization.method import (
    WHOLE,
    Config,
    Fp8Layout,
    LayerTensors,
    QuantizationMethod,
    fitting_block,
    require,
    require_fp8_block,
    require_unset,
)


class Fp8(QuantizationMethod):
    name = "fp8"
    # Despite its name, weight_scale_inv multiplies the weight, just as weight_scale does.
    packed_parts = ("weight_scale_inv", "weight_scale")

    def __init__(self, config: Config) -> None:
        require(config, "fmt", "e4m3", default="e4m3")
        require(config, "expert_dtype", "fp8", default="fp8")
        # GPTQModel's FP8 has this setting and the same tensors, but its scales divide.
        require_unset(config, "weight_scale_semantics")
        if block := config.get("weight_block_size"):
            self.blocks = [require_fp8_block("weight_block_size", block)]
        else:
            self.blocks = [(WHOLE, WHOLE), (1, WHOLE)]

    def layout(self, layer: LayerTensors) -> Fp8Layout:
        scales = next(filter(layer.has, self.packed_parts))
        # Both of its activation schemes, static and dynamic, are W8A8.
        return Fp8Layout(scales, fitting_block(layer, scales, self.blocks), fp8_activations=True)
