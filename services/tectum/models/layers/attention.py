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
    return (
        decoder_norm(loader, f"{name}.q_norm", spec.head_size, spec),
        decoder_norm(loader, f"{name}.k_norm", spec.head_size, spec),
    )


class SelfAttention:
    """A column-parallel qkv_proj, PagedAttention, and a row-parallel o_proj."""

    def __init__(
        self, loader: Loader, name: str, spec: DecoderSpec, output: str = "o_proj"
    ) -> None:
        self._backend = loader.backend
        q_size = spec.heads * spec.head_size
        kv_size = spec.kv_heads * spec.head_size
        query_shard = loader.ranks.query_shard(spec)
        kv_shard = loader.ranks.kv_shard(spec)
        self._head_size = spec.head_size
        self._is_partial = bool(spec.rotary and 2 * len(spec.rotary.frequencies) < spec.head_size)
        own_queries, own_keys = (shard.stop - shard.start for shard in (query_shard, kv_shard))
        q_outputs: OutputShard = query_shard
        q_parts = 1
        if spec.gated_attention:
            q_outputs, q_parts = _queries_then_gates(spec, query_shard), 2
        self._widths = [own_queries] * q_parts + [own_keys] * 2
        self._qkv_proj = loader.linear(
            {
                f"{name}.q_proj": q_parts * q_size,
                f"{name}.k_proj": kv_size,
                f"{name}.v_proj": kv_size,
            },
            spec.hidden_size,
            bias=spec.qkv_bias,
            output_shards=[q_outputs, kv_shard, kv_shard],
        )
        self._qk_norms = qk_norms(loader, name, spec) if spec.qk_norms else None
        self._o_proj = loader.linear(
            {f"{name}.{output}": spec.hidden_size},
            q_size,
            bias=spec.output_bias,
            input_shard=query_shard,
        )

    def add_to(
        self,
        residual: Tensor,
        x: Tensor,
        batch: DecoderBatch,
        cos_sin: CosSin | None,
        cache: LayerCache,
    ) -> None:
        pages, slot_mapping, attention = batch.attention_in(cache)
        backend = self._backend
        projected = self._qkv_proj(x, batch.adapters)
        queries, *gates, keys, values = projected.split_with_sizes(self._widths, 1)
        if self._qk_norms:
            q_norm, k_norm = self._qk_norms
            q_norm.per_head(queries)
            k_norm.per_head(keys)
        if cos_sin:
            self._rotate(queries, cos_sin)
            self._rotate(keys, cos_sin)
        backend.write_cache(keys, values, slot_mapping, pages)
        attended = backend.paged_attention(queries, pages, attention)
        if gates:
            backend.sigmoid_gate(attended, gates[0])
        self._o_proj.add_to(residual, attended, batch.adapters)

    def _rotate(self, x: Tensor, cos_sin: CosSin) -> None:
        if self._is_partial:
            self._backend.partial_rotary(x, *cos_sin, self._head_size)
        else:
            self._backend.rotary(x, *cos_sin)


def _queries_then_gates(spec: DecoderSpec, query_shard: slice) -> Tensor:
    """This rank's outputs of a q_proj in which each head's query is followed by its gate."""
    outputs = torch.arange(2 * spec.heads * spec.head_size).view(spec.heads, 2, spec.head_size)
    return outputs.transpose(0, 1).flatten(1)[:, query_shard].flatten()
