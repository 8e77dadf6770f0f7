"""One rank's part of the model and of the KV cache: vLLM's worker. It knows only tensors."""

from dataclasses import replace

import torch
from torch import Tensor

from tectum.decode.engine.config import EngineConfig
from tectum.decode.engine.runner_api import BlockCopy
from tectum.decode.runner.graphs import DecodeGraphs
from tectum.decode.runner.kv_layout import KvLayout
from tectum.decode.runner.kv_tensors import KvTensors
from tectum.models.layers.batch import DecoderBatch, uploaded_rows
from tectum.models.layers.decoder import Decoder
from tectum.models.layers.linear import AdapterRows
from tectum_kernels import KvPages


class Executor:
    """Arguments are on the host and results on the device. Every rank gets the same calls."""

    def __init__(
        self, decoder: Decoder, kv_cache: KvTensors, graphs: DecodeGraphs | None = None
    ) -> None:
        self.decoder = decoder
        self.kv_cache = kv_cache
        self.graphs = graphs
        # Set on the first rank before `forward_sampled`. It is not an argument because arguments
        # travel to the other ranks through the host, which would have to wait for the device.
        self.sampled_token_ids = torch.empty(0)
        self._transfers = decoder.backend.transfers
        self._hidden_states = torch.empty(0)

    def copy_blocks(self, copy: BlockCopy) -> None:
        self.kv_cache.copy_blocks(copy)

    def write_cross_keys(
        self, embeddings: Tensor, slot_mapping: Tensor, adapters: AdapterRows
    ) -> None:
        embeddings = self._transfers.upload_aside(embeddings)
        slot_mapping = self._transfers.upload(slot_mapping)
        adapters = uploaded_rows(adapters, self._transfers)
        for index, layer in self.decoder.cross_layers.items():
            pages = self.kv_cache.layers[index]
            assert isinstance(pages, KvPages)
            layer.write_keys(embeddings, slot_mapping, adapters, pages)

    def forward(self, batch: DecoderBatch) -> None:
        self._forward(batch)

    def forward_sampled(self, batch: DecoderBatch) -> None:
        """The same, but for `sampled_token_ids`, which the host has not seen yet."""
        ranks = self.decoder.ranks
        if ranks.rank == 0:
            token_ids = self.sampled_token_ids
        else:
            device = self.decoder.backend.device
            token_ids = torch.empty(len(batch.token_ids), dtype=torch.int64, device=device)
        self._forward(replace(batch, token_ids=ranks.broadcast(token_ids)))

    def compute_logits(self, rows: list[int]) -> Tensor:
        """For some rows of the last forward pass."""
        return self.decoder.logits(self.select(self._hidden_states, rows))

    def final_hidden_states(self, rows: list[int]) -> Tensor:
        """The same rows before the lm_head. Every rank has them whole, so one may ask alone."""
        return self.decoder.final_hidden_states(self.select(self._hidden_states, rows))

    def select(self, tensor: Tensor, rows: list[int]) -> Tensor:
        if rows == list(range(len(tensor))):
            return tensor
        return tensor[self._transfers.upload(torch.tensor(rows))]

    def _forward(self, batch: DecoderBatch) -> None:
        # flash-attn reads whole pages, also past a sequence's end.
        if batch.states and self.decoder.backend.is_asynchronous:
            self.kv_cache.zero_new_blocks(batch.slot_mapping)
        batch = batch.uploaded(self._transfers)
        if self.graphs and self.graphs.can_replay(batch):
            self._hidden_states = self.graphs.replay(batch)
        else:
            self._hidden_states = self.decoder(batch, self.kv_cache.layers)


def build_executor(
    decoder: Decoder, layout: KvLayout, config: EngineConfig, *, eager: bool
) -> Executor:
    """Allocate the KV cache and, unless `eager`, get ready to replay decode steps."""
    limits = config.limits
    kv_cache = KvTensors(
        layout,
        limits.num_blocks,
        num_swap_blocks=config.num_swap_blocks,
        num_spare_blocks=layout.spare_blocks,
    )
    if eager:
        return Executor(decoder, kv_cache)
    max_blocks = limits.blocks_for(limits.max_model_len)
    graphs = DecodeGraphs(decoder, kv_cache, limits.seq_slots, max_blocks)
    if decoder.backend.device.type == "cuda":
        # Capturing a CUDA graph is slow, so no request should have to wait for it.
        with torch.inference_mode():
            graphs.capture_all()
    return Executor(decoder, kv_cache, graphs)
