"""A live request, as the scheduler sees it: counts and block numbers, never tensors."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tectum.decode.engine.block_pool import block_hash, cross_page_hash, root_hash
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.plan import Plan, Span
from tectum.protocol.sampling import Sampling
from tectum.runtime.arithmetic import ceil_div


class WaitReason(enum.StrEnum):
    """Why a request did not advance in a step."""

    TOKEN_BUDGET = "token_budget"
    SEQ_SLOTS = "seq_slots"
    LORA_SLOTS = "lora_slots"
    KV_BLOCKS = "kv_blocks"
    EMBEDDING_WINDOW = "embedding_window"
    ENCODER = "encoder"
    SHARED_PREFIX = "shared_prefix"
    GRAMMAR = "grammar"
    CLIENT = "client"


REMEDIES = {
    WaitReason.TOKEN_BUDGET: "raise --max-num-batched-tokens, or add a decode pod",
    WaitReason.SEQ_SLOTS: "raise --max-num-seqs, or add a decode pod",
    WaitReason.LORA_SLOTS: "raise --max-loras",
    WaitReason.KV_BLOCKS: "raise --kv-cache-memory-bytes, or add a decode pod",
    WaitReason.EMBEDDING_WINDOW: "raise --embedding-window-bytes, or speed up the encoders",
    WaitReason.ENCODER: "check that the encoder pods answer, or add one",
    WaitReason.SHARED_PREFIX: "see what the earlier request is waiting for",
    WaitReason.GRAMMAR: "simplify the schema or pattern",
    WaitReason.CLIENT: "the client must read its stream",
}


class RequestStatus(enum.Enum):
    NEW = enum.auto()  # Has not run. It may hold blocks that it found in the cache.
    RESIDENT = enum.auto()
    SWAPPED = enum.auto()  # Its tables name blocks of the swap space.
    PREEMPTED = enum.auto()  # Preempted without a copy, so it recomputes.


class GrammarMatcher(Protocol):
    """A sequence's place in its grammar."""

    def allowed_tokens(self) -> NDArray[np.bool_]: ...

    def accept(self, token_id: int) -> None: ...

    def copy(self) -> "GrammarMatcher": ...


@dataclass(slots=True, eq=False)
class Sequence:
    """A choice or a beam, with its block table."""

    length: int
    block_hashes: list[bytes]  # Of each full block, computed or not.
    choice: int = 0
    output_token_ids: list[int] = field(default_factory=list)
    block_table: list[int] = field(default_factory=list)
    num_computed_tokens: int = 0  # Rows whose keys and values are in `blocks`.
    num_cached_blocks: int = 0  # Blocks offered to the prefix cache.
    matcher: GrammarMatcher | None = None

    def copy(self, choice: int) -> "Sequence":
        """The same tokens, with no blocks yet."""
        hashes, generated = self.block_hashes.copy(), self.output_token_ids.copy()
        return replace(
            self,
            choice=choice,
            block_hashes=hashes,
            output_token_ids=generated,
            matcher=self.matcher and self.matcher.copy(),
            block_table=[],
            num_computed_tokens=0,
        )


