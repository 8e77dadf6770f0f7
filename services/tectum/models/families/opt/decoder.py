from collections.abc import Sequence

import torch
from torch import Tensor

from tectum.models.families.opt.spec import OptSpec
from tectum.models.layers.attention import SelfAttention
from tectum.models.layers.batch import DecoderBatch, LayerCache
from tectum.models.layers.decoder import Decoder, load_embeddings_and_lm_head
from tectum.models.layers.mlp import Mlp
from tectum.models.layers.norm import Norm
from tectum.models.loading.loader import Loader
from tectum_kernels import Activation

_UNUSED_POSITIONS = 2  # The table begins with two rows that were once for padding.


def _norm(loader: Loader, name: str, spec: OptSpec) -> Norm:
    return Norm(loader, name, spec.decoder.hidden_size, spec.decoder.norm_epsilon, layer_norm=True)


class OptLayer:
    def __init__(self, loader: Loader, name: str, spec: OptSpec) -> None:
        decoder = spec.decoder
        activation = Activation[spec.activation]
        self._dtype = loader.backend.dtype
        self._norms_first = spec.norms_first
        self._attention = SelfAttention(loader, f"{name}.self_attn", decoder, output="out_proj")
        self._attention_norm = _norm(loader, f"{name}.self_attn_layer_norm", spec)
        sizes = (decoder.hidden_size, decoder.intermediate_size, decoder.hidden_size)
        self._mlp = Mlp(loader, name, ("fc1", "fc2"), sizes, activation, bias=decoder.mlp_bias)
        self._mlp_norm = _norm(loader, f"{name}.final_layer_norm", spec)

    def add_to(self, residual: Tensor, batch: DecoderBatch, pages: LayerCache) -> None:
        if self._norms_first:
            self._attention.add_to(residual, self._attention_norm(residual), batch, None, pages)
            self._mlp.add_to(residual, self._mlp_norm(residual), batch.adapters)
            return
        self._attention.add_to(residual, residual.to(self._dtype), batch, None, pages)
        x = self._attention_norm(residual)
        residual.copy_(x)
        self._mlp.add_to(residual, x, batch.adapters)
        residual.copy_(self._mlp_norm(residual))


class OptDecoder(Decoder):
    def __init__(self, loader: Loader, spec: OptSpec) -> None:
        super().__init__(loader, spec.decoder)
        name = loader.find("model.decoder", "decoder")
        size = spec.decoder.hidden_size
        embedding_size = spec.embedding_size
        self._embed_tokens, self._lm_head = load_embeddings_and_lm_head(
            loader, name, spec.decoder, embedding_size
        )
        rows = _UNUSED_POSITIONS + spec.decoder.max_positions
        self._positions = loader.tensor(f"{name}.embed_positions.weight", rows, size)
        self._project_in = self._project_out = None
        if embedding_size != size:
            self._project_in = loader.linear(
                {f"{name}.project_in": size}, embedding_size, bias=False
            )
            self._project_out = loader.linear(
                {f"{name}.project_out": embedding_size}, size, bias=False
            )
        layers = loader.layers(f"{name}.layers", spec.decoder.layers)
        self._layers = [OptLayer(loader, layer, spec) for layer in layers]
        self._norm = _norm(loader, f"{name}.final_layer_norm", spec) if spec.final_norm else None

    def embed(self, batch: DecoderBatch) -> Tensor:
        residual = self._positions[batch.positions[0] + _UNUSED_POSITIONS]
        tokens = self._embed_tokens[batch.token_ids]
        residual += self._project_in(tokens, dtype=torch.float32) if self._project_in else tokens
        return residual

    def run_layers(
        self,
        residual: Tensor,
        batch: DecoderBatch,
        row_inputs: Sequence[Tensor],
        cache: Sequence[LayerCache],
    ) -> None:
        for layer, pages in zip(self._layers, cache, strict=True):
            layer.add_to(residual, batch, pages)

    def final_hidden_states(self, residual: Tensor) -> Tensor:
        x = self._norm(residual) if self._norm else residual.to(self.backend.dtype)
        return self._project_out(x) if self._project_out else x

    def logits(self, residual: Tensor) -> Tensor:
        return self._lm_head(self.final_hidden_states(residual), dtype=torch.float32)


load_decoder = OptDecoder
