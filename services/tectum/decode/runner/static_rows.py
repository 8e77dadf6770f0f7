"""The buffers that a captured step's layers read and write, whole or in pieces."""

from collections.abc import Callable

import torch

from tectum.decode.runner.kv_tensors import KvTensors
from tectum.models.layers.batch import DecoderBatch
from tectum.models.layers.decoder import Decoder
from tectum_kernels import PagedBatch


class StaticRows:
    """A batch takes as many of the first rows as it has."""

    def __init__(self, decoder: Decoder, kv_cache: KvTensors, rows: int) -> None:
        self._decoder = decoder
        self._kv_cache = kv_cache
        spec, device = decoder.spec, decoder.backend.device
        self.hidden_states = torch.zeros(rows, spec.hidden_size, device=device)
        # The `Decoder.row_inputs` of one token show how many there are and how wide.
        zero = torch.zeros(1, dtype=torch.int32, device=device)
        positions = zero.repeat(spec.position_axes, 1)
        batch = DecoderBatch(zero, positions, (), zero, PagedBatch(zero, zero, zero))
        of_one = decoder.row_inputs(batch, decoder.embed(batch))
        self._row_inputs = [like.new_zeros(rows, like.shape[1]) for like in of_one]

    def fill(self, batch: DecoderBatch) -> None:
        """With what comes before the layers. The batch is on the device."""
        rows = len(batch.slot_mapping)
        embedded = self._decoder.embed(batch)
        self.hidden_states[:rows] = embedded
        row_inputs = self._decoder.row_inputs(batch, embedded)
        for static, values in zip(self._row_inputs, row_inputs, strict=True):
            static[:rows] = values

    def layers_for(self, batch: DecoderBatch) -> Callable[[], None]:
        """A call that runs the layers, on whatever the buffers then hold."""
        rows = len(batch.slot_mapping)
        hidden_states = self.hidden_states[:rows]
        row_inputs = [static[:rows] for static in self._row_inputs]
        return lambda: self._decoder.run_layers(
            hidden_states, batch, row_inputs, self._kv_cache.layers
        )
