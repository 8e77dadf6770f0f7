"""Plain torch: slow, easy to check, and the oracle for every other back end."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from tectum_kernels.experts import Routing
from tectum_kernels.interface import (
    Activation,
    Backend,
    KvPages,
    LinearWeights,
    PagedBatch,
)
from tectum_kernels.quantized import Fp8Weight, Int4Weight, Int8Weight, Weight
from tectum_kernels.recurrent import NO_STATE, DeltaRuleWeights, StateBatch, StatePages


def _silu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, 1)
    return functional.silu(gate) * up


def _gelu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, 1)
    return functional.gelu(gate, approximate="tanh") * up


_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.NONE: lambda x: x,
    Activation.RELU: functional.relu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x),
    Activation.GATED_SILU: _silu_and_mul,
    Activation.GATED_GELU_TANH: _gelu_and_mul,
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
        if isinstance(weight, Int4Weight | Fp8Weight):
            weight = weight.dequantized()
        out_features = len(weight) // 2 if activation.is_gated else len(weight)
        bias = None if bias is None else bias.float()
        if isinstance(weight, Int8Weight):
            form = weight.bits, weight.features_per_scale
            return LinearWeights(weight.dequantized(), bias, out_features, activation, *form)
        return LinearWeights(weight.to(self.dtype, copy=True), bias, out_features, activation)

    def linear(
        self,
        x: Tensor,
        weights: LinearWeights,
        dtype: torch.dtype | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        if weights.bits == Int8Weight.bits:
            x = Int8Weight.of(x, weights.group_size or Int8Weight.group_size).dequantized()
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
            heads = _heads(rows, pages.head_size)
            if cache.dtype is torch.float8_e4m3fn:  # It has no infinity.
                heads = heads.clamp(torch.finfo(cache.dtype).min, torch.finfo(cache.dtype).max)
            by_slot[:, slots] = heads.to(cache.dtype)

    def paged_attention(self, queries: Tensor, pages: KvPages, batch: PagedBatch) -> Tensor:
        out = []
        size = pages.page_size
        rows = pairwise(batch.row_starts.tolist())
        block_tables = batch.page_table.split(batch.key_ranges.shape[1] // 2)
        for (start, end), tables in zip(rows, block_tables, strict=True):
            slots, visible = [], []
            for table, ranges in zip(tables, batch.key_ranges[start:end].split(2, 1), strict=True):
                positions = torch.arange(int(ranges.min()), int(ranges.max()))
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

    def int8_varlen_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        lengths: Sequence[int],
        head_size: int,
        visible: Tensor | None = None,
    ) -> Tensor:
        centred = [run - _mean_in_order(run[:16]) for run in keys.float().split(list(lengths))]
        queries, keys = (
            Int8Weight.of(x.reshape(-1, head_size), head_size).dequantized().view(len(x), -1)
            for x in (queries, torch.cat(centred))
        )
        return self.varlen_attention(queries, keys, values, lengths, head_size, visible)

    def partial_rotary(self, x: Tensor, cos: Tensor, sin: Tensor, head_size: int) -> None:
        for head in x.split(head_size, 1):
            self.rotary(head[:, : 2 * cos.shape[1]], cos, sin)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        x.copy_(x.float() * gate.float().sigmoid())

    def gated_norm_heads(self, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> None:
        heads = x.float().unflatten(1, (-1, len(weight)))
        normed = functional.rms_norm(heads, [len(weight)], weight, epsilon).flatten(1)
        x.copy_(normed * functional.silu(gate.float()))

    def add_norm(
        self, residual: Tensor, x: Tensor, weight: Tensor, epsilon: float, scale: float = 1
    ) -> None:
        residual += functional.rms_norm(x, list(weight.shape), weight, epsilon)
        residual *= scale

    def zeros(self, rows: int, features: int) -> Tensor:
        return torch.zeros(rows, features)

    def copy(self, x: Tensor, features: Tensor | None = None) -> Tensor:
        return (x if features is None else x[:, features]).to(self.dtype, copy=True)

    def multiply(self, x: Tensor, factors: Tensor) -> None:
        x.copy_(x.float() * factors)

    def scale_routing(self, routing: Routing, expert_scales: Tensor) -> None:
        routing.weights.mul_(expert_scales[routing.expert_ids])

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, state: StatePages, batch: StateBatch
    ) -> Tensor:
        out = []
        width, channels = weight.shape
        for rows, earlier in _with_states(state, batch, width - 1, channels):
            inputs = torch.cat([earlier, x[rows].float()])
            out.append((inputs.unfold(0, width, 1) * weight.T).sum(2))
            earlier.copy_(inputs[-len(earlier) :])
        return functional.silu(torch.cat(out)).to(self.dtype)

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
        heads, key_size = a.shape[1], weights.key_head_size
        q, k = (_unit_heads(x, key_size, heads) for x in (queries, keys))
        v = values.float().unflatten(1, (heads, 1, -1))
        decay = torch.exp(-weights.decay_rate * functional.softplus(a.float() + weights.dt_bias))
        beta = b.float().sigmoid()
        out = torch.empty_like(v)
        for rows, memory in _with_states(state, batch, heads, key_size, v.shape[3]):
            for row in range(rows.start, rows.stop):
                memory *= decay[row, :, None, None]
                memory += k[row].mT @ (beta[row, :, None, None] * (v[row] - k[row] @ memory))
                out[row] = q[row] @ memory * key_size**-0.5
        return out.flatten(1).to(self.dtype)

    def route(self, logits: Tensor, top_k: int, *, renormalize: bool) -> Routing:
        expert_ids = logits.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        weights = logits.softmax(1).gather(1, expert_ids)
        if renormalize:
            weights /= weights.sum(1, keepdim=True)
        return Routing(expert_ids.int(), weights)

    def pack_experts(
        self, weights: Iterable[Weight], count: int, activation: Activation = Activation.NONE
    ) -> LinearWeights:
        packed = [self.pack(weight, None, activation) for weight in weights]
        return replace(packed[0], weight=torch.stack([expert.weight for expert in packed]))

    def grouped_linear(
        self,
        x: Tensor,
        experts: LinearWeights,
        expert_ids: Tensor,
        dtype: torch.dtype | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        ids = expert_ids.flatten()
        x = x.repeat_interleave(len(ids) // len(x), dim=0)
        out = x.new_empty(len(ids), experts.out_features, dtype=dtype or self.dtype)
        for number in ids.unique().tolist():
            pairs = ids == number
            expert = replace(experts, weight=experts.weight[number])
            own_addend = None if addend is None else addend[pairs]
            out[pairs] = self.linear(x[pairs], expert, dtype, own_addend)
        return out

    def add_grouped_linear(
        self,
        residual: Tensor,
        x: Tensor,
        experts: LinearWeights,
        routing: Routing,
        addend: Tensor | None = None,
    ) -> None:
        pairs = self.grouped_linear(x, experts, routing.expert_ids, torch.float32, addend)
        residual += (pairs.unflatten(0, routing.weights.shape) * routing.weights[..., None]).sum(1)


def _with_states(
    state: StatePages, batch: StateBatch, *shape: int
) -> Iterator[tuple[slice, Tensor]]:
    """Each sequence's rows and a copy of its source. What the caller makes of it is the target."""
    pages_per_block, _, page_size = state.memory.shape
    floats = state.offset + torch.arange(torch.Size(shape).numel()).view(shape)
    pages, within = floats // page_size, floats % page_size
    blocks, pages = pages // pages_per_block, pages % pages_per_block
    bounds = pairwise(batch.row_starts.tolist())
    for (start, end), source, target in zip(bounds, batch.sources, batch.targets, strict=True):
        is_new = source[0] == NO_STATE
        values = torch.zeros(shape) if is_new else state.memory[pages, source[blocks], within]
        yield slice(start, end), values
        if target[0] != NO_STATE:
            state.memory[pages, target[blocks], within] = values


def _unit_heads(x: Tensor, head_size: int, heads: int) -> Tensor:
    """Each head scaled to length 1 and repeated, as float32 [rows, heads, 1, head size]."""
    own: Tensor = x.float().unflatten(1, (-1, 1, head_size))
    own = own * torch.rsqrt(own.square().sum(3, keepdim=True) + 1e-6)
    return own.repeat_interleave(heads // own.shape[1], dim=1)


def _mean_in_order(rows: Tensor) -> Tensor:
    """Its last bit decides how some keys are rounded, so it is summed as the kernels sum it."""
    first, *rest = rows.unbind()
    return sum(rest, first) / len(rows)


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
