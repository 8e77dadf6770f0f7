"""Turns a step's chunks into the tensors that a decoder takes."""

from collections import defaultdict
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tectum.decode.engine.embedding_window import Embedding
from tectum.decode.engine.request import Request
from tectum.decode.engine.step import Chunk
from tectum.decode.runner.kv_tensors import KvTensors
from tectum.models.layers.batch import CrossBatch, DecoderBatch
from tectum.models.layers.linear import AdapterRows
from tectum.protocol.plan import Span
from tectum.runtime.arithmetic import ceil_div
from tectum_kernels import PagedBatch

Ints = NDArray[np.int32]


def decoder_batch(chunks: list[Chunk], memory: KvTensors, dtype: torch.dtype) -> DecoderBatch:
    size, row_starts = memory.block_size, _row_starts(chunks)
    table = np.zeros((len(chunks), max(len(c.sequence.block_table) for c in chunks)), np.int32)
    media = []
    for index, chunk in enumerate(chunks):
        table[index, : len(chunk.sequence.block_table)] = chunk.sequence.block_table
        if chunk.media:
            media += _media_rows(chunk, int(row_starts[index]), dtype)

    are_decodes = all(c.end - 1 == c.start >= c.request.prompt_length for c in chunks)
    owners, rows, token_ids, positions = (_decode_rows if are_decodes else _any_rows)(chunks)
    ranges = np.zeros((len(rows), 2), np.int32)
    ranges[:, 1] = rows + 1
    key_counts = np.array([chunk.end for chunk in chunks], np.int32)
    return DecoderBatch(
        token_ids=torch.from_numpy(token_ids),
        positions=positions,
        media=media,
        slot_mapping=torch.from_numpy(table[owners, rows // size] * size + rows % size),
        attention=_paged(row_starts, table, ranges, torch.from_numpy(key_counts)),
        adapters=_adapter_rows(chunks),
        cross=_cross_batch(chunks, memory),
    )


def _any_rows(chunks: list[Chunk]) -> tuple[Ints, Ints, Ints, Ints]:
    """For each row: its chunk, its place in its sequence, its token and its positions."""
    return (
        np.arange(len(chunks), dtype=np.int32).repeat([c.end - c.start for c in chunks]),
        np.concatenate([np.arange(c.start, c.end, dtype=np.int32) for c in chunks]),
        np.concatenate([c.request.token_ids(c.sequence, c.start, c.end) for c in chunks]),
        np.concatenate([c.request.positions(c.start, c.end) for c in chunks], axis=1),
    )


def _decode_rows(chunks: list[Chunk]) -> tuple[Ints, Ints, Ints, Ints]:
    """The same for one generated row each, with no array made for each chunk."""
    columns = [
        range(len(chunks)),
        [c.start for c in chunks],
        [c.sequence.output_token_ids[c.start - c.request.prompt_length] for c in chunks],
        *[[c.start + c.request.position_shift for c in chunks]]
        * len(chunks[0].request.plan.positions),
    ]
    table = np.array(columns, np.int32)
    return table[0], table[1], table[2], table[3:]


def cross_keys(
    chunk: Chunk, memory: KvTensors, dtype: torch.dtype
) -> tuple[Tensor, Tensor, AdapterRows]:
    """For a chunk of a cross table: the unit's uncached rows, their slots and their adapter."""
    ((span, embedding),), request, size = chunk.media, chunk.request, memory.block_size
    first = (chunk.start - request.cross.length - span.start) * span.packing
    rows = np.arange(first, span.unit.rows, dtype=np.int32)
    slots = _unit_pages(request, span, memory)[rows // size] * size + rows % size
    adapters = [(request.plan.adapter, torch.arange(len(rows)))]
    return _rows_of(span, embedding, dtype)[first:], torch.from_numpy(slots), adapters


def _row_starts(chunks: list[Chunk]) -> Ints:
    return np.array([0, *accumulate(chunk.end - chunk.start for chunk in chunks)], np.int32)


def _paged(
    row_starts: Ints, table: Ints, ranges: Ints, key_counts: Tensor | None = None
) -> PagedBatch:
    starts, pages, keys = map(torch.from_numpy, (row_starts, table, ranges))
    return PagedBatch(
        starts, pages, keys, int((row_starts[1:] - row_starts[:-1]).max()), key_counts
    )


def _rows_of(span: Span, embedding: Embedding, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(embedding, dtype=dtype).view(span.unit.rows, -1)


def _media_rows(chunk: Chunk, first_row: int, dtype: torch.dtype) -> list[tuple[int, Tensor]]:
    """The parts of units that fall in the chunk, which may begin and end inside one."""
    parts = []
    for span, embedding in chunk.media:
        start, end = max(span.start, chunk.start), min(span.end, chunk.end)
        if start < end:
            rows = _rows_of(span, embedding, dtype)[start - span.start : end - span.start]
            parts.append((first_row + start - chunk.start, rows))
    return parts


def _adapter_rows(chunks: list[Chunk]) -> AdapterRows:
    rows: defaultdict[str, list[int]] = defaultdict(list)
    end = 0
    for chunk in chunks:
        start, end = end, end + chunk.end - chunk.start
        if adapter := chunk.request.plan.adapter:
            rows[adapter] += range(start, end)
    return [(adapter, torch.tensor(numbers)) for adapter, numbers in rows.items()]


def _cross_batch(all_chunks: list[Chunk], memory: KvTensors) -> CrossBatch | None:
    has_keys = [bool(chunk.request.plan.cross_spans) for chunk in all_chunks]
    if not any(has_keys):
        return None
    chunks = [chunk for chunk, has in zip(all_chunks, has_keys, strict=True) if has]
    key_sets, row_starts = [_key_sets(chunk, memory) for chunk in chunks], _row_starts(chunks)
    count = max(map(len, key_sets))
    table = np.zeros(
        (len(chunks), count, max(len(p) for sets in key_sets for p, _ in sets)), np.int32
    )
    ranges = np.zeros((row_starts[-1], count, 2), np.int32)
    for index, sets in enumerate(key_sets):
        for number, (pages, ends) in enumerate(sets):
            table[index, number, : len(pages)] = pages
            ranges[row_starts[index] : row_starts[index + 1], number, 1] = ends
    after = [np.arange(c.start, c.end) >= c.request.plan.cross_spans[0].start for c in chunks]
    return CrossBatch(
        rows=torch.from_numpy(np.repeat(has_keys, np.diff(_row_starts(all_chunks))).nonzero()[0]),
        attention=_paged(
            row_starts, table.reshape(-1, table.shape[2]), ranges.reshape(len(ranges), -1)
        ),
        adapters=_adapter_rows(chunks),
        after_a_unit=torch.from_numpy(np.concatenate(after)).float()[:, None],
    )


def _key_sets(chunk: Chunk, memory: KvTensors) -> list[tuple[Ints, Ints]]:
    """For each unit that the chunk attends to: its pages, and how many keys each row sees."""
    request, rows, sets = chunk.request, np.arange(chunk.start, chunk.end), []
    spans = request.plan.cross_spans
    for span, place in zip(spans, request.spans, strict=False):
        ends = np.where((span.start <= rows) & (rows < span.end), span.keys, 0)
        ends[rows < spans[0].start] = span.unit.rows
        if ends.any():
            sets.append((_unit_pages(request, place, memory), ends))
    return sets


def _unit_pages(request: Request, place: Span, memory: KvTensors) -> Ints:
    size, cross = memory.block_size, request.cross
    first, end = (place.start + cross.length) // size, ceil_div(place.end + cross.length, size)
    return memory.cross_pages(cross.block_table[first:end])
