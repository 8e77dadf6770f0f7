"""Decides what runs in each step: continuous batching, chunked prefill and preemption.

A step is one pass over the live requests in their one order. Each takes what it needs from what
earlier ones left, but not all that later ones want, and may take blocks and window room away from
later ones. docs/scheduler.md argues why every admitted request then finishes.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator
from itertools import chain, takewhile
from operator import attrgetter

from tectum.decode.engine.block_tables import KvCacheManager
from tectum.decode.engine.embedding_window import EmbeddingWindow
from tectum.decode.engine.fair_order import FairOrder
from tectum.decode.engine.pacing import PrefillPacer
from tectum.decode.engine.request import CrossTable, Request, RequestStatus, Sequence
from tectum.decode.engine.step import Chunk, CrossChunk, SchedulingBudget, Step, Work
from tectum.decode.engine.wait_reasons import WaitReason
from tectum.protocol.limits import DecodeLimits
from tectum.runtime.arithmetic import round_up

_order = attrgetter("order")
# Looking an enum's member up is slow enough to show when hundreds of requests are decoding.
_RESIDENT = RequestStatus.RESIDENT
# A request that waited for one of these in the last step is unlikely to use a slot in this one.
_HAS_NO_USE_FOR_A_SLOT = {
    WaitReason.CLIENT,
    WaitReason.EMBEDDING_WINDOW,
    WaitReason.ENCODER,
    WaitReason.GRAMMAR,
    WaitReason.KV_BLOCKS,
    WaitReason.LORA_SLOTS,
}


class Scheduler:
    def __init__(
        self,
        limits: DecodeLimits,
        max_loras: int,
        kv: KvCacheManager,
        window: EmbeddingWindow,
        pacer: PrefillPacer,
    ) -> None:
        self._limits = limits
        self._max_loras = max_loras
        self._kv = kv
        self._window = window
        self._pacer = pacer
        # All three lists are sorted. Only active requests hold anything, and only they are visited
        # in every step. The other two lists are read from the head, so their length costs nothing.
        self._active: list[Request] = []
        self._waiting: list[Request] = []
        # Requests that found no room in the embedding window wait apart from the others, so that
        # text does not queue behind media.
        self._waiting_for_window: list[Request] = []
        self._closed_by: WaitReason | None = None  # What stopped the last step from taking more.
        self._window_list_reason: WaitReason | None = None  # The same, for the other list.
        self._window_is_wanted = False  # In the last step, a request found no room in it.
        # The last step's decode of each request that has just one, and whose blocks are untouched.
        self._decodes: dict[Request, Chunk] = {}
        self.fair_order = FairOrder()
        self.preemptions: Counter[str] = Counter()

    def add(self, request: Request) -> None:
        insort(self._waiting, request, key=_order)
        self.fair_order.add(request)

    def remove(self, request: Request) -> None:
        """The one release path, whatever the ending and whatever the request holds."""
        for requests in (self._active, self._waiting, self._waiting_for_window):
            if (index := _index_in(requests, request)) is not None:
                del requests[index]
        self.fair_order.remove(request)
        self._decodes.pop(request, None)
        self._window.release(request)
        self._kv.free_all(request)

    def wait_reason(self, request: Request) -> WaitReason | None:
        """Why the request had no work in the last step."""
        if _index_in(self._waiting_for_window, request) is not None:
            return self._window_list_reason
        if _index_in(self._waiting, request) is not None:
            return self._closed_by
        return request.wait

    def wait_reasons(self) -> Iterator[tuple[Request, WaitReason | None]]:
        yield from ((request, request.wait) for request in self._active)
        yield from ((request, self._closed_by) for request in self._waiting)
        yield from ((request, self._window_list_reason) for request in self._waiting_for_window)

    def schedule(self) -> Step:
        step = Step()
        if self.fair_order.update():
            for requests in (self._active, self._waiting, self._waiting_for_window):
                requests.sort(key=_order)
        decodes = sum(len(r.sequences) for r in self._active if r.decoding and not r.paused)
        prefills = self._count_prefills()
        tokens = self._pacer.step_tokens(decodes, prefills)
        budget = SchedulingBudget(
            tokens=tokens,
            seq_slots=self._limits.seq_slots,
            lora_slots=self._max_loras,
            decodes_ahead=decodes,
            prefills=prefills,
        )
        for request in self._in_order(budget):
            # Most of a step is decodes that go on within their block, so those take a short cut.
            if chunk := self._decodes.get(request):
                end = chunk.sequence.length
                is_ready = end <= chunk.room and not request.paused
                if is_ready and budget.take_decode(request.plan.adapter):
                    chunk.start, chunk.end = end - 1, end
                    step.work[request] = [chunk]
                    continue
                del self._decodes[request]
            try:
                outcome = self._schedule_request(request, budget)
            except Exception as error:
                step.failures.append((request, error))
                continue
            if isinstance(outcome, list):
                request.wait = None
                step.work[request] = outcome
            else:
                request.wait = outcome
                step.waits[outcome] += 1
                step.passed_over.append(request)

        self._closed_by = budget.closed
        if budget.closed and self._waiting:
            step.waits[budget.closed] += len(self._waiting)
        step.window_was_full = budget.window_closed
        reason = WaitReason.EMBEDDING_WINDOW if budget.window_closed else budget.closed
        self._window_list_reason = reason
        if reason and self._waiting_for_window:
            step.waits[reason] += len(self._waiting_for_window)
        self._window_is_wanted = WaitReason.EMBEDDING_WINDOW in step.waits
        if budget.window_closed:
            self._set_aside_those_without_room()
        step.tokens = tokens + budget.overrun - budget.tokens
        step.has_prefill = budget.prefills < prefills
        step.copies = self._kv.pending_copies
        self._kv.pending_copies = []
        return step

    def commit(self, request: Request, chunks: Work) -> None:
        """Record that the request's chunks ran."""
        for chunk in chunks:
            if isinstance(chunk, CrossChunk):
                self._kv.cross.commit(request, chunk.table)
                self._window.free_passed(request)
                return
            self._kv.commit(request, chunk.sequence, chunk.end)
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

    def _count_prefills(self) -> int:
        active = (r for r in self._active if not r.decoding)
        count = sum(1 for request in active if request.wait not in _HAS_NO_USE_FOR_A_SLOT)
        if self._closed_by not in _HAS_NO_USE_FOR_A_SLOT:
            count += len(self._waiting)
        if self._window_list_reason not in _HAS_NO_USE_FOR_A_SLOT:
            count += len(self._waiting_for_window)
        return count

    def _in_order(self, budget: SchedulingBudget) -> Iterator[Request]:
        """Merge the three lists. A waiting request becomes active when its turn comes."""
        active = self._active
        if not (self._waiting or self._waiting_for_window):
            return iter(active)
        return self._merged(active, budget)

    def _merged(self, active: list[Request], budget: SchedulingBudget) -> Iterator[Request]:
        index = 0
        while True:
            queue = None if budget.closed else self._next_queue(budget)
            if queue and (index == len(active) or queue[0].order < active[index].order):
                active.insert(index, queue.pop(0))
            elif index == len(active):
                return
            yield active[index]
            index += 1

    def _next_queue(self, budget: SchedulingBudget) -> list[Request]:
        """Of the two waiting lists, the one whose head may start first. It may be empty."""
        waiting, for_window = self._waiting, self._waiting_for_window
        if budget.window_closed or not for_window:
            return waiting
        if waiting and waiting[0].order < for_window[0].order:
            return waiting
        return for_window

    def _set_aside_those_without_room(self) -> None:
        active = []
        for request in self._active:
            if request.wait is WaitReason.EMBEDDING_WINDOW and request.status is RequestStatus.NEW:
                self._preempt(request)
                insort(self._waiting_for_window, request, key=_order)
            else:
                active.append(request)
        self._active = active

    def _schedule_request(self, request: Request, budget: SchedulingBudget) -> Work | WaitReason:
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
            return self._schedule_decode(request, budget)
        self._kv.cross.reuse(request)
        if table := request.next_cross:
            outcome = self._schedule_cross_keys(request, table, budget)
        else:
            outcome = self._schedule_prefill(request, budget)
        # A prefill that is under way keeps a claim on the blocks that the rest of it will need.
        if isinstance(outcome, list) or request.status is RequestStatus.PREEMPTED:
            budget.promised_blocks += self._kv.blocks_to_catch_up(request)
        return outcome

    def _schedule_decode(self, request: Request, budget: SchedulingBudget) -> Work | WaitReason:
        adapter = request.plan.adapter
        if refusal := budget.refusal(adapter):
            return budget.close(refusal)
        sequences = request.sequences
        if len(sequences) > 1:
            share = self.fair_order.share(request, self._limits.seq_slots)
            sequences = request.next_decodes(budget.decode_slots(share))
        chunks: Work = []
        recurrent = self._kv.recurrent
        for sequence in sequences:
            end = sequence.length
            if not self._allocate_slots(request, sequence, end, budget):
                return budget.close(WaitReason.KV_BLOCKS)
            owns_state = recurrent is not None and recurrent.owns_state(sequence)
            chunk = Chunk(sequence, end - 1, end, samples=True, owns_state=owns_state)
            chunks.append(chunk)
            is_alone = len(request.sequences) == 1 and not request.beam_search
            if is_alone and (recurrent is None or owns_state):
                chunk.room = round_up(end, self._limits.block_size)
                self._decodes[request] = chunk
        budget.spend(adapter, len(chunks), len(chunks))
        return chunks

    def _schedule_cross_keys(
        self, request: Request, table: CrossTable, budget: SchedulingBudget
    ) -> Work | WaitReason:
        self._window.free_passed(request)
        if table.content_hash in budget.being_cached:
            return self._wait_for_shared(request, budget)
        self._reserve_window(request, budget)
        arrived = self._window.arrived(request)
        if not arrived:
            return self._why_unit_is_missing(request)
        if refusal := budget.refusal(request.plan.adapter):
            return budget.close(refusal)
        if not self._may_start(request, budget):
            return budget.close(WaitReason.KV_BLOCKS)
        if not self._make_room(request, table.num_blocks, budget):
            return budget.close(WaitReason.KV_BLOCKS)
        self._kv.cross.prepare_write(table)
        budget.being_cached.add(table.content_hash)
        unit = request.units[request.next_unit]
        return self._start_prefill(request, CrossChunk(table, unit, arrived[0]), budget)

    def _schedule_prefill(self, request: Request, budget: SchedulingBudget) -> Work | WaitReason:
        sequence, goal = self._skip_cached_rows(request)
        cached_at, content_hash = self._kv.next_to_cache(request, sequence) or (goal, b"")
        may_reuse_it = cached_at <= request.reusable_rows(goal)
        if may_reuse_it and content_hash in budget.being_cached:
            return self._wait_for_shared(request, budget)

        chunk = self._rows_with_embeddings(request, sequence, goal, budget)
        if isinstance(chunk, WaitReason):
            return chunk
        if refusal := budget.refusal(request.plan.adapter):
            return budget.close(refusal)
        tokens = budget.prefill_tokens(goal - chunk.start)
        chunk.end = self._end_of_chunk(request, chunk, tokens, budget)
        if chunk.num_tokens <= 0:
            return budget.close(WaitReason.TOKEN_BUDGET)
        chunk.samples = chunk.end == sequence.length
        if not self._may_start(request, budget):
            return budget.close(WaitReason.KV_BLOCKS)
        if not self._allocate_slots(request, sequence, chunk.end, budget):
            return budget.close(WaitReason.KV_BLOCKS)
        budget.being_cached.add(content_hash)
        budget.overrun_by(max(0, chunk.num_tokens - tokens))
        return self._start_prefill(request, chunk, budget)

    def _end_of_chunk(
        self, request: Request, chunk: Chunk, tokens: int, budget: SchedulingBudget
    ) -> int:
        """Where to cut the longest possible chunk, if the step has so many tokens for it."""
        end = min(chunk.end, chunk.start + tokens)
        if end <= chunk.start:
            return end
        if span := request.uncuttable_span_at(end):
            # A step may never have room for the whole span, so one in each step may overrun it.
            return span.end if span.start == chunk.start and not budget.overrun else span.start
        if recurrent := self._kv.recurrent:
            return recurrent.last_row_of_chunk(request, chunk.sequence, end)
        return end

    def _wait_for_shared(self, request: Request, budget: SchedulingBudget) -> WaitReason:
        """An earlier request computes what this one needs next, so it will be in the cache."""
        # Waiting takes a slot, or a crowd with one prefix would all become active.
        if refusal := budget.refusal(request.plan.adapter):
            return budget.close(refusal)
        budget.spend(request.plan.adapter, 1, 0)
        return WaitReason.SHARED_PREFIX

    def _start_prefill(
        self, request: Request, chunk: Chunk | CrossChunk, budget: SchedulingBudget
    ) -> Work:
        request.status = RequestStatus.RESIDENT
        budget.spend(request.plan.adapter, 1, chunk.num_tokens)
        budget.prefills -= 1
        return [chunk]

    def _skip_cached_rows(self, request: Request) -> tuple[Sequence, int]:
        """Take what the prefix cache has, and return the request's next prefill after that."""
        prefill = request.next_prefill()
        assert prefill is not None
        sequence, goal = prefill
        self._kv.reuse_cached(request, sequence, request.reusable_rows(goal))
        skipped = sequence.num_computed_tokens - request.furthest_row
        if skipped > 0 and not sequence.output_token_ids:
            request.cached_tokens += skipped
            request.furthest_row += skipped
        self._window.free_passed(request)
        return sequence, goal

    def _rows_with_embeddings(
        self, request: Request, sequence: Sequence, goal: int, budget: SchedulingBudget
    ) -> Chunk | WaitReason:
        """Reserve window room, and return the longest chunk that lacks no embedding."""
        self._reserve_window(request, budget)
        arrived = self._window.arrived(request)
        first = request.next_unit - len(request.cross_tables)
        spans = request.plan.spans[first : first + len(arrived) + 1]
        start, end = sequence.num_computed_tokens, goal
        if len(spans) > len(arrived):
            end = spans[-1].start
            has_no_room = request.status is RequestStatus.NEW and not self._window.holds(request)
            if has_no_room or end <= start:
                return self._why_unit_is_missing(request)
        return Chunk(sequence, start, end, embeddings=tuple(zip(spans, arrived, strict=False)))

    def _why_unit_is_missing(self, request: Request) -> WaitReason:
        return WaitReason.ENCODER if self._window.holds(request) else WaitReason.EMBEDDING_WINDOW

    def _reserve_window(self, request: Request, budget: SchedulingBudget) -> None:
        window = self._window
        # While others want room, a request reads ahead into half of the window at most.
        most = window.capacity // 2 if self._window_is_wanted else window.capacity
        while not budget.window_closed and (unit := window.next_unreserved(request)):
            # Only the very next unit is worth throwing another request's embeddings away.
            if not window.holds(request):
                for later in self._last_first_after(request):
                    if window.has_room(unit):
                        break
                    while window.holds(later) and not window.has_room(unit):
                        window.revoke_last(later)
            elif window.held_by(request) + unit.nbytes > most:
                return
            if window.has_room(unit):
                window.reserve_next(request)
            else:
                budget.window_closed = True

    def _may_start(self, request: Request, budget: SchedulingBudget) -> bool:
        return request.status is not RequestStatus.NEW or self._would_fit(request, budget)

    def _resume(self, request: Request, budget: SchedulingBudget) -> bool:
        if not self._would_fit(request, budget):
            return False
        if request.status is RequestStatus.SWAPPED:
            if not self._make_room(request, len(self._kv.blocks_of(request)), budget):
                return False
            self._kv.swap_in(request)
        return True

    def _would_fit(self, request: Request, budget: SchedulingBudget) -> bool:
        """Whether there are blocks for all its tokens. If not, starting would waste the work."""
        short = self._kv.blocks_to_catch_up(request) + budget.promised_blocks
        short -= self._kv.pool.available
        victims = self._victims(request, budget)
        while short > 0 and (victim := next(victims, None)):
            short -= len(self._kv.blocks_of(victim))
        return short <= 0

    def _allocate_slots(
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
            if any(other.tables) and other.status is not RequestStatus.SWAPPED:
                yield other

    def _last_first_after(self, request: Request) -> Iterator[Request]:
        return takewhile(lambda other: other is not request, reversed(self._active))

    def _preempt(self, request: Request) -> None:
        """Take its blocks: swap them out if they fit in the swap space, or else drop them."""
        self._decodes.pop(request, None)
        self._window.release(request)
        if request.status is RequestStatus.RESIDENT:
            if self._kv.swap_out(request):
                self.preemptions["swap"] += 1
                return
            self.preemptions["recompute"] += 1
            request.status = RequestStatus.PREEMPTED
        # A request that was new, or preempted already, holds only blocks from the prefix cache. It
        # loses no work, so it is not counted.
        self._kv.free_all(request)
        request.decoding = False
        request.forks_again = len(request.sequences) > 1
        if request.status is RequestStatus.NEW:
            request.cached_tokens = request.furthest_row = 0

    def check(self) -> None:
        """Assert that only active requests hold anything, and that the books balance."""
        self._kv.check(self._active)
        self._window.check()
        assert not any(map(self._window.holds, chain(self._waiting, self._waiting_for_window)))


def _index_in(requests: list[Request], request: Request) -> int | None:
    index = bisect_left(requests, request.order, key=_order)
    return index if index < len(requests) and requests[index] is request else None
