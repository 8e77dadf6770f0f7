"""Causal self-attention over the paged KV cache."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tectum.models.layers.batch import DecoderBatch, LayerCache
from tectum.models.layers.norm import Norm, decoder_norm
from tectum.models.loading.loader import Loader, OutputShard
from tectum.models.rotary import RotarySpec
from tectum.models.spec import DecoderSpec
from tectum_kernels import Backend

CosSin = tuple[Tensor, Tensor]


def rotary_cos_sin(spec: RotarySpec, positions: NDArray[np.int32], backend: Backend) -> CosSin:
    """The rotary embedding's cosine and sine, for each row and frequency."""
    angles = positions[spec.axis_of_frequency].T.astype(np.float32) * spec.frequencies
    # numpy's float32 cosine may differ in its last bit between a SIMD loop's body and its tail, so
    # a row's bits would depend on its place in the batch. Rounding from float64 hides that.
    wide = angles.astype(np.float64, order="C")
    cos = torch.from_numpy(spec.amplitude * np.cos(wide)).float()
    sin = torch.from_numpy(spec.amplitude * np.sin(wide)).float()
    return backend.transfers.upload(cos), backend.transfers.upload(sin)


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
        pages, slot_mapping, attention = batch.attention_in(cache)
        backend, spec = self._backend, self._spec
        queries, *rest = self._qkv_proj(x, batch.adapters).split_with_sizes(self._widths, 1)
        gates = rest.pop(0) if spec.gated_attention else None
        self._norm_and_rotate(queries, self._q_norm, cos_sin)
        if not self._shares_kv:
            keys = rest[0]
            values = backend.copy(keys) if spec.keys_as_values else rest[1]
            self._norm_and_rotate(keys, self._k_norm, cos_sin)
            if self._v_norm_weight is not None:
                backend.norm_heads(values, self._v_norm_weight, spec.norm_epsilon)
            backend.write_cache(keys, values, slot_mapping, pages)
        attended = backend.paged_attention(queries, pages, attention)
        if gates is not None:
            backend.sigmoid_gate(attended, gates)
        return attended

    def _norm_and_rotate(self, x: Tensor, norm: Norm | None, cos_sin: CosSin | None) -> None:
        if norm:
            norm.per_head(x)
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
