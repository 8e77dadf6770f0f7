"""Blocks: allocation, forks, the prefix cache, cross pages and preemption."""

from dataclasses import replace

import pytest

from tectum.decode.engine.events import Need
from tectum.decode.engine.runner_api import CopyKind
from tectum.decode.engine.wait_reasons import WaitReason
from tests.decode.engine.harness import Harness, plan_of, text, unit
from tests.simulation.fake_model import cross_spans


def test_blocks_are_allocated_for_the_prompt_appended_one_by_one_and_freed():
    harness = Harness()
    harness.add(plan_of(text(7)), max_tokens=7)
    in_use = [(harness.step(), harness.pool.in_use)[1] for _ in range(7)]
    assert in_use == [2, 2, 3, 3, 3, 3, 0]
    harness.finish()


def test_forks_share_the_prompt_and_copy_its_last_block_when_they_write():
    harness = Harness()
    harness.add(plan_of(text(10)), n=3)
    assert (harness.step(), harness.pool.in_use) == ({0: 10}, 3)
    assert (harness.step(), harness.pool.in_use) == ({0: 3}, 5)
    assert [copy.kind for _, copy in harness.last.copies] == [CopyKind.COPY] * 2
    harness.finish()


def test_beams_share_the_prompt():
    harness = Harness()
    harness.add(plan_of(text(40)), max_tokens=4, n=4, use_beam_search=True)
    for _ in range(3):
        harness.step()
        assert harness.pool.in_use <= 10 + 4
    harness.finish()


def test_a_cached_prefix_is_reused_and_needs_no_encoder():
    harness, start = Harness(), (text(3), unit("photo", rows=9))
    harness.add(plan_of(*start, text(2, 1)))
    harness.finish()
    again = harness.add(plan_of(*start, text(5, 2)))
    assert harness.step() == {again: 5}
    assert (harness.cached_tokens(again), harness.of(Need, again)) == (12, [])
    harness.finish()


@pytest.mark.parametrize(
    "change",
    [
        lambda plan: replace(plan, cache_salt=b"other"),
        lambda plan: replace(plan, adapter="other"),
        lambda plan: replace(plan, positions=plan.positions + 1),
        lambda plan: replace(plan, cross_spans=cross_spans(unit("cross"))),
        lambda plan: plan_of(unit("another photo"), text(9)),
    ],
)
def test_a_prefix_is_not_shared_when_its_rows_would_differ(change):
    harness, plan = Harness(), plan_of(unit("photo"), text(9))
    harness.add(plan)
    harness.finish()
    other = harness.add(change(plan))
    harness.finish()
    assert harness.cached_tokens(other) == 0


def test_requests_that_arrive_together_compute_their_prefix_once():
    harness = Harness()
    for number in range(3):
        harness.add(plan_of(text(16), text(2, number + 1)))
    assert harness.step() == {0: 18}
    assert harness.waits() == {1: WaitReason.SHARED_PREFIX, 2: WaitReason.SHARED_PREFIX}
    assert harness.step() == {0: 1, 1: 2, 2: 2}
    harness.finish()


def test_the_least_recently_used_prefix_is_evicted_first_from_its_tail():
    harness = Harness(num_blocks=6, max_model_len=24)
    old, recent = plan_of(text(9, 1)), plan_of(text(9, 2))
    for plan in (recent, old, recent, plan_of(text(9, 3))):
        harness.add(plan, max_tokens=1)
        harness.finish()
    ids = [harness.add(plan, max_tokens=1) for plan in (recent, old)]
    harness.finish()
    assert [harness.cached_tokens(request_id) for request_id in ids] == [8, 4]


def test_a_request_with_no_encoder_input_runs_beside_requests_with_one():
    harness = Harness(max_num_batched_tokens=32, max_model_len=16)
    harness.add(plan_of(text(3), cross_spans=cross_spans(unit("large", rows=101))), n=2)
    harness.add(plan_of(unit("tile"), text(2)))
    plain = harness.add(plan_of(text(7)))
    assert harness.step() == {plain: 7}
    assert harness.pool.in_use == 2
    harness.deliver()
    harness.step()
    assert (harness.last.tokens, harness.pool.in_use) == (6 + 1, 26 + 2 + 2)
    harness.finish()


def crowded(**overrides):
    """Three requests that fill the pool with their prompts, and then each want a block more."""
    harness = Harness(num_blocks=6, max_model_len=24, **overrides)
    for number in range(3):
        harness.add(plan_of(text(8, number)), max_tokens=6, seed=number)
    assert harness.step() == {0: 8, 1: 8, 2: 8}
    return harness


def test_the_last_in_order_is_swapped_out_and_comes_back_without_recomputing():
    harness = crowded(num_swap_blocks=2)
    assert harness.step() == {0: 1, 1: 1}
    assert (harness.waits(), harness.engine.kv.swap.in_use) == ({2: WaitReason.KV_BLOCKS}, 2)
    while 2 not in (rows := harness.step()):
        pass
    assert rows[2] == 1
    assert [copy.kind for _, copy in harness.last.copies] == [CopyKind.SWAP_IN]
    harness.finish()


def test_with_no_room_to_swap_the_request_is_recomputed():
    harness = crowded(num_swap_blocks=1)
    harness.step()
    assert harness.engine.scheduler.preemptions == {"recompute": 1}
    harness.finish()
    assert harness.cached_tokens(2) == 0


@pytest.mark.parametrize("num_swap_blocks", [0, 10])
def test_a_preempted_request_resumes_before_a_later_one_starts(num_swap_blocks):
    harness = crowded(num_swap_blocks=num_swap_blocks)
    harness.step()
    small = harness.add(plan_of(text(1, 9)), max_tokens=1)
    while 2 not in (rows := harness.step()):
        assert small not in rows
    harness.finish()


def test_forks_share_their_prompt_again_after_a_recompute():
    harness = Harness(num_blocks=9, max_model_len=36)
    harness.add(plan_of(text(20), unit("photo", rows=2)), max_tokens=7, n=2)
    harness.step(), harness.deliver(), harness.step(), harness.step()
    harness.add(plan_of(text(33, 1)), max_tokens=1, priority=-1)
    harness.finish()
    assert harness.engine.scheduler.preemptions == {"recompute": 1}
