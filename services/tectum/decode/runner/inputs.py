"""Turns a step's inputs into the tensors that a decoder takes: vLLM's `_prepare_inputs`."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from tectum.decode.engine.runner_api import CrossKeys, CrossKeysInput, Embedding, SequenceInput
from tectum.decode.runner.input_batch import InputBatch, Ints, Seats
from tectum.decode.runner.kv_tensors import KvTensors
from tectum.models.layers.batch import CrossBatch, DecoderBatch, WindowBatch
from tectum.models.layers.linear import AdapterRows
from tectum.protocol.plan import Unit
from tectum_kernels import NO_ADAPTER, LoraBatch, PagedBatch, StateBatch

_Media = list[tuple[int, Tensor]]
# The executor puts the real one in its place, from the tables that are on the device.
_NO_PAGE_TABLE = np.zeros((0, 0), np.int32)


def prepare_inputs(
    batch: InputBatch,
    seats: Seats,
    last_rows: Ints,
    sequences: list[SequenceInput],
    with_drafts: Sequence[tuple[int, ...]] = (),
) -> DecoderBatch:
    """The rows of all the seats, end to end. The last seats are those of `sequences`, and each of
    the others has one row, whose token it has just sampled, or else its `with_drafts` tokens."""
    kv_cache = batch.kv_cache
    spec, size = kv_cache.layout.spec, kv_cache.block_size
    decodes = len(seats) - len(sequences)
    counts = np.ones(len(seats), np.int32)
    counts[decodes:] = [len(sequence.token_ids) for sequence in sequences]
    if with_drafts:
        counts[:decodes] = [*map(len, with_drafts)]
    starts = _query_start_loc(counts)
    seat_of_row = seats.repeat(counts)
    # The number of each row in its own sequence.
    rows = np.arange(starts[-1], dtype=np.int32) + (last_rows + 1 - starts[1:]).repeat(counts)
    token_ids = batch.token_ids[seat_of_row]
    if with_drafts:
        token_ids[: starts[decodes]] = [*chain.from_iterable(with_drafts)]
    positions = np.empty((spec.position_axes, len(rows)), np.int32)
    positions[:] = rows + batch.position_deltas[seat_of_row]
    media: _Media = []
    for sequence, first in zip(sequences, starts[decodes:].tolist(), strict=False):
        own = slice(first, first + len(sequence.token_ids))
        token_ids[own], positions[:, own] = sequence.token_ids, sequence.positions
        media += _embedding_rows(sequence, first, kv_cache.layout.backend.dtype)

    slot_mapping = batch.page_tables[seat_of_row, rows // size] * size + rows % size
    # Causal attention: a row reads the keys from the first up to its own.
    key_ranges = np.zeros((len(rows), 2), np.int32)
    key_ranges[:, 1] = rows + 1
    seq_lens: Ints | None = last_rows + 1
    if media and spec.bidirectional_spans:
        _see_whole_units(key_ranges, media)
        seq_lens = None
    return DecoderBatch(
        token_ids=torch.from_numpy(token_ids),
        positions=torch.from_numpy(positions),
        media=media,
        slot_mapping=torch.from_numpy(slot_mapping),
        attention=_attention_metadata(starts, _NO_PAGE_TABLE, key_ranges, seq_lens),
        adapters=_adapter_rows(batch.adapter_ids[seat_of_row]),
        cross=_cross_batch(batch, seats, starts, rows) if batch.cross_keys else None,
        states=_state_batch(batch, seats, starts, last_rows) if batch.states.size else None,
        window=_window_batch(batch, seats, starts, rows, media) if batch.windows else None,
    )


def prepare_cross_keys(
    keys: CrossKeysInput, adapter_id: int, kv_cache: KvTensors
) -> tuple[Tensor, Tensor, AdapterRows]:
    """The unit's rows, their slot mapping, and their adapter."""
    rows = np.arange(keys.unit.rows, dtype=np.int32)
    page_index, offset = np.divmod(rows, kv_cache.block_size)
    slot_mapping = kv_cache.cross_pages(keys.block_table)[page_index] * kv_cache.block_size + offset
    embeddings = _as_tensor(keys.unit, keys.embedding, kv_cache.layout.backend.dtype)
    return embeddings, torch.from_numpy(slot_mapping), _adapter_rows(np.full_like(rows, adapter_id))


def _query_start_loc(counts: Ints) -> Ints:
    """Where each sequence's rows begin in the batch, and then where the last one's end."""
    starts = np.zeros(len(counts) + 1, np.int32)
    counts.cumsum(out=starts[1:])
    return starts


def _attention_metadata(
    starts: Ints, page_tables: Ints, key_ranges: Ints, seq_lens: Ints | None = None, window: int = 0
) -> PagedBatch:
    counts = starts[1:] - starts[:-1]
    return PagedBatch(
        row_starts=torch.from_numpy(starts),
        page_table=torch.from_numpy(page_tables),
        key_ranges=torch.from_numpy(key_ranges),
        most_rows=int(counts.max()),
        key_counts=None if seq_lens is None else torch.from_numpy(seq_lens),
        window=window,
        decodes=int(np.count_nonzero(counts == 1)),
    )


def _see_whole_units(key_ranges: Ints, media: _Media) -> None:
    """Let each row of a unit see as far as the unit's last row does. No chunk cuts such a unit."""
    for row, embeddings in media:
        end = row + len(embeddings)
        key_ranges[row:end, 1] = key_ranges[end - 1, 1]


