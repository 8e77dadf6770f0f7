"""Decode steps, recorded once for each batch size and then replayed without Python.

A recording is a CUDA graph on a GPU, and a list of C++ calls on a CPU. Either way it reads fixed
tensors, into which each step's inputs are copied.
"""

from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tectum.decode.runner.kv_tensors import KvTensors
from tectum.models.layers.batch import DecoderBatch
from tectum.models.layers.decoder import Decoder
from tectum_kernels import PagedBatch


class DecodeGraphs:
    def __init__(self, decoder: Decoder, memory: KvTensors, max_rows: int, max_pages: int) -> None:
        spec, sizes = decoder.spec, decoder.backend.replay_sizes
        self.sizes = sizes[: bisect_left(sizes, max_rows) + 1]
        self._decoder = decoder
        self._memory = memory
        self._recorded: dict[int, Callable[[], None]] = {}
        rows, device = max(self.sizes, default=0), decoder.backend.device
        self._residual = torch.zeros(rows, spec.hidden_size, device=device)
        self._angles = torch.zeros(2, rows, spec.head_size // 2, device=device)
        self._row_starts = torch.arange(rows + 1, dtype=torch.int32, device=device)
        self._slots, self._page_table, self._key_ranges = (
            self._row_starts.new_zeros(rows, *shape) for shape in ((), (max_pages,), (2,))
        )

    def takes(self, batch: DecoderBatch) -> bool:
        is_plain = not (batch.media or batch.adapters or batch.cross)
        return (
            is_plain
            and batch.attention.most_rows == 1
            and len(batch.slot_mapping) <= len(self._slots)
        )

    def run(self, batch: DecoderBatch) -> Tensor:
        """The residual stream at its end, which lasts until the next call."""
        rows, attention = len(batch.slot_mapping), batch.attention
        size = self.sizes[bisect_left(self.sizes, rows)]
        self._residual[:rows] = self._decoder.embed(batch)
        for index, wave in enumerate(self._decoder.cos_sin(batch) or ()):
            self._angles[index, :rows] = wave
        self._slots[:rows] = batch.slot_mapping
        self._page_table[:rows, : attention.page_table.shape[1]] = attention.page_table
        self._key_ranges[:rows] = attention.key_ranges
        self._run(rows, size)
        return self._residual[:rows]

    def capture_all(self) -> None:
        """For a back end that takes filler rows. Smaller sizes reuse the memory of larger ones."""
        for size in reversed(self.sizes):
            self._run(0, size)

    def _run(self, rows: int, size: int) -> None:
        if rows < size:
            self._residual[rows:size].zero_()
            self._slots[rows:size].fill_(-1)
            self._key_ranges[rows:size].zero_()
        if size in self._recorded:
            self._recorded[size]()
        else:
            self._recorded[size] = self._decoder.backend.record(self._step(size))

    def _step(self, size: int) -> Callable[[], None]:
        decoder, residual, slots = self._decoder, self._residual[:size], self._slots[:size]
        attention = PagedBatch(
            self._row_starts[: size + 1], self._page_table[:size], self._key_ranges[:size], 1
        )
        # Tokens and positions have done their work before the layers run.
        batch = DecoderBatch(slots[:0], np.zeros((1, 0), np.int32), (), slots, attention)
        angles = (self._angles[0, :size], self._angles[1, :size]) if decoder.spec.rotary else None
        cache = self._memory.layers
        return lambda: decoder.run_layers(residual, batch, angles, cache)
