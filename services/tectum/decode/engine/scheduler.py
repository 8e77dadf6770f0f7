"""Decides what runs in each step. docs/scheduler.md argues why every admitted request finishes.

A step is one pass over the live requests in their one order. Each takes what it needs from what
earlier ones left, and may take blocks and window room away from later ones.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from itertools import chain, takewhile
from operator import attrgetter

from tectum.decode.engine.block_tables import KvCacheManager
from tectum.decode.engine.embedding_window import EmbeddingWindow
from tectum.decode.engine.request import Request, RequestStatus, Sequence
from tectum.decode.engine.step import Chunk, SchedulingBudget, Step
from tectum.decode.engine.wait_reasons import WaitReason
from tectum.protocol.limits import DecodeLimits
from tectum.runtime.arithmetic import ceil_div

_order = attrgetter("order")
_RESIDENT = (
    RequestStatus.RESIDENT
)  # Looking a member up is slow enough to show in a step's planning.


class Scheduler:
    def __init__(
        self, limits: DecodeLimits, max_loras: int, kv: KvCacheManager, window: EmbeddingWindow
    ) -> None:
        self._limits = limits
        self._max_loras = max_loras
        self._kv = kv
        self._window = window
        # All three are sorted. Only active requests hold anything, and only they are visited in
        # every step. The other two lists are read from the head, so their length costs nothing.
        self._active: list[Request] = []
        self._queued: list[Request] = []
        self._parked: list[Request] = []  # Apart, so that text need not queue behind media.
        self._closed_by: WaitReason | None = None
        self.preemptions: Counter[str] = Counter()

    def add(self, request: Request) -> None:
        insort(self._queued, request, key=_order)

    def remove(self, request: Request) -> None:
        """The one release path, whatever the ending and whatever the request holds."""
        for requests in (self._active, self._queued, self._parked):
            if (index := _index_in(requests, request)) is not None:
                del requests[index]
        self._window.release(request)
        self._kv.free(request, request.tables)

    def wait_reason(self, request: Request) -> WaitReason | None:
        """Why the request had no work in the last step."""
        if _index_in(self._parked, request) is not None:
            return WaitReason.EMBEDDING_WINDOW
        if _index_in(self._queued, request) is not None:
            return self._closed_by
        return request.wait

    def wait_reasons(self) -> Iterator[tuple[Request, WaitReason | None]]:
        yield from ((request, request.wait) for request in self._active)
        yield from ((request, self._closed_by) for request in self._queued)
        yield from ((request, WaitReason.EMBEDDING_WINDOW) for request in self._parked)

    def schedule(self) -> Step:
        step = Step()
        decodes = sum(len(r.sequences) for r in self._active if r.decoding and not r.paused)
        limits = self._limits
        budget = SchedulingBudget(
            limits.max_num_batched_tokens, limits.seq_slots, self._max_loras, decodes
        )
        for request in self._in_order(budget):
            try:
                outcome = self._place(request, budget)
            except Exception as error:
                step.failures.append((request, error))
                continue
            if isinstance(outcome, list):
                request.wait = None
                step.work[request] = outcome
            else:
                request.wait = outcome
                step.waits[outcome] += 1

        self._closed_by = budget.closed
        if budget.closed and self._queued:
            step.waits[budget.closed] += len(self._queued)
        if self._parked:
            step.waits[WaitReason.EMBEDDING_WINDOW] += len(self._parked)
        if budget.window_closed:
            self._park_those_without_room()
        step.tokens = limits.max_num_batched_tokens - budget.tokens
        step.copies = self._kv.pending_copies
        self._kv.pending_copies = []
        return step

    def commit(self, request: Request, chunks: list[Chunk]) -> None:
        """Record that the request's chunks ran."""
        for chunk in chunks:
            self._kv.mark_computed(chunk.sequence, chunk.end)
        if request.decoding:
            return
        lead, *others = request.sequences
        request.furthest_row = max(request.furthest_row, lead.num_computed_tokens)
        self._window.free_passed(request)
        if request.forks_again and lead.num_computed_tokens == request.prompt_length:
            request.forks_again = False
            for other in others:
                self._kv.fork(lead, other)
        request.decoding = chunks[0].samples or request.next_prefill() is None

    def finish_sequence(self, request: Request, sequence: Sequence) -> None:
        if request.forks_again and sequence is request.sequences[0]:
            self._window.release(request)  # The next sequence starts the prompt again.
        self._kv.free(request, [sequence])
        request.sequences.remove(sequence)
        request.decoding = bool(request.sequences) and request.next_prefill() is None

    def _in_order(self, budget: SchedulingBudget) -> Iterator[Request]:
        """Merge the three lists. A waiting request becomes active when its turn comes."""
        active, queued, parked = self._active, self._queued, self._parked
        index = 0
        while True:
            lane = None
            if not budget.closed:
                if parked and not budget.window_closed:
                    lane = parked
                if queued and (lane is None or queued[0].order < lane[0].order):
                    lane = queued
            if lane and (index == len(active) or lane[0].order < active[index].order):
                active.insert(index, lane.pop(0))
            elif index == len(active):
                return
            yield active[index]
            index += 1

    def _park_those_without_room(self) -> None:
        active = []
        for request in self._active:
            if request.wait is WaitReason.EMBEDDING_WINDOW and request.status is RequestStatus.NEW:
                self._preempt(request)
                insort(self._parked, request, key=_order)
            else:
                active.append(request)
        self._active = active

    def _place(self, request: Request, budget: SchedulingBudget) -> list[Chunk] | WaitReason:
        if request.paused:
            self._window.release(request)
            budget.paused.append(request)
            return WaitReason.CLIENT
        if request.awaits_grammar:
            return WaitReason.GRAMMAR
        if request.decoding:
            budget.decodes_ahead -= len(request.sequences)
        if request.status is not _RESIDENT:
            if budget.closed:
                return budget.closed
            if request.status is not RequestStatus.NEW and not self._resume(request, budget):
                return budget.close(WaitReason.KV_BLOCKS)
        if request.decoding:
            return self._place_decode(request, budget)
        outcome = self._place_prefill(request, budget)
        if isinstance(outcome, list) or request.status is RequestStatus.PREEMPTED:
            budget.promised_blocks += self._kv.blocks_to_catch_up(request)
        return outcome

    def _place_decode(self, request: Request, budget: SchedulingBudget) -> list[Chunk] | WaitReason:
        count, adapter = len(request.sequences), request.plan.adapter
        if refusal := budget.refusal(adapter, count):
            return budget.close(refusal)
        chunks, can_append = [], self._kv.can_append
        for sequence in request.sequences:
            end = sequence.length
            if not (can_append(sequence) or self._make_writable(request, sequence, end, budget)):
                return budget.close(WaitReason.KV_BLOCKS)
            chunks.append(Chunk(sequence, end - 1, end, samples=True))
        budget.spend(adapter, count, count)
        return chunks

    def _place_prefill(
        self, request: Request, budget: SchedulingBudget
    ) -> list[Chunk] | WaitReason:
        adapter = request.plan.adapter
        sequence, goal = self._skip_cached_rows(request)
        next_block = sequence.num_computed_tokens // self._kv.block_size
        can_follow = (
            next_block + 1
        ) * self._kv.block_size < goal and not request.prompt_logprob_rows
        if can_follow and sequence.block_hashes[next_block] in budget.blocks_being_filled:
            # It takes a slot, so that a crowd with one prefix does not all become active at once.
            if refusal := budget.refusal(adapter, 1):
                return budget.close(refusal)
            budget.spend(adapter, 1, 0)
            return WaitReason.SHARED_PREFIX

        chunk = self._rows_with_embeddings(request, sequence, goal, budget)
        if isinstance(chunk, WaitReason):
            return chunk
        if refusal := budget.refusal(adapter, 1):
            return budget.close(refusal)
        if sequence is not request.cross:
            chunk.end = min(chunk.end, chunk.start + budget.prefill_tokens())
            if chunk.end <= chunk.start:
                return budget.close(WaitReason.TOKEN_BUDGET)
            chunk.samples = chunk.end == sequence.length
        if request.status is RequestStatus.NEW and not self._would_fit(request, budget):
            return budget.close(WaitReason.KV_BLOCKS)
        if not self._make_writable(request, sequence, chunk.end, budget):
            return budget.close(WaitReason.KV_BLOCKS)

        request.status = RequestStatus.RESIDENT
        budget.spend(adapter, 1, 0 if sequence is request.cross else chunk.end - chunk.start)
        budget.blocks_being_filled.update(sequence.block_hashes[next_block : next_block + 1])
        return [chunk]

    def _skip_cached_rows(self, request: Request) -> tuple[Sequence, int]:
        self._kv.reuse_cached(request.cross, request.cross.length)
        prefill = request.next_prefill()
        assert prefill is not None
        sequence, goal = prefill
        if sequence is not request.cross:
            # The last row always runs: it gives the logits, or the block that forks copy.
            # So do rows whose logprobs are wanted.
            unscored = request.prompt_logprob_rows
            self._kv.reuse_cached(sequence, unscored.start if unscored else goal - 1)
            if (
                not sequence.output_token_ids
                and sequence.num_computed_tokens > request.furthest_row
            ):
                request.cached_tokens += sequence.num_computed_tokens - request.furthest_row
                request.furthest_row = sequence.num_computed_tokens
        self._window.free_passed(request)
        return sequence, goal

    def _rows_with_embeddings(
        self, request: Request, sequence: Sequence, goal: int, budget: SchedulingBudget
    ) -> Chunk | WaitReason:
        """Reserve window room, and return the longest chunk that lacks no embedding."""
        self._reserve_window(request, budget)
        media, missing = self._window.arrived(request)
        if missing:
            reserved = self._window.holds(request)
            if not reserved and request.status is RequestStatus.NEW:
                return WaitReason.EMBEDDING_WINDOW
            if missing.start <= request.cursor:
                return WaitReason.ENCODER if reserved else WaitReason.EMBEDDING_WINDOW
        if sequence is request.cross:  # One whole unit at a time.
            size = self._kv.block_size
            end = ceil_div(media[0][0].end + sequence.length, size) * size
            return Chunk(sequence, sequence.num_computed_tokens, end, embeddings=(media[0],))
        end = min(goal, missing.start) if missing else goal
        return Chunk(sequence, sequence.num_computed_tokens, end, embeddings=tuple(media))

    def _reserve_window(self, request: Request, budget: SchedulingBudget) -> None:
        window = self._window
        while not budget.window_closed and (span := window.next_unreserved(request)):
            # Only the very next unit is worth throwing another request's embeddings away.
            if not window.holds(request):
                for later in self._last_first_after(request):
                    if window.has_room(span):
                        break
                    while window.holds(later) and not window.has_room(span):
                        window.revoke_last(later)
            if window.has_room(span):
                window.reserve(request, span)
            else:
                budget.window_closed = True

    def _resume(self, request: Request, budget: SchedulingBudget) -> bool:
        if not self._would_fit(request, budget):
            return False
        if request.status is RequestStatus.SWAPPED:
            if not self._make_room(request, len(self._kv.blocks_of(request)), budget):
                return False
            self._kv.swap_in(request)
        return True

    def _would_fit(self, request: Request, budget: SchedulingBudget) -> bool:
        """Starting what has no room for its own prompt would only waste the work."""
        short = self._kv.blocks_to_catch_up(request) + budget.promised_blocks
        short -= self._kv.pool.available
        victims = self._victims(request, budget)
        while short > 0 and (victim := next(victims, None)):
            short -= len(self._kv.blocks_of(victim))
        return short <= 0

    def _make_writable(
        self, request: Request, sequence: Sequence, end: int, budget: SchedulingBudget
    ) -> bool:
        if count := self._kv.blocks_to_write(sequence, end):
            if not self._make_room(request, count, budget):
                return False
            self._kv.prepare_write(request, sequence, end)
        return True

    def _make_room(self, request: Request, count: int, budget: SchedulingBudget) -> bool:
        victims = self._victims(request, budget)
        while self._kv.pool.available < count:
            victim = next(victims, None)
            if victim is None:
                return False
            budget.close(WaitReason.KV_BLOCKS)
            self._preempt(victim)
        return True

    def _victims(self, request: Request, budget: SchedulingBudget) -> Iterator[Request]:
        """Whose blocks the request may take. None of them has work in this step yet."""
        for other in chain(budget.paused, self._last_first_after(request)):
            if other.status is not RequestStatus.SWAPPED and any(
                t.block_table for t in other.tables
            ):
                yield other

    def _last_first_after(self, request: Request) -> Iterator[Request]:
        return takewhile(lambda other: other is not request, reversed(self._active))

    def _preempt(self, request: Request) -> None:
        self._window.release(request)
        if request.status is RequestStatus.RESIDENT:
            if len(self._kv.blocks_of(request)) <= self._kv.swap.available:
                self.preemptions["swap"] += 1
                self._kv.swap_out(request)
                return
            self.preemptions["recompute"] += 1
            request.status = RequestStatus.PREEMPTED
        # One that has not run since it was last here holds only cached blocks, and loses no work.
        self._kv.free(request, request.tables)
        request.decoding = False
        request.forks_again = len(request.sequences) > 1
        if request.status is RequestStatus.NEW:
            request.cached_tokens = request.furthest_row = 0

    def check(self) -> None:
        """Assert that only active requests hold anything, and that the books balance."""
        self._kv.check(self._active)
        self._window.check()
        assert not any(map(self._window.holds, chain(self._queued, self._parked)))


def _index_in(requests: list[Request], request: Request) -> int | None:
    index = bisect_left(requests, request.order, key=_order)
    return index if index < len(requests) and requests[index] is request else None
