"""What every back end provides.

Activations are [rows, features], with heads side by side, in the back end's dtype. The residual
stream and the logits are float32 in every dtype, which costs little and removes most of the
rounding error of bfloat16.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


class Activation(enum.Enum):
    NONE = enum.auto()
    RELU = enum.auto()
    GELU = enum.auto()
    GELU_TANH = enum.auto()
    QUICK_GELU = enum.auto()
    # The weight is a gate projection stacked on an up projection; the result is silu(gate) * up.
    GATED_SILU = enum.auto()


@dataclass(frozen=True, slots=True)
class Int4Weight:
    """(level - zero) * scale, with a zero and a scale for each group of input features."""

    levels: Tensor  # uint8 [out, in], under 16
    zeros: Tensor  # uint8 [out, groups], under 16
    scales: Tensor  # float32 [out, groups], with no more precision than float16

    def __len__(self) -> int:
        return len(self.levels)

    @property
    def group_size(self) -> int:
        return self.levels.shape[1] // self.scales.shape[1]

    def dequantized(self) -> Tensor:
        groups = self.levels.reshape(*self.scales.shape, -1).float()
        return ((groups - self.zeros[..., None]) * self.scales[..., None]).flatten(1)


@dataclass(frozen=True, slots=True)
class LinearWeights:
    """A layer's weights, in the layout of the back end that packed them."""

    weight: Tensor
    bias: Tensor | None
    out_features: int
    activation: Activation
    group_size: int = 0  # Of 4-bit weights.


@dataclass(frozen=True, slots=True)
class KvPages:
    """One layer's cache. Each tensor is [key heads, pages * elements of a page]."""

    keys: Tensor
    values: Tensor
    page_size: int
    head_size: int


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """Which keys each query row attends to. All tensors are int32.

    Causal attention gives the row at position p the range [0, p + 1). Cross-attention may give a
    sequence several sets of keys, and a row any range in each. One softmax spans them, and a row
    with no keys gives zeros.
    """

    row_starts: Tensor  # [sequences + 1]
    page_table: Tensor  # [sequences * sets, pages]
    key_ranges: Tensor  # [rows, sets * 2]


class Backend(ABC):
    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.name = name
        self.dtype = dtype

    @abstractmethod
    def pack(
        self,
        weight: Tensor | Int4Weight,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
    ) -> LinearWeights:
        """Prepare an [out, in] weight for `linear` and `add_linear`."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        weights: LinearWeights,
        dtype: torch.dtype | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        """Apply a layer. `dtype` may ask for a float32 result.

        `addend` is float32 [rows, out], and is added before the activation, as LoRA needs.
        """

    @abstractmethod
    def add_linear(
        self, residual: Tensor, x: Tensor, weights: LinearWeights, addend: Tensor | None = None
    ) -> None:
        """Apply a layer and add the result to the float32 `residual`, in place."""

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        """Layer norm, or RMS norm when there is no bias. All three tensors are float32."""

    @abstractmethod
    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Rotate each head in place. `cos` and `sin` are float32 [rows, head size / 2]."""

    @abstractmethod
    def page_elements(self, page_size: int, head_size: int) -> int:
        """How many elements the keys, or the values, of one head take in one page."""

    @abstractmethod
    def write_cache(self, keys: Tensor, values: Tensor, slots: Tensor, pages: KvPages) -> None:
        """Store row i at int32 `slots[i]` (page * page size + offset). Pages fill in order."""

    @abstractmethod
    def paged_attention(self, queries: Tensor, pages: KvPages, batch: PagedBatch) -> Tensor:
        """Attend to cached keys, for any mix of prefill and decode rows."""

    @abstractmethod
    def varlen_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        lengths: Sequence[int],
        head_size: int,
        visible: Tensor | None = None,
    ) -> Tensor:
        """Attention within each run of `lengths` rows, as in a vision tower.

        Row i sees all of its run, or only the first `visible[i]` keys of it.
        """
