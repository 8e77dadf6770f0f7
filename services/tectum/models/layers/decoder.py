"""The decoder stack that every family shares."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tectum.models.layers.loader import Loader
from tectum.models.layers.norm import Norm
from tectum.models.spec import DecoderSpec, RotarySpec
from tectum_kernels import Activation, KvPages, PagedBatch


@dataclass(frozen=True, slots=True)
class DecoderBatch:
    """The rows of one step, from any number of sequences, end to end."""

    token_ids: Tensor
    positions: NDArray[np.int32]  # [axes, rows]
    media: Sequence[tuple[int, Tensor]]  # A row, and the embeddings that replace tokens from it on.
    slots: Tensor
    attention: PagedBatch
    scored_rows: Tensor


def rotary_angles(spec: RotarySpec, positions: NDArray[np.int32]) -> tuple[Tensor, Tensor]:
    """The cosine and sine for each row and frequency."""
    angles = positions[spec.axis_of_frequency].T.astype(np.float32) * spec.frequencies
    # A float32 cosine may differ in its last bit between a vector's body and its tail.
    wide = angles.astype(np.float64, order="C")
    return torch.from_numpy(np.cos(wide)).float(), torch.from_numpy(np.sin(wide)).float()


class SelfAttention:
    def __init__(self, loader: Loader, name: str, spec: DecoderSpec) -> None:
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        self._backend = loader.backend
        self._widths = [queries, keys, keys]
        projections = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        bias = spec.attention_bias
        self._qkv = loader.linear(projections, spec.hidden_size, bias=bias)
        self._out = loader.linear({f"{name}.o_proj": spec.hidden_size}, queries, bias=bias)

    def add_to(
        self,
        residual: Tensor,
        x: Tensor,
        batch: DecoderBatch,
        angles: tuple[Tensor, Tensor],
        pages: KvPages,
    ) -> None:
        backend = self._backend
        queries, keys, values = backend.linear(x, self._qkv).split_with_sizes(self._widths, 1)
        backend.rotary(queries, *angles)
        backend.rotary(keys, *angles)
        backend.write_cache(keys, values, batch.slots, pages)
        attended = backend.paged_attention(queries, pages, batch.attention)
        backend.add_linear(residual, attended, self._out)


class GatedMlp:
    def __init__(self, loader: Loader, name: str, spec: DecoderSpec) -> None:
        hidden, inner, bias = spec.hidden_size, spec.intermediate_size, spec.mlp_bias
        self._backend = loader.backend
        projections = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self._up = loader.linear(projections, hidden, bias=bias, activation=Activation.GATED_SILU)
        self._down = loader.linear({f"{name}.down_proj": hidden}, inner, bias=bias)

    def add_to(self, residual: Tensor, x: Tensor) -> None:
        self._backend.add_linear(residual, self._backend.linear(x, self._up), self._down)


class DecoderLayer:
    def __init__(self, loader: Loader, name: str, spec: DecoderSpec) -> None:
        size, epsilon = spec.hidden_size, spec.norm_epsilon
        self._attention_norm = Norm(loader, f"{name}.input_layernorm", size, epsilon)
        self._attention = SelfAttention(loader, f"{name}.self_attn", spec)
        self._mlp_norm = Norm(loader, f"{name}.post_attention_layernorm", size, epsilon)
        self._mlp = GatedMlp(loader, f"{name}.mlp", spec)

    def add_to(
        self, residual: Tensor, batch: DecoderBatch, angles: tuple[Tensor, Tensor], pages: KvPages
    ) -> None:
        self._attention.add_to(residual, self._attention_norm(residual), batch, angles, pages)
        self._mlp.add_to(residual, self._mlp_norm(residual))


class Decoder:
    def __init__(self, loader: Loader, name: str, spec: DecoderSpec) -> None:
        self.spec = spec
        self.backend = loader.backend
        table, size = f"{name}.embed_tokens", spec.hidden_size
        self._embeddings = loader.tensor(
            f"{table}.weight", spec.vocab_size, size, dtype=self.backend.dtype
        )
        layers = loader.layers(f"{name}.layers", spec.layers)
        self._layers = [DecoderLayer(loader, layer, spec) for layer in layers]
        self._norm = Norm(loader, f"{name}.norm", size, spec.norm_epsilon)
        head = table if spec.tied_embeddings and not loader.has("lm_head.weight") else "lm_head"
        self._head = loader.linear({head: spec.vocab_size}, size, bias=False)

    def __call__(self, batch: DecoderBatch, cache: Sequence[KvPages]) -> Tensor:
        """Write the rows' keys and values, and return float32 logits for the scored rows."""
        residual = self._embeddings[batch.token_ids].float()
        for row, embeddings in batch.media:
            residual[row : row + len(embeddings)] = embeddings
        angles = rotary_angles(self.spec.rotary, batch.positions)
        for layer, pages in zip(self._layers, cache, strict=True):
            layer.add_to(residual, batch, angles, pages)
        scored = self._norm(residual[batch.scored_rows])
        return self.backend.linear(scored, self._head, torch.float32)
