"""Runs a step's chunks through the model."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tectum.decode.engine.block_tables import Move
from tectum.decode.engine.engine import Scores
from tectum.decode.engine.step import Chunk
from tectum.decode.runner.executor import Executor
from tectum.decode.runner.inputs import cross_keys, decoder_batch
from tectum.decode.runner.run_ahead import RunAhead
from tectum.decode.sampling import device as device_sampler
from tectum.decode.sampling.host import Logits
from tectum.protocol.sampling import Token

ROWS_SCORED_TOGETHER = 64  # A row of logits is as wide as the vocabulary.


class ModelRunner:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._backend = executor.decoder.backend
        self._ahead = RunAhead(executor)

    @torch.inference_mode()
    def move(self, move: Move) -> None:
        self._ahead.forget()
        self._executor.move(move.route, move.sources, move.targets)

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk]) -> list[Scores]:
        sampled, logits = self._ahead.take(chunks)
        done = set(sampled)
        if rest := self._compute([chunk for chunk in chunks if chunk not in done]):
            computed = self._executor.logits([*rest.values()])
            sampled, logits = (
                [*sampled, *rest],
                computed if logits is None else torch.cat([logits, computed]),
            )
        if logits is None:
            return []
        if not self._backend.is_asynchronous:
            return [*map(Logits, logits.numpy())]
        # While prompts are coming in, the next step is not worth guessing.
        is_steady = len(sampled) == len(chunks) and all(c.sequence.output_token_ids for c in chunks)
        scores = self._score_on_device(sampled, logits, run_ahead=is_steady)
        return [scores[chunk] for chunk in chunks if chunk.samples]

    def _compute(self, chunks: list[Chunk]) -> dict[Chunk, int]:
        """Returns the last row of each chunk that samples."""
        executor, dtype, of_tokens = self._executor, self._backend.dtype, []
        for chunk in chunks:
            if chunk.sequence is chunk.request.cross:
                executor.write_cross_keys(*cross_keys(chunk, executor.memory, dtype))
            else:
                of_tokens.append(chunk)
        if of_tokens:
            executor.forward(decoder_batch(of_tokens, executor.memory, dtype))
        end, last_rows = 0, {}
        for chunk in of_tokens:
            start, end = end, end + chunk.end - chunk.start
            if chunk.request.prompt_logprob_rows:
                chunk.prompt_scores = list(self._score_prompt(chunk, start - chunk.start))
            if chunk.samples:
                last_rows[chunk] = end - 1
        return last_rows

    def _score_on_device(
        self, chunks: list[Chunk], logits: Tensor, *, run_ahead: bool
    ) -> dict[Chunk, Scores]:
        scores: dict[Chunk, Scores] = {}
        for row, chunk in enumerate(chunks):
            if not device_sampler.is_one_draw(chunk):
                scores[chunk] = Logits(logits[row].cpu().numpy())
        if drawing := {chunk: row for row, chunk in enumerate(chunks) if chunk not in scores}:
            logits = self._executor.select(logits, [*drawing.values()])
            token_ids, wait = device_sampler.draw(logits, [*drawing], self._backend.transfers)
            if run_ahead and not scores:
                self._ahead.start(chunks, token_ids)
            scores.update(zip(drawing, wait(), strict=True))
        return scores

    def _score_prompt(self, chunk: Chunk, offset: int) -> Iterator[Token]:
        """`offset` takes a row of the prompt to its row in the batch."""
        rows, request = chunk.rows_to_score, chunk.request
        for first in rows[::ROWS_SCORED_TOGETHER]:
            end = min(rows.stop, first + ROWS_SCORED_TOGETHER)
            logits = self._executor.logits([*range(first + offset, end + offset)]).cpu().numpy()
            for row, token_id in zip(
                logits, request.plan.token_ids[first + 1 : end + 1].tolist(), strict=True
            ):
                yield Logits(row).score(token_id, request.sampling.prompt_logprobs or 0)
