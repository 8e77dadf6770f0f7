"""A decoder layer with sandwich norms: one before and one after its attention, and its MLP."""

from typing import NamedTuple

import torch
from torch import Tensor

from tectum.models.layers.attention import CosSin, SelfAttention
from tectum.models.layers.batch import DecoderBatch, LayerCache
from tectum.models.layers.linear import AdapterRows
from tectum.models.layers.mlp import Mlp
from tectum.models.layers.norm import decoder_norm
from tectum.models.loading.loader import Loader
from tectum.models.spec import DecoderSpec


class SandwichNames(NamedTuple):
    """What a family calls the four norms."""

    before_attention: str = "input_layernorm"
    after_attention: str = "post_attention_layernorm"
    before_mlp: str = "pre_feedforward_layernorm"
    after_mlp: str = "post_feedforward_layernorm"


USUAL_NAMES = SandwichNames()


class SandwichLayer:
    def __init__(
        self,
        loader: Loader,
        name: str,
        spec: DecoderSpec,
        attention: SelfAttention,
        mlp: Mlp,
        norms: SandwichNames = USUAL_NAMES,
    ) -> None:
        self._attention = attention
        self._mlp = mlp
        self._before_attention, self._after_attention, self._before_mlp, self._after_mlp = (
            decoder_norm(loader, f"{name}.{norm}", spec.hidden_size, spec) for norm in norms
        )

    def add_to(
        self,
        residual: Tensor,
        batch: DecoderBatch,
        cos_sin: CosSin | None,
        cache: LayerCache,
        scale: float = 1,
    ) -> None:
        """`scale` multiplies the residual stream at the end."""
        attended = self._attention(self._before_attention(residual), batch, cos_sin, cache)
        self._after_attention.add_to(residual, attended)
        self._after_mlp.add_to(residual, self._feed_forward(residual, batch.adapters), scale)

    def _feed_forward(self, residual: Tensor, adapters: AdapterRows) -> Tensor:
        return self._mlp(self._before_mlp(residual), adapters, torch.float32)
