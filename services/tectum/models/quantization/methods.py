"""Which module reads which quant_method."""

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.quantization.awq import Awq
from tectum.models.quantization.compressed_tensors import CompressedTensors
from tectum.models.quantization.fp8 import Fp8
from tectum.models.quantization.gptq import Gptq
from tectum.models.quantization.method import QuantizationMethod, require
from tectum.runtime.errors import StartupError

METHODS: dict[str, type[QuantizationMethod]] = {
    method.name: method for method in (Awq, CompressedTensors, Fp8, Gptq)
}


def method_of(checkpoint: Checkpoint, flag: str | None = None) -> QuantizationMethod | None:
    """None for a checkpoint that is not quantized. `flag` is --quantization, which must agree."""
    config = checkpoint.quantization_config()
    if not config:
        if flag not in (None, "int8"):
            raise StartupError(
                f"--quantization is {flag}, but the model is not quantized; only int8 quantizes "
                "a model as it loads"
            )
        return None
    method = METHODS[require(config, "quant_method", *METHODS)]
    if flag not in (None, method.name, *method.aliases):
        raise StartupError(
            f"--quantization is {flag}, but the model is quantized already, with {method.name}; "
            "it needs no flag"
        )
    return method(config)
