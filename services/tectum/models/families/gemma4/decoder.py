"""Sandwich layers, with experts beside the MLP (26B-A4B) or per-layer embeddings (E2B, E4B)."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tectum.models.families.gemma4.spec import Gemma4TextSpec
from tectum.models.layers.attention import CosSin, SelfAttention
from tectum.models.layers.batch import DecoderBatch, LayerCache
from tectum.models.layers.decoder import TokenDecoder
from tectum.models.layers.linear import AdapterRows
from tectum.models.layers.mlp import Mlp, gated_mlp
from tectum.models.layers.norm import Norm, decoder_norm
from tectum.models.layers.sandwich import SandwichLayer
from tectum.models.loading.expert_weights import load_experts
from tectum.models.loading.loader import Loader
from tectum.models.spec import DecoderSpec
from tectum_kernels import Activation


class LayerWithExperts(SandwichLayer):
    """Its MLP and its experts read the same rows. Each result is normalized, and they are added."""

    def __init__(
        self, loader: Loader, name: str, spec: DecoderSpec, attention: SelfAttention, mlp: Mlp
    ) -> None:
        super().__init__(loader, name, spec, attention, mlp)
        assert spec.experts is not None
        size, count = spec.hidden_size, spec.experts.count
        self._backend, self._ranks = loader.backend, loader.ranks
        self._top_k, self._epsilon = spec.experts.top_k, spec.norm_epsilon
        self._router_scale = loader.tensor(f"{name}.router.scale", size) * size**-0.5
        # An error in the router changes which experts run, so it is not rounded to 8 bits.
        self._router = loader.linear(
            {f"{name}.router.proj": count}, size, bias=False, allow_int8=False
        )
        self._expert_scales = loader.tensor(f"{name}.router.per_expert_scale", count)
        self._gate_up_proj, self._down_proj = load_experts(
            loader, f"{name}.experts", size, spec.experts, activation=Activation.GATED_GELU_TANH
        )
        self._before_experts, self._after_dense, self._after_experts = (
            decoder_norm(loader, f"{name}.{norm}", size, spec)
            for norm in (
                "pre_feedforward_layernorm_2",
                "post_feedforward_layernorm_1",
                "post_feedforward_layernorm_2",
            )
        )

    def _feed_forward(self, residual: Tensor, adapters: AdapterRows) -> Tensor:
        total = self._backend.zeros(*residual.shape)
        self._after_dense.add_to(total, super()._feed_forward(residual, adapters))
        self._after_experts.add_to(total, self._experts(residual, adapters))
        return total

    def _experts(self, residual: Tensor, adapters: AdapterRows) -> Tensor:
        backend = self._backend
        for_router = backend.norm(residual, self._router_scale, None, self._epsilon)
        logits = self._router(for_router, adapters, torch.float32)
        routing = backend.route(logits, self._top_k, renormalize=True)
        backend.scale_routing(routing, self._expert_scales)
        hidden = self._gate_up_proj(self._before_experts(residual), routing, adapters)
        part = backend.zeros(*residual.shape)
        self._down_proj.add_to(part, hidden, routing, adapters)
        return self._ranks.all_reduce(part) if self._ranks.count > 1 else part


class PerLayerEmbeddings:
    """Every layer's own input for each row: from a table by its token, and from its embedding."""

    def __init__(self, loader: Loader, name: str, model: Gemma4TextSpec) -> None:
        spec, size = model.decoder, model.per_layer_size
        self._backend = loader.backend
        self._size = size
        width = spec.layers * size
        self._table = loader.tensor(
            f"{name}.embed_tokens_per_layer.weight",
            spec.vocab_size,
            width,
            dtype=loader.backend.dtype,
        )
        _pad_media_tokens(self._table, model)
        self._projection = loader.linear(
            {f"{name}.per_layer_model_projection": width}, spec.hidden_size, bias=False
        )
        # The model divides the projection by sqrt(hidden_size) before this norm. A norm undoes
        # any such factor, except in how much its epsilon weighs.
        epsilon = spec.norm_epsilon * spec.hidden_size
        self._norm = Norm(loader, f"{name}.per_layer_projection_norm", size, epsilon)

    def __call__(self, token_ids: Tensor, embedded: Tensor) -> Tensor:
        """Float32 [rows, layers * size]."""
        size = self._size
        inputs = self._table.index_select(0, token_ids).float().mul_(size**0.5)
        projected = self._projection(self._backend.copy(embedded), dtype=torch.float32)
        self._norm.add_to(inputs.view(-1, size), projected.view(-1, size), scale=2**-0.5)
        return inputs


