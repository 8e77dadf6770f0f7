"""The decoder stack that the families share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from tectum.models.layers.attention import CosSin, RotaryEmbedding, SelfAttention
from tectum.models.layers.batch import DecoderBatch, LayerCache
from tectum.models.layers.cross_attention import CrossAttentionLayer
from tectum.models.layers.delta_net import GatedDeltaNet
from tectum.models.layers.experts import MixtureOfExperts
from tectum.models.layers.linear import Linear
from tectum.models.layers.mlp import Mlp, gated_mlp
from tectum.models.layers.norm import decoder_norm
from tectum.models.loading.loader import Loader
from tectum.models.spec import DecoderSpec


class Decoder(ABC):
    cross_layers: Mapping[int, CrossAttentionLayer] = {}

    def __init__(self, loader: Loader, spec: DecoderSpec) -> None:
        self.spec = spec
        self.backend = loader.backend
        self.ranks = loader.ranks
        # If false, embed_tokens stands in for it, and the logits mean nothing.
        self.has_lm_head = spec.tied_embeddings or loader.has_layer(_lm_head_name(loader))
        self.adapter_ids = {adapter.name: index for index, adapter in enumerate(loader.adapters)}
        self.expert_adapters = [each.name for each in loader.adapters if each.changes_experts]
        rotaries = [spec.rotary, spec.sliding_window.rotary if spec.sliding_window else None]
        self._rotaries = [RotaryEmbedding(rotary, self.backend) for rotary in rotaries if rotary]

    def __call__(self, batch: DecoderBatch, cache: Sequence[LayerCache]) -> Tensor:
        """Write the rows' keys, values and states, and return the residual stream at its end."""
        residual = self.embed(batch)
        self.run_layers(residual, batch, self.row_inputs(batch, residual), cache)
        return residual

    def row_inputs(self, batch: DecoderBatch, embedded: Tensor) -> Sequence[Tensor]:
        """What else the layers read for each row, as [rows, features].

        By default that is cos and sin, and then those of the sliding layers if there are any.
        """
        return [table for rotary in self._rotaries for table in rotary(batch.positions)]

    def cos_sin_by_layer(self, row_inputs: Sequence[Tensor]) -> list[CosSin]:
        """Each layer's pair, from inputs that start with those of the default `row_inputs`."""
        by_layer = [(row_inputs[0], row_inputs[1])] * self.spec.layers
        if window := self.spec.sliding_window:
            for index in window.layers:
                by_layer[index] = (row_inputs[2], row_inputs[3])
        return by_layer

    @abstractmethod
    def embed(self, batch: DecoderBatch) -> Tensor:
        """The float32 residual stream at its start."""

    @abstractmethod
    def run_layers(
        self,
        residual: Tensor,
        batch: DecoderBatch,
        row_inputs: Sequence[Tensor],
        cache: Sequence[LayerCache],
    ) -> None:
        """This is captured as a CUDA graph and replayed, so it must not read a tensor's values."""

    @abstractmethod
    def final_hidden_states(self, residual: Tensor) -> Tensor:
        """What the lm_head takes, and transformers calls last_hidden_state, for any rows."""

    @abstractmethod
    def logits(self, residual: Tensor) -> Tensor:
        """The final norm and the lm_head: float32 logits, for any rows of the residual stream."""


def _lm_head_name(loader: Loader) -> str:
    return loader.find("lm_head", "language_model.lm_head")


def load_embeddings_and_lm_head(
    loader: Loader, name: str, spec: DecoderSpec, width: int
) -> tuple[Tensor, Linear]:
    """embed_tokens and the lm_head, which may be tied to it.

    Load them first: they are the largest tensors, and one is briefly held twice as it is read.
    """
    table = f"{name}.embed_tokens"
    head = _lm_head_name(loader)
    # A tied checkpoint usually stores the tensor once, and tools differ in which name they keep.
    if (spec.tied_embeddings or spec.may_lack_lm_head) and not loader.has_layer(head):
        head = table
    elif spec.tied_embeddings and not loader.has(f"{table}.weight"):
        table = head
    lm_head = loader.lm_head(head, spec.vocab_size, width)
    dtype = loader.backend.dtype
    return loader.tensor(f"{table}.weight", spec.input_vocab_size, width, dtype=dtype), lm_head


