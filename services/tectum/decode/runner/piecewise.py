"""Steps with prefills, captured in pieces: vLLM's piecewise CUDA graphs.

Most of a layer treats each row alone, so it is the same for every step with as many rows. Only the
mixers, attention and the recurrences, read where sequences begin and end. They run between the
pieces, through Python, on the step's real batch.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tectum.decode.runner.graphs import PAD_SLOT_ID, can_capture_adapters, sizes_up_to
from tectum.decode.runner.kv_tensors import KvTensors
from tectum.decode.runner.static_rows import StaticRows
from tectum.models.layers.batch import DecoderBatch, Mixer, WindowBatch
from tectum.models.layers.decoder import Decoder
from tectum_kernels import NO_ADAPTER, LoraBatch, PagedBatch


class PiecewiseGraphs:
    def __init__(self, decoder: Decoder, kv_cache: KvTensors, max_tokens: int) -> None:
        self.capture_sizes = sizes_up_to(decoder.backend.piecewise_sizes, max_tokens)
        self._decoder = decoder
        self._dtype = decoder.backend.dtype
        self._graphs: dict[tuple[int, bool], Callable[[], None]] = {}
        self._batch: DecoderBatch | None = None  # The one that is being replayed.

        rows = self._max_rows = max(self.capture_sizes, default=0)
        device = decoder.backend.device
        self._rows = StaticRows(decoder, kv_cache, rows)
        self._adapter_ids = torch.zeros(rows, dtype=torch.int32, device=device)
        # The slot mapping, and then those of the sliding layers.
        self._slots = self._adapter_ids.new_zeros(1 + kv_cache.sliding_blocks, rows)
        # What goes into a mixer and comes out of it. All layers and sizes share these, which is why
        # the pieces copy to them: keeping their own tensors for the mixers would take gigabytes.
        self._handovers: dict[tuple[int, int], Tensor] = {}

    def can_replay(self, batch: DecoderBatch) -> bool:
        # Deepstack's wider embeddings are added to some rows between the layers.
        is_deepstack = any(
            rows.shape[1] > self._decoder.spec.hidden_size for _, rows in batch.media
        )
        if is_deepstack or batch.cross or not can_capture_adapters(self._decoder, batch):
            return False
        return len(batch.slot_mapping) <= self._max_rows

    def replay(self, batch: DecoderBatch) -> Tensor:
        """The hidden states of a batch that is on the device. The next call overwrites them."""
        rows = len(batch.slot_mapping)
        self._rows.fill(batch)
        self._slots[0, :rows] = batch.slot_mapping
        if batch.window:
            self._slots[1:, :rows] = batch.window.slot_mappings
        if batch.adapters:
            self._adapter_ids[:rows] = batch.adapters.adapter_ids
        size = self.capture_sizes[bisect_left(self.capture_sizes, rows)]
        self._batch = batch
        try:
            self._run(rows, size, has_adapters=batch.adapters is not None)
        finally:
            self._batch = None
        return self._rows.hidden_states[:rows]

    def capture(self, size: int, *, has_adapters: bool) -> None:
        """On padding alone, so that no request has to wait for it."""
        self._run(0, size, has_adapters=has_adapters)

    def _run(self, rows: int, size: int, *, has_adapters: bool) -> None:
        self._rows.hidden_states[rows:size].zero_()
        self._slots[:, rows:size].fill_(PAD_SLOT_ID)
        if has_adapters:
            self._adapter_ids[rows:size].fill_(NO_ADAPTER)
        if graph := self._graphs.get((size, has_adapters)):
            graph()
        else:  # Capturing runs the step as well.
            step = self._step(size, has_adapters=has_adapters)
            self._graphs[size, has_adapters] = self._decoder.backend.record(step)

    def _step(self, size: int, *, has_adapters: bool) -> Callable[[], None]:
        """The layers, on the first `size` rows of the static buffers."""
        slots = self._slots[:, :size]
        unread = PagedBatch(slots, slots, slots)
        batch = DecoderBatch(
            # The pieces read no tokens, positions or tables, only what `replay` made of them.
            token_ids=slots,
            positions=slots,
            media=(),
            slot_mapping=slots[0],
            attention=unread,
            adapters=LoraBatch(self._adapter_ids[:size]) if has_adapters else None,
            window=WindowBatch(slots[1:], slots[1:], unread),
            between_pieces=self._between_pieces,
        )
        return self._rows.layers_for(batch)

    def _between_pieces(self, mixer: Mixer, width: int, inputs: Sequence[Tensor]) -> Tensor:
        size = len(inputs[0])
        out, *statics = (
            self._handover(number, features)[:size]
            for number, features in enumerate([width, *(x.shape[1] for x in inputs)])
        )
        for static, x in zip(statics, inputs, strict=True):
            static.copy_(x)

        def mix() -> None:
            if batch := self._batch:
                rows = len(batch.slot_mapping)
                out[:rows] = mixer(batch, *(static[:rows] for static in statics))

        self._decoder.backend.outside_recording(mix)
        return out

    def _handover(self, number: int, width: int) -> Tensor:
        if (number, width) not in self._handovers:
            buffer = self._rows.hidden_states.new_zeros(self._max_rows, width, dtype=self._dtype)
            self._handovers[number, width] = buffer
        return self._handovers[number, width]
