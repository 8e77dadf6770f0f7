"""A checkpoint's tensors, checked as they are read, and those of one linear layer among them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tectum.models.loading.dummy_weights import DummyWeights
from tectum.runtime.errors import StartupError

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def checked_view(
    tensors: Mapping[str, Tensor], name: str, dtypes: Collection[torch.dtype], *shape: int
) -> Tensor:
    """A tensor as it lies in its file. What is read of it stays resident while it is held."""
    if isinstance(tensors, DummyWeights):
        return tensors.make(name, shape)
    tensor = _existing(tensors, name)
    if tensor.dtype not in dtypes:
        expected = " or ".join(_short(dtype) for dtype in dtypes)
        cause = _NOT_PLAIN if dtypes == FLOATS else ""
        raise StartupError(f"{name} is {_short(tensor.dtype)}, not {expected}{cause}")
    if tensor.shape != shape:
        raise StartupError(f"{name} is {list(tensor.shape)}; the config implies {list(shape)}")
    return tensor


_NOT_PLAIN = (
    "; only a linear layer may be quantized, and it needs its scales and a quantization_config"
)


@dataclass(frozen=True)
class StoredLayer:
    """A linear layer that is a module: its tensors are NAME.weight, NAME.weight_scale and so on."""

    tensors: Mapping[str, Tensor]
    name: str
    outputs: int
    inputs: int

    def name_of(self, part: str) -> str:
        return f"{self.name}.{part}"

    def has(self, part: str) -> bool:
        return self.name_of(part) in self.tensors

    def shape_of(self, part: str) -> tuple[int, ...]:
        return tuple(_existing(self.tensors, self.name_of(part)).shape)

    def view(self, part: str, dtypes: Collection[torch.dtype], *shape: int) -> Tensor:
        return checked_view(self.tensors, self.name_of(part), dtypes, *shape)


@dataclass(frozen=True)
class StackedParameter(StoredLayer):
    """One expert's part of transformers' stacks: the parameters NAME, NAME_scale_inv and so on."""

    expert: int
    count: int
    transposed: bool

    def name_of(self, part: str) -> str:
        if part.startswith("weight"):
            return self.name + part.removeprefix("weight")
        return f"{self.name}_{part}"

    def shape_of(self, part: str) -> tuple[int, ...]:
        shape = super().shape_of(part)[1:]
        return shape[::-1] if self.transposed else shape

    def view(self, part: str, dtypes: Collection[torch.dtype], *shape: int) -> Tensor:
        # A stack can take gigabytes. With a new view for each expert, only one is ever resident.
        if self.transposed:
            return super().view(part, dtypes, self.count, *shape[::-1])[self.expert].t()
        return super().view(part, dtypes, self.count, *shape)[self.expert]


@dataclass(frozen=True)
class StackedModule(StoredLayer):
    """One expert's part of compressed-tensors' stacks, NAME.weight_packed and so on.

    Each is made of the tensors of `fused` modules for each expert, joined along their first axis.
    """

    expert: int
    count: int
    position: int
    fused: int

    def shape_of(self, part: str) -> tuple[int, ...]:
        shape = super().shape_of(part)[1:]
        return (shape[0] // self.fused, *shape[1:]) if shape else ()

    def view(self, part: str, dtypes: Collection[torch.dtype], *shape: int) -> Tensor:
        joined = [self.fused * rows for rows in shape[:1]]
        stack = super().view(part, dtypes, self.count, *joined, *shape[1:])
        return stack[self.expert].view(self.fused, *shape)[self.position]


def _existing(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    if name in tensors:
        return tensors[name]
    # A module that is quantized in a way that was not expected shows in what it has instead.
    module = name.rpartition(".")[0]
    others = [each.rpartition(".")[2] for each in tensors if each.rpartition(".")[0] == module]
    instead = f"; that module has {', '.join(others)}" if others else ""
    raise StartupError(f"the checkpoint has no tensor {name}{instead}")


def _short(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
