"""A short run of the simulator, and proof that it notices when the real code is broken."""

from array import array
from collections import Counter

import pytest

from tectum.decode.engine import block_pool, ngrams, request, step_inputs
from tectum.decode.engine.block_pool import BlockPool
from tectum.decode.engine.block_tables import KvCacheManager
from tectum.decode.engine.embedding_window import EmbeddingWindow
from tectum.decode.engine.groups.recurrent_state import RecurrentStateGroup
from tectum.decode.engine.groups.sliding_window import SlidingWindowGroup
from tectum.decode.engine.progress import ProgressTracker
from tectum.decode.engine.runner_api import StateTables
from tectum.decode.engine.scheduler import Scheduler
from tectum.decode.engine.step import SchedulingBudget
from tectum.decode.engine.wait_reasons import WaitReason
from tectum.encoder.cache import EncoderCache, Notice
from tectum.protocol.sampling import Sampling
from tests.simulation.fake_model import FakeMatcher, FakeRunner
from tests.simulation.world import simulate

SEEDS = range(2000)


def test_every_request_finishes_with_its_own_tokens_and_everything_comes_back():
    seen = sum(map(simulate, SEEDS), Counter())
    exercised = [*WaitReason, "swap", "recompute", "prefix hit", "lease expired", "message lost"]
    exercised += ["finished", "InvalidRequest", "Overloaded", "Unavailable", "RequestError"]
    exercised += ["outlasted --max-wait", "snapshot hit", "swap with state", "recompute with state"]
    exercised += ["swap with a window", "recompute with a window", "hit past a window"]
    exercised += ["hit to a unit's end", "overrun"]
    kinds = ["with state", "with a window", "with cross keys", "with a grammar", "with choices"]
    for kind in [*kinds, "across blocks"]:
        exercised += [f"draft accepted {kind}", f"draft rejected {kind}"]
    assert [what for what in exercised if seen[what] < 20] == []


def test_a_seed_replays_exactly():
    assert [simulate(seed) for seed in range(30)] == [simulate(seed) for seed in range(30)]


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


def forward_over_the_source(self, sequence, forward=FakeRunner._forward):
    """This is right until a batch fails, and the rest of it is run again."""
    forward(self, sequence)
    if (state := sequence.state) and state.may_overwrite_source:
        self._write_state(state.source, self._read_state(state.target))


def commit_without_switching(self, request, sequence, commit=RecurrentStateGroup.commit):
    if self.owns_state(sequence) and request.decoding:
        return
    commit(self, request, sequence)


def reuse_without_the_state(self, request, sequence, rows, reuse=RecurrentStateGroup.reuse):
    reuse(self, request, sequence, rows)
    self._pool.release_table(sequence.state)


def hash_of_full_blocks(self, request, sequence, row):
    parent = request.hash_before(sequence, row // self._block_size)
    return block_pool.digest(parent, row.to_bytes(4))


def tables_that_may_always_be_overwritten(chunk):
    return StateTables(tuple(chunk.sequence.state), tuple(chunk.sequence.next_state), True)


def slide_too_far(self, request, sequence, row, slide=SlidingWindowGroup._slide):
    slide(self, request, sequence, row + (self._limits.sliding_window > 1))


def wait_for_room_for_the_span(self, request, chunk, tokens, budget, cut=Scheduler._end_of_chunk):
    end = cut(self, request, chunk, tokens, budget)
    return end if end <= chunk.start + tokens else chunk.start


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
    "a state advanced twice": (FakeRunner, "_forward", forward_over_the_source, "wrong tokens"),
    "a stale state": (RecurrentStateGroup, "commit", commit_without_switching, "wrong tokens"),
    "a hit with no state": (RecurrentStateGroup, "reuse", reuse_without_the_state, "wrong tokens"),
    "a snapshot blind to its last rows": (
        RecurrentStateGroup,
        "_hash",
        hash_of_full_blocks,
        "wrong tokens",
    ),
    "forks that write one state": (
        RecurrentStateGroup,
        "drop_scratch",
        lambda *_: None,
        "wrong tokens|two entries",
    ),
    "running ahead over a shared state": (
        step_inputs,
        "_state_tables",
        tables_that_may_always_be_overwritten,
        "wrong tokens",
    ),
    "a window that frees nothing": (SlidingWindowGroup, "_slide", lambda *_: None, "is held"),
    "a window freed a row early": (SlidingWindowGroup, "_slide", slide_too_far, "wrong tokens"),
    "forks that write one window": (
        SlidingWindowGroup,
        "_next_row_is_shared",
        lambda *_: False,
        "wrong tokens|two entries",
    ),
    "a span that is cut": (request.Request, "uncuttable_span_at", lambda *_: None, "wrong tokens"),
    "a span that waits for a step with room": (
        Scheduler,
        "_end_of_chunk",
        wait_for_room_for_the_span,
        "first waits",
    ),
    "a wrong draft that keeps its blocks": (KvCacheManager, "truncate", lambda *_: None, "held"),
    "a wrong draft that keeps its window": (
        SlidingWindowGroup,
        "truncate",
        lambda *_: None,
        "is held",
    ),
    "a draft of placeholders": (
        ngrams,
        "_text_of",
        lambda plan: array("i", plan.token_ids.tolist()),
        "a placeholder was drafted",
    ),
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
