"""One rank's part of the model and of the KV cache. It knows tensors, and nothing of requests."""

from dataclasses import replace

import torch
from torch import Tensor

from tectum.decode.engine.block_tables import CopyKind
from tectum.decode.runner.graphs import DecodeGraphs
from tectum.decode.runner.kv_tensors import KvTensors
from tectum.models.layers.batch import DecoderBatch, uploaded_rows
from tectum.models.layers.decoder import Decoder
from tectum.models.layers.linear import AdapterRows


class Executor:
    """Arguments are on the host and results on the device. Every rank gets the same calls."""

    def __init__(
        self, decoder: Decoder, memory: KvTensors, graphs: DecodeGraphs | None = None
    ) -> None:
        self.decoder = decoder
        self.memory = memory
        self.graphs = graphs
        self.drawn = torch.empty(0)  # The first rank's tokens for `forward_drawn`, on its device.
        self._transfers = decoder.backend.transfers
        self._residual = torch.empty(0)

    def move(self, route: CopyKind, sources: list[int], targets: list[int]) -> None:
        self.memory.move(route, sources, targets)

    def write_cross_keys(self, embeddings: Tensor, slots: Tensor, adapters: AdapterRows) -> None:
        transfers = self._transfers
        keys = (
            transfers.upload_aside(embeddings),
            transfers.upload(slots),
            uploaded_rows(adapters, transfers),
        )
        for index, layer in self.decoder.cross_layers.items():
            layer.write_keys(*keys, self.memory.layers[index])

    def forward(self, batch: DecoderBatch) -> None:
        batch = batch.uploaded(self._transfers)
        if self.graphs and self.graphs.takes(batch):
            self._residual = self.graphs.run(batch)
        else:
            self._residual = self.decoder(batch, self.memory.layers)

    def forward_drawn(self, batch: DecoderBatch) -> None:
        """The same, for tokens that the host has not seen yet."""
        ranks, device = self.decoder.ranks, self.decoder.backend.device
        tokens = (
            torch.empty(len(batch.slot_mapping), dtype=torch.int64, device=device)
            if ranks.rank
            else self.drawn
        )
        Executor.forward(self, replace(batch, token_ids=ranks.broadcast(tokens)))

    def logits(self, rows: list[int]) -> Tensor:
        """For some rows of the last forward pass."""
        return self.decoder.logits(self.select(self._residual, rows))

    def select(self, tensor: Tensor, rows: list[int]) -> Tensor:
        if rows == [*range(len(tensor))]:
            return tensor
        return tensor[self._transfers.upload(torch.tensor(rows))]