class TokenDecoder(Decoder):
    """The usual two ends of a decoder: embed_tokens, and the final norm with the lm_head."""

    def __init__(self, loader: Loader, name: str, spec: DecoderSpec) -> None:
        super().__init__(loader, spec)
        self._embed_tokens, self._lm_head = load_embeddings_and_lm_head(
            loader, name, spec, spec.hidden_size
        )
        self._norm = decoder_norm(loader, f"{name}.norm", spec.hidden_size, spec)

    def embed(self, batch: DecoderBatch) -> Tensor:
        residual = self._embed_tokens.index_select(0, batch.token_ids).float()
        if self.spec.embedding_scale != 1:
            residual *= self.spec.embedding_scale
        for row, embeddings in batch.media:
            residual[row : row + len(embeddings)] = embeddings[:, : self.spec.hidden_size]
        return residual

    def final_hidden_states(self, residual: Tensor) -> Tensor:
        return self._norm(residual)

    def logits(self, residual: Tensor) -> Tensor:
        logits = self._lm_head(self.final_hidden_states(residual), dtype=torch.float32)
        if cap := self.spec.logit_soft_cap:
            # Unlike most of torch's functions, tanh gives a value the same bits wherever it lies.
            logits.div_(cap).tanh_().mul_(cap)
        return logits


class DecoderLayer(Protocol):
    def add_to(
        self, residual: Tensor, batch: DecoderBatch, cos_sin: CosSin | None, cache: LayerCache
    ) -> None: ...


# It is given a layer's name, the decoder's spec as `of_layer` gives it, and the layer's index.
LoadLayer = Callable[[Loader, str, DecoderSpec, int], DecoderLayer]


class LlamaLayer:
    """Attention or Gated DeltaNet, and then an MLP or experts, each behind a norm."""

    def __init__(self, loader: Loader, name: str, spec: DecoderSpec, index: int) -> None:
        size = spec.hidden_size
        self._attention_norm = decoder_norm(loader, f"{name}.input_layernorm", size, spec)
        self._attention: SelfAttention | GatedDeltaNet
        if index in spec.recurrent_layers:
            self._attention = GatedDeltaNet(loader, f"{name}.linear_attn", spec)
        else:
            self._attention = SelfAttention(loader, f"{name}.self_attn", spec)
        self._mlp_norm = decoder_norm(loader, f"{name}.post_attention_layernorm", size, spec)
        self._mlp: Mlp | MixtureOfExperts
        if spec.experts and index in spec.experts.layers:
            self._mlp = MixtureOfExperts(loader, f"{name}.mlp", size, spec.experts)
        else:
            self._mlp = gated_mlp(loader, f"{name}.mlp", spec)

    def add_to(
        self, residual: Tensor, batch: DecoderBatch, cos_sin: CosSin | None, cache: LayerCache
    ) -> None:
        x = self._attention_norm(residual)
        if isinstance(self._attention, GatedDeltaNet):
            self._attention.add_to(residual, x, batch, cache)
        else:
            self._attention.add_to(residual, x, batch, cos_sin, cache)
        self._mlp.add_to(residual, self._mlp_norm(residual), batch.adapters)


class LlamaDecoder(TokenDecoder):
    def __init__(
        self, loader: Loader, name: str, spec: DecoderSpec, load_layer: LoadLayer = LlamaLayer
    ) -> None:
        super().__init__(loader, name, spec)
        self._layers: list[DecoderLayer] = []
        cross_layers = {}
        for index, layer_name in enumerate(loader.layers(f"{name}.layers", spec.layers)):
            if index in spec.cross_layers:
                cross_layers[index] = CrossAttentionLayer(loader, layer_name, spec)
                self._layers.append(cross_layers[index])
            else:
                self._layers.append(load_layer(loader, layer_name, spec.of_layer(index), index))
        self.cross_layers = cross_layers

    def run_layers(
        self,
        residual: Tensor,
        batch: DecoderBatch,
        row_inputs: Sequence[Tensor],
        cache: Sequence[LayerCache],
    ) -> None:
        size = self.spec.hidden_size
        layers = zip(self._layers, self.cos_sin_by_layer(row_inputs), cache, strict=True)
        for depth, (layer, cos_sin, pages) in enumerate(layers, start=1):
            layer.add_to(residual, batch, cos_sin, pages)
            # With Qwen3-VL's deepstack, an embedding is several hidden sizes wide. Its first part
            # replaced the token, and each later part is added after one of the first layers.
            for row, embeddings in batch.media:
                if embeddings.shape[1] > depth * size:
                    residual[row : row + len(embeddings)] += embeddings.split(size, 1)[depth]
