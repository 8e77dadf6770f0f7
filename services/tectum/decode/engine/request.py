"""A live request, as the scheduler sees it: counts and block numbers, never tensors."""

import enum
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Protocol

from tectum.decode.engine.beam_search import BeamSearch
from tectum.decode.engine.block_pool import block_hash, cross_hash, root_hash
from tectum.decode.engine.ngrams import NgramProposer
from tectum.decode.engine.pooler import Pooler
from tectum.decode.engine.runner_api import GrammarMask
from tectum.decode.engine.wait_reasons import WaitReason
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.place import Place
from tectum.protocol.plan import Plan, Span
from tectum.protocol.sampling import Sampling, Token

_end = attrgetter("end")


class RequestStatus(enum.Enum):
    """Where a request's keys and values are."""

    NEW = enum.auto()  # It has not run, though it may hold blocks that it found in the cache.
    RESIDENT = enum.auto()  # In the KV cache.
    SWAPPED = enum.auto()  # In the swap space, whose blocks its tables now name.
    PREEMPTED = enum.auto()  # Nowhere: they were dropped, and will be recomputed.


class GrammarMatcher(Protocol):
    """A sequence's place in the grammar of its structured output."""

    def allowed_tokens(self) -> GrammarMask: ...

    def accept(self, token_id: int) -> None: ...

    def copy(self) -> "GrammarMatcher": ...


@dataclass(slots=True, eq=False)
class Sequence:
    """A choice or a beam, with its table in each cache group."""

    length: int  # In tokens, the prompt's included.
    block_hashes: list[bytes]  # Of each full block, computed or not.
    choice: int = 0
    output_token_ids: list[int] = field(default_factory=list)
    matcher: GrammarMatcher | None = None
    block_table: list[int] = field(default_factory=list)
    # With recurrent layers: the blocks of the state after its computed tokens, and those to which
    # its next step will write.
    state: list[int] = field(default_factory=list)
    next_state: list[int] = field(default_factory=list)
    # With a sliding window: those layers' blocks for each `block_size` tokens in turn, and the
    # index in `block_table` of the first such tokens that it still holds.
    window_table: list[int] = field(default_factory=list)
    window_start: int = 0
    num_computed_tokens: int = 0  # Those whose keys and values are in its blocks.
    num_cached_blocks: int = 0  # Those that it has offered to the prefix cache.
    # A beam's candidates for its next token, kept until the other beams have theirs too.
    candidates: tuple[Token, ...] = ()
    proposer: NgramProposer | None = None  # Made when a step first has room for its draft.
    _last_mask: tuple[int, GrammarMask] | None = None  # With the length at which it held.

    @property
    def tables(self) -> list[list[int]]:
        return [self.block_table, self.state, self.next_state, self.window_table]

    def allowed_tokens(self) -> GrammarMask | None:
        """Its grammar's mask. That can be slow to compute, and a draft and a step both read it."""
        if self.matcher is None:
            return None
        if self._last_mask is None or self._last_mask[0] != self.length:
            self._last_mask = self.length, self.matcher.allowed_tokens()
        return self._last_mask[1]

    def copy(self, choice: int) -> "Sequence":
        """The same tokens, with no blocks yet."""
        return Sequence(
            length=self.length,
            block_hashes=self.block_hashes.copy(),
            choice=choice,
            output_token_ids=self.output_token_ids.copy(),
            matcher=self.matcher.copy() if self.matcher else None,
        )


@dataclass(slots=True, eq=False)
class CrossTable:
    """The blocks that hold one unit's cross-attention keys and values."""

    content_hash: bytes
    num_blocks: int
    blocks: list[int] = field(default_factory=list)  # None of them, or all.


