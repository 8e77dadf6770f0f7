"""Turns a step's chunks into tensors, runs the model, and owns the memory behind the blocks."""

import numpy as np
import torch
from torch import Tensor

from tectum.decode.kv_cache import Move, Route
from tectum.decode.sampler import Logits
from tectum.decode.step import Chunk
from tectum.models.layers.decoder import Decoder, DecoderBatch
from tectum.models.spec import DecoderSpec
from tectum_kernels import Backend, KvPages, PagedBatch


def block_bytes(spec: DecoderSpec, backend: Backend, block_size: int) -> int:
    elements = backend.page_elements(block_size, spec.head_size)
    return spec.layers * 2 * spec.kv_heads * elements * backend.dtype.itemsize


class ModelRunner:
    def __init__(
        self, decoder: Decoder, block_size: int, num_blocks: int, num_swap_blocks: int
    ) -> None:
        spec, backend = decoder.spec, decoder.backend
        self._decoder = decoder
        self._block_size = block_size
        # Left unwritten, so that a block takes real memory only once it has been used.
        elements = backend.page_elements(block_size, spec.head_size)
        self._blocks, self._swap = (
            torch.empty(spec.layers, 2, spec.kv_heads, count, elements, dtype=backend.dtype)
            for count in (num_blocks, num_swap_blocks)
        )
        self._cache = [
            KvPages(keys.flatten(1), values.flatten(1), block_size, spec.head_size)
            for keys, values in self._blocks
        ]

    def move(self, move: Move) -> None:
        source = self._swap if move.route is Route.SWAP_IN else self._blocks
        target = self._swap if move.route is Route.SWAP_OUT else self._blocks
        for old, new in zip(move.sources, move.targets, strict=True):
            target[:, :, :, new] = source[:, :, :, old]

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk]) -> list[Logits]:
        return [Logits(row) for row in self._decoder(self._batch(chunks), self._cache).numpy()]

    def _batch(self, chunks: list[Chunk]) -> DecoderBatch:
        lengths = [chunk.end - chunk.start for chunk in chunks]
        row_starts = np.cumsum([0, *lengths], dtype=np.int32)
        table = np.zeros((len(chunks), max(len(c.sequence.blocks) for c in chunks)), np.int32)
        media = []
        for index, chunk in enumerate(chunks):
            table[index, : len(chunk.sequence.blocks)] = chunk.sequence.blocks
            media += self._media_rows(chunk, int(row_starts[index]))

        rows = np.concatenate([np.arange(c.start, c.end, dtype=np.int32) for c in chunks])
        blocks = table[np.repeat(np.arange(len(chunks)), lengths), rows // self._block_size]
        token_ids = [c.request.token_ids(c.sequence, c.start, c.end) for c in chunks]
        return DecoderBatch(
            token_ids=torch.from_numpy(np.concatenate(token_ids)),
            positions=np.concatenate([c.request.positions(c.start, c.end) for c in chunks], axis=1),
            media=media,
            slots=torch.from_numpy(blocks * self._block_size + rows % self._block_size),
            attention=PagedBatch(
                torch.from_numpy(row_starts),
                torch.from_numpy(table),
                torch.from_numpy(np.stack([np.zeros_like(rows), rows + 1], axis=1)),
            ),
            scored_rows=torch.from_numpy(row_starts[1:][[c.samples for c in chunks]] - 1),
        )

    def _media_rows(self, chunk: Chunk, first_row: int) -> list[tuple[int, Tensor]]:
        """The parts of units that fall in the chunk, which may begin and end inside one."""
        parts = []
        for span, embedding in chunk.media:
            start, end = max(span.start, chunk.start), min(span.end, chunk.end)
            if start < end:
                values = torch.frombuffer(embedding, dtype=self._decoder.backend.dtype)
                rows = values.view(span.unit.rows, -1)[start - span.start : end - span.start]
                parts.append((first_row + start - chunk.start, rows))
        return parts
