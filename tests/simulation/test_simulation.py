"""A short run of the simulator, and proof that it notices when the real code is broken."""

from collections import Counter

import pytest

from tectum.decode.engine import block_pool, request
from tectum.decode.engine.block_pool import BlockPool
from tectum.decode.engine.block_tables import KvCacheManager
from tectum.decode.engine.embedding_window import EmbeddingWindow
from tectum.decode.engine.progress import ProgressTracker
from tectum.decode.engine.scheduler import Scheduler
from tectum.decode.engine.step import SchedulingBudget
from tectum.decode.engine.wait_reasons import WaitReason
from tectum.encoder.cache import EncoderCache, Notice
from tectum.protocol.sampling import Sampling
from tests.simulation.fake_model import FakeMatcher
from tests.simulation.world import simulate

SEEDS = range(2000)


def test_every_request_finishes_with_its_own_tokens_and_everything_comes_back():
    seen = sum(map(simulate, SEEDS), Counter())
    exercised = [*WaitReason, "swap", "recompute", "prefix hit", "lease expired", "message lost"]
    exercised += ["finished", "InvalidRequest", "Overloaded", "Unavailable", "RequestError"]
    exercised += ["outlasted --max-wait"]
    assert [what for what in exercised if seen[what] < 20] == []


def test_a_seed_replays_exactly():
    assert [simulate(seed) for seed in range(30)] == [simulate(seed) for seed in range(30)]


def test_a_request_that_was_set_aside_for_the_window_is_left_a_slot():
    assert simulate(58665)[WaitReason.SEQ_SLOTS]


def never_revoke(self, request, budget):
    while not budget.window_closed and (unit := self._window.next_unreserved(request)):
        if self._window.has_room(unit):
            self._window.reserve_next(request)
        else:
            budget.window_closed = True


def hash_without_units(parent, token_ids, positions, plan, rows):
    return block_pool.digest(parent, repr((token_ids, positions)).encode())


def hash_without_positions(parent, token_ids, positions, plan, rows):
    return block_pool.block_hash(parent, token_ids, (), plan, rows)


def swap_in_without_copying(self, request, swap_in=KvCacheManager.swap_in):
    swap_in(self, request)
    self.pending_copies.pop()


def remove_without_freeing_cross_pages(self, request, remove=Scheduler.remove):
    request.cross_tables = []
    remove(self, request)


def lease_without_deadline(self, lease, notice):
    self._notify(lease, notice)
    if notice is Notice.SEND_PIXELS:
        self._deadlines[lease] = self._clock() + self.config.lease_seconds


# What is broken, how, and what the simulator must say about it.
MUTATIONS = {
    "no copy on write": (BlockPool, "is_shared", lambda *_: False, "wrong tokens|two entries"),
    "a leaked lease": (EncoderCache, "_await_holder", lease_without_deadline, "leaked|stalled"),
    "no revoking of window room": (Scheduler, "_reserve_window", never_revoke, "first waits"),
    "no preemption": (Scheduler, "_victims", lambda *_: iter(()), "first waits"),
    "a block hash blind to units": (request, "block_hash", hash_without_units, "wrong tokens"),
    "a block hash blind to positions": (request, "block_hash", hash_without_positions, "wrong"),
    "a swap that copies nothing back": (
        KvCacheManager,
        "swap_in",
        swap_in_without_copying,
        "wrong",
    ),
    "leaked cross pages": (Scheduler, "remove", remove_without_freeing_cross_pages, "counts"),
    "no second Need": (EmbeddingWindow, "ask_again", lambda _: None, "stalled"),
    "forks that share a grammar": (FakeMatcher, "copy", lambda self: self, "wrong tokens"),
    "penalties blind to the answer": (Sampling, "has_penalties", False, "wrong tokens"),
    "a queue that moves is taken for stuck": (
        ProgressTracker,
        "_queue_moved_at",
        lambda *_: 0,
        "nothing was stuck",
    ),
    "a wide request takes every slot": (
        SchedulingBudget,
        "decode_slots",
        lambda self, _: min(self.seq_slots, self.tokens),
        "one took every slot",
    ),
    "later requests start first": (
        SchedulingBudget,
        "close",
        lambda _, reason: reason,
        "later one started",
    ),
}


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_a_deliberate_fault_is_caught_and_its_seed_is_printed(monkeypatch, mutation):
    owner, name, replacement, complaint = MUTATIONS[mutation]
    monkeypatch.setattr(owner, name, replacement)
    with pytest.raises(AssertionError, match=complaint) as caught:
        list(map(simulate, SEEDS))
    assert "make soak FIRST_SEED=" in caught.value.__notes__[0]
