"""AWQ checkpoints, in the GEMM layout that they are published in."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.spec import require_setting
from tectum.runtime.arithmetic import ceil_div
from tectum.runtime.errors import StartupError
from tectum_kernels import Int4Weight

# A word holds eight outputs: the even ones in its low half, and the odd ones in its high half.
_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


def awq_group_size(checkpoint: Checkpoint, quantization: str | None) -> int | None:
    """None for a checkpoint that is not quantized. -1 means one group for all input features."""
    given = checkpoint.read_json("config.json").get("quantization_config")
    if not given:
        if quantization not in (None, "int8"):
            raise StartupError(f"--quantization is {quantization}, but the model is not quantized")
        return None
    if quantization == "int8":
        raise StartupError("--quantization is int8, but the model is quantized already")
    config = {"bits": 4, "group_size": 128, "zero_point": True} | given
    config["version"] = str(config.get("version") or config.get("format") or "gemm").lower()
    require_setting(config, "quant_method", "awq")
    require_setting(config, "bits", 4)
    require_setting(config, "version", "gemm")
    require_setting(config, "zero_point", True)
    return int(config["group_size"])


def read_awq(
    read: Callable[..., Tensor], outputs: Mapping[str, int], inputs: int, group_size: int
) -> Int4Weight:
    """Several layers' weights, stacked. `read` takes a tensor's name and its expected shape."""
    group_size = inputs if group_size == -1 else group_size
    if group_size <= 0 or group_size % 8 or inputs % group_size:
        raise StartupError(
            f"AWQ's group_size is {group_size}; it must be a multiple of 8 that divides {inputs}"
        )
    groups = inputs // group_size
    layers = outputs.items()
    levels = [_unpack(read(f"{name}.qweight", inputs, size // 8)) for name, size in layers]
    zeros = [_unpack(read(f"{name}.qzeros", groups, size // 8)) for name, size in layers]
    scales = [read(f"{name}.scales", groups, size).float().T for name, size in layers]
    return Int4Weight(torch.cat(levels), torch.cat(zeros), torch.cat(scales).contiguous())


def awq_shard(
    weight: Int4Weight, outputs_of: Callable[[Tensor], Tensor], inputs: slice
) -> Int4Weight:
    """One rank's shard. `outputs_of` picks its output features from a tensor's first axis."""
    start, end, _ = inputs.indices(weight.levels.shape[1])
    size = weight.group_size
    if weight.scales.shape[1] > 1 and (start % size or end % size):
        raise StartupError(
            f"--tensor-parallel-size gives each rank {end - start} inputs of a layer, which is "
            f"not a multiple of AWQ's group size of {size}"
        )
    groups = slice(start // size, ceil_div(end, size))
    parts = (weight.levels[:, inputs], weight.zeros[:, groups], weight.scales[:, groups])
    return Int4Weight(*(outputs_of(part).contiguous() for part in parts))


def _unpack(words: Tensor) -> Tensor:
    """int32 [inputs, outputs / 8] as uint8 [outputs, inputs]."""
    by_output = words.T.contiguous()
    nibbles = [((by_output >> (4 * nibble)) & 15).to(torch.uint8) for nibble in _NIBBLE_OF_OUTPUT]
    return torch.stack(nibbles, dim=1).flatten(0, 1)
