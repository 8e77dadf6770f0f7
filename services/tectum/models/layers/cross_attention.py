"""A decoder layer with cross-attention to units, whose keys and values are in the KV cache too."""

import torch
from torch import Tensor

from tectum.models.layers.attention import CosSin, qk_norms
from tectum.models.layers.batch import DecoderBatch, LayerCache
from tectum.models.layers.linear import AdapterRows
from tectum.models.layers.mlp import gated_mlp
from tectum.models.layers.norm import Norm
from tectum.models.loading.loader import Loader
from tectum.models.spec import DecoderSpec
from tectum_kernels import KvPages


class CrossAttentionLayer:
    def __init__(self, loader: Loader, name: str, spec: DecoderSpec) -> None:
        self._backend = loader.backend
        size, epsilon = spec.hidden_size, spec.norm_epsilon
        attention = f"{name}.cross_attn"
        q_size = spec.heads * spec.head_size
        kv_size = spec.kv_heads * spec.head_size
        query_shard = loader.ranks.query_shard(spec)
        kv_shard = loader.ranks.kv_shard(spec)
        self._attention_norm = Norm(loader, f"{name}.input_layernorm", size, epsilon)
        self._q_proj = loader.linear(
            {f"{attention}.q_proj": q_size}, size, bias=False, output_shards=[query_shard]
        )
        self._kv_proj = loader.linear(
            {f"{attention}.k_proj": kv_size, f"{attention}.v_proj": kv_size},
            size,
            bias=False,
            output_shards=[kv_shard, kv_shard],
        )
        self._q_norm, self._k_norm = qk_norms(loader, attention, spec)
        self._o_proj = loader.linear(
            {f"{attention}.o_proj": size}, q_size, bias=False, input_shard=query_shard
        )
        self._attention_gate = loader.tensor(f"{name}.cross_attn_attn_gate", 1).tanh()
        self._mlp_norm = Norm(loader, f"{name}.post_attention_layernorm", size, epsilon)
        self._mlp = gated_mlp(loader, f"{name}.mlp", spec)
        self._mlp_gate = loader.tensor(f"{name}.cross_attn_mlp_gate", 1).tanh()

    def write_keys(
        self, embeddings: Tensor, slot_mapping: Tensor, adapters: AdapterRows, pages: KvPages
    ) -> None:
        keys, values = self._kv_proj(embeddings, adapters).chunk(2, 1)
        self._k_norm.per_head(keys)
        self._backend.write_cache(keys, values, slot_mapping, pages)

    def add_to(
        self, residual: Tensor, batch: DecoderBatch, cos_sin: CosSin | None, pages: LayerCache
    ) -> None:
        """Rows of requests with no unit pass through untouched, whatever shares their batch."""
        assert isinstance(pages, KvPages)
        cross = batch.cross
        if cross is None:
            return
        rows = residual[cross.rows]
        adapters = cross.adapters
        queries = self._q_proj(self._attention_norm(rows), adapters)
        self._q_norm.per_head(queries)
        attended = self._backend.paged_attention(queries, pages, cross.attention)
        rows += self._o_proj(attended, adapters, torch.float32) * self._attention_gate
        # As in transformers, text before a request's first image gets nothing from the MLP.
        gate = self._mlp_gate * cross.after_a_unit
        rows += self._mlp(self._mlp_norm(rows), adapters, torch.float32) * gate
        residual[cross.rows] = rows
