"""What every back end provides.

Activations are [rows, features], with heads side by side, in the back end's dtype. The residual
stream and the logits are float32 in every dtype, which costs little and removes most of the
rounding error of bfloat16.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from tectum_kernels import sampling
from tectum_kernels.experts import Routing
from tectum_kernels.lora import Factors, LoraBatch, Loras
from tectum_kernels.quantized import Weight
from tectum_kernels.recurrent import DeltaRuleWeights, StateBatch, StatePages
from tectum_kernels.transfers import Transfers

# Dropping a multiple of this many keys from the start of a page table, and from every range in it,
# changes no bit of a result. A sliding window's table need then not be as long as its sequence.
KEY_ALIGNMENT = 1024


class Activation(enum.Enum):
    NONE = enum.auto()
    RELU = enum.auto()
    GELU = enum.auto()
    GELU_TANH = enum.auto()
    QUICK_GELU = enum.auto()
    # SwiGLU, or vLLM's SiluAndMul. The weight is a gate projection stacked on an up projection,
    # and the result is silu(gate) * up.
    GATED_SILU = enum.auto()
    GATED_GELU_TANH = enum.auto()  # GeGLU, or vLLM's GeluAndMul: the same with GELU_TANH.

    @property
    def is_gated(self) -> bool:
        return self in (Activation.GATED_SILU, Activation.GATED_GELU_TANH)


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
    is_fp8: bool = False  # Otherwise, 8 bits are those of an `Int8Weight`.
    fp8_activations: bool = False  # As in `Fp8Weight`.


@dataclass(frozen=True, slots=True)
class KvPages:
    """One layer's paged KV cache. Each tensor is [KV heads, pages * elements of a page].

    A page is one layer's part of what vLLM calls a block, and `page_size` is its block_size.
    The heads' rows may overlap in memory, where only some of the page numbers are in use.

    The tensors have the back end's dtype, or else float8_e4m3fn. A value is then rounded to the
    nearest as it is written, and one beyond the format's range becomes the largest that it has.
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
    in each. One softmax spans them, and a row with no keys gives zeros. With a sliding window, a
    range starts later, and the pages before a sequence's earliest range may hold anything. A row
    of an image that attends both ways has a range that ends past the row itself.

    In vLLM's words, `row_starts` is query_start_loc (flash-attn's cu_seqlens_q), `page_table` is
    block_table, `most_rows` is max_query_len and `key_counts` is seq_lens.
    """

    row_starts: Tensor  # [sequences + 1]
    page_table: Tensor  # [sequences * sets, pages]
    key_ranges: Tensor  # [rows, sets * 2]
    most_rows: int = 0  # Of any one sequence, if it is known.
    key_counts: Tensor | None = None  # [sequences], given only if the ranges are causal.
    window: int = 0  # With `key_counts`, each range is cut to its last so many keys, unless 0.
    decodes: int = 0  # How many sequences have one row, or 0 if that is not known.
    # Set by `moved`: the batch as it came to the device, if the host had found it to be causal.
    _checked: "PagedBatch | None" = field(default=None, repr=False, compare=False)

    def moved(self, move: Callable[[Tensor], Tensor]) -> "PagedBatch":
        """The same batch with `move` applied to each tensor, as for a copy to the device."""
        counts = None if self.key_counts is None else move(self.key_counts)
        batch = PagedBatch(
            move(self.row_starts),
            move(self.page_table),
            move(self.key_ranges),
            self.most_rows,
            counts,
            self.window,
            self.decodes,
        )
        if batch.key_ranges.is_cpu or not self.is_causal():
            return batch
        return replace(batch, _checked=batch)

    def is_causal(self) -> bool:
        """Whether `key_counts` and `window` are known to give exactly the `key_ranges`.

        A kernel that reads them in place of the ranges must ask. This never waits for a device:
        there, only the very tensors that `moved` brought from the host are known, and they must not
        be written to. A batch of static buffers is therefore never causal.
        """
        if self.key_counts is None:
            return False
        if not self.key_ranges.is_cpu:
            checked = self._checked
            return (
                checked is not None
                and checked.row_starts is self.row_starts
                and checked.key_ranges is self.key_ranges
                and checked.key_counts is self.key_counts
                and checked.window == self.window
            )
        # A sequence's last row sees all of its keys, and each row before it one fewer.
        shifts = (self.key_counts - self.row_starts[1:]).repeat_interleave(self.row_starts.diff())
        ends = shifts + torch.arange(1, len(shifts) + 1)
        starts = (ends - self.window).clamp(min=0) if self.window else torch.zeros_like(ends)
        return torch.equal(self.key_ranges, torch.stack([starts, ends], 1).int())


class Backend(ABC):
    # Whether a call returns before its kernel has run.
    is_asynchronous = False
    # The batch sizes at which a decode step is worth capturing: vLLM's cudagraph_capture_sizes. A
    # step is padded to the next of them with rows whose slot is -1 and whose key range is empty.
    replay_sizes: Sequence[int] = ()
    # The same for steps with prefills, which are captured in pieces around `outside_recording`. A
    # back end that has any can also capture its adapters.
    piecewise_sizes: Sequence[int] = ()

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

    def outside_recording(self, call: Callable[[], None]) -> None:
        """Make a call that a replay of the step around it will make afresh, through Python."""
        call()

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

    def pack_loras(self, factors: Sequence[Factors | None]) -> Loras:
        """Prepare what each adapter has for one layer. The result gives `linear` its addend."""
        packed = [pair and (self.pack(pair[0]), self.pack(pair[1])) for pair in factors]

        def one_by_one(x: Tensor, batch: LoraBatch) -> Tensor | None:
            assert batch.rows is not None
            delta = None
            for adapter_id, rows in batch.rows:
                if pair := packed[adapter_id]:
                    lora_a, lora_b = pair
                    if delta is None:
                        delta = x.new_zeros(len(x), lora_b.out_features, dtype=torch.float32)
                    delta[rows] = self.linear(self.linear(x[rows], lora_a), lora_b, torch.float32)
            return delta

        return one_by_one

    @abstractmethod
    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        """LayerNorm, or RMSNorm when there is no bias. All three tensors are float32."""

    @abstractmethod
    def norm_heads(self, x: Tensor, weight: Tensor, epsilon: float) -> None:
        """RMSNorm of each head (QK norm), in place. `weight` is float32 [head size]."""

    def rotary_cos_sin(
        self, positions: Tensor, frequencies: Tensor, axes: Tensor, amplitude: float
    ) -> tuple[Tensor, Tensor]:
        """What `rotary` takes, from int32 [axes, rows]. Each frequency turns with one of `axes`."""
        angles = positions.numpy()[axes.numpy()].T.astype(np.float32) * frequencies.numpy()
        # numpy's float32 cosine may differ in its last bit between a SIMD loop's body and its tail,
        # so a row's bits would depend on its place in the batch. Rounding from float64 hides that.
        wide = angles.astype(np.float64, order="C")
        cos, sin = amplitude * np.cos(wide), amplitude * np.sin(wide)
        return torch.from_numpy(cos).float(), torch.from_numpy(sin).float()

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

    def sample(
        self, logits: Tensor, settings: Tensor, token_counts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each row's token, as int64, and its largest logit after the penalties.

        `settings` has a `SamplingRow` for each row. The token is added to the int32 `token_counts`.
        A row whose largest logit is not finite still gets a token of the vocabulary.
        """
        return sampling.sample(logits, settings, token_counts)

    # Only some families need the rest. A back end that lacks one says so when it is called.

    def int8_varlen_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        lengths: Sequence[int],
        head_size: int,
        visible: Tensor | None = None,
    ) -> Tensor:
        """`varlen_attention`, with each head of a query or a key rounded to 8 bits.

        The mean of a sequence's first 16 keys is first taken from all of its keys.
        """
        raise self._lacks("int8 attention")

    def partial_rotary(self, x: Tensor, cos: Tensor, sin: Tensor, head_size: int) -> None:
        """Like `rotary`, for only the first 2 * cos.shape[1] features of each head."""
        raise self._lacks("partial rotary embedding")

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        """x *= sigmoid(gate), in place. `gate` is like `x`, or else float32 [rows, 1]."""
        raise self._lacks("sigmoid gate")

    def gated_norm_heads(self, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> None:
        """`norm_heads` times silu(gate), in place: flash-linear-attention's FusedRMSNormGated."""
        raise self._lacks("gated norm")

    def add_norm(
        self, residual: Tensor, x: Tensor, weight: Tensor, epsilon: float, scale: float = 1
    ) -> None:
        """residual = (residual + RMSNorm(x)) * scale, in place. All three tensors are float32."""
        raise self._lacks("norm of a layer's output")

    def zeros(self, rows: int, features: int) -> Tensor:
        """Float32 zeros to add results to. Unlike torch's, a replayed step clears them again."""
        raise self._lacks("zeros")

    def copy(self, x: Tensor, features: Tensor | None = None) -> Tensor:
        """`x`, which may be float32, in the back end's dtype. int32 `features` picks columns."""
        raise self._lacks("copy")

    def multiply(self, x: Tensor, factors: Tensor) -> None:
        """x *= factors, in place. `factors` is float32, and shaped like `x`."""
        raise self._lacks("elementwise product")

    def scale_routing(self, routing: Routing, expert_scales: Tensor) -> None:
        """Multiply each weight by its expert's scale, in place. The scales are float32."""
        raise self._lacks("expert scales")

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, state: StatePages, batch: StateBatch
    ) -> Tensor:
        """The short convolution of each channel along each sequence, and then SiLU.

        `weight` is float32 [width, channels], and its last row is for the current token. The state
        holds a sequence's last width - 1 rows of `x`, in (width - 1) * channels floats.
        """
        raise self._lacks("causal convolution")

    def gated_delta_rule(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        a: Tensor,
        b: Tensor,
        weights: DeltaRuleWeights,
        state: StatePages,
        batch: StateBatch,
    ) -> Tensor:
        """Gated DeltaNet's recurrence. The result is shaped like `values`.

        `a` and `b` are [rows, value heads]. Each key head serves as many consecutive value heads.
        With q and k scaled to length 1, each row does this to each value head's state S:

            S *= decay(a);  S += outer(k, sigmoid(b) * (v - k @ S));  out = q @ S / sqrt(len(k))

        The state takes key head size * values.shape[1] floats.
        """
        raise self._lacks("gated delta rule")

    def route(self, logits: Tensor, top_k: int, *, renormalize: bool) -> Routing:
        """The top k of the softmax of float32 [rows, experts]. Of equals, the first wins.

        With `renormalize`, a row's weights add up to 1. A row of NaN still gets k real experts.
        """
        raise self._lacks("expert routing")

    def pack_experts(
        self, weights: Iterable[Weight], count: int, activation: Activation = Activation.NONE
    ) -> LinearWeights:
        """Prepare `count` weights of one shape for the grouped product, taking one at a time."""
        raise self._lacks("grouped product")

    def grouped_linear(
        self,
        x: Tensor,
        experts: LinearWeights,
        expert_ids: Tensor,
        dtype: torch.dtype | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        """The grouped GEMM: `linear` for each pair of a row and one of its experts.

        `expert_ids` is int32 [rows, k]. The result and `addend` have a row for each pair, in that
        order, and `x` has one for each pair or else for each row. Unused experts are not read.
        """
        raise self._lacks("grouped product")

    def add_grouped_linear(
        self,
        residual: Tensor,
        x: Tensor,
        experts: LinearWeights,
        routing: Routing,
        addend: Tensor | None = None,
    ) -> None:
        """Add to each row of the float32 `residual` the weighted sum of its `grouped_linear`."""
        raise self._lacks("grouped product")

    def _lacks(self, operation: str) -> NotImplementedError:
        return NotImplementedError(f"the back end {self.name} has no {operation}")
