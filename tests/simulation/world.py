"""The real engine and encoder cache, with a fake clock, network, gateway and model.

While faults are on, clients cancel and stop reading, messages are lost, late or doubled, the cache
is flooded and the encoder dies. Then the faults stop, and everything must finish and come back.
"""

import heapq
import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass, field

from tectum.decode.engine.engine import Engine
from tectum.decode.engine.events import Ended, Need, PromptLogprobs, Settled, Tokens
from tectum.decode.engine.preparation import matchers_for, new_request
from tectum.decode.engine.request import RequestStatus
from tectum.decode.engine.step import Chunk
from tectum.decode.engine.wait_reasons import WaitReason
from tectum.encoder.cache import EncoderCache, Notice
from tectum.protocol.place import Place
from tectum.protocol.plan import Unit
from tectum.runtime.errors import InvalidRequest, Overloaded, RequestError, Unavailable
from tests.simulation import workload
from tests.simulation.fake_model import (
    MEDIA_TOKEN,
    FakeMatcher,
    FakeRunner,
    answer_alone,
    by_choice,
    embedding_of,
    prompt_logprobs_alone,
)

# Simulated time allowed after the faults stop. Passing runs need a small part of it.
FINISH_WITHIN_SECONDS = 600


@dataclass
class SimulatedClient:
    job: workload.SimulatedRequest
    tokens: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    stopped_choices: set = field(default_factory=set)
    reads_again_at: float = 0.0
    tower_steps_seen: int = 0
    admitted: bool = False
    cancelled: bool = False
    ending: Ended | None = None