class Request:
    def __init__(
        self, id: int, plan: Plan, sampling: Sampling, place: Place, limits: DecodeLimits
    ) -> None:
        self.id = id
        self.plan = plan
        self.sampling = sampling
        self.place = place
        self.call = place.call or f"request {id}"  # Older gateways name no call.
        self.order = (0, place.order, id)  # The first number is its turn: see `fair_order`.
        self.prompt_length = len(plan.token_ids)
        self._block_size = limits.block_size
        self._root_hash = root_hash(plan)
        # Neither a chunk nor a cache hit may end inside one of these.
        self._uncuttable = plan.spans if limits.bidirectional_spans else ()
        self.longest_chunk = limits.longest_chunk(plan.longest_span)
        # A generated token's position less its row. It is vLLM's mrope_position_delta, and is 0
        # for a model whose positions simply count the tokens.
        self._position_delta = int(plan.positions.max()) + 1 - self.prompt_length

        # The unfinished sequences. There is one until the first token forks it.
        self.sequences = [Sequence(self.prompt_length, [])]
        self._hash_full_blocks(self.sequences[0])
        self.beam_search = BeamSearch(sampling) if sampling.use_beam_search else None
        self.units = plan.units  # In the order of their use, which begins with the cross units.
        self.cross_tables = [
            CrossTable(cross_hash(plan, unit), limits.cross_blocks(unit))
            for unit in plan.cross_units
        ]
        self.num_cross_computed = 0
        # The rows at which the plan asks for a snapshot of the recurrent state.
        self.snapshot_rows = _snapshot_rows(plan, limits.block_size) if limits.state_blocks else ()
        self.shared_rows = 0  # Where the prompt was seen to part from another, as more will.

        self.status = RequestStatus.NEW
        self.decoding = False  # Each sequence lacks only the token that it last sampled.
        # Several sequences have lost their blocks. The first recomputes the prompt, and the others
        # then fork from it again.
        self.forks_again = False
        self.unread_tokens = 0
        self.paused = False  # Its client has too many tokens unread.
        self.awaits_grammar = bool(sampling.grammar)
        self.wait: WaitReason | None = None
        # The prompt's rows whose outputs are still to be read, for their logprobs or for pooling.
        self.wanted_rows = range(0)
        self.pooler: Pooler | None = None
        if sampling.pooling:
            self.wanted_rows = sampling.pooling.rows(self.prompt_length)
            self.pooler = Pooler(sampling.pooling.mode)
        elif sampling.prompt_logprobs is not None:
            self.wanted_rows = range(self.prompt_length - 1)
        self.cached_tokens = 0
        # The most of the prompt that it has ever had. Finding its own blocks again after a
        # preemption does not count as a cache hit.
        self.furthest_row = 0

    @property
    def tables(self) -> list[list[int]]:
        """All of its block tables, in every cache group."""
        cross = [table.blocks for table in self.cross_tables]
        return cross + [table for sequence in self.sequences for table in sequence.tables]

    @property
    def next_cross(self) -> CrossTable | None:
        """The table of the first cross unit that is still to be computed."""
        index = self.num_cross_computed
        return self.cross_tables[index] if index < len(self.cross_tables) else None

    @property
    def next_unit(self) -> int:
        """The index in `units` of the first one that is not wholly in the KV cache."""
        if self.next_cross:
            return self.num_cross_computed
        row = self.sequences[0].num_computed_tokens
        return len(self.cross_tables) + bisect_right(self.plan.spans, row, key=_end)

    def uncuttable_span_at(self, row: int) -> Span | None:
        """The one that would be cut if rows ended just before this one."""
        index = bisect_right(self._uncuttable, row, key=_end)
        if index < len(self._uncuttable) and self._uncuttable[index].start < row:
            return self._uncuttable[index]
        return None

    def uncuttable_span_ends(self, after: int, up_to: int) -> list[int]:
        spans = self._uncuttable
        first, last = bisect_right(spans, after, key=_end), bisect_right(spans, up_to, key=_end)
        return [span.end for span in spans[first:last]]

    def next_prefill(self) -> tuple[Sequence, int] | None:
        """The sequence to fill next and the row to fill it to, or None once it only decodes."""
        lead = self.sequences[0]
        if self.forks_again or not lead.output_token_ids:
            return lead, self.prompt_length
        # Each sequence's last token is left for a decode step, which is what samples.
        for sequence in self.sequences:
            if sequence.num_computed_tokens < sequence.length - 1:
                return sequence, sequence.length - 1
        return None

    def reusable_rows(self, goal: int) -> int:
        """How many rows of a prefill may come from the prefix cache.

        Rows whose outputs are wanted must be computed, and so must the last row, which gives the
        logits, or the block that forks will copy.
        """
        return self.wanted_rows.start if self.wanted_rows else goal - 1

    def next_decodes(self, limit: int) -> list[Sequence]:
        """At most `limit` of the sequences that can decode: those that are furthest behind."""
        ready = [sequence for sequence in self.sequences if not sequence.candidates]
        if len(ready) > limit:
            ready = sorted(ready, key=lambda sequence: sequence.length)[:limit]
        return ready

    def resume(self, output_token_ids: Mapping[int, list[int]]) -> None:
        """Take over choices that another pod began, as if this pod had preempted them."""
        (prompt,) = self.sequences
        self.sequences = [prompt.copy(choice) for choice in output_token_ids]
        for sequence in self.sequences:
            for token_id in output_token_ids[sequence.choice]:
                self.append(sequence, token_id)
        self.forks_again = len(self.sequences) > 1

    def append(self, sequence: Sequence, token_id: int) -> None:
        sequence.output_token_ids.append(token_id)
        sequence.length += 1
        if sequence.length % self._block_size == 0:
            self._hash_full_blocks(sequence)

    def token_ids(self, sequence: Sequence, start: int, end: int) -> tuple[int, ...]:
        """Of the rows from `start` to `end`, which may lie in the prompt, the answer or both."""
        prompt_length = self.prompt_length
        if start >= prompt_length:
            return tuple(sequence.output_token_ids[start - prompt_length : end - prompt_length])
        output = sequence.output_token_ids[: max(0, end - prompt_length)]
        return (*self.plan.token_ids[start:end].tolist(), *output)

    def positions(self, start: int, end: int) -> tuple[tuple[int, ...], ...]:
        """Of the same rows, for each axis."""
        delta = self._position_delta
        output = tuple(range(max(start, self.prompt_length) + delta, end + delta))
        if start >= self.prompt_length:
            return (output,) * len(self.plan.positions)
        return tuple((*axis, *output) for axis in self.plan.positions[:, start:end].tolist())

    def hash_before(self, sequence: Sequence, block_index: int) -> bytes:
        """Of all the blocks before this one."""
        return sequence.block_hashes[block_index - 1] if block_index else self._root_hash

    def prefix_hash(self, sequence: Sequence, block_start: int, end: int) -> bytes:
        """Of all the rows before `end`, which lies in the block that begins at `block_start`."""
        parent = self.hash_before(sequence, block_start // self._block_size)
        span = self.uncuttable_span_at(end)
        if span and span.start >= block_start:  # Its first rows have attended to all the rest.
            end = span.end
        token_ids = self.token_ids(sequence, block_start, end)
        positions = self.positions(block_start, end)
        return block_hash(parent, token_ids, positions, self.plan, range(block_start, end))

    def _hash_full_blocks(self, sequence: Sequence) -> None:
        size, hashes = self._block_size, sequence.block_hashes
        for start in range(len(hashes) * size, sequence.length - size + 1, size):
            hashes.append(self.prefix_hash(sequence, start, start + size))


def _snapshot_rows(plan: Plan, block_size: int) -> tuple[int, ...]:
    """The plan's branch points, and the last row that the same prompt sent again could reuse."""
    last = len(plan.token_ids) - 1
    # A snapshot takes a step, so it has to save a block of tokens or a call to an encoder.
    least = min(block_size, plan.spans[0].end) if plan.spans else block_size
    rows = [row for row in plan.branch_points if least <= row <= last]
    if last - max(rows, default=0) >= block_size:
        rows.append(last)
    return tuple(rows)
