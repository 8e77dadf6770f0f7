"""What the engine and the model runner exchange: vLLM's SchedulerOutput and ModelRunnerOutput.

All of it is plain values. The runner never sees a live request, so it cannot change one, and a
batch that has failed can be given to it again in halves. An input says all that there is to know of
its sequence. A sequence that decodes in step after step is instead *continued*, with only what is
new, so that a step's cost on the host does not grow with the context.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tectum.protocol.plan import CrossSpan, Span, Unit
from tectum.protocol.sampling import Sampling, Token

Embedding = bytes | bytearray  # A unit's rows, in the model's dtype.
BlockTable = tuple[int, ...]
GrammarMask = NDArray[np.bool_]  # True for each token that the grammar allows.


class CopyKind(enum.Enum):
    COPY = enum.auto()  # Within the KV cache, as for copy-on-write.
    SWAP_OUT = enum.auto()
    SWAP_IN = enum.auto()


@dataclass(frozen=True, slots=True)
class BlockCopy:
    """Each source block is copied to the target at the same index."""

    kind: CopyKind
    sources: tuple[int, ...]
    targets: tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class SamplingState:
    """Everything besides the logits that decides a sequence's next token."""

    sampling: Sampling
    choice: int
    position: int  # Of the token to be sampled, counting from the start of the prompt.
    prompt_token_ids: NDArray[np.int32]
    # Only penalties read the answer so far, so it is left empty for a request that has none.
    output_token_ids: tuple[int, ...] = ()
    grammar_mask: GrammarMask | None = None
    # If set, the sequence branches here. The runner then returns the candidates for this many beams
    # (see `BeamSearch.advance`), or else one draw for each of this many choices.
    num_branches: int = 0

    @property
    def num_output_tokens(self) -> int:
        return self.position - len(self.prompt_token_ids)


@dataclass(frozen=True, slots=True)
class PromptLogprobsInput:
    """Asks for the logprob that each row from `start` on gives to the prompt's next token."""

    start: int
    next_token_ids: tuple[int, ...]
    top_logprobs: int


@dataclass(frozen=True, slots=True)
class PoolingInput:
    """Asks for these rows' hidden states after the final norm, or for some of their logits."""

    rows: range
    logit_token_ids: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class CrossKeys:
    """A unit that a sequence reads through cross-attention, and the blocks that hold its keys."""

    span: CrossSpan
    block_table: BlockTable


@dataclass(frozen=True, slots=True)
class StateTables:
    """The blocks of the recurrent state before an input's rows, and of the one after them."""

    source: BlockTable  # Empty at the start of a sequence.
    target: BlockTable
    # Once the runner has returned this input's output, nothing will read the source again, and the
    # sequence's next step will have it as its target. So that step may be run ahead into it.
    may_overwrite_source: bool = False


@dataclass(frozen=True, slots=True)
class WindowTable:
    """The sliding layers' blocks: `DecodeLimits.sliding_blocks` of them for each block of rows."""

    start: int  # The index in `block_table` of the first rows that it covers.
    blocks: BlockTable


@dataclass(frozen=True, slots=True, eq=False)
class SequenceInput:
    """The next rows of one sequence: a chunk of a prefill, or the one row of a decode."""

    start: int  # The rows before this one are in the KV cache already.
    token_ids: tuple[int, ...]
    positions: tuple[tuple[int, ...], ...]  # [axes, rows]
    block_table: BlockTable
    adapter: str = ""
    embeddings: tuple[tuple[Span, Embedding], ...] = ()  # They replace the tokens of their spans.
    cross_keys: tuple[CrossKeys, ...] = ()
    state: StateTables | None = None  # Given if the model has recurrent layers.
    window: WindowTable | None = None  # Given if the model has a sliding window.
    prompt_logprobs: PromptLogprobsInput | None = None
    pooling: PoolingInput | None = None
    sample: SamplingState | None = None  # None until a chunk reaches the end of its sequence.

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def can_continue(self) -> bool:
        """Whether the next step may have its next row among the `Continuations`."""
        sample = self.sample
        is_decode = sample is not None and sample.num_output_tokens > 0 and not sample.num_branches
        return is_decode and (self.state is None or self.state.may_overwrite_source)


@dataclass(frozen=True, slots=True, eq=False)
class CrossKeysInput:
    """A unit whose cross-attention keys and values are to be written to the KV cache."""

    unit: Unit
    embedding: Embedding
    block_table: BlockTable
    adapter: str = ""


RunnerInput = SequenceInput | CrossKeysInput


@dataclass(frozen=True, slots=True, eq=False)
class DraftRows:
    """Tokens that may come after a continuation's row. Each is run as one more row.

    None of them would end the sequence. The runner accepts them for as long as it draws the same,
    and leaves a recurrent state as it is after the last row that it accepted.
    """

    token_ids: tuple[int, ...]
    blocks: tuple[int, ...]  # The block of each one's row.
    grammar_masks: tuple[GrammarMask, ...] = ()  # For the token after each, if there is a grammar.


@dataclass(frozen=True, slots=True, eq=False)
class Continuations:
    """Sequences of the runner's last step that go on by one row: vLLM's CachedRequestData.

    The row has the token that was sampled there, and the next position. The two states of a
    recurrent layer change places. Each of these can be continued in its turn.
    """

    # Where each was in the last step, counting that step's continuations and then its inputs.
    places: tuple[int, ...] = ()
    blocks: tuple[int, ...] = ()  # The block of each one's row.
    # The rest are by index. A window is given only with a draft, or a row that begins a block.
    windows: Mapping[int, WindowTable] = field(default_factory=dict)
    grammar_masks: Mapping[int, GrammarMask] = field(default_factory=dict)
    drafts: Mapping[int, DraftRows] = field(default_factory=dict)  # Only in a step with no inputs.


NO_CONTINUATIONS = Continuations()


@dataclass(frozen=True, slots=True)
class RunnerOutput:
    """What came of one input. It is empty if the input asked for nothing."""

    tokens: tuple[Token, ...] = ()  # What the sequence goes on with, in order.
    branches: tuple[Token, ...] = ()  # Instead, rivals for its next token: see `num_branches`.
    prompt_logprobs: tuple[Token, ...] = ()
    pooling_rows: NDArray[np.float32] | None = None
    error: Exception | None = None  # Its logits were unusable. The other inputs are unharmed.


@dataclass(frozen=True, slots=True)
class StepOutput:
    outputs: list[RunnerOutput]  # One for each input.
    token_ids: list[int] = field(default_factory=list)  # One for each continuation.
    # By index, the whole output of each continuation that has logprobs or an error.
    details: Mapping[int, RunnerOutput] = field(default_factory=dict)
    # By index, the part of a draft that was accepted. The continuation's own token comes after it.
    accepted: Mapping[int, tuple[Token, ...]] = field(default_factory=dict)

    def of_continuation(self, index: int) -> RunnerOutput:
        return self.details.get(index) or RunnerOutput((Token(self.token_ids[index]),))


class Runner(Protocol):
    def copy_blocks(self, copy: BlockCopy) -> None: ...

    def execute_model(
        self, inputs: list[RunnerInput], continuations: Continuations = NO_CONTINUATIONS
    ) -> StepOutput:
        """If it raises, running the same rows again must be harmless. They then come as inputs."""
