"""The life of a request in the decode service: admission, steps, and its one ending.

This is vLLM's EngineCore. The model runner, the clock and the receiver of events are arguments, so
a simulator can drive all of it.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tectum.decode.engine.block_tables import KvCacheManager
from tectum.decode.engine.config import EngineConfig
from tectum.decode.engine.embedding_window import EmbeddingWindow
from tectum.decode.engine.events import Ended, Event, PromptLogprobs, Tokens
from tectum.decode.engine.output_processor import OutputProcessor
from tectum.decode.engine.request import GrammarMatcher, Request
from tectum.decode.engine.runner_api import Embedding, Runner, RunnerInput, RunnerOutput
from tectum.decode.engine.scheduler import Scheduler
from tectum.decode.engine.step import Chunk, Step
from tectum.decode.engine.step_inputs import runner_input
from tectum.decode.engine.wait_reasons import REMEDIES
from tectum.protocol.plan import Plan
from tectum.protocol.sampling import Sampling
from tectum.runtime.errors import (
    InvalidRequest,
    Overloaded,
    RequestError,
    Unavailable,
    as_request_error,
)

# Priority shifts a request's arrival time, so urgent ones overtake it only for a bounded while.
SECONDS_PER_PRIORITY = 10.0
ASK_AGAIN_SECONDS = 1.0


@dataclass(slots=True)
class _LiveRequest:
    request: Request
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
        self._output_processor = OutputProcessor(self.scheduler, self.kv)
        self._runner = runner
        self._clock = clock
        self._emit = emit
        # The request that has gone longest without progress comes first.
        self._live: OrderedDict[int, _LiveRequest] = OrderedDict()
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
        self._live[request_id] = _LiveRequest(request, progress_at=now)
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
        if live is None or live.request.beam_search:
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
        """Start a request whose grammar has been compiled. A resumed one has tokens already."""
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
        """Schedule and run one step. After one with no work and no failures, wait for an event."""
        self._handle_timers()
        step = self.scheduler.schedule()
        self.running = step.work
        before_running(step)
        # Whatever goes wrong from here on ends only the request that it went wrong for.
        for request, copy in step.copies:
            try:
                self._runner.copy_blocks(copy)
            except Exception as error:
                step.failures.append((request, error))
                step.work.pop(request, None)
        inputs = {}
        for request, chunks in step.work.items():
            try:
                inputs[request] = [runner_input(request, chunk) for chunk in chunks]
            except Exception as error:
                step.failures.append((request, error))
        for request, outputs in self._execute(inputs, step.failures).items():
            try:
                self._update_from_output(request, step.work[request], outputs)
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
        # Asking again is the one remedy for an evicted unit, a lost encoder and a failed fetch.
        if now >= self._ask_again_at:
            self.window.ask_again()
            self._ask_again_at = now + ASK_AGAIN_SECONDS

    def _execute(
        self, inputs: dict[Request, list[RunnerInput]], failures: list[tuple[Request, Exception]]
    ) -> dict[Request, list[RunnerOutput]]:
        """Run a batch. If it fails, halve it until the requests at fault stand alone."""
        if not inputs:
            return {}
        batch = [item for items in inputs.values() for item in items]
        try:
            outputs = iter(self._runner.execute_model(batch))
        except Exception as error:
            if len(inputs) == 1:
                (request,) = inputs
                failures.append((request, error))
                return {}
        else:
            return {request: [next(outputs) for _ in items] for request, items in inputs.items()}
        # The halves run outside the handler, whose traceback holds the failed batch's tensors.
        pairs = list(inputs.items())
        first, second = dict(pairs[: len(pairs) // 2]), dict(pairs[len(pairs) // 2 :])
        return self._execute(first, failures) | self._execute(second, failures)

    def _update_from_output(
        self, request: Request, chunks: list[Chunk], outputs: list[RunnerOutput]
    ) -> None:
        """A request's work in a step is one prefill chunk, or one decode for each sequence."""
        self.scheduler.commit(request, chunks)
        self._note_progress(request)
        if logprobs := outputs[0].prompt_logprobs:
            request.prompt_logprob_rows = request.prompt_logprob_rows[len(logprobs) :]
            self._emit(PromptLogprobs(request.id, logprobs))
        if not chunks[0].samples:
            return
        are_first = not request.sequences[0].output_token_ids
        if are_first:
            self.prompt_tokens["hit"] += request.cached_tokens
            self.prompt_tokens["miss"] += request.prompt_length - request.cached_tokens
        for output in outputs:
            if output.error:
                raise output.error
        if tokens := self._output_processor.process(request, outputs):
            self._emit(Tokens(request.id, tokens, request.cached_tokens, are_first))
            self._count_unread(self._live[request.id], len(tokens))
        if not request.sequences:
            self._end(request, None)

    def _count_unread(self, live: _LiveRequest, tokens: int) -> None:
        # After a failover, the gateway also acknowledges tokens that the earlier pod sent.
        live.unread_tokens = max(0, live.unread_tokens + tokens)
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
    are_unfinished = all(
        choice < sampling.n and 0 < len(token_ids) < sampling.max_tokens
        for choice, token_ids in resumed.items()
    )
    if sampling.use_beam_search or sampling.prompt_logprobs is not None or not are_unfinished:
        raise InvalidRequest("only choices that were begun and not finished can be resumed")