class PerLayerInputGate:
    """The end of a layer, which adds its part of the `PerLayerEmbeddings` through a gate.

    It is small, so every rank holds all of it and needs no all-reduce.
    """

    def __init__(self, loader: Loader, name: str, spec: DecoderSpec, size: int) -> None:
        self._backend = loader.backend
        hidden = spec.hidden_size
        self._gate = loader.linear(
            {f"{name}.per_layer_input_gate": size},
            hidden,
            bias=False,
            activation=Activation.GELU_TANH,
        )
        self._projection = loader.linear({f"{name}.per_layer_projection": hidden}, size, bias=False)
        self._norm = decoder_norm(loader, f"{name}.post_per_layer_input_norm", hidden, spec)

    def add_to(self, residual: Tensor, inputs: Tensor, adapters: AdapterRows, scale: float) -> None:
        gated = self._gate(self._backend.copy(residual), adapters)
        self._backend.multiply(gated, inputs)
        self._norm.add_to(residual, self._projection(gated, adapters, torch.float32), scale)


class Gemma4Layer:
    def __init__(self, loader: Loader, name: str, model: Gemma4TextSpec, index: int) -> None:
        spec = model.decoder.of_layer(index)
        shares_kv = index in spec.kv_sharing
        if shares_kv and model.double_wide_mlp:
            spec = replace(spec, intermediate_size=2 * spec.intermediate_size)
        attention = SelfAttention(loader, f"{name}.self_attn", spec, shares_kv=shares_kv)
        mlp = gated_mlp(loader, f"{name}.mlp", spec, Activation.GATED_GELU_TANH)
        layer_class = LayerWithExperts if spec.experts else SandwichLayer
        self._sandwich = layer_class(loader, name, spec, attention, mlp)
        self._gate = None
        if model.per_layer_size:
            self._gate = PerLayerInputGate(loader, name, spec, model.per_layer_size)
        self._scalar = loader.view(f"{name}.layer_scalar", 1).item()

    def add_to(
        self,
        residual: Tensor,
        batch: DecoderBatch,
        cos_sin: CosSin,
        cache: LayerCache,
        per_layer_inputs: Tensor | None,
    ) -> None:
        if self._gate:
            assert per_layer_inputs is not None
            self._sandwich.add_to(residual, batch, cos_sin, cache)
            self._gate.add_to(residual, per_layer_inputs, batch.adapters, self._scalar)
        else:
            self._sandwich.add_to(residual, batch, cos_sin, cache, self._scalar)


class Gemma4Decoder(TokenDecoder):
    def __init__(self, loader: Loader, model: Gemma4TextSpec) -> None:
        name, spec = loader.find("model.language_model", "model"), model.decoder
        super().__init__(loader, name, spec)
        _pad_media_tokens(self._embed_tokens, model)
        self._per_layer_size = model.per_layer_size
        self._per_layer_embeddings = None
        if model.per_layer_size:
            self._per_layer_embeddings = PerLayerEmbeddings(loader, name, model)
        names = loader.layers(f"{name}.layers", spec.layers)
        self._layers = [Gemma4Layer(loader, each, model, index) for index, each in enumerate(names)]

    def row_inputs(self, batch: DecoderBatch, embedded: Tensor) -> Sequence[Tensor]:
        inputs = [*super().row_inputs(batch, embedded)]
        if self._per_layer_embeddings:
            inputs.append(self._per_layer_embeddings(batch.token_ids, embedded))
        return inputs

    def run_layers(
        self,
        residual: Tensor,
        batch: DecoderBatch,
        row_inputs: Sequence[Tensor],
        cache: Sequence[LayerCache],
    ) -> None:
        count = len(self._layers)
        own_inputs: Sequence[Tensor | None] = [None] * count
        if self._per_layer_embeddings:
            own_inputs = row_inputs[-1].split_with_sizes([self._per_layer_size] * count, 1)
        layers = zip(
            self._layers, self.cos_sin_by_layer(row_inputs), cache, own_inputs, strict=True
        )
        for layer, cos_sin, pages, inputs in layers:
            layer.add_to(residual, batch, cos_sin, pages, inputs)


def _pad_media_tokens(table: Tensor, model: Gemma4TextSpec) -> None:
    """The model looks up the pad token in the place of each media token."""
    for token_id in model.media_token_ids:
        if token_id < len(table):
            table[token_id] = table[model.pad_token_id]


load_decoder = Gemma4Decoder
