"""What a quantization method is, and the layouts in which it may say that a layer is stored."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from tectum.runtime.arithmetic import ceil_div
from tectum.runtime.errors import StartupError, quoted

Config = Mapping[str, Any]
# The outputs and the inputs that share one scale. Blocks at a layer's edges may be smaller.
ScaleBlock = tuple[int, int]
# As a side of a block or as a group size: all of the layer's outputs, or all of its inputs.
WHOLE = -1


class ZeroOffset(enum.Enum):
    """What was done to the zero points before they were stored."""

    NONE = enum.auto()
    LESS_ONE = enum.auto()
    # The ones were subtracted from whole words, so a zero point of 0 borrowed from its neighbour.
    LESS_ONE_WITH_BORROW = enum.auto()


@dataclass(frozen=True)
class Int4Layout:
    """(level - zero) * scale. The names are those of a layer's tensors, without the layer's own.

    An int32 holds eight levels, or the zero points of eight outputs.
    """

    levels: str
    zeros: str | None  # Without it, every zero point is 8.
    scales: str
    group_size: int
    g_idx: str | None = None  # Each input's group. Without it, a group is a run of inputs.
    transposed: bool = False  # Whether outputs are the tensors' second axis.
    packs_outputs: bool = False  # Whether a word's levels are of eight outputs, or eight inputs.
    nibble_of_output: tuple[int, ...] = tuple(range(8))
    zero_offset: ZeroOffset = ZeroOffset.NONE


@dataclass(frozen=True)
class Fp8Layout:
    """An E4M3 `weight` times its block's scale."""

    scales: str
    block: ScaleBlock
    fp8_activations: bool = False  # Whether the checkpoint's scheme rounds the layer's input too.

    @property
    def group_size(self) -> int:
        return self.block[1]


WeightLayout = Int4Layout | Fp8Layout


class LayerTensors(Protocol):
    """What a method sees of one linear layer. `part` is a name such as "weight_scale"."""

    @property
    def outputs(self) -> int: ...

    @property
    def inputs(self) -> int: ...

    def name_of(self, part: str) -> str: ...

    def has(self, part: str) -> bool: ...

    def shape_of(self, part: str) -> tuple[int, ...]: ...


class QuantizationMethod(ABC):
    """Made from a checkpoint's quantization_config, which it refuses if it cannot be served.

    Which layers are quantized is told from their tensors. A config's lists of layers to leave out
    say the same, but in the module names of whichever release of transformers wrote them.
    """

    name: ClassVar[str]  # Its quant_method.
    aliases: ClassVar[tuple[str, ...]] = ()  # Other values of --quantization that mean it.
    packed_parts: ClassVar[tuple[str, ...]]  # A layer is quantized if it has one of these tensors.
    blocks: list[ScaleBlock]  # All that its layers may have.

    @abstractmethod
    def __init__(self, config: Config) -> None: ...

    @abstractmethod
    def layout(self, layer: LayerTensors) -> WeightLayout:
        """How a layer that is quantized is stored."""


def fitting_block(
    layer: LayerTensors, scales: str, blocks: Iterable[ScaleBlock], *, transposed: bool = False
) -> ScaleBlock:
    """Which of the config's blocks this layer has, by the shape of its scales, and cut to size."""
    sides = (layer.outputs, layer.inputs)
    shapes = {}
    for block in blocks:
        rows, columns = (
            side if size == WHOLE else min(size, side)
            for size, side in zip(block, sides, strict=True)
        )
        shape = (ceil_div(layer.outputs, rows), ceil_div(layer.inputs, columns))
        shapes[rows, columns] = shape[::-1] if transposed else shape
    stored = layer.shape_of(scales)
    # One scale for a layer, or one for each output, may be stored with fewer than two axes.
    padded = stored + (1,) * (2 - len(stored))
    fitting = [block for block, shape in shapes.items() if shape == padded]
    if len(fitting) == 1:
        return fitting[0]
    found = f"{layer.name_of(scales)} is {list(stored)}"
    if fitting:
        raise StartupError(f"{found}, which fits several of the config's blocks: {fitting}")
    implied = " or ".join(str(list(shape)) for shape in shapes.values())
    raise StartupError(f"{found}; the config implies {implied or 'that there is no such tensor'}")


def require(config: Config, key: str, *supported: object, default: object = None) -> Any:
    """A setting's value, if it is one of those supported."""
    value = default if config.get(key) is None else config[key]
    if isinstance(value, str):
        value = value.lower()
    if value not in supported:
        raise unsupported(key, value, ", ".join(map(repr, supported)))
    return value


def require_unset(config: Config, *keys: str) -> None:
    for key in keys:
        if config.get(key):
            raise unsupported(key, config[key], "none")


def require_table(config: Config, key: str) -> Config:
    """A setting that is a JSON object. It is empty if the config lacks it."""
    table = config.get(key) or {}
    if not isinstance(table, dict):
        raise unsupported(key, table, "a JSON object")
    return table


def require_group(config: Config, default: int | None = None) -> ScaleBlock:
    """The block that a group_size means."""
    size = config.get("group_size", default)
    if not isinstance(size, int) or (size != WHOLE and (size <= 0 or size % 8)):
        raise unsupported("group_size", size, "a multiple of 8, or -1")
    return 1, size


def require_fp8_block(key: str, block: object) -> ScaleBlock:
    match block:
        case [int(rows), int(columns)] if rows > 0 and columns > 0 and columns % 16 == 0:
            return rows, columns
    raise unsupported(key, block, "[outputs, inputs], where the inputs are a multiple of 16")


def unsupported(key: str, value: object, supported: str) -> StartupError:
    return StartupError(
        f"in the model's quantization_config, {key} is {quoted(value)}; supported: {supported}"
    )