@dataclass(eq=False)
class EncodeCall:
    ticket: int
    unit: Unit
    cache: EncoderCache
    place: Place
    lease: int | None = None
    ready: bool = False


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now = 0.0
        self.seen = Counter()  # What happened, so that a test can show that runs are not idle.
        config = workload.with_other_attention(rng, workload.engine_config(rng))
        self.config = workload.with_speculation(random.Random(f"drafts {seed}"), config)
        self.cache_config = workload.cache_config(rng)
        self.clients = [SimulatedClient(job) for job in workload.jobs(rng, self.config.limits)]
        self.fault_rate = rng.choice([0, 0.05, 0.2])
        self.faults_end = self.clients[-1].job.place.arrival + rng.random()
        # On a slow machine, requests queue for far longer than --max-wait.
        self.step_seconds, self.tower_seconds = rng.choice([(0.01, 0.1), (0.2, 0.1), (0.01, 1.0)])
        self.worked_at, self.tower_steps = -math.inf, 0
        self.agenda, self.tiebreak = [], itertools.count()
        self.events = []
        runner = FakeRunner(self.config.limits)
        self.engine = Engine(self.config, runner, lambda: self.now, self.events.append)
        self.step_due = False
        self.wanted_a_slot = set()
        self.calls = {}
        self.start_encoder()

    def run(self):
        for request_id, client in enumerate(self.clients):
            self.at(client.job.place.arrival, self.arrive, request_id)
        for _ in range(int(self.fault_rate * 20)):
            fault = self.rng.choice([self.cancel, self.flood_cache, self.start_encoder])
            self.at(self.rng.uniform(0, self.faults_end), fault)

        while True:
            engine_at, expiry_at = self.engine.wake_at(), self.cache.next_expiry()
            timers = [engine_at, expiry_at, self.agenda[0][0] if self.agenda else None]
            if (soonest := min((t for t in timers if t is not None), default=None)) is None:
                break
            self.now = max(self.now, soonest)
            assert self.now < self.faults_end + FINISH_WITHIN_SECONDS, self.describe_stall()
            if soonest == engine_at:
                self.step()
            elif soonest == expiry_at:
                self.seen["lease expired"] += 1
                self.cache.expire()
            else:
                _, _, action, arguments = heapq.heappop(self.agenda)
                action(*arguments)
            self.route_notices()
        self.check_ending()
        return self.seen

    # The network.

    def at(self, when, action, *arguments):
        heapq.heappush(self.agenda, (when, next(self.tiebreak), action, arguments))

    def faulty(self):
        return self.now < self.faults_end and self.rng.random() < self.fault_rate

    def send(self, action, *arguments):
        if self.faulty():
            self.seen["message lost"] += 1
            return
        for _ in range(2 if self.faulty() else 1):
            delay = self.rng.uniform(0, 2 if self.faulty() else 0.02)
            self.at(self.now + delay, action, *arguments)

    # The decode service. Like the real loop, it steps only after work or an event.

    def tell_engine(self, method, *arguments):
        method(*arguments)
        self.route_events()
        self.wake_engine(0)

    def wake_engine(self, delay):
        if not self.step_due:
            self.step_due = True
            self.at(self.now + delay, self.due_step)

    def due_step(self):
        self.step_due = False
        self.step()

    def step(self):
        before = {request: request.status for request in self.engine.requests}
        lengths = {s: s.length for request in before for s in request.sequences}
        step = self.engine.step()
        self.check_step(step, before)
        self.check_drafts(step, lengths)
        self.route_events()
        if len(step.work) > len(step.failures):
            self.worked_at = self.now
        if step.work or step.failures:
            self.wake_engine(self.step_seconds)

    def route_events(self):
        events, self.events[:] = list(self.events), []
        for event in events:
            client = self.clients[event.request_id]
            assert client.ending is None, f"{event} came after the request ended"
            match event:
                case Need():
                    unit = next(u for u in client.job.plan.units if u.key == event.key)
                    self.send(self.on_need, event.request_id, event.ticket, unit)
                case Settled():
                    self.send(self.hang_up, event.ticket)
                case PromptLogprobs():
                    client.prompt_logprobs += event.tokens
                case Tokens():
                    self.on_tokens(client, event)
                case Ended():
                    client.ending = event
                    if isinstance(event.error, Unavailable):
                        self.check_timeout(str(event.error))
                    elif self.now > client.job.place.arrival + 2 * self.config.max_wait:
                        self.seen["outlasted --max-wait"] += 1

    # The clients and the gateway.

    def arrive(self, request_id):
        client, job = self.clients[request_id], self.clients[request_id].job
        limits = self.config.limits
        try:
            request = new_request(
                request_id, job.plan, job.sampling, job.place, limits, job.resumed
            )
        except InvalidRequest as refusal:
            client.ending = Ended(request_id, refusal)
            return
        self.tell_engine(lambda: self.engine.add(request, was_admitted=bool(job.resumed)))
        client.admitted = client.ending is None
        if job.sampling.grammar:
            compiled_at = self.now + self.rng.uniform(0, 0.3)
            matchers = matchers_for(FakeMatcher(), job.resumed)
            self.at(compiled_at, self.tell_engine, self.engine.set_grammar, request_id, matchers)

    def cancel(self):
        request_id = self.rng.randrange(len(self.clients))
        self.clients[request_id].cancelled = self.clients[request_id].admitted
        self.tell_engine(self.engine.abort, request_id)

    def on_tokens(self, client, event):
        client.tokens += event.tokens
        self.seen["prefix hit"] += event.cached_tokens > 0
        if self.config.limits.state_blocks:
            self.seen["snapshot hit"] += event.cached_tokens > 0
        elif event.cached_tokens % self.config.limits.block_size:
            self.seen["hit to a unit's end"] += 1
        if self.config.limits.sliding_window:
            self.seen["hit past a window"] += (
                event.cached_tokens > self.config.limits.sliding_window
            )
        if self.faulty():
            client.reads_again_at = self.now + self.rng.uniform(0, 2)
        read_at = max(self.now, client.reads_again_at)
        self.at(
            read_at, self.tell_engine, self.engine.mark_read, event.request_id, len(event.tokens)
        )
        if not client.job.sampling.use_beam_search and self.rng.random() < 0.02:
            choice = self.rng.choice(event.tokens).choice
            client.stopped_choices.add(choice)
            stop_at = self.now + self.rng.uniform(0, 0.3)
            self.at(stop_at, self.tell_engine, self.engine.stop_choice, event.request_id, choice)

    def on_need(self, request_id, ticket, unit):
        client, call = self.clients[request_id], self.calls.get(ticket)
        if call and call.ready:
            self.send(self.fetch, call)
            return
        if client.tower_steps_seen < self.tower_steps:
            client.tower_steps_seen = self.tower_steps
            self.send(self.tell_engine, self.engine.mark_queued, request_id)
        if not call and client.ending is None:
            call = EncodeCall(ticket, unit, self.cache, client.job.place)
            if self.open_lease(call):
                self.calls[ticket] = call

    def hang_up(self, ticket):
        if call := self.calls.pop(ticket, None):
            self.cache.release(call.lease)

    def fetch(self, call):
        # An old lease number may reach a restarted encoder at the same address.
        turnovers = self.cache.turnovers
        embedding = self.cache.fetch(call.unit.key, call.lease)
        self.tower_steps += self.cache.turnovers - turnovers  # As the encoder reports them.
        if embedding is not None:
            self.send(self.tell_engine, self.engine.deliver, call.ticket, embedding)

    # The encoder service.

    def start_encoder(self):
        self.notices, self.holders, self.computing = [], {}, False
        self.calls.clear()
        notices = self.notices
        self.cache = EncoderCache(self.cache_config, lambda: self.now, lambda *n: notices.append(n))

    def flood_cache(self):
        """Another gateway's unit evicts everything, and is never fetched."""
        unit = Unit(b"flood %f" % self.now, 1, self.cache_config.capacity)
        self.open_lease(EncodeCall(0, unit, self.cache, Place(self.now)))

    def open_lease(self, call):
        try:
            call.lease = self.cache.acquire(call.unit, call.place, self.rng.choice("ab"))
        except Overloaded:
            return False
        self.holders[call.lease] = call
        return True

    def route_notices(self):
        if self.notices:
            self.cache.check()
        while self.notices:
            lease, notice = self.notices.pop(0)
            call = self.holders[lease]
            if notice is Notice.SEND_PIXELS:
                self.send(self.supply, call)
            elif notice is Notice.READY:
                call.ready = True
                if call.ticket:
                    self.send(self.fetch, call)
            else:
                del self.holders[lease]
                if self.calls.get(call.ticket) is call:
                    del self.calls[call.ticket]

    def supply(self, call):
        if call.cache is self.cache:
            self.cache.supply(call.lease, call.unit.key)
            self.compute()

    def compute(self):
        if not self.computing and (batch := self.cache.take_batch(max_rows=8)):
            self.computing = True
            done_at = self.now + self.rng.uniform(0, self.tower_seconds)
            self.at(done_at, self.computed, self.cache, batch)

    def computed(self, cache, batch):
        if cache is self.cache:
            for unit, pixels in batch:
                cache.store(unit.key, embedding_of(pixels))
            self.computing = False
            self.tower_steps += 1
            self.compute()

    # The invariants.

    def check_step(self, step, before):
        limits, scheduler = self.config.limits, self.engine.scheduler
        scheduler.check()
        chunks = [chunk for chunks in step.work.values() for chunk in chunks]
        rows = sum(chunk.num_tokens for chunk in chunks)
        assert all(chunk.num_tokens > 0 for chunk in chunks if isinstance(chunk, Chunk))
        rows += sum(len(draft.token_ids) for draft in step.drafts.values())
        assert rows == step.tokens
        if rows > limits.max_num_batched_tokens:
            self.seen["overrun"] += 1
            spans = [
                chunk.num_tokens
                for request, chunks in step.work.items()
                for chunk in chunks
                if isinstance(chunk, Chunk)
                and (chunk.start, chunk.end) in [(s.start, s.end) for s in request.plan.spans]
            ]
            assert limits.bidirectional_spans, "over the budget"
            assert rows - max(spans, default=0) < limits.max_num_batched_tokens, "over the budget"
        window_blocks = (limits.blocks_for(limits.sliding_window - 1) + 1) * limits.sliding_blocks
        for sequence in (s for request in self.engine.requests for s in request.sequences):
            assert len(sequence.window_table) <= window_blocks, "more than a window is held"
        assert len(chunks) <= limits.max_num_seqs
        assert len({r.plan.adapter for r in step.work} - {""}) <= self.config.max_loras

        live = sorted(self.engine.requests, key=lambda request: request.order)
        reasons = {r: scheduler.wait_reason(r) for r in live if r not in step.work}
        assert None not in reasons.values(), "a request waits without a reason"
        assert Counter(reasons.values()) == step.waits
        self.seen.update(step.waits.keys())

        # Progress rests on this: the first request that can be served waits for no other.
        first = min(
            (
                r
                for r in [*live, *step.work]
                if reasons.get(r) not in (WaitReason.CLIENT, WaitReason.GRAMMAR)
            ),
            key=lambda request: request.order,
            default=None,
        )
        assert reasons.get(first) in (None, WaitReason.ENCODER), (
            f"the first waits on {reasons[first]}"
        )

        # Fairness rests on this: no request fills a step that another is left out of.
        if step.waits[WaitReason.SEQ_SLOTS] and self.wanted_a_slot & set(reasons):
            widest = max(map(len, step.work.values()), default=0)
            assert widest < limits.seq_slots or limits.seq_slots == 1, "one took every slot"
        self.wanted_a_slot = {r for r, why in reasons.items() if why is WaitReason.SEQ_SLOTS}

        started = [r.order for r in step.work if before[r] is RequestStatus.NEW]
        for request, reason in reasons.items():
            if reason is WaitReason.KV_BLOCKS and before[request] is not RequestStatus.NEW:
                assert all(order < request.order for order in started), "a later one started"

    def check_drafts(self, step, lengths):
        if not step.drafts:
            return
        limits = self.config.limits
        assert step.tokens <= self.config.speculative.max_step_rows
        assert WaitReason.TOKEN_BUDGET not in step.waits, "a draft took what another lacked"
        for request, chunks in step.work.items():
            for chunk in (chunk for chunk in chunks if chunk.sequence in step.drafts):
                held = len(chunk.sequence.block_table)
                assert held <= limits.blocks_for(chunk.end), "a wrong draft's blocks are held"
                accepted = chunk.end - lengths[chunk.sequence]
                draft = step.drafts[chunk.sequence]
                assert MEDIA_TOKEN not in draft.token_ids, "a placeholder was drafted"
                outcomes = ["accepted"] * (accepted > 0)
                outcomes += ["rejected"] * (accepted < len(draft.token_ids))
                kinds = {
                    "": True,
                    " with state": limits.state_blocks,
                    " with a window": limits.sliding_window,
                    " with cross keys": request.cross_tables,
                    " with a grammar": request.sampling.grammar,
                    " with choices": len(chunks) > 1,
                    " across blocks": len(set(draft.blocks)) > 1,
                }
                self.seen.update(f"draft {o}{k}" for o in outcomes for k in kinds if kinds[k])

    def check_timeout(self, message):
        """A request may end by --max-wait only while what it waits for makes no progress."""
        assert self.fault_rate, f"nothing was stuck, and yet {message}"
        is_elsewhere = any(f"on {what}" in message for what in ("encoder", "embedding", "client"))
        stepped_lately = self.now < self.worked_at + self.config.max_wait
        assert is_elsewhere or not stepped_lately, f"nothing was stuck, and yet {message}"

    def check_ending(self):
        for client in self.clients:
            self.check_answer(client)
        self.engine.scheduler.check()
        self.cache.check()
        kv, window = self.engine.kv, self.engine.window
        assert (kv.pool.in_use, kv.swap.in_use, window.used) == (0, 0, 0), "decode leaked"
        assert (self.cache.lease_count, self.cache.pinned_bytes) == (0, 0), "the encoder leaked"
        self.seen.update(self.engine.scheduler.preemptions)
        if kv.recurrent:
            self.seen.update(f"{how} with state" for how in self.engine.scheduler.preemptions)
        if self.config.limits.sliding_window:
            self.seen.update(f"{how} with a window" for how in self.engine.scheduler.preemptions)

    def check_answer(self, client):
        job, error = client.job, client.ending.error
        self.seen[type(error).__name__ if error else "finished"] += 1
        if not client.admitted:
            assert isinstance(error, InvalidRequest | Overloaded), error
            return
        if isinstance(error, Unavailable):
            assert "--max-wait" in str(error)
        elif job.poisoned:
            assert not client.tokens
            assert client.cancelled or (type(error) is RequestError and "poisoned" in str(error))
            return
        elif error:
            raise AssertionError("a sound request failed") from error
        got = by_choice(client.tokens)
        if got and job.sampling.prompt_logprobs is not None:
            assert client.prompt_logprobs == prompt_logprobs_alone(job.plan), (
                "wrong prompt logprobs"
            )
        expected = answer_alone(job.plan, job.sampling, self.config.limits)
        if job.resumed:
            self.seen["resumed"] += 1
            expected = {c: expected[c][len(before) :] for c, before in job.resumed.items()}
        assert got.keys() <= expected.keys()
        for choice, tokens in expected.items():
            if error or client.cancelled or choice in client.stopped_choices:
                tokens = tokens[: len(got.get(choice, []))]
            assert got.get(choice, []) == tokens, "wrong tokens"

    def describe_stall(self):
        reasons = {r.id: self.engine.scheduler.wait_reason(r) for r in self.engine.requests}
        return f"stalled: {reasons}"


def simulate(seed):
    """Run one seed, and return a count of what happened in it."""
    try:
        return World(seed).run()
    except Exception as error:
        error.add_note(f"Seed {seed} failed. Replay it with: make soak FIRST_SEED={seed} SEEDS=1")
        raise
