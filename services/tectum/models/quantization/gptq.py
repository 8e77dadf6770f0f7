"""GPTQ checkpoints of 4 bits, as AutoGPTQ and GPTQModel write them."""

from tectum.models.quantization.method import (
    Config,
    Int4Layout,
    LayerTensors,
    QuantizationMethod,
    ZeroOffset,
    fitting_block,
    require,
    require_group,
    require_table,
    require_unset,
)


class Gptq(QuantizationMethod):
    name = "gptq"
    aliases = ("gptq_marlin", "moe_wna16")
    packed_parts = ("qweight",)

    def __init__(self, config: Config) -> None:
        self._zero_offset = _zero_offset(config)
        self._desc_act = bool(config.get("desc_act"))
        # `dynamic` maps patterns of layers to settings of their own. "-:" leaves layers as floats.
        dynamic = require_table(config, "dynamic")
        overrides = [require_table(dynamic, key) for key in dynamic if not key.startswith("-:")]
        self.blocks = []
        for override in [{}, *overrides]:
            settings = {**config, **override}
            require(settings, "bits", 4)
            require(settings, "pack_dtype", "int32", default="int32")
            require_unset(settings, "is_marlin_format", "rotation", "adapter")
            self.blocks.append(require_group(settings, 128))

    def layout(self, layer: LayerTensors) -> Int4Layout:
        _, group_size = fitting_block(layer, "scales", self.blocks, transposed=True)
        return Int4Layout(
            levels="qweight",
            zeros="qzeros",  # A symmetric layer stores them too.
            scales="scales",
            group_size=group_size,
            g_idx="g_idx" if self._desc_act or layer.has("g_idx") else None,
            transposed=True,
            zero_offset=self._zero_offset,
        )


def _zero_offset(config: Config) -> ZeroOffset:
    """The first format stores each zero point less one, and its two writers differ in how."""
    keys = ("checkpoint_format", "format")
    if "gptq_v2" in [require(config, key, "gptq", "gptq_v2", default="gptq") for key in keys]:
        return ZeroOffset.NONE
    writers = str(require_table(config, "meta").get("quantizer"))
    return ZeroOffset.LESS_ONE_WITH_BORROW if "gptqmodel" in writers else ZeroOffset.LESS_ONE
