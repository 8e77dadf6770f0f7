"""A decoder layer that attends to units, whose keys and values are paged like any others."""

import torch
from torch import Tensor

from tectum.models.layers.attention import CosSin, head_norms
from tectum.models.layers.batch import DecoderBatch
from tectum.models.layers.linear import AdapterRows
from tectum.models.layers.mlp import gated_mlp
from tectum.models.layers.norm import Norm
from tectum.models.loading.loader import Loader
from tectum.models.spec import DecoderSpec
from tectum_kernels import KvPages


class CrossAttentionLayer:
    def __init__(self, loader: Loader, name: str, spec: DecoderSpec) -> None:
        size, epsilon, attention = spec.hidden_size, spec.norm_epsilon, f"{name}.cross_attn"
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        own_queries, own_keys = loader.ranks.query_features(spec), loader.ranks.key_features(spec)
        self._backend = loader.backend
        self._attention_norm = Norm(loader, f"{name}.input_layernorm", size, epsilon)
        self._queries = loader.linear(
            {f"{attention}.q_proj": queries}, size, bias=False, shares=[own_queries]
        )
        self._kv = loader.linear(
            {f"{attention}.{x}_proj": keys for x in "kv"}, size, bias=False, shares=[own_keys] * 2
        )
        self._query_norm, self._key_norm = head_norms(loader, attention, spec)
        self._out = loader.linear(
            {f"{attention}.o_proj": size}, queries, bias=False, input_share=own_queries
        )
        self._attention_gate = loader.tensor(f"{name}.cross_attn_attn_gate", 1).tanh()
        self._mlp_norm = Norm(loader, f"{name}.post_attention_layernorm", size, epsilon)
        self._mlp = gated_mlp(loader, f"{name}.mlp", spec)
        self._mlp_gate = loader.tensor(f"{name}.cross_attn_mlp_gate", 1).tanh()

    def write_keys(
        self, embeddings: Tensor, slot_mapping: Tensor, adapters: AdapterRows, pages: KvPages
    ) -> None:
        keys, values = self._kv(embeddings, adapters).chunk(2, 1)
        self._key_norm.each_head(keys)
        self._backend.write_cache(keys, values, slot_mapping, pages)

    def add_to(
        self, residual: Tensor, batch: DecoderBatch, cos_sin: CosSin | None, pages: KvPages
    ) -> None:
        """Rows of requests with no unit pass through untouched, whatever shares their batch."""
        if (cross := batch.cross) is None:
            return
        rows, adapters = residual[cross.rows], cross.adapters
        queries = self._queries(self._attention_norm(rows), adapters)
        self._query_norm.each_head(queries)
        attended = self._backend.paged_attention(queries, pages, cross.attention)
        rows += self._out(attended, adapters, torch.float32) * self._attention_gate
        gate = self._mlp_gate * cross.after_a_unit
        residual[cross.rows] = (
            rows + self._mlp(self._mlp_norm(rows), adapters, torch.float32) * gate
        )
