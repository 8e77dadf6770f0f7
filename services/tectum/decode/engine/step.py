"""One step's work, and the budget that is spent while it is scheduled."""

from collections import Counter
from dataclasses import dataclass, field
from typing import ClassVar

from tectum.decode.engine.request import CrossTable, Request, Sequence
from tectum.decode.engine.runner_api import BlockCopy, DraftRows, Embedding
from tectum.decode.engine.wait_reasons import WaitReason
from tectum.protocol.plan import Span, Unit

# A prefill with more than this many steps to go leaves a part of each step to other prompts.
_LONG_PREFILL_STEPS = 2
_FEWEST_TOKENS_WORTH_LEAVING = 4


@dataclass(slots=True, eq=False)
class Chunk:
    """Rows [start, end) of a sequence."""

    sequence: Sequence
    start: int
    end: int
    samples: bool = False  # It ends with the sequence's last token, so it yields the answer.
    embeddings: tuple[tuple[Span, Embedding], ...] = ()
    owns_state: bool = False  # See `StateTables.may_overwrite_source`.
    # For a decode: until the sequence is longer than this, its next rows will need no more blocks.
    room: int = 0

    @property
    def num_tokens(self) -> int:
        return self.end - self.start


@dataclass(slots=True, eq=False)
class CrossChunk:
    """The cross-attention keys of one unit. They do not count against a step's tokens."""

    table: CrossTable
    unit: Unit
    embedding: Embedding
    sequence: ClassVar[None] = None
    samples: ClassVar[bool] = False
    num_tokens: ClassVar[int] = 0


# A request's work in a step: one unit's cross keys, one prefill chunk, or some sequences' decodes.
Work = list[Chunk | CrossChunk]


@dataclass(slots=True)
class Step:
    work: dict[Request, Work] = field(default_factory=dict)
    # To be made in order before the forward pass. One that fails ends the request beside it.
    copies: list[tuple[Request, BlockCopy]] = field(default_factory=list)
    drafts: dict[Sequence, DraftRows] = field(default_factory=dict)
    tokens: int = 0  # Those of the drafts too.
    has_prefill: bool = False
    rejected_tokens: int = 0  # Of the drafts, once the step has run.
    # Every live request that has no work is counted here, under its one reason.
    waits: Counter[WaitReason] = field(default_factory=Counter)
    passed_over: list[Request] = field(default_factory=list)  # Those that were given it just now.
    window_was_full: bool = False
    failures: list[tuple[Request, Exception]] = field(default_factory=list)


@dataclass(slots=True)
class SchedulingBudget:
    """What the requests so far in the order have left for the rest."""

    tokens: int
    seq_slots: int
    lora_slots: int
    decodes_ahead: int  # Later sequences that want one token each. Prefills leave those alone.
    prefills: int  # The requests that want a part of this step for their prompts, and have none.
    overrun: int = 0  # The tokens beyond the budget that one uncuttable span has taken.
    adapters: set[str] = field(default_factory=set)
    promised_blocks: int = 0  # Earlier prompts will need these, so no later one may count on them.
    # The hashes of what earlier requests will next add to the prefix cache.
    being_cached: set[bytes] = field(default_factory=set)
    paused: list[Request] = field(default_factory=list)  # Anyone may take their blocks.
    # Set once a request is short of something that a later one would take by starting. From then
    # on, no request starts or resumes in this step.
    closed: WaitReason | None = None
    window_closed: bool = False  # The same, for room in the embedding window.

    def refusal(self, adapter: str) -> WaitReason | None:
        """Why not even one more sequence can join the step, if none can."""
        if self.seq_slots < 1:
            return WaitReason.SEQ_SLOTS
        if adapter and adapter not in self.adapters and len(self.adapters) >= self.lora_slots:
            return WaitReason.LORA_SLOTS
        if self.tokens < 1:
            return WaitReason.TOKEN_BUDGET
        return None

    def take_decode(self, adapter: str) -> bool:
        """Spend what one of `decodes_ahead` needs, if that is all plainly there."""
        if self.seq_slots < 1 or self.tokens < 1 or (adapter and adapter not in self.adapters):
            return False
        self.seq_slots -= 1
        self.tokens -= 1
        self.decodes_ahead -= 1
        return True

    def decode_slots(self, fair_share: int) -> int:
        """For a request with several sequences: what others do not want, or else its share."""
        left = min(self.seq_slots, self.tokens)
        return min(left, max(fair_share, left - self.decodes_ahead - self.prefills))

    def prefill_tokens(self, rows_to_go: int) -> int:
        """The tokens left, less one for each later decode that can get a slot beside a prefill."""
        tokens = self.tokens - min(self.decodes_ahead, self.seq_slots - 1)
        is_long = rows_to_go > _LONG_PREFILL_STEPS * tokens
        for_others = tokens // 4
        if is_long and self.prefills > 1 and for_others >= _FEWEST_TOKENS_WORTH_LEAVING:
            return tokens - for_others
        return tokens

    def overrun_by(self, tokens: int) -> None:
        """They are added to the step, so that later decodes still get theirs."""
        self.overrun += tokens
        self.tokens += tokens

    def spend(self, adapter: str, sequences: int, tokens: int) -> None:
        self.seq_slots -= sequences
        self.tokens -= tokens
        if adapter:
            self.adapters.add(adapter)

    def close(self, reason: WaitReason) -> WaitReason:
        self.closed = self.closed or reason
        return reason
