"""AWQ checkpoints, in the GEMM layout that they are published in."""

from tectum.models.quantization.method import (
    Config,
    Int4Layout,
    LayerTensors,
    QuantizationMethod,
    fitting_block,
    require,
    require_group,
    require_unset,
)

# A word holds eight outputs: the even ones in its low half, and the odd ones in its high half.
_NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)


class Awq(QuantizationMethod):
    name = "awq"
    aliases = ("awq_marlin", "moe_wna16")
    packed_parts = ("qweight",)

    def __init__(self, config: Config) -> None:
        require(config, "bits", 4, default=4)
        require(config, "version", "gemm", default=config.get("format") or "gemm")
        require(config, "zero_point", True, default=True)
        require_unset(config, "rotation", "adapter")
        self.blocks = [require_group(config, 128)]

    def layout(self, layer: LayerTensors) -> Int4Layout:
        _, group_size = fitting_block(layer, "scales", self.blocks, transposed=True)
        return Int4Layout(
            levels="qweight",
            zeros="qzeros",
            scales="scales",
            group_size=group_size,
            transposed=True,
            packs_outputs=True,
            nibble_of_output=_NIBBLE_OF_OUTPUT,
        )
