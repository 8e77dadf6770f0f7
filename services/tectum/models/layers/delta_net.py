"""Gated DeltaNet: linear attention, whose memory of a sequence is a state of fixed size."""

from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from tectum.models.layers.batch import DecoderBatch, LayerCache, LayerState
from tectum.models.layers.linear import Linear
from tectum.models.layers.norm import Norm
from tectum.models.loading.loader import Loader
from tectum.models.spec import DecoderSpec
from tectum_kernels import DeltaRuleWeights


class GatedDeltaNet:
    """Projections, a short convolution, the delta rule and a gated norm, sharded by heads."""

    def __init__(self, loader: Loader, name: str, spec: DecoderSpec) -> None:
        recurrent = spec.recurrent
        assert recurrent
        self._backend = loader.backend
        heads = recurrent.value_heads
        key_size = recurrent.key_heads * recurrent.key_head_size
        value_size = heads * recurrent.value_head_size
        channels = 2 * key_size + value_size

        head_shard = loader.ranks.shard(heads)
        key_shard = loader.ranks.shard(key_size, recurrent.key_head_size)
        value_shard = loader.ranks.shard(value_size, recurrent.value_head_size)
        queries, keys, values = torch.arange(channels).split([key_size, key_size, value_size])
        own_qkv = [queries[key_shard], keys[key_shard], values[value_shard]]
        self._qkv_widths = [len(part) for part in own_qkv]
        own_channels = torch.cat(own_qkv)

        self._in_projs = _fused_where_possible(
            loader,
            {
                f"{name}.in_proj_qkv": (channels, own_channels),
                f"{name}.in_proj_z": (value_size, torch.arange(value_size)[value_shard]),
                f"{name}.in_proj_b": (heads, torch.arange(heads)[head_shard]),
                f"{name}.in_proj_a": (heads, torch.arange(heads)[head_shard]),
            },
            spec.hidden_size,
        )
        conv = loader.tensor(f"{name}.conv1d.weight", channels, 1, recurrent.conv_width)
        self._conv = conv[own_channels, 0].T.contiguous()
        self._rule = DeltaRuleWeights(
            loader.tensor(f"{name}.A_log", heads).exp()[head_shard].clone(),
            loader.tensor(f"{name}.dt_bias", heads)[head_shard].clone(),
            recurrent.key_head_size,
        )
        # Unlike the decoder's other norms, this one has no offset.
        self._norm = Norm(loader, f"{name}.norm", recurrent.value_head_size, spec.norm_epsilon)
        self._out_proj = loader.linear(
            {f"{name}.out_proj": spec.hidden_size}, value_size, bias=False, input_shard=value_shard
        )

    def add_to(self, residual: Tensor, x: Tensor, batch: DecoderBatch, state: LayerCache) -> None:
        assert isinstance(state, LayerState)
        qkv, gate, b, a = (
            part
            for in_proj, widths in self._in_projs
            for part in in_proj(x, batch.adapters).split_with_sizes(widths, 1)
        )
        recalled = batch.mix(partial(self._recall, state), gate.shape[1], qkv, a, b)
        self._norm.per_head_gated(recalled, gate)
        self._out_proj.add_to(residual, recalled, batch.adapters)

    def _recall(
        self, state: LayerState, batch: DecoderBatch, qkv: Tensor, a: Tensor, b: Tensor
    ) -> Tensor:
        assert batch.states
        mixed = self._backend.causal_conv1d(qkv, self._conv, state.conv, batch.states)
        queries, keys, values = mixed.split_with_sizes(self._qkv_widths, 1)
        return self._backend.gated_delta_rule(
            queries, keys, values, a, b, self._rule, state.delta, batch.states
        )


def _fused_where_possible(
    loader: Loader, layers: dict[str, tuple[int, Tensor]], inputs: int
) -> list[tuple[Linear, list[int]]]:
    """Products and the widths of their parts, from name: (outputs, this rank's outputs).

    That is one product, unless the checkpoint quantizes some of the layers and not the others.
    """
    products = []
    for _, alike in groupby(layers, loader.is_quantized):
        outputs = {name: layers[name][0] for name in alike}
        shards = [layers[name][1] for name in outputs]
        product = loader.linear(outputs, inputs, bias=False, output_shards=shards)
        products.append((product, [len(shard) for shard in shards]))
    return products
