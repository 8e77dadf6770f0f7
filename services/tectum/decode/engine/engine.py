"""The life of a request in the decode service: admission, steps, and its one ending.

The model, the clock and the receiver of events are arguments, so a simulator can drive all of it.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tectum.decode.engine.beam_search import BeamSearch
from tectum.decode.engine.block_tables import KvCacheManager, Move
from tectum.decode.engine.embedding_window import Embedding, EmbeddingWindow
from tectum.decode.engine.events import Ended, Event, PromptLogprobs, Tokens
from tectum.decode.engine.request import REMEDIES, GrammarMatcher, Request
from tectum.decode.engine.scheduler import Scheduler
from tectum.decode.engine.step import Chunk, Step
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.plan import Plan
from tectum.protocol.sampling import ChoiceToken, Sampling, Token, finish_after
from tectum.runtime.errors import (
    InvalidRequest,
    Overloaded,
    RequestError,
    Unavailable,
    as_request_error,
)

SECONDS_PER_PRIORITY = 10.0
ASK_AGAIN_SECONDS = 1.0


class Scores(Protocol):
    """The model's opinion of one sequence's next token."""

    def shaped(
        self,
        sampling: Sampling,
        prompt: NDArray[np.int32],
        generated: list[int],
        matcher: GrammarMatcher | None,
    ) -> "Scores":
        """With penalties, biases and the grammar applied to what `draw` may choose."""

    def draw(self, sampling: Sampling, choice: int, position: int) -> Token: ...

    def best(self, sampling: Sampling, count: int) -> list[Token]: ...


class Runner(Protocol):
    def move(self, move: Move) -> None: ...

    def forward(self, chunks: list[Chunk]) -> Sequence[Scores]:
        """Compute the chunks, and score those that sample. Running one again must be harmless."""


@dataclass(frozen=True, slots=True)
class EngineConfig:
    limits: DecodeLimits
    num_swap_blocks: int
    max_queued_requests: int
    max_queued_bytes: int
    max_wait: float
    max_loras: int = 1
    max_unread_tokens: int = 1024


@dataclass(slots=True)
class _Live:
    request: Request
    beams: BeamSearch | None
    progress_at: float
    unread_tokens: int = 0


class Engine:
    def __init__(
        self,
        config: EngineConfig,
        runner: Runner,
        clock: Callable[[], float],
        emit: Callable[[Event], None],
    ) -> None:
        limits = config.limits
        self.config = config
        self.kv = KvCacheManager(limits.block_size, limits.num_blocks, config.num_swap_blocks)
        self.window = EmbeddingWindow(limits.window_bytes, emit)
        self.scheduler = Scheduler(limits, config.max_loras, self.kv, self.window)
        self.running: Mapping[Request, list[Chunk]] = {}  # The work of the latest step.
        self.admitted = 0
        self.prompt_tokens = {"hit": 0, "miss": 0}
        self._runner = runner
        self._clock = clock
        self._emit = emit
        self._live: OrderedDict[int, _Live] = OrderedDict()  # Longest without progress first.
        self._plan_bytes = 0
        self._ask_again_at = 0.0

    @property
    def live_count(self) -> int:
        return len(self._live)

    @property
    def requests(self) -> list[Request]:
        return [live.request for live in list(self._live.values())]

    def request(self, request_id: int) -> Request | None:
        live = self._live.get(request_id)
        return live.request if live else None

    def progress_at(self, request_id: int) -> float | None:
        live = self._live.get(request_id)
        return live.progress_at if live else None

    def add(
        self,
        request_id: int,
        plan: Plan,
        sampling: Sampling,
        priority: int = 0,
        resumed: Mapping[int, list[int]] | None = None,
    ) -> None:
        """Admit a request, or end it at once with the reason.

        `resumed` has the tokens so far of each unfinished choice, if another pod began it.
        """
        try:
            self.config.limits.check(plan, sampling)
            self._check_queue(plan)
            now = self._clock()
            order = now + priority * SECONDS_PER_PRIORITY
            request = Request(request_id, plan, sampling, order, self.config.limits)
            if resumed:
                _check_resumed(resumed, sampling)
                request.resume(resumed)
        except Exception as error:
            self._emit(Ended(request_id, as_request_error(error, "admitting the request")))
            return
        beams = BeamSearch(sampling) if sampling.use_beam_search else None
        self._live[request_id] = _Live(request, beams, now)
        self._plan_bytes += plan.nbytes + len(sampling.grammar)
        self.scheduler.add(request)
        self.admitted += 1

    def _check_queue(self, plan: Plan) -> None:
        config = self.config
        if len(self._live) >= config.limits.seq_slots + config.max_queued_requests:
            raise Overloaded(
                f"the queue is full: {len(self._live)} requests are live, and at most "
                f"{config.limits.seq_slots} may run while {config.max_queued_requests} wait "
                "(--max-queued-requests)"
            )
        if self._live and self._plan_bytes + plan.nbytes > config.max_queued_bytes:
            raise Overloaded(
                f"the queue is full: its prompts would hold {self._plan_bytes + plan.nbytes} "
                f"bytes, over the limit of {config.max_queued_bytes} (--max-queued-bytes)"
            )

    def abort(self, request_id: int, error: RequestError | None = None) -> None:
        if live := self._live.get(request_id):
            self._end(live.request, error)

    def stop_choice(self, request_id: int, choice: int) -> None:
        """End one choice, because the gateway found its stop string."""
        live = self._live.get(request_id)
        if live is None or live.beams:
            return
        request = live.request
        for sequence in request.sequences:
            if sequence.choice == choice and sequence.output_token_ids:
                self.scheduler.finish_sequence(request, sequence)
                break
        if not request.sequences:
            self._end(request, None)

    def mark_read(self, request_id: int, tokens: int) -> None:
        if live := self._live.get(request_id):
            self._count_unread(live, -tokens)

    def deliver(self, ticket: int, embedding: Embedding) -> None:
        if request := self.window.deliver(ticket, embedding):
            self._note_progress(request)

    def set_grammar(self, request_id: int, matcher: GrammarMatcher) -> None:
        if live := self._live.get(request_id):
            for sequence in live.request.sequences:
                sequence.matcher = matcher.copy()
                for token_id in sequence.output_token_ids:
                    sequence.matcher.accept(token_id)
            live.request.awaits_grammar = False
            self._note_progress(live.request)

    def wake_at(self) -> float | None:
        """When `step` must be called even if nothing else happens."""
        if not self._live:
            return None
        expiry = next(iter(self._live.values())).progress_at + self.config.max_wait
        return min(expiry, self._ask_again_at) if self.window.awaits_units else expiry

    def step(self, before_running: Callable[[Step], None] = lambda _: None) -> Step:
        """Plan and run one step. If it has no work and no failures, wait for an event."""
        self._handle_timers()
        step = self.scheduler.schedule()
        self.running = step.work
        before_running(step)
        for move in step.moves:
            try:
                self._runner.move(move)
            except Exception as error:
                step.failures.append((move.request, error))
                step.work.pop(move.request, None)
        for request, scores in self._forward(step.work, step.failures).items():
            try:
                self._advance(request, step.work[request], scores)
            except Exception as error:
                step.failures.append((request, error))
        for request, cause in step.failures:
            self.abort(request.id, as_request_error(cause, "generating"))
        return step

    def _handle_timers(self) -> None:
        now, max_wait = self._clock(), self.config.max_wait
        while self._live:
            oldest = next(iter(self._live.values()))
            if now < oldest.progress_at + max_wait:
                break
            reason = self.scheduler.wait_reason(oldest.request)
            cause = f", waiting on {reason}: {REMEDIES[reason]}" if reason else ""
            message = f"the request made no progress for {max_wait:g} s (--max-wait){cause}"
            self._end(oldest.request, Unavailable(message))
        # Eviction, a lost encoder and a failed fetch need no paths of their own: all end here.
        if now >= self._ask_again_at:
            self.window.ask_again()
            self._ask_again_at = now + ASK_AGAIN_SECONDS

    def _forward(
        self, work: dict[Request, list[Chunk]], failures: list[tuple[Request, Exception]]
    ) -> dict[Request, list[Scores]]:
        """Run a batch. If it fails, halve it until the culprits stand alone."""
        if not work:
            return {}
        try:
            scores = iter(self._runner.forward([*itertools.chain.from_iterable(work.values())]))
        except Exception as error:
            items = list(work.items())
            if len(items) == 1:
                failures.append((items[0][0], error))
                return {}
        else:
            return {
                request: [next(scores) for chunk in chunks if chunk.samples]
                for request, chunks in work.items()
            }
        first, second = dict(items[: len(items) // 2]), dict(items[len(items) // 2 :])
        return self._forward(first, failures) | self._forward(second, failures)

    def _advance(self, request: Request, chunks: list[Chunk], scores: list[Scores]) -> None:
        self.scheduler.commit(request, chunks)
        self._note_progress(request)
        if scored := chunks[0].prompt_scores:
            request.prompt_logprob_rows = request.prompt_logprob_rows[len(scored) :]
            self._emit(PromptLogprobs(request.id, scored))
        if not scores:
            return
        live = self._live[request.id]
        if are_first := not request.sequences[0].output_token_ids:
            self.prompt_tokens["hit"] += request.cached_tokens
            self.prompt_tokens["miss"] += request.prompt_length - request.cached_tokens
        if live.beams:
            tokens = self._extend_beams(request, live.beams, scores)
        else:
            tokens = self._extend_choices(request, scores)
        if tokens:
            self._emit(Tokens(request.id, tokens, request.cached_tokens, are_first))
            self._count_unread(live, len(tokens))
        if not request.sequences:
            self._end(request, None)

    def _extend_choices(self, request: Request, scores: list[Scores]) -> list[ChoiceToken]:
        sampling, lead = request.sampling, request.sequences[0]
        if not lead.output_token_ids:
            request.sequences += [self.kv.fork(lead, lead.copy(i)) for i in range(1, sampling.n)]
            scores = scores * sampling.n
        tokens, finished = [], []
        for sequence, row in zip(request.sequences, scores, strict=True):
            if sampling.needs_logits_processors:
                row = row.shaped(
                    sampling, request.plan.token_ids, sequence.output_token_ids, sequence.matcher
                )
            token = row.draw(sampling, sequence.choice, sequence.length)
            request.append(sequence, token.id)
            finish = finish_after(token.id, len(sequence.output_token_ids), sampling)
            tokens.append(ChoiceToken(sequence.choice, token, finish))
            if finish:
                finished.append(sequence)
            elif sequence.matcher:
                sequence.matcher.accept(token.id)
        for sequence in finished:
            self.scheduler.finish_sequence(request, sequence)
        return tokens

    def _extend_beams(
        self, request: Request, beams: BeamSearch, scores: list[Scores]
    ) -> list[ChoiceToken]:
        candidates = [row.best(request.sampling, beams.candidates_per_beam) for row in scores]
        survivors = beams.advance(candidates)
        parents = request.sequences
        request.sequences = [self.kv.fork(parents[i], parents[i].copy(0)) for i, _ in survivors]
        self.kv.free(request, parents)
        for sequence, (_, token) in zip(request.sequences, survivors, strict=True):
            request.append(sequence, token.id)
        return [] if survivors else beams.results()

    def _count_unread(self, live: _Live, tokens: int) -> None:
        live.unread_tokens = max(0, live.unread_tokens + tokens)  # Some may be another pod's.
        live.request.paused = live.unread_tokens >= self.config.max_unread_tokens

    def _note_progress(self, request: Request) -> None:
        self._live[request.id].progress_at = self._clock()
        self._live.move_to_end(request.id)

    def _end(self, request: Request, error: RequestError | None) -> None:
        del self._live[request.id]
        self._plan_bytes -= request.plan.nbytes + len(request.sampling.grammar)
        self.scheduler.remove(request)
        self._emit(Ended(request.id, error))


def _check_resumed(resumed: Mapping[int, list[int]], sampling: Sampling) -> None:
    unfinished = all(
        c < sampling.n and 0 < len(ids) < sampling.max_tokens for c, ids in resumed.items()
    )
    if sampling.use_beam_search or sampling.prompt_logprobs is not None or not unfinished:
        raise InvalidRequest("only choices that were begun and not finished can be resumed")
