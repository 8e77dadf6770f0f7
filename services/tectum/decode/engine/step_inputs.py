"""Copies what the runner needs out of a live request, for each chunk that has been scheduled."""

from collections.abc import Mapping

from tectum.decode.engine.request import Request, Sequence
from tectum.decode.engine.runner_api import (
    Continuations,
    CrossKeys,
    CrossKeysInput,
    DraftRows,
    PoolingInput,
    PromptLogprobsInput,
    RunnerInput,
    SamplingState,
    SequenceInput,
    StateTables,
    WindowTable,
)
from tectum.decode.engine.step import Chunk, CrossChunk
from tectum.protocol.limits import DecodeLimits


def runner_input(request: Request, chunk: Chunk | CrossChunk) -> RunnerInput:
    if isinstance(chunk, CrossChunk):
        blocks = tuple(chunk.table.blocks)
        return CrossKeysInput(chunk.unit, chunk.embedding, blocks, request.plan.adapter)
    sequence = chunk.sequence
    pooling = request.sampling.pooling
    wanted = _wanted_rows(request, chunk) if request.wanted_rows else None
    return SequenceInput(
        start=chunk.start,
        token_ids=request.token_ids(sequence, chunk.start, chunk.end),
        positions=request.positions(chunk.start, chunk.end),
        block_table=tuple(sequence.block_table),
        adapter=request.plan.adapter,
        embeddings=chunk.embeddings,
        cross_keys=_cross_keys(request) if request.plan.cross_spans else (),
        state=_state_tables(chunk) if sequence.next_state else None,
        window=_window_table(sequence) if sequence.window_table else None,
        prompt_logprobs=_prompt_logprobs(request, sequence, wanted)
        if wanted and not pooling
        else None,
        pooling=PoolingInput(wanted, pooling.logit_token_ids) if wanted and pooling else None,
        sample=_sampling_state(request, sequence) if chunk.samples and not pooling else None,
    )


def continuations_of(
    sequences: list[Sequence],
    places: Mapping[Sequence | None, int],
    drafts: Mapping[Sequence, DraftRows],
    limits: DecodeLimits,
) -> Continuations:
    blocks = [sequence.block_table[-1] for sequence in sequences]
    by_index = {i: drafts[s] for i, s in enumerate(sequences) if s in drafts} if drafts else {}
    for index in by_index:  # The table's last block may be one that only the draft reaches.
        sequence = sequences[index]
        blocks[index] = sequence.block_table[sequence.num_computed_tokens // limits.block_size]
    windows = {}
    if limits.sliding_window:
        windows = {
            index: _window_table(sequence)
            for index, sequence in enumerate(sequences)
            if sequence.num_computed_tokens % limits.block_size == 0 or index in by_index
        }
    return Continuations(
        places=tuple(map(places.__getitem__, sequences)),
        blocks=tuple(blocks),
        windows=windows,
        grammar_masks={
            index: mask
            for index, sequence in enumerate(sequences)
            if sequence.matcher and (mask := sequence.allowed_tokens()) is not None
        },
        drafts=by_index,
    )


def _state_tables(chunk: Chunk) -> StateTables:
    sequence = chunk.sequence
    return StateTables(tuple(sequence.state), tuple(sequence.next_state), chunk.owns_state)


def _window_table(sequence: Sequence) -> WindowTable:
    return WindowTable(sequence.window_start, tuple(sequence.window_table))


def _sampling_state(request: Request, sequence: Sequence) -> SamplingState:
    sampling = request.sampling
    forks = sampling.n > 1 and not sequence.output_token_ids
    return SamplingState(
        sampling=sampling,
        choice=sequence.choice,
        position=sequence.length,
        prompt_token_ids=request.plan.token_ids,
        output_token_ids=tuple(sequence.output_token_ids) if sampling.has_penalties else (),
        grammar_mask=sequence.allowed_tokens(),
        num_branches=sampling.n if forks or request.beam_search else 0,
    )


def _wanted_rows(request: Request, chunk: Chunk) -> range:
    wanted = request.wanted_rows
    return range(max(chunk.start, wanted.start), min(chunk.end, wanted.stop))


def _prompt_logprobs(request: Request, sequence: Sequence, rows: range) -> PromptLogprobsInput:
    return PromptLogprobsInput(
        start=rows.start,
        next_token_ids=request.token_ids(sequence, rows.start + 1, rows.stop + 1),
        top_logprobs=request.sampling.prompt_logprobs or 0,
    )


def _cross_keys(request: Request) -> tuple[CrossKeys, ...]:
    pairs = zip(request.plan.cross_spans, request.cross_tables, strict=True)
    return tuple(CrossKeys(span, tuple(table.blocks)) for span, table in pairs)
