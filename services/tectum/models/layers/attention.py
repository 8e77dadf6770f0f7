"""Causal self-attention over the paged KV cache."""

from functools import partial

import torch
from torch import Tensor

from tectum.models.layers.batch import DecoderBatch, LayerCache
from tectum.models.layers.norm import Norm, decoder_norm
from tectum.models.loading.loader import Loader, OutputShard
from tectum.models.rotary import RotarySpec
from tectum.models.spec import DecoderSpec
from tectum_kernels import Backend

CosSin = tuple[Tensor, Tensor]


class RotaryEmbedding:
    """The cosine and the sine of each row and frequency, from int32 positions of [axes, rows]."""

    def __init__(self, spec: RotarySpec, backend: Backend) -> None:
        self._backend = backend
        self._amplitude = spec.amplitude
        self._frequencies = backend.transfers.upload(torch.tensor(spec.frequencies))
        self._axes = backend.transfers.upload(torch.tensor(spec.axis_of_frequency).int())

    def __call__(self, positions: Tensor) -> CosSin:
        return self._backend.rotary_cos_sin(
            positions, self._frequencies, self._axes, self._amplitude
        )


def qk_norms(loader: Loader, name: str, spec: DecoderSpec) -> tuple[Norm, Norm]:
    """The RMSNorms of each query head and of each key head."""
    k_norm = decoder_norm(loader, f"{name}.k_norm", spec.head_size, spec)
    return _q_norm(loader, name, spec), k_norm


def _q_norm(loader: Loader, name: str, spec: DecoderSpec) -> Norm:
    # The kernels always scale by head_size**-0.5, so the queries make up the difference.
    scale = spec.attention_scale * spec.head_size**0.5 if spec.attention_scale else 1
    return decoder_norm(loader, f"{name}.q_norm", spec.head_size, spec, scale)


class SelfAttention:
    """A column-parallel qkv_proj, PagedAttention, and a row-parallel o_proj."""

    def __init__(
        self,
        loader: Loader,
        name: str,
        spec: DecoderSpec,
        output: str = "o_proj",
        *,
        shares_kv: bool = False,
    ) -> None:
        """With `shares_kv`, it has only queries, and reads the cache of an earlier layer."""
        self._backend = loader.backend
        self._spec = spec
        self._shares_kv = shares_kv
        q_size = spec.heads * spec.head_size
        kv_size = spec.kv_heads * spec.head_size
        query_shard = loader.ranks.query_shard(spec)
        kv_shard = loader.ranks.kv_shard(spec)
        self._is_partial = bool(spec.rotary and 2 * len(spec.rotary.frequencies) < spec.head_size)
        own_queries, own_keys = (shard.stop - shard.start for shard in (query_shard, kv_shard))
        q_outputs: OutputShard = query_shard
        k_outputs: OutputShard = kv_shard
        if not spec.neox_style:
            q_outputs, k_outputs = (_evens_then_odds(spec, s) for s in (query_shard, kv_shard))
        q_parts = 1
        if spec.gated_attention:
            q_outputs, q_parts = _queries_then_gates(spec, query_shard), 2
        kv_projections = {f"{name}.k_proj": kv_size}
        if not spec.keys_as_values:
            kv_projections[f"{name}.v_proj"] = kv_size
        if shares_kv:
            # Older releases of transformers kept these layers, unused, and adapters may have them.
            for adapter in loader.adapters:
                adapter.claim(kv_projections, spec.hidden_size)
            kv_projections = {}
        self._widths = [own_queries] * q_parts + [own_keys] * len(kv_projections)
        self._qkv_proj = loader.linear(
            {f"{name}.q_proj": q_parts * q_size} | kv_projections,
            spec.hidden_size,
            bias=spec.qkv_bias,
            output_shards=[q_outputs, k_outputs, kv_shard][: 1 + len(kv_projections)],
        )
        self._q_norm = self._k_norm = self._v_norm_weight = None
        if spec.qk_norms and shares_kv:
            self._q_norm = _q_norm(loader, name, spec)
        elif spec.qk_norms:
            self._q_norm, self._k_norm = qk_norms(loader, name, spec)
        if spec.value_norm:
            self._v_norm_weight = torch.ones(spec.head_size, device=loader.backend.device)
        self._o_proj = loader.linear(
            {f"{name}.{output}": spec.hidden_size},
            q_size,
            bias=spec.output_bias,
            input_shard=query_shard,
        )

    def __call__(
        self, x: Tensor, batch: DecoderBatch, cos_sin: CosSin | None, cache: LayerCache
    ) -> Tensor:
        """In float32: what `add_to` would add."""
        return self._o_proj(self._attend(x, batch, cos_sin, cache), batch.adapters, torch.float32)

    def add_to(
        self,
        residual: Tensor,
        x: Tensor,
        batch: DecoderBatch,
        cos_sin: CosSin | None,
        cache: LayerCache,
    ) -> None:
        self._o_proj.add_to(residual, self._attend(x, batch, cos_sin, cache), batch.adapters)

    def _attend(
        self, x: Tensor, batch: DecoderBatch, cos_sin: CosSin | None, cache: LayerCache
    ) -> Tensor:
        backend, spec = self._backend, self._spec
        fused = self._qkv_proj(x, batch.adapters)
        queries, *rest = fused.split_with_sizes(self._widths, 1)
        gates = rest.pop(0) if spec.gated_attention else None
        if self._q_norm:
            self._q_norm.per_head(queries)
        if self._shares_kv:
            self._rotate(queries, cos_sin)
        else:
            keys = rest[0]
            values = backend.copy(keys) if spec.keys_as_values else rest[1]
            if self._k_norm:
                self._k_norm.per_head(keys)
            if gates is None:  # The keys then lie right after the queries, so one call turns both.
                both = sum(self._widths[:2])
                self._rotate(fused.split_with_sizes([both, fused.shape[1] - both], 1)[0], cos_sin)
            else:
                self._rotate(queries, cos_sin)
                self._rotate(keys, cos_sin)
            if self._v_norm_weight is not None:
                backend.norm_heads(values, self._v_norm_weight, spec.norm_epsilon)
            pages, slot_mapping, _ = batch.attention_in(cache)
            backend.write_cache(keys, values, slot_mapping, pages)
        attended = batch.mix(partial(self._paged_attention, cache), queries.shape[1], queries)
        if gates is not None:
            backend.sigmoid_gate(attended, gates)
        return attended

    def _paged_attention(self, cache: LayerCache, batch: DecoderBatch, queries: Tensor) -> Tensor:
        pages, _, attention = batch.attention_in(cache)
        return self._backend.paged_attention(queries, pages, attention)

    def _rotate(self, x: Tensor, cos_sin: CosSin | None) -> None:
        if cos_sin and self._is_partial:
            self._backend.partial_rotary(x, *cos_sin, self._spec.head_size)
        elif cos_sin:
            self._backend.rotary(x, *cos_sin)


def _evens_then_odds(spec: DecoderSpec, shard: slice) -> Tensor:
    """An order of each head's features in which the kernels' rotation pairs former neighbours.

    Queries and keys are reordered alike, so their products stay the same.
    """
    return torch.arange(shard.start, shard.stop).view(-1, spec.head_size // 2, 2).mT.flatten()


def _queries_then_gates(spec: DecoderSpec, query_shard: slice) -> Tensor:
    """This rank's outputs of a q_proj in which each head's query is followed by its gate."""
    outputs = torch.arange(2 * spec.heads * spec.head_size).view(spec.heads, 2, spec.head_size)
    return outputs.transpose(0, 1).flatten(1)[:, query_shard].flatten()
