"""What every back end provides.

Activations are [rows, features], with heads side by side, in the back end's dtype. The residual
stream and the logits are float32 in every dtype, which costs little and removes most of the
rounding error of bfloat16.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tectum_kernels.quantized import Weight
from tectum_kernels.transfers import Transfers


class Activation(enum.Enum):
    NONE = enum.auto()
    RELU = enum.auto()
    GELU = enum.auto()
    GELU_TANH = enum.auto()
    QUICK_GELU = enum.auto()
    # SwiGLU, or vLLM's SiluAndMul. The weight is a gate projection stacked on an up projection,
    # and the result is silu(gate) * up.
    GATED_SILU = enum.auto()


@dataclass(frozen=True, slots=True)
class LinearWeights:
    """A layer's weights, in the layout of the back end that packed them."""

    weight: Tensor
    bias: Tensor | None
    out_features: int
    activation: Activation
    # Both are 0 unless the weights are quantized.
    bits: int = 0
    group_size: int = 0


@dataclass(frozen=True, slots=True)
class KvPages:
    """One layer's paged KV cache. Each tensor is [KV heads, pages * elements of a page].

    A page is one layer's part of what vLLM calls a block, and `page_size` is its block_size.
    """

    keys: Tensor
    values: Tensor
    page_size: int
    head_size: int


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """The attention metadata of a step: which keys each query row attends to.

    A row is one token, and all tensors are int32. Causal attention gives the row at position p the
    range [0, p + 1). Cross-attention may give a sequence several sets of keys, and a row any range
    in each. One softmax spans them, and a row with no keys gives zeros.

    In vLLM's words, `row_starts` is query_start_loc (flash-attn's cu_seqlens_q), `page_table` is
    block_table, `most_rows` is max_query_len and `key_counts` is seq_lens.
    """

    row_starts: Tensor  # [sequences + 1]
    page_table: Tensor  # [sequences * sets, pages]
    key_ranges: Tensor  # [rows, sets * 2]
    most_rows: int = 0  # Of any one sequence, if it is known.
    key_counts: Tensor | None = None  # [sequences], given only if the ranges are causal.

    def moved(self, move: Callable[[Tensor], Tensor]) -> "PagedBatch":
        """The same batch with `move` applied to each tensor, as for a copy to the device."""
        counts = None if self.key_counts is None else move(self.key_counts)
        return PagedBatch(
            move(self.row_starts),
            move(self.page_table),
            move(self.key_ranges),
            self.most_rows,
            counts,
        )


class Backend(ABC):
    # Whether a call returns before its kernel has run.
    is_asynchronous = False
    # The batch sizes at which a decode step is worth capturing: vLLM's cudagraph_capture_sizes. A
    # step is padded to the next of them with rows whose slot is -1 and whose key range is empty.
    replay_sizes: Sequence[int] = ()

    def __init__(self, name: str, dtype: torch.dtype) -> None:
        self.name = name
        self.dtype = dtype
        self.device = torch.device("cpu")
        self.transfers = Transfers(self.device)

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        """Run `step`, and return a faster way to run it again on what its tensors hold by then.

        On a GPU this captures a CUDA graph, and the result replays it.
        """
        step()
        return step

    @abstractmethod
    def pack(
        self,
        weight: Weight,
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
        """A GEMM, with its bias and activation. `dtype` may ask for a float32 result.

        `addend` is float32 [rows, out], and is added before the activation, as LoRA needs.
        """

    @abstractmethod
    def add_linear(
        self, residual: Tensor, x: Tensor, weights: LinearWeights, addend: Tensor | None = None
    ) -> None:
        """Apply a layer and add the result to the float32 `residual`, in place."""

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        """LayerNorm, or RMSNorm when there is no bias. All three tensors are float32."""

    @abstractmethod
    def norm_heads(self, x: Tensor, weight: Tensor, epsilon: float) -> None:
        """RMSNorm of each head (QK norm), in place. `weight` is float32 [head size]."""

    @abstractmethod
    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        """Apply the rotary embedding (RoPE, in NeoX style) to each head, in place.

        `cos` and `sin` are float32 [rows, head size / 2].
        """

    @abstractmethod
    def page_elements(self, page_size: int, head_size: int) -> int:
        """How many elements the keys, or the values, of one head take in one page."""

    @abstractmethod
    def write_cache(self, keys: Tensor, values: Tensor, slots: Tensor, pages: KvPages) -> None:
        """Store keys and values in the KV cache, like vLLM's reshape_and_cache.

        `slots` is the int32 slot_mapping: row i goes to `slots[i]`, which is page * page size +
        offset. Each page must be filled in order.
        """

    @abstractmethod
    def paged_attention(self, queries: Tensor, pages: KvPages, batch: PagedBatch) -> Tensor:
        """PagedAttention: attend to the KV cache, for any mix of prefill and decode rows."""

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
        """Attention within each sequence of a packed batch, as in a vision tower.

        `lengths` are the differences of flash-attn's cu_seqlens. Row i sees all of its sequence,
        or only the first `visible[i]` keys of it.
        """
