"""Plain torch: slow, easy to check, and the oracle for every other back end."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tectum_kernels.interface import Activation, Backend, KvPages, LinearWeights, PagedBatch


class ReferenceBackend(Backend):
    """Computes in float32 and rounds each result once."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__("reference", dtype)

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation = Activation.NONE
    ) -> LinearWeights:
        out_features = len(weight) // 2 if activation is Activation.GATED_SILU else len(weight)
        bias = None if bias is None else bias.float()
        return LinearWeights(weight.to(self.dtype), bias, out_features, activation)

    def linear(self, x: Tensor, weights: LinearWeights, dtype: torch.dtype | None = None) -> Tensor:
        out = functional.linear(x.float(), weights.weight.float(), weights.bias)
        if weights.activation is Activation.GELU_TANH:
            out = functional.gelu(out, approximate="tanh")
        elif weights.activation is Activation.GATED_SILU:
            gate, up = out.chunk(2, dim=1)
            out = functional.silu(gate) * up
        return out.to(dtype or self.dtype)

    def add_linear(self, residual: Tensor, x: Tensor, weights: LinearWeights) -> None:
        residual += self.linear(x, weights, torch.float32)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
        if bias is None:
            return functional.rms_norm(x, list(weight.shape), weight, epsilon).to(self.dtype)
        return functional.layer_norm(x, weight.shape, weight, bias, epsilon).to(self.dtype)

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
        rows = pairwise(batch.row_starts.tolist())
        for (start, end), table in zip(rows, batch.page_table, strict=True):
            ranges = batch.key_ranges[start:end]
            positions = torch.arange(int(ranges.max()))
            slots = table[positions // pages.page_size] * pages.page_size
            slots += positions % pages.page_size
            keys, values = (
                cache.view(len(cache), -1, pages.head_size)[:, slots].float()
                for cache in (pages.keys, pages.values)
            )
            visible = (ranges[:, :1] <= positions) & (positions < ranges[:, 1:])
            out.append(_attend(_heads(queries[start:end], pages.head_size), keys, values, visible))
        return torch.cat(out).to(self.dtype)

    def varlen_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, lengths: Sequence[int], head_size: int
    ) -> Tensor:
        runs = (_heads(x, head_size).split(list(lengths), dim=1) for x in (queries, keys, values))
        out = [_attend(q, k, v, torch.tensor([[True]])) for q, k, v in zip(*runs, strict=True)]
        return torch.cat(out).to(self.dtype)


def _heads(x: Tensor, head_size: int) -> Tensor:
    """[rows, heads * head size] as float32 [heads, rows, head size]."""
    return x.float().reshape(len(x), -1, head_size).transpose(0, 1)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
    sharing = len(queries) // len(keys)
    scores = queries @ keys.repeat_interleave(sharing, dim=0).mT * queries.shape[2] ** -0.5
    weights = scores.masked_fill(~visible, -torch.inf).softmax(dim=2).masked_fill(~visible, 0)
    return torch.bmm(weights, values.repeat_interleave(sharing, dim=0)).transpose(0, 1).flatten(1)
