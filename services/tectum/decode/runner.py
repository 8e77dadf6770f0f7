"""Runs a step's chunks through the model."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tectum.decode.batches import cross_keys, decoder_batch
from tectum.decode.kv_cache import Move
from tectum.decode.kv_memory import KvMemory
from tectum.decode.sampler import Logits
from tectum.decode.step import Chunk
from tectum.models.layers.decoder import Decoder
from tectum.protocol.sampling import Token

_ROWS_SCORED_TOGETHER = 64  # A row of logits is as wide as the vocabulary.


class ModelRunner:
    def __init__(self, decoder: Decoder, memory: KvMemory) -> None:
        self._decoder = decoder
        self._memory = memory

    def move(self, move: Move) -> None:
        self._memory.move(move)

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk]) -> list[Logits]:
        decoder, memory, of_tokens = self._decoder, self._memory, []
        for chunk in chunks:
            if chunk.sequence is chunk.request.cross:
                keys = cross_keys(chunk, memory, decoder.backend.dtype)
                for index, layer in decoder.cross_layers.items():
                    layer.write_keys(*keys, memory.layers[index])
            else:
                of_tokens.append(chunk)
        if not of_tokens:
            return []
        batch = decoder_batch(of_tokens, memory, decoder.backend.dtype)
        residual, end, sampled = decoder(batch, memory.layers), 0, []
        for chunk in of_tokens:
            start, end = end, end + chunk.end - chunk.start
            if chunk.request.unscored_rows:
                chunk.prompt_scores = list(self._score_prompt(chunk, residual[start:end]))
            if chunk.samples:
                sampled.append(end - 1)
        return self._logits(residual[sampled]) if sampled else []

    def _score_prompt(self, chunk: Chunk, residual: Tensor) -> Iterator[Token]:
        rows, request = chunk.rows_to_score, chunk.request
        for first in rows[::_ROWS_SCORED_TOGETHER]:
            end = min(rows.stop, first + _ROWS_SCORED_TOGETHER)
            logits = self._logits(residual[first - chunk.start : end - chunk.start])
            for row, token_id in zip(
                logits, request.plan.token_ids[first + 1 : end + 1].tolist(), strict=True
            ):
                yield row.score(token_id, request.sampling.prompt_logprobs or 0)

    def _logits(self, residual: Tensor) -> list[Logits]:
        return [Logits(row) for row in self._decoder.logits(residual).numpy()]
