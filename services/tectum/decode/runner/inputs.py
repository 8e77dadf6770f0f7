"""Turns a step's inputs into the tensors that a decoder takes: vLLM's `_prepare_inputs`."""

from collections import defaultdict
from itertools import accumulate
from math import lcm

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tectum.decode.engine.runner_api import CrossKeysInput, Embedding, SequenceInput
from tectum.decode.runner.kv_tensors import KvTensors
from tectum.models.layers.batch import CrossBatch, DecoderBatch, WindowBatch
from tectum.models.layers.linear import AdapterRows
from tectum.protocol.plan import Unit
from tectum_kernels import KEY_ALIGNMENT, NO_STATE, PagedBatch, StateBatch

Ints = NDArray[np.int32]


def prepare_inputs(sequences: list[SequenceInput], kv_cache: KvTensors) -> DecoderBatch:
    """The rows of all the sequences, end to end."""
    spec, dtype = kv_cache.layout.spec, kv_cache.layout.backend.dtype
    starts = query_start_loc(sequences)
    block_tables = np.zeros((len(sequences), max(len(s.block_table) for s in sequences)), np.int32)
    token_ids: list[int] = []
    positions: list[list[int]] = [[] for _ in sequences[0].positions]
    rows: list[int] = []  # Of each token, in its own sequence.
    media = []
    for index, sequence in enumerate(sequences):
        block_tables[index, : len(sequence.block_table)] = sequence.block_table
        if sequence.embeddings:
            media += _embedding_rows(sequence, len(token_ids), dtype)
        token_ids += sequence.token_ids
        rows += range(sequence.start, sequence.end)
        for axis, own in zip(positions, sequence.positions, strict=True):
            axis.extend(own)

    row_array = np.array(rows, np.int32)
    sequence_of_row = np.arange(len(sequences)).repeat(np.diff(starts))
    page_tables = block_tables * kv_cache.full_page_stride
    block_index, offset = np.divmod(row_array, kv_cache.block_size)
    slot_mapping = page_tables[sequence_of_row, block_index] * kv_cache.block_size + offset
    # Causal attention: a row reads the keys from the first up to its own.
    key_ranges = np.zeros((len(rows), 2), np.int32)
    key_ranges[:, 1] = row_array + 1
    seq_lens: Ints | None = np.array([sequence.end for sequence in sequences], np.int32)
    if media and spec.bidirectional_spans:
        _see_whole_units(key_ranges, media)
        seq_lens = None
    return DecoderBatch(
        token_ids=torch.from_numpy(np.array(token_ids, np.int32)),
        positions=np.array(positions, np.int32),
        media=media,
        slot_mapping=torch.from_numpy(slot_mapping),
        attention=_attention_metadata(starts, page_tables, key_ranges, seq_lens),
        adapters=_adapter_rows(sequences),
        cross=_cross_batch(sequences, kv_cache),
        states=_state_batch(sequences, starts),
        window=_window_batch(sequences, starts, row_array, media, kv_cache),
    )


def window_table_pages(block_size: int, window: int) -> int:
    """The widest page table that the sliding layers can have in a step of decodes."""
    return (lcm(block_size, KEY_ALIGNMENT) + window) // block_size + 3


def prepare_cross_keys(
    keys: CrossKeysInput, kv_cache: KvTensors
) -> tuple[Tensor, Tensor, AdapterRows]:
    """The unit's rows, their slot mapping, and their adapter."""
    rows = np.arange(keys.unit.rows, dtype=np.int32)
    page_index, offset = np.divmod(rows, kv_cache.block_size)
    slot_mapping = kv_cache.cross_pages(keys.block_table)[page_index] * kv_cache.block_size + offset
    embeddings = _as_tensor(keys.unit, keys.embedding, kv_cache.layout.backend.dtype)
    return embeddings, torch.from_numpy(slot_mapping), [(keys.adapter, torch.arange(len(rows)))]


def query_start_loc(sequences: list[SequenceInput]) -> Ints:
    """Where each sequence's rows begin in the batch, and then where the last one's end."""
    return np.array([0, *accumulate(len(s.token_ids) for s in sequences)], np.int32)


def _attention_metadata(
    starts: Ints, page_tables: Ints, key_ranges: Ints, seq_lens: Ints | None = None, window: int = 0
) -> PagedBatch:
    return PagedBatch(
        row_starts=torch.from_numpy(starts),
        page_table=torch.from_numpy(page_tables),
        key_ranges=torch.from_numpy(key_ranges),
        most_rows=int(np.diff(starts).max()),
        key_counts=None if seq_lens is None else torch.from_numpy(seq_lens),
        window=window,
    )


def _see_whole_units(key_ranges: Ints, media: list[tuple[int, Tensor]]) -> None:
    """Let each row of a unit see as far as the unit's last row does. No chunk cuts such a unit."""
    for row, embeddings in media:
        end = row + len(embeddings)
        key_ranges[row:end, 1] = key_ranges[end - 1, 1]