def _window_batch(
    batch: InputBatch, seats: Seats, starts: Ints, rows: Ints, media: _Media
) -> WindowBatch:
    window, size = batch.kv_cache.layout.spec.sliding_window, batch.kv_cache.block_size
    assert window
    windows = [batch.windows[seat] for seat in seats.tolist()]
    width = max(own.pages.shape[1] for own in windows)
    page_tables = np.zeros((batch.kv_cache.sliding_blocks, len(windows), width), np.int32)
    for index, own in enumerate(windows):
        page_tables[:, index, : own.pages.shape[1]] = own.pages

    sequence_of_row = np.arange(len(windows)).repeat(np.diff(starts))
    keys = rows - np.array([own.first_key for own in windows], np.int32)[sequence_of_row]
    slot_mappings = page_tables[:, sequence_of_row, keys // size] * size + keys % size
    key_ranges = np.stack([np.maximum(keys + 1 - window.size, 0), keys + 1], axis=1)
    seq_lens: Ints | None = key_ranges[starts[1:] - 1, 1]
    if media and window.bidirectional_spans:
        _see_whole_units(key_ranges, media)
        seq_lens = None
    return WindowBatch(
        slot_mappings=torch.from_numpy(np.ascontiguousarray(slot_mappings)),
        page_tables=torch.from_numpy(page_tables),
        attention=_attention_metadata(starts, page_tables[0], key_ranges, seq_lens, window.size),
    )


def _state_batch(batch: InputBatch, seats: Seats, starts: Ints, last_rows: Ints) -> StateBatch:
    return StateBatch(
        row_starts=torch.from_numpy(starts),
        sources=torch.from_numpy(batch.states[seats, 1 - last_rows % 2]),
        targets=torch.from_numpy(batch.states[seats, last_rows % 2]),
        most_rows=int(np.diff(starts).max()),
    )


def _as_tensor(unit: Unit, embedding: Embedding, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(embedding, dtype=dtype).view(unit.rows, -1)


def _embedding_rows(sequence: SequenceInput, first_row: int, dtype: torch.dtype) -> _Media:
    """The parts of units that fall in the chunk, which may begin and end inside one."""
    parts = []
    for span, embedding in sequence.embeddings:
        start = max(span.start, sequence.start)
        end = min(span.end, sequence.end)
        if start < end:
            rows = _as_tensor(span.unit, embedding, dtype)[start - span.start : end - span.start]
            parts.append((first_row + start - sequence.start, rows))
    return parts


def _adapter_rows(adapter_ids: Ints) -> AdapterRows:
    if adapter_ids.max() == NO_ADAPTER:
        return None
    present = np.unique(adapter_ids[adapter_ids != NO_ADAPTER]).tolist()
    rows = [(each, torch.from_numpy(np.flatnonzero(adapter_ids == each))) for each in present]
    return LoraBatch(torch.from_numpy(adapter_ids), rows)


def _cross_batch(
    batch: InputBatch, seats: Seats, all_starts: Ints, rows: Ints
) -> CrossBatch | None:
    """Cross-attention's metadata, which covers only the sequences that have cross keys."""
    has_keys = np.array([seat in batch.cross_keys for seat in seats.tolist()])
    if not has_keys.any():
        return None
    all_counts = np.diff(all_starts)
    own_rows = np.flatnonzero(has_keys.repeat(all_counts))
    seats, counts = seats[has_keys], all_counts[has_keys]
    starts = _query_start_loc(counts)
    cross_keys = [batch.cross_keys[seat] for seat in seats.tolist()]
    key_sets = [
        _key_sets(keys, numbers, batch.kv_cache)
        for keys, numbers in zip(cross_keys, np.split(rows[own_rows], starts[1:-1]), strict=True)
    ]
    max_sets = max(len(sets) for sets in key_sets)
    max_pages = max(len(pages) for sets in key_sets for pages, _ in sets)
    page_tables = np.zeros((len(seats), max_sets, max_pages), np.int32)
    key_ranges = np.zeros((starts[-1], max_sets, 2), np.int32)
    for index, sets in enumerate(key_sets):
        for number, (pages, key_counts) in enumerate(sets):
            page_tables[index, number, : len(pages)] = pages
            key_ranges[starts[index] : starts[index + 1], number, 1] = key_counts

    after_a_unit = rows[own_rows] >= np.repeat([keys[0].span.start for keys in cross_keys], counts)
    return CrossBatch(
        rows=torch.from_numpy(own_rows),
        attention=_attention_metadata(
            starts, page_tables.reshape(-1, max_pages), key_ranges.reshape(len(key_ranges), -1)
        ),
        adapters=_adapter_rows(batch.adapter_ids[seats].repeat(counts)),
        after_a_unit=torch.from_numpy(after_a_unit).float()[:, None],
    )


def _key_sets(
    cross_keys: tuple[CrossKeys, ...], rows: Ints, kv_cache: KvTensors
) -> list[tuple[Ints, Ints]]:
    """For each unit that the rows attend to: its pages, and how many of its keys each row sees."""
    before_any_unit = rows < cross_keys[0].span.start
    sets = []
    for keys in cross_keys:
        span = keys.span
        key_counts = np.where((span.start <= rows) & (rows < span.end), span.keys, 0)
        key_counts[before_any_unit] = span.unit.rows  # As `CrossSpan` lays down.
        if key_counts.any():
            sets.append((kv_cache.cross_pages(keys.block_table), key_counts))
    return sets
