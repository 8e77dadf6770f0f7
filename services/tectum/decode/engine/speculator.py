"""Adds drafts to a step that has been scheduled, and keeps the tokens that the runner accepted.

Drafts get only what the scheduler has left over, and give back their spare blocks as soon as the
step has run. So the scheduler knows nothing of them.
"""

from collections import Counter
from contextlib import suppress

import numpy as np

from tectum.decode.engine.block_tables import KvCacheManager
from tectum.decode.engine.config import SpeculativeConfig
from tectum.decode.engine.execution import Results, StepExecution
from tectum.decode.engine.ngrams import NgramProposer
from tectum.decode.engine.request import Request, Sequence
from tectum.decode.engine.runner_api import DraftRows, GrammarMask
from tectum.decode.engine.step import Chunk, Step
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.sampling import ChoiceToken, Token
from tectum.runtime.errors import InvalidRequest

# The fuller a step is, the more a wasted row costs beside a useful one. So a match must be longer
# by this many tokens, times the part of `max_step_rows` that other sequences take.
_CAUTION_IN_A_FULL_STEP = 16


class Speculator:
    def __init__(
        self,
        config: SpeculativeConfig,
        limits: DecodeLimits,
        kv: KvCacheManager,
        execution: StepExecution,
        counts: Counter[str],
    ) -> None:
        self._config = config
        self._max_rows = min(config.max_step_rows, limits.max_num_batched_tokens)
        self._kv = kv
        self._execution = execution
        self._counts = counts

    def add_drafts(self, step: Step) -> None:
        config = self._config
        if 2 * step.tokens > config.max_step_rows or not self._execution.continues_all(step.work):
            return
        crowding = _CAUTION_IN_A_FULL_STEP * (step.tokens - 1) // config.max_step_rows
        for request, chunks in list(step.work.items()):
            try:
                for chunk in chunks:
                    assert isinstance(chunk, Chunk)
                    self._add_draft(step, request, chunk.sequence, config.caution + crowding)
            except Exception as error:
                step.failures.append((request, error))
                del step.work[request]

    def keep_accepted(self, request: Request, step: Step, results: Results) -> list[ChoiceToken]:
        """Append the accepted tokens of the request's drafts, and return them."""
        tokens = []
        for chunk in step.work[request]:
            assert isinstance(chunk, Chunk)
            if draft := step.drafts.get(chunk.sequence):
                accepted = results.accepted.get(chunk.sequence, ())
                self._keep(request, chunk, draft, accepted)
                step.rejected_tokens += len(draft.token_ids) - len(accepted)
                tokens += [ChoiceToken(chunk.sequence.choice, token, None) for token in accepted]
        return tokens

    def _keep(
        self, request: Request, chunk: Chunk, draft: DraftRows, accepted: tuple[Token, ...]
    ) -> None:
        """Afterwards the chunk is a plain decode of the last accepted row, ready for its commit."""
        sequence = chunk.sequence
        for token in accepted:
            request.append(sequence, token.id)
            if sequence.matcher:
                sequence.matcher.accept(token.id)
        chunk.start, chunk.end = sequence.length - 1, sequence.length
        self._kv.truncate(sequence, chunk.end)
        drafted = len(draft.token_ids)
        assert sequence.proposer
        sequence.proposer.note_outcome(len(accepted), drafted - len(accepted))
        self._counts.update(drafts=1, draft_tokens=drafted, accepted_tokens=len(accepted))

    def _add_draft(self, step: Step, request: Request, sequence: Sequence, caution: int) -> None:
        kv, end = self._kv, sequence.length
        # A sequence's last token is sampled but never fed back, so it is not drafted either.
        tokens_to_go = request.sampling.max_tokens - len(sequence.output_token_ids) - 1
        most = min(self._config.num_speculative_tokens, self._max_rows - step.tokens, tokens_to_go)
        while most > 0 and kv.blocks_to_write(sequence, end + most) > kv.pool.available:
            most -= 1
        if most <= 0:
            return
        token_ids, grammar_masks = self._propose(request, sequence, most, caution)
        if token_ids:
            rows = range(end, end + len(token_ids))
            kv.prepare_write(request, sequence, rows.stop)
            blocks = tuple(sequence.block_table[row // kv.block_size] for row in rows)
            step.drafts[sequence] = DraftRows(tuple(token_ids), blocks, tuple(grammar_masks))
            step.tokens += len(token_ids)

    def _propose(
        self, request: Request, sequence: Sequence, most: int, caution: int
    ) -> tuple[list[int], list[GrammarMask]]:
        """The tokens, and if there is a grammar, its mask after each of them."""
        sampling = request.sampling
        if sequence.proposer is None:
            sequence.proposer = NgramProposer(self._config, request.plan, sampling.max_tokens)
        sequence.proposer.catch_up(sequence.output_token_ids)
        token_ids: list[int] = []
        masks: list[GrammarMask] = []
        matcher = sequence.matcher
        # If the grammar cannot be followed, the request fails when it really gets that far.
        with suppress(InvalidRequest):
            mask = sequence.allowed_tokens()
            while len(token_ids) < most:
                token_id: int | None
                if mask is not None and np.count_nonzero(mask) == 1:
                    token_id = int(mask.argmax())
                else:
                    token_id = sequence.proposer.guess(token_ids, caution)
                    # A guess lengthens its own match by one, so each further guess needs one more
                    # token of the real match.
                    caution += 2
                if token_id is None or token_id in sampling.stop_token_ids:
                    break
                if matcher and mask is not None:
                    if token_id >= len(mask) or not mask[token_id]:
                        break
                    if not token_ids:
                        matcher = matcher.copy()
                    matcher.accept(token_id)
                    mask = matcher.allowed_tokens()
                    masks.append(mask)
                token_ids.append(token_id)
        return token_ids, masks
