"""Starts the next decode step on the device before the host has seen this step's tokens.

The engine then plans that step while it runs. What the plan leaves out is thrown away, which is
harmless: the guess wrote one row past each sequence's end, in a block of its own or a spare one.
"""

from dataclasses import replace

from torch import Tensor

from tectum.decode.engine.block_tables import CopyKind
from tectum.decode.engine.request import Sequence
from tectum.decode.engine.step import Chunk
from tectum.decode.runner.executor import Executor
from tectum.decode.runner.inputs import decoder_batch

# The last blocks of the memory, which the pool does not know. They take rows that open a block.
SPARE_BLOCKS = 32


class RunAhead:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        # For a sequence and one of its rows: its place in `_logits`, and its spare block if any.
        self._guesses: dict[tuple[Sequence, int], tuple[int, int | None]] = {}
        self._logits: Tensor | None = None

    def forget(self) -> None:
        self._guesses, self._logits = {}, None

    def start(self, chunks: list[Chunk], token_ids: Tensor) -> None:
        """Each chunk is a decode whose token is in `token_ids`."""
        executor, memory = self._executor, self._executor.memory
        spares = list(range(memory.num_blocks - SPARE_BLOCKS, memory.num_blocks))
        kept: list[int] = []
        guesses, following = {}, []
        for index, chunk in enumerate(chunks):
            # The 0 stands in for the token that the device holds.
            sequence = replace(
                chunk.sequence, output_token_ids=[*chunk.sequence.output_token_ids, 0]
            )
            row, spare = chunk.end, None
            if len(sequence.output_token_ids) >= chunk.request.sampling.max_tokens:
                continue
            if row % memory.block_size == 0:
                if not spares:
                    return
                spare = spares.pop()
                sequence.block_table = [*sequence.block_table[: row // memory.block_size], spare]
            guesses[chunk.sequence, row] = (len(kept), spare)
            following.append(Chunk(chunk.request, sequence, row, row + 1, samples=True))
            kept.append(index)
        if following:
            executor.drawn = executor.select(token_ids, kept)
            executor.forward_drawn(decoder_batch(following, memory, executor.decoder.backend.dtype))
            self._guesses, self._logits = guesses, executor.logits([*range(len(kept))])

    def take(self, chunks: list[Chunk]) -> tuple[list[Chunk], Tensor | None]:
        """The chunks that are computed already, and their logits."""
        guesses, logits = self._guesses, self._logits
        self.forget()
        done = [
            c
            for c in chunks
            if c.samples and c.end == c.start + 1 and (c.sequence, c.start) in guesses
        ]
        if logits is None or not done:
            return [], None
        places, spares, blocks = [], [], []
        for chunk in done:
            place, spare = guesses[chunk.sequence, chunk.start]
            places.append(place)
            if spare is not None:
                spares.append(spare)
                blocks.append(
                    chunk.sequence.block_table[chunk.start // self._executor.memory.block_size]
                )
        if spares:
            self._executor.move(CopyKind.COPY, spares, blocks)
        return done, self._executor.select(logits, places)