def _window_batch(
    sequences: list[SequenceInput],
    starts: Ints,
    rows: Ints,
    media: list[tuple[int, Tensor]],
    kv_cache: KvTensors,
) -> WindowBatch | None:
    """The sliding layers count keys from not long before the window, so their tables stay short."""
    tables = [sequence.window for sequence in sequences if sequence.window]
    window = kv_cache.layout.spec.sliding_window
    if not tables or window is None:
        return None
    size, count = kv_cache.block_size, kv_cache.sliding_blocks
    first_held = np.array([table.start for table in tables], np.int32)
    unused_pages = first_held % (lcm(size, KEY_ALIGNMENT) // size)
    first_keys = (first_held - unused_pages) * size
    ends = unused_pages + [len(table.blocks) // count for table in tables]
    page_tables = np.zeros((count, len(tables), ends.max()), np.int32)
    for index, table in enumerate(tables):
        blocks = np.array(table.blocks, np.int32).reshape(-1, count)
        page_tables[:, index, unused_pages[index] : ends[index]] = blocks.T
    page_tables *= kv_cache.window_page_stride

    sequence_of_row = np.arange(len(tables)).repeat(np.diff(starts))
    keys = rows - first_keys[sequence_of_row]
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


def _state_batch(sequences: list[SequenceInput], starts: Ints) -> StateBatch | None:
    states = [sequence.state for sequence in sequences if sequence.state]
    if not states:
        return None
    zeros = (NO_STATE,) * len(states[0].target)
    return StateBatch(
        row_starts=torch.from_numpy(starts),
        sources=torch.from_numpy(np.array([state.source or zeros for state in states], np.int32)),
        targets=torch.from_numpy(np.array([state.target for state in states], np.int32)),
        most_rows=int(np.diff(starts).max()),
    )


def _as_tensor(unit: Unit, embedding: Embedding, dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(embedding, dtype=dtype).view(unit.rows, -1)


def _embedding_rows(
    sequence: SequenceInput, first_row: int, dtype: torch.dtype
) -> list[tuple[int, Tensor]]:
    """The parts of units that fall in the chunk, which may begin and end inside one."""
    parts = []
    for span, embedding in sequence.embeddings:
        start = max(span.start, sequence.start)
        end = min(span.end, sequence.end)
        if start < end:
            rows = _as_tensor(span.unit, embedding, dtype)[start - span.start : end - span.start]
            parts.append((first_row + start - sequence.start, rows))
    return parts


def _adapter_rows(sequences: list[SequenceInput]) -> AdapterRows:
    """For each LoRA adapter in the batch, the rows that use it."""
    rows: defaultdict[str, list[int]] = defaultdict(list)
    start = 0
    for sequence in sequences:
        end = start + len(sequence.token_ids)
        if sequence.adapter:
            rows[sequence.adapter] += range(start, end)
        start = end
    return [(adapter, torch.tensor(numbers)) for adapter, numbers in rows.items()]


def _cross_batch(batch: list[SequenceInput], kv_cache: KvTensors) -> CrossBatch | None:
    """Cross-attention's metadata, which covers only the sequences that have cross keys."""
    sequences = [sequence for sequence in batch if sequence.cross_keys]
    if not sequences:
        return None
    starts = query_start_loc(sequences)
    key_sets = [_key_sets(sequence, kv_cache) for sequence in sequences]
    max_sets = max(len(sets) for sets in key_sets)
    max_pages = max(len(pages) for sets in key_sets for pages, _ in sets)
    page_tables = np.zeros((len(sequences), max_sets, max_pages), np.int32)
    key_ranges = np.zeros((starts[-1], max_sets, 2), np.int32)
    for index, sets in enumerate(key_sets):
        for number, (pages, key_counts) in enumerate(sets):
            page_tables[index, number, : len(pages)] = pages
            key_ranges[starts[index] : starts[index + 1], number, 1] = key_counts

    has_keys = [bool(sequence.cross_keys) for sequence in batch]
    rows = np.flatnonzero(np.repeat(has_keys, np.diff(query_start_loc(batch))))
    after_a_unit = [np.arange(s.start, s.end) >= s.cross_keys[0].span.start for s in sequences]
    return CrossBatch(
        rows=torch.from_numpy(rows),
        attention=_attention_metadata(
            starts, page_tables.reshape(-1, max_pages), key_ranges.reshape(len(key_ranges), -1)
        ),
        adapters=_adapter_rows(sequences),
        after_a_unit=torch.from_numpy(np.concatenate(after_a_unit)).float()[:, None],
    )


def _key_sets(sequence: SequenceInput, kv_cache: KvTensors) -> list[tuple[Ints, Ints]]:
    """For each unit that the rows attend to: its pages, and how many of its keys each row sees."""
    rows = np.arange(sequence.start, sequence.end)
    before_any_unit = rows < sequence.cross_keys[0].span.start
    sets = []
    for keys in sequence.cross_keys:
        span = keys.span
        key_counts = np.where((span.start <= rows) & (rows < span.end), span.keys, 0)
        key_counts[before_any_unit] = span.unit.rows  # As `CrossSpan` lays down.
        if key_counts.any():
            sets.append((kv_cache.cross_pages(keys.block_table), key_counts))
    return sets
