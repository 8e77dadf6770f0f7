"""Admission: whether a request could finish on an idle server.

The gateway checks with the limits that the pods advertise, before anything is encoded. Decode
checks again, because its scheduler's guarantee of progress rests on it.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from tectum.protocol.plan import Plan, Unit
from tectum.protocol.sampling import Sampling
from tectum.runtime.arithmetic import ceil_div
from tectum.runtime.errors import CONTEXT_LENGTH_IS, ContextLengthExceeded, InvalidRequest


@dataclass(frozen=True, slots=True)
class DecodeLimits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    num_blocks: int
    window_bytes: int
    cross_packing: int = 1  # How many cross-attention keys fit in the room of one token.
    state_blocks: int = 0  # The blocks that one recurrent state takes, if the model has any.
    sliding_window: int = 0  # In tokens, if the model has layers that attend to only so many.
    sliding_blocks: int = 0  # The blocks that those layers take for each `block_size` tokens.
    # A unit's tokens attend to each other both ways, so they must all be computed in one step.
    bidirectional_spans: bool = False
    can_pool: bool = True  # False for a pod of a release that served no embeddings.

    @property
    def seq_slots(self) -> int:
        """Sequences in one step. Each needs a token, so the token budget bounds them too."""
        return min(self.max_num_seqs, self.max_num_batched_tokens)

    def blocks_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.block_size)

    def cross_blocks(self, unit: Unit) -> int:
        return ceil_div(unit.rows, self.block_size * self.cross_packing)

    def longest_chunk(self, longest_span: int) -> int:
        """The most rows of one sequence in a step."""
        return max(self.max_num_batched_tokens, longest_span if self.bidirectional_spans else 0)

    def blocks_for_sequences(self, prompt: int, length: int, n: int, longest_span: int) -> int:
        """The most that `n` sequences of `length` rows ever hold, if they fork from one prompt."""
        shared, rest = divmod(prompt, self.block_size)
        blocks = shared + n * self.blocks_for(rest + length - prompt)
        blocks += self.blocks_for_windows(prompt, length, n, self.longest_chunk(longest_span))
        blocks += blocks_for_states(self.state_blocks, n)
        if self.bidirectional_spans and longest_span:
            # For a moment's use, to copy the blocks in which a cache hit has ended with a unit.
            blocks += 1 + self.sliding_blocks
        return blocks

    def blocks_for_windows(self, prompt: int, length: int, n: int, chunk: int) -> int:
        """The same for the sliding layers alone, while one sequence computes `chunk` rows."""
        shared, rest = divmod(prompt, self.block_size)
        own = self.blocks_for(rest + length - prompt)
        window = self.blocks_for(self.sliding_window - 1) + 1  # Wherever in a block it begins.
        between_steps = min(n * window, min(shared, window) + n * min(own, window))
        in_a_step = between_steps + self.blocks_for(chunk - 1)
        return min(shared + n * own, in_a_step) * self.sliding_blocks

    def default_max_tokens(self, plan: Plan, n: int) -> int:
        """The context left after the prompt, or less where the KV cache holds less for `n`."""
        choices = range(1, self.max_model_len - len(plan.token_ids) + 1)
        fitting = bisect_right(choices, self.num_blocks, key=self._blocks_by_max_tokens(plan, n))
        return max(1, fitting)

    def check(self, plan: Plan, sampling: Sampling) -> None:
        prompt = len(plan.token_ids)
        if sampling.pooling and not self.can_pool:
            raise InvalidRequest("the decode pod is of a release that does not pool")
        if prompt == 0:
            raise InvalidRequest("the prompt has no tokens")
        check_prompt_length(prompt, self.max_model_len)
        if prompt + sampling.max_tokens > self.max_model_len:
            raise _overflow(
                self.max_model_len,
                f"the prompt's {prompt} tokens and max_tokens={sampling.max_tokens} come to "
                f"{prompt + sampling.max_tokens}",
            )
        if sampling.n > self.seq_slots:
            by_seqs = self.seq_slots == self.max_num_seqs
            raise InvalidRequest(
                f"n={sampling.n} is over the limit of {self.seq_slots} sequences in a step "
                f"({'--max-num-seqs' if by_seqs else '--max-num-batched-tokens'})"
            )
        blocks = self._blocks_by_max_tokens(plan, sampling.n)(sampling.max_tokens)
        if blocks > self.num_blocks:
            raise InvalidRequest(
                f"a prompt of {prompt} tokens with n={sampling.n} and "
                f"max_tokens={sampling.max_tokens} can need {blocks} KV blocks, over the "
                f"{self.num_blocks} in the cache (--kv-cache-memory-bytes)"
            )
        for unit in plan.units:
            check_unit_fits(unit, self.window_bytes, "--embedding-window-bytes")

    def _blocks_by_max_tokens(self, plan: Plan, n: int) -> Callable[[int], int]:
        """The most blocks that the request ever holds, as a function of its max_tokens."""
        prompt, longest_span = len(plan.token_ids), plan.longest_span
        cross = sum(map(self.cross_blocks, plan.cross_units))

        def blocks(max_tokens: int) -> int:
            # The last token is sampled but never fed back, so it takes no slot.
            length = prompt + max_tokens - 1
            return cross + self.blocks_for_sequences(prompt, length, n, longest_span)

        return blocks


def blocks_for_states(state_blocks: int, sequences: int) -> int:
    """Each sequence has a recurrent state, and room for its next.

    One more block is for a moment's use, to copy the KV block that a snapshot has kept.
    """
    return 2 * state_blocks * sequences + 1 if state_blocks else 0


def check_prompt_length(tokens: int, max_model_len: int, *, counted_all: bool = True) -> None:
    if tokens >= max_model_len:
        raise _overflow(
            max_model_len,
            f"the prompt has {'' if counted_all else 'at least '}{tokens} tokens, media "
            "included, which leaves no room for an answer",
        )


def _overflow(max_model_len: int, excess: str) -> ContextLengthExceeded:
    """LangChain looks for the code in the exception's text, which may hold only the message."""
    return ContextLengthExceeded(
        f"{CONTEXT_LENGTH_IS} {max_model_len} tokens (--max-model-len), but {excess} "
        f"({ContextLengthExceeded.openai_code})"
    )


def check_unit_fits(unit: Unit, limit: int, flag: str) -> None:
    if unit.nbytes > limit:
        raise InvalidRequest(
            f"one image, tile or frame has an embedding of {unit.nbytes} bytes, over the "
            f"limit of {limit} ({flag})"
        )
