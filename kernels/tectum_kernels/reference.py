"""Plain torch: slow, easy to check, and the oracle for every other back end."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tectum_kernels.interface import (
    Activation,
    Backend,
    KvPages,
    LinearWeights,
    PagedBatch,
)
from tectum_kernels.quantized import Int4Weight, Int8Weight, Weight


def _silu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, 1)
    return functional.silu(gate) * up


_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.RELU: functional.relu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x),
    Activation.GATED_SILU: _silu_and_mul,
}


class ReferenceBackend(Backend):
    """Computes in float32 and rounds each result once."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__("reference", dtype)

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        activation: Activation = Activation.NONE,
    ) -> LinearWeights:
        if isinstance(weight, Int4Weight):
            weight = weight.dequantized()
        out_features = len(weight) // 2 if activation is Activation.GATED_SILU else len(weight)
        bias = None if bias is None else bias.float()
        if isinstance(weight, Int8Weight):
            return LinearWeights(weight.dequantized(), bias, out_features, activation, weight.bits)
        return LinearWeights(weight.to(self.dtype, copy=True), bias, out_features, activation)

    def linear(
        self,
        x: Tensor,
        weights: LinearWeights,
        dtype: torch.dtype | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        if weights.bits == Int8Weight.bits:
            x = Int8Weight.of(x).dequantized()
        out = functional.linear(x.float(), weights.weight.float(), weights.bias)
        if addend is not None:
            out += addend
        return _ACTIVATIONS[weights.activation](out).to(dtype or self.dtype)

    def add_linear(
        self, residual: Tensor, x: Tensor, weights: LinearWeights, addend: Tensor | None = None
    ) -> None:
        residual += self.linear(x, weights, torch.float32, addend)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        if bias is None:
            return functional.rms_norm(x, list(weight.shape), weight, epsilon).to(self.dtype)
        return functional.layer_norm(x, weight.shape, weight, bias, epsilon).to(self.dtype)

    def norm_heads(self, x: Tensor, weight: Tensor, epsilon: float) -> None:
        heads = x.float().unflatten(1, (-1, len(weight)))
        x.copy_(self.norm(heads, weight, None, epsilon).flatten(1))

    def rotary(self, x: Tensor, cos: Tensor, sin: Tensor) -> None:
        first, second = _heads(x, 2 * cos.shape[1]).chunk(2, dim=2)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)
        x.copy_(rotated.transpose(0, 1).flatten(1))

    def page_elements(self, page_size: int, head_size: int) -> int:
        return page_size * head_size

    def write_cache(self, keys: Tensor, values: Tensor, slots: Tensor, pages: KvPages) -> None:
        for cache, rows in ((pages.keys, keys), (pages.values, values)):
            by_slot = cache.view(len(cache), -1, pages.head_size)
            by_slot[:, slots] = _heads(rows, pages.head_size).to(self.dtype)

    def paged_attention(self, queries: Tensor, pages: KvPages, batch: PagedBatch) -> Tensor:
        out = []
        size = pages.page_size
        rows = pairwise(batch.row_starts.tolist())
        block_tables = batch.page_table.split(batch.key_ranges.shape[1] // 2)
        for (start, end), tables in zip(rows, block_tables, strict=True):
            slots, visible = [], []
            for table, ranges in zip(tables, batch.key_ranges[start:end].split(2, 1), strict=True):
                positions = torch.arange(int(ranges.max()))
                slots.append(table[positions // size] * size + positions % size)
                visible.append((ranges[:, :1] <= positions) & (positions < ranges[:, 1:]))
            keys, values = (
                cache.view(len(cache), -1, pages.head_size)[:, torch.cat(slots)].float()
                for cache in (pages.keys, pages.values)
            )
            heads = _heads(queries[start:end], pages.head_size)
            out.append(_attend(heads, keys, values, torch.cat(visible, dim=1)))
        return torch.cat(out).to(self.dtype)

    def varlen_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        lengths: Sequence[int],
        head_size: int,
        visible: Tensor | None = None,
    ) -> Tensor:
        if visible is None:
            visible = torch.full([len(queries)], max(lengths))
        out = []
        for start, end in pairwise(accumulate(lengths, initial=0)):
            q, k, v = (_heads(x[start:end], head_size) for x in (queries, keys, values))
            mask = torch.arange(end - start) < visible[start:end, None]
            out.append(_attend(q, k, v, mask))
        return torch.cat(out).to(self.dtype)


def _heads(x: Tensor, head_size: int) -> Tensor:
    """[rows, heads * head size] as float32 [heads, rows, head size]."""
    return x.float().reshape(len(x), -1, head_size).transpose(0, 1)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    queries_per_kv = len(queries) // len(keys)
    keys = keys.repeat_interleave(queries_per_kv, dim=0)
    values = values.repeat_interleave(queries_per_kv, dim=0)
    scores = queries @ keys.mT * queries.shape[2] ** -0.5
    probs = scores.masked_fill(~visible, -torch.inf).softmax(dim=2)
    probs = probs.masked_fill(~visible, 0)  # The softmax of a row with no keys is NaN.
    return torch.bmm(probs, values).transpose(0, 1).flatten(1)
