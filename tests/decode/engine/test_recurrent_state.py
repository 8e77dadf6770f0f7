"""Recurrent state: its share of the pool, its snapshots, and what may be reused of them."""

from dataclasses import replace

import pytest

from tectum.decode.engine.events import Need, Tokens
from tectum.decode.engine.wait_reasons import WaitReason
from tectum.protocol.plan import OPEN_END
from tests.decode.engine.harness import Harness, plan_of, text, unit
from tests.simulation.fake_model import BREAKS_FORWARD

STATE = 3  # In blocks.


def hybrid(**overrides):
    return Harness(state_blocks=STATE, **overrides)


def cached_after(harness, plan, **sampling):
    request_id = harness.add(plan, **sampling)
    harness.finish()
    return harness.cached_tokens(request_id)


def test_a_sequence_holds_its_state_and_room_for_the_next_however_long_it_runs():
    harness = hybrid()
    harness.add(plan_of(text(3)), max_tokens=7)
    in_use = [(harness.step(), harness.pool.in_use)[1] for _ in range(7)]
    assert in_use == [1 + STATE, 1 + 2 * STATE, *[2 + 2 * STATE] * 4, 0]
    harness.finish()


def test_a_request_whose_states_cannot_fit_is_refused_and_one_that_just_fits_finishes():
    harness = hybrid(num_blocks=4 + 2 * (2 * STATE + 1) + 1)
    plan = plan_of(text(18), branch_points=(17,))
    harness.add(plan, max_tokens=3, n=2)
    refused = harness.add(plan, max_tokens=4, n=2)
    harness.finish(besides=[refused])
    assert "21 KV blocks, over the 19 in the cache" in str(harness.error(refused))


def test_a_prefill_pauses_at_each_branch_point():
    harness = hybrid()
    harness.add(plan_of(text(20), branch_points=(6, 17)))
    assert [harness.step()[0] for _ in range(4)] == [6, 11, 3, 1]
    harness.finish()
    assert harness.engine.kv.num_snapshots == 2


def test_a_hit_ends_at_the_very_end_of_an_image_and_so_needs_no_encoder():
    harness, start = hybrid(), (text(2), unit("photo", rows=9))
    cached_after(harness, plan_of(*start, text(6, 1), branch_points=(11,)))
    assert cached_after(harness, plan_of(*start, text(5, 2), branch_points=(11,))) == 11
    assert harness.of(Need, 1) == []


@pytest.mark.parametrize(
    "change",
    [
        lambda plan: replace(plan, cache_salt=b"other"),
        lambda plan: replace(plan, adapter="other"),
        lambda plan: plan_of(text(8), unit("another photo", rows=2), text(2)),
        lambda plan: plan_of(text(7), [1], unit("photo", rows=2), text(2)),
    ],
)
def test_a_snapshot_is_not_shared_when_any_row_before_it_would_differ(change):
    harness, plan = hybrid(), plan_of(text(8), unit("photo", rows=2), text(2), branch_points=(10,))
    assert [cached_after(harness, each) for each in (plan, change(plan), plan)] == [0, 0, 10]


def test_a_prompt_with_no_branch_points_is_found_when_it_is_sent_again():
    harness, plan = hybrid(), plan_of(text(10))
    assert [cached_after(harness, plan) for _ in range(2)] == [0, 9]


def test_a_snapshot_is_taken_where_two_prompts_were_seen_to_part():
    harness = hybrid()
    questions = [plan_of(text(22), text(9, number)) for number in (1, 2, 3)]
    assert [cached_after(harness, plan) for plan in questions] == [0, 0, 20]


@pytest.mark.parametrize(("points", "expected"), [((OPEN_END,), 10 + 4), ((), 9)])
def test_a_prompt_may_go_on_from_an_answer_if_the_plan_expects_that(points, expected):
    harness = hybrid()
    cached_after(harness, plan_of(text(10), branch_points=points), max_tokens=5)
    answer = [chosen.token.id for event in harness.of(Tokens) for chosen in event.tokens]
    assert cached_after(harness, plan_of(text(10), answer, text(3, 1))) == expected


def test_requests_that_arrive_together_compute_their_prefix_once():
    harness = hybrid()
    for number in range(3):
        harness.add(plan_of(text(14), text(2, number + 1), branch_points=(14,)))
    assert harness.step() == {0: 14}
    assert harness.waits() == {1: WaitReason.SHARED_PREFIX, 2: WaitReason.SHARED_PREFIX}
    assert harness.step() == {0: 2, 1: 2, 2: 2}
    harness.finish()


def test_snapshots_are_evicted_like_blocks_and_then_forgotten():
    harness = hybrid(num_blocks=24)
    plans = [plan_of(text(7, number), branch_points=(6,)) for number in range(12)]
    assert [cached_after(harness, plan) for plan in plans] == [0] * 12
    assert harness.engine.kv.num_snapshots < 24 // STATE
    assert [cached_after(harness, plan) for plan in (plans[-1], plans[0])] == [6, 0]


def test_a_snapshot_outlasts_what_was_cached_while_its_answer_was_written():
    harness, plan = hybrid(num_blocks=44), plan_of(text(7), branch_points=(6,))
    harness.add(plan, max_tokens=30)
    for number in (1, 2, 3):
        harness.step(), harness.step()
        harness.add(plan_of(text(7, number), branch_points=(6,)), max_tokens=1)
    harness.finish()
    cached_after(harness, plan_of(text(60, 4)))
    assert harness.engine.kv.num_snapshots < 5
    assert cached_after(harness, plan) == 6


def test_a_batch_that_fails_leaves_its_other_states_as_they_were():
    harness = hybrid()
    harness.add(plan_of(text(3)), max_tokens=9)
    harness.step(), harness.step()
    poisoned = harness.add(plan_of([BREAKS_FORWARD]))
    harness.finish(besides=[poisoned])
    assert "poisoned" in str(harness.error(poisoned))


def test_only_the_state_is_swapped_and_not_the_room_for_the_next():
    harness = hybrid(num_blocks=16, num_swap_blocks=1 + STATE)
    harness.add(plan_of(text(2)), max_tokens=20)
    harness.add(plan_of(text(2, 1)), max_tokens=20, priority=1)
    harness.step(), harness.step()
    harness.add(plan_of(text(2, 2)), max_tokens=1, priority=-1)
    harness.step(), harness.step()
    assert harness.engine.scheduler.preemptions == {"swap": 1}
    harness.finish()
