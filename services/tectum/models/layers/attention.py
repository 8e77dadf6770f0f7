"""Causal self-attention over the paged cache."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tectum.models.layers.batch import DecoderBatch
from tectum.models.layers.norm import Norm
from tectum.models.loading.loader import Loader
from tectum.models.rotary import RotarySpec
from tectum.models.spec import DecoderSpec
from tectum_kernels import Backend, KvPages

CosSin = tuple[Tensor, Tensor]


def rotary_cos_sin(spec: RotarySpec, positions: NDArray[np.int32], backend: Backend) -> CosSin:
    """The cosine and sine for each row and frequency."""
    angles = positions[spec.axis_of_frequency].T.astype(np.float32) * spec.frequencies
    # A float32 cosine may differ in its last bit between a vector's body and its tail.
    wide = angles.astype(np.float64, order="C")
    cos, sin = (torch.from_numpy(spec.amplitude * wave(wide)).float() for wave in (np.cos, np.sin))
    return backend.transfers.upload(cos), backend.transfers.upload(sin)


def head_norms(loader: Loader, name: str, spec: DecoderSpec) -> list[Norm]:
    return [Norm(loader, f"{name}.{x}_norm", spec.head_size, spec.norm_epsilon) for x in "qk"]


class SelfAttention:
    def __init__(
        self, loader: Loader, name: str, spec: DecoderSpec, output: str = "o_proj"
    ) -> None:
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        self._backend = loader.backend
        shares = [loader.ranks.query_features(spec), *[loader.ranks.key_features(spec)] * 2]
        self._widths = [share.stop - share.start for share in shares]
        projections = {f"{name}.q_proj": queries, f"{name}.k_proj": keys, f"{name}.v_proj": keys}
        self._qkv = loader.linear(projections, spec.hidden_size, bias=spec.qkv_bias, shares=shares)
        self._norms = head_norms(loader, name, spec) if spec.head_norms else None
        self._out = loader.linear(
            {f"{name}.{output}": spec.hidden_size},
            queries,
            bias=spec.output_bias,
            input_share=shares[0],
        )

    def add_to(
        self,
        residual: Tensor,
        x: Tensor,
        batch: DecoderBatch,
        cos_sin: CosSin | None,
        pages: KvPages,
    ) -> None:
        backend = self._backend
        queries, keys, values = self._qkv(x, batch.adapters).split_with_sizes(self._widths, 1)
        if self._norms:
            self._norms[0].each_head(queries)
            self._norms[1].each_head(keys)
        if cos_sin:
            backend.rotary(queries, *cos_sin)
            backend.rotary(keys, *cos_sin)
        backend.write_cache(keys, values, batch.slot_mapping, pages)
        attended = backend.paged_attention(queries, pages, batch.attention)
        self._out.add_to(residual, attended, batch.adapters)