class Request:
    def __init__(
        self, id: int, plan: Plan, sampling: Sampling, order: float, limits: DecodeLimits
    ) -> None:
        self.id = id
        self.plan = plan
        self.sampling = sampling
        self.order = (order, id)
        self.prompt_length = len(plan.token_ids)
        self._block_size = limits.block_size
        # From a generated token's row to its position.
        self.position_shift = int(plan.positions.max()) + 1 - self.prompt_length

        # The unfinished sequences. There is one until the first token forks it.
        self.sequences = [Sequence(self.prompt_length, [])]
        self._hash_full_blocks(self.sequences[0])
        # The second kind of page: cross-attention keys, shared by all sequences. Most have none.
        self.cross, cross_spans = _lay_out_cross_pages(plan, limits)
        # Units in the order of their use. Cross units come first, at negative rows.
        self.spans = (*cross_spans, *plan.spans)

        self.status = RequestStatus.NEW
        self.decoding = False  # Each sequence lacks only the token that it last sampled.
        self.forks_again = False  # After a drop, one sequence rebuilds the prompt for all.
        self.paused = False
        self.awaits_grammar = bool(sampling.grammar)
        self.prompt_logprob_rows = range(
            0 if sampling.prompt_logprobs is None else self.prompt_length - 1
        )
        self.wait: WaitReason | None = None
        self.cached_tokens = 0
        self.furthest_row = 0  # Finding its own blocks again after a drop is not a cache hit.

    @property
    def tables(self) -> list[Sequence]:
        return [self.cross, *self.sequences]

    @property
    def cursor(self) -> int:
        """The first row still to compute, in the numbering of `spans`."""
        return (
            self.cross.num_computed_tokens - self.cross.length
            or self.sequences[0].num_computed_tokens
        )

    def next_prefill(self) -> tuple[Sequence, int] | None:
        """The table to fill next and the row to fill it to, or None once it only decodes."""
        lead = self.sequences[0]
        if self.cross.num_computed_tokens < self.cross.length:
            return self.cross, self.cross.length
        if self.forks_again or not lead.output_token_ids:
            return lead, self.prompt_length
        # Last tokens are left for a decode step, because beams must be scored together.
        for sequence in self.sequences:
            if sequence.num_computed_tokens < sequence.length - 1:
                return sequence, sequence.length - 1
        return None

    def resume(self, generated: Mapping[int, list[int]]) -> None:
        """Take over choices that another pod began, as if this one had dropped their blocks."""
        prompt, self.sequences = self.sequences[0], []
        for choice, token_ids in generated.items():
            self.sequences.append(sequence := prompt.copy(choice))
            for token_id in token_ids:
                self.append(sequence, token_id)
        self.forks_again = len(self.sequences) > 1

    def append(self, sequence: Sequence, token_id: int) -> None:
        sequence.output_token_ids.append(token_id)
        sequence.length += 1
        if sequence.length % self._block_size == 0:
            self._hash_full_blocks(sequence)

    def token_ids(self, sequence: Sequence, start: int, end: int) -> NDArray[np.int32]:
        first, last = (max(0, row - self.prompt_length) for row in (start, end))
        generated = np.array(sequence.output_token_ids[first:last], dtype=np.int32)
        return np.concatenate([self.plan.token_ids[start:end], generated])

    def positions(self, start: int, end: int) -> NDArray[np.int32]:
        prompt = self.plan.positions[:, start:end]
        if end <= self.prompt_length:
            return prompt
        shift = self.position_shift
        generated = np.arange(max(start, self.prompt_length) + shift, end + shift, dtype=np.int32)
        return np.concatenate([prompt, generated[None].repeat(len(prompt), axis=0)], axis=1)

    def _hash_full_blocks(self, sequence: Sequence) -> None:
        size, hashes = self._block_size, sequence.block_hashes
        for start in range(len(hashes) * size, sequence.length - size + 1, size):
            parent = hashes[-1] if hashes else root_hash(self.plan)
            token_ids = self.token_ids(sequence, start, start + size).tobytes()
            positions = self.positions(start, start + size).tobytes()
            rows = range(start, start + size)
            hashes.append(block_hash(parent, token_ids, positions, self.plan, rows))


def _lay_out_cross_pages(plan: Plan, limits: DecodeLimits) -> tuple[Sequence, list[Span]]:
    """Each unit starts on a page of its own, so that its pages can be cached alone."""
    block_size, packing = limits.block_size, limits.cross_packing
    hashes: list[bytes] = []
    starts = []
    for unit in plan.cross_units:
        starts.append(len(hashes) * block_size)
        pages = range(ceil_div(unit.rows, block_size * packing))
        hashes += [cross_page_hash(plan, unit, page) for page in pages]
    length = len(hashes) * block_size
    spans = zip(starts, plan.cross_units, strict=True)
    return Sequence(length, hashes), [Span(start - length, unit, packing) for start, unit in spans]
