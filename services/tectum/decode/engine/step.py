"""One step's work, and the budgets that fill up while it is planned."""

from collections import Counter
from dataclasses import dataclass, field

from tectum.decode.engine.block_tables import Move
from tectum.decode.engine.embedding_window import Embedding
from tectum.decode.engine.request import Request, Sequence, WaitReason
from tectum.protocol.plan import Span
from tectum.protocol.sampling import Token


@dataclass(slots=True, eq=False)
class Chunk:
    """Rows [start, end) of a sequence, or of the request's cross-attention table."""

    request: Request
    sequence: Sequence
    start: int
    end: int
    samples: bool
    media: tuple[tuple[Span, Embedding], ...] = ()
    prompt_scores: list[Token] | None = None  # The runner's answer for `rows_to_score`.

    @property
    def rows_to_score(self) -> range:
        """The rows that predict a prompt token whose logprob is still wanted."""
        unscored = self.request.prompt_logprob_rows
        return range(max(self.start, unscored.start), min(self.end, unscored.stop))


@dataclass(slots=True)
class Step:
    work: dict[Request, list[Chunk]] = field(default_factory=dict)
    moves: list[Move] = field(default_factory=list)
    tokens: int = 0
    waits: Counter[WaitReason] = field(default_factory=Counter)  # Every live request without work.
    failures: list[tuple[Request, Exception]] = field(default_factory=list)


@dataclass(slots=True)
class SchedulingBudget:
    """What the requests so far in the order have left for the rest."""

    tokens: int
    seq_slots: int
    lora_slots: int
    decodes_ahead: int  # Later sequences that want one token each. Prefills leave those alone.
    adapters: set[str] = field(default_factory=set)
    promised_blocks: int = 0  # Earlier prompts will need these, so nothing may start on them.
    blocks_being_filled: set[bytes] = field(default_factory=set)
    paused: list[Request] = field(default_factory=list)
    # Set once a request is short of something that a later one would take by starting.
    closed: WaitReason | None = None
    window_closed: bool = False

    def refusal(self, adapter: str, sequences: int) -> WaitReason | None:
        if sequences > self.seq_slots:
            return WaitReason.SEQ_SLOTS
        if adapter and adapter not in self.adapters and len(self.adapters) >= self.lora_slots:
            return WaitReason.LORA_SLOTS
        return WaitReason.TOKEN_BUDGET if sequences > self.tokens else None

    def prefill_tokens(self) -> int:
        return self.tokens - min(self.decodes_ahead, self.seq_slots - 1)

    def spend(self, adapter: str, sequences: int, tokens: int) -> None:
        self.seq_slots -= sequences
        self.tokens -= tokens
        if adapter:
            self.adapters.add(adapter)

    def close(self, reason: WaitReason) -> WaitReason:
        self.closed = self.closed or reason
        return reason
