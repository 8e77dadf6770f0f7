"""The real engine on the simulator's model, stepped by hand."""

from dataclasses import replace

import numpy as np

from tectum.decode.engine.config import EngineConfig
from tectum.decode.engine.engine import Engine
from tectum.decode.engine.events import Ended, Need, Tokens
from tectum.decode.engine.preparation import new_request
from tectum.protocol.limits import DecodeLimits
from tectum.protocol.place import Place
from tectum.protocol.plan import Plan, Span, Unit, consecutive_positions
from tectum.protocol.sampling import Sampling
from tectum.runtime.errors import InvalidRequest
from tests.simulation.fake_model import (
    MEDIA_TOKEN,
    FakeRunner,
    answer_alone,
    by_choice,
    embedding_of,
)

LIMITS = DecodeLimits(
    max_model_len=64,
    max_num_seqs=8,
    max_num_batched_tokens=64,
    block_size=4,
    num_blocks=64,
    window_bytes=100,
)


def unit(name, rows=4, nbytes=10):
    return Unit(str(name).encode(), rows, nbytes)


def text(length, first=0):
    return list(range(1000 * first + 200, 1000 * first + 200 + length))


def plan_of(*pieces, **fields):
    token_ids, spans = [], []
    for piece in pieces:
        if isinstance(piece, Unit):
            spans.append(Span(len(token_ids), piece))
        token_ids += [MEDIA_TOKEN] * piece.rows if isinstance(piece, Unit) else piece
    ids = np.array(token_ids, dtype=np.int32)
    return Plan(ids, consecutive_positions(len(ids)), tuple(spans), **fields)


class Harness:
    def __init__(self, **overrides):
        limits = {name: overrides.pop(name) for name in [*overrides] if name in LIMITS.__slots__}
        config = EngineConfig(replace(LIMITS, **limits), 0, 100, 10**6, max_wait=60)
        self.now = 0.0
        self.events, self.jobs = [], {}
        self.runner = FakeRunner(config.limits)
        self.engine = Engine(
            replace(config, **overrides), self.runner, lambda: self.now, self.events.append
        )
        self.pool = self.engine.kv.pool

    def add(self, plan, max_tokens=4, priority=0, tenant="", call="", admitted=False, **sampling):
        request_id = len(self.jobs)
        self.jobs[request_id] = plan, Sampling(max_tokens, **sampling)
        place = Place(self.now, priority, tenant, call)
        try:
            request = new_request(request_id, *self.jobs[request_id], place, self.runner.limits)
        except InvalidRequest as refusal:
            self.events.append(Ended(request_id, refusal))
        else:
            self.engine.add(request, was_admitted=admitted)
        return request_id

    def step(self):
        """Run a step, and return the rows that each request computed."""
        self.last = self.engine.step()
        self.engine.scheduler.check()
        return {r.id: sum(c.num_tokens for c in chunks) for r, chunks in self.last.work.items()}

    def waits(self):
        reasons = {r.id: self.engine.scheduler.wait_reason(r) for r in self.engine.requests}
        return {request_id: reason for request_id, reason in reasons.items() if reason}

    def of(self, kind, request_id=None):
        return [e for e in self.events if type(e) is kind and request_id in (None, e.request_id)]

    def deliver(self, request_id=None):
        for need in self.of(Need, request_id):
            self.engine.deliver(need.ticket, embedding_of(need.key))

    def error(self, request_id):
        (ended,) = self.of(Ended, request_id)
        return ended.error

    def tokens(self, request_id):
        return [token for event in self.of(Tokens, request_id) for token in event.tokens]

    def cached_tokens(self, request_id):
        return self.of(Tokens, request_id)[-1].cached_tokens

    def finish(self, *, besides=()):
        """Run to the end, and check every answer and that everything came back."""
        for _ in range(2000):
            self.deliver()
            self.step()
            if not self.engine.requests:
                break
        assert not self.engine.requests
        assert (self.pool.in_use, self.engine.kv.swap.in_use, self.engine.window.used) == (0, 0, 0)
        for request_id in self.jobs.keys() - set(besides):
            assert self.error(request_id) is None
            expected = answer_alone(*self.jobs[request_id], self.runner.limits)
            assert by_choice(self.tokens(request_id)) == expected
