"""One rank's part of the model and of the KV cache: vLLM's worker. It knows only tensors."""

from dataclasses import replace

import torch
from torch import Tensor

from tectum.decode.engine.runner_api import BlockCopy
from tectum.decode.runner.device_tables import DeviceBlockTables, TableUpdate
from tectum.decode.runner.graphs import DecodeGraphs
from tectum.decode.runner.kv_layout import KvLayout
from tectum.decode.runner.kv_tensors import KvTensors
from tectum.decode.runner.piecewise import PiecewiseGraphs
from tectum.models.layers.batch import DecoderBatch, uploaded_rows
from tectum.models.layers.decoder import Decoder
from tectum.models.layers.linear import AdapterRows
from tectum.protocol.limits import DecodeLimits
from tectum_kernels import KvPages


class Executor:
    """Arguments are on the host and results on the device. Every rank gets the same calls."""

    def __init__(
        self,
        decoder: Decoder,
        kv_cache: KvTensors,
        block_tables: DeviceBlockTables,
        graphs: DecodeGraphs | None = None,
        piecewise_graphs: PiecewiseGraphs | None = None,
    ) -> None:
        self.decoder = decoder
        self.kv_cache = kv_cache
        self.block_tables = block_tables
        self.graphs = graphs
        self.piecewise_graphs = piecewise_graphs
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

    def forward(self, batch: DecoderBatch, tables: TableUpdate) -> None:
        self._forward(batch, tables, None)

    def forward_drafts(self, batch: DecoderBatch, tables: TableUpdate) -> None:
        """The same for decodes that have drafts, whose few shapes are worth capturing."""
        self._forward(batch, tables, None, has_drafts=True)

    def forward_sampled(self, batch: DecoderBatch, tables: TableUpdate) -> None:
        """The same, but for `sampled_token_ids`, which the host has not seen yet."""
        ranks = self.decoder.ranks
        if ranks.rank == 0:
            token_ids = self.sampled_token_ids
        else:
            device = self.decoder.backend.device
            token_ids = torch.empty(len(batch.token_ids), dtype=torch.int64, device=device)
        self._forward(batch, tables, ranks.broadcast(token_ids))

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

    @torch.inference_mode()
    def capture_graphs(self, *, only_largest: bool = False) -> None:
        """Largest first, so that the others reuse its memory."""
        decoder = self.decoder
        has_plain_adapters = len(decoder.adapter_ids) > len(decoder.expert_adapters)
        for graphs in filter(None, [self.piecewise_graphs, self.graphs]):
            for size in reversed(
                graphs.capture_sizes[-1:] if only_largest else graphs.capture_sizes
            ):
                if has_plain_adapters:
                    graphs.capture(size, has_adapters=True)
                graphs.capture(size, has_adapters=False)

    def _forward(
        self,
        batch: DecoderBatch,
        tables: TableUpdate,
        token_ids: Tensor | None,
        *,
        has_drafts: bool = False,
    ) -> None:
        self.block_tables.apply(tables)
        # flash-attn reads whole pages, also past a sequence's end.
        if batch.states and self.decoder.backend.is_asynchronous:
            self.kv_cache.zero_new_blocks(batch.slot_mapping)
        if self.graphs and self.graphs.can_replay(batch, has_drafts=has_drafts):
            self._hidden_states = self.graphs.replay(batch, tables, token_ids)
            return
        batch = replace(
            batch,
            token_ids=batch.token_ids if token_ids is None else token_ids,
            attention=replace(batch.attention, page_table=self.block_tables.page_table(tables)),
        ).uploaded(self._transfers)
        if self.piecewise_graphs and self.piecewise_graphs.can_replay(batch):
            self._hidden_states = self.piecewise_graphs.replay(batch)
        else:
            self._hidden_states = self.decoder(batch, self.kv_cache.layers)


def build_executor(
    decoder: Decoder, layout: KvLayout, limits: DecodeLimits, swap_blocks: int = 0, *, eager: bool
) -> Executor:
    """Allocate the KV cache and, unless `eager`, get ready to capture steps and replay them."""
    kv_cache = KvTensors(
        layout, limits.num_blocks, num_swap_blocks=swap_blocks, num_spare_blocks=layout.spare_blocks
    )
    max_blocks = limits.blocks_for(limits.max_model_len)
    tables = DeviceBlockTables(limits.seq_slots, max_blocks, decoder.backend)
    if eager:
        return Executor(decoder, kv_cache, tables)
    graphs = DecodeGraphs(decoder, kv_cache, tables)
    piecewise_graphs = PiecewiseGraphs(decoder, kv_cache, limits.max_num_batched_tokens)
    return Executor(decoder, kv_cache, tables, graphs, piecewise_graphs)
