"""When others wait, no request, call or tenant holds all of anything; and a queue may be slow."""

import pytest

from tectum.decode.engine.events import Ended, Need
from tectum.decode.engine.wait_reasons import WaitReason
from tectum.runtime.errors import Overloaded, Unavailable
from tests.decode.engine.harness import Harness, plan_of, text, unit
from tests.simulation.fake_model import embedding_of


def steps_until_it_ends(harness, request_id):
    steps = 0
    while not harness.of(Ended, request_id):
        harness.step()
        steps += 1
    assert harness.error(request_id) is None
    return steps


@pytest.mark.parametrize("use_beam_search", [False, True])
def test_a_request_with_every_sequence_leaves_one_to_a_later_request(use_beam_search):
    harness = Harness()
    wide = harness.add(plan_of(text(2)), max_tokens=20, n=8, use_beam_search=use_beam_search)
    assert [harness.step() for _ in range(2)] == [{wide: 2}, {wide: 8}]
    small = harness.add(plan_of(text(2, 1)), max_tokens=2)
    assert harness.step() == {wide: 7, small: 2}
    assert steps_until_it_ends(harness, small) == 1
    harness.finish()


def test_a_wide_request_keeps_its_share_however_many_prompts_another_call_has():
    harness = Harness()
    wide = harness.add(plan_of(text(2)), max_tokens=9, n=8)
    for number in range(30):
        harness.add(plan_of(text(2, number)), call="batch")
    harness.step()
    assert harness.step()[wide] == 4
    harness.finish()


@pytest.mark.parametrize("owner", [{"call": "batch"}, {"tenant": "heavy"}])
def test_a_newcomer_does_not_queue_behind_all_that_one_call_or_key_has_sent(owner):
    harness = Harness(num_blocks=32)
    for number in range(60):
        harness.add(plan_of(text(8, number)), max_tokens=20, **owner)
    for harness.now in range(10):
        harness.step()
    assert steps_until_it_ends(harness, harness.add(plan_of(text(8, 99)), max_tokens=2)) == 2
    harness.finish()


def test_two_keys_with_backlogs_get_half_of_the_sequences_each():
    harness = Harness()
    first = {harness.add(plan_of(text(2, n)), max_tokens=9, tenant="a") for n in range(20)}
    harness.step()
    harness.now = 50
    second = {harness.add(plan_of(text(2, n)), max_tokens=9, tenant="b") for n in range(20, 40)}
    harness.step()
    assert [len(harness.step().keys() & ids) for ids in (first, second)] == [4, 4]
    harness.finish()


def test_a_long_prompt_leaves_a_quarter_of_each_step_to_other_prompts():
    harness = Harness(max_model_len=512, num_blocks=256)
    long = harness.add(plan_of(text(500)))
    assert harness.step() == {long: 64}
    short = harness.add(plan_of(text(16, 1)))
    assert harness.step() == {long: 48, short: 16}
    harness.finish()


def test_a_prompt_that_lives_on_that_quarter_leaves_a_quarter_of_it_too():
    harness = Harness(max_model_len=2048, num_blocks=1024, max_num_batched_tokens=256)
    long, middling, short = (harness.add(plan_of(text(n, n))) for n in (2000, 250, 16))
    assert harness.step() == {long: 192, middling: 48, short: 16}
    harness.finish()


def test_the_last_of_the_prompts_leaves_nothing_unused():
    harness = Harness(max_model_len=2048, num_blocks=1024, max_num_batched_tokens=256)
    first, second = (harness.add(plan_of(text(n, n))) for n in (2000, 1000))
    assert harness.step() == {first: 192, second: 64}
    harness.finish()


def test_a_long_video_leaves_room_in_the_window_to_a_later_image():
    harness = Harness(window_bytes=40)
    video = harness.add(plan_of(*(unit(frame) for frame in range(12))))
    harness.step()
    image = harness.add(plan_of(unit("image"), text(1)))
    harness.step()
    assert harness.waits()[image] is WaitReason.EMBEDDING_WINDOW
    first_frame, *_ = harness.of(Need, video)
    harness.engine.deliver(first_frame.ticket, embedding_of(first_frame.key))
    harness.step(), harness.step()
    assert len(harness.of(Need, image)) == 1
    harness.finish()


@pytest.mark.parametrize(
    ("filler", "newcomer"),
    [({"call": "batch"}, {}), ({"tenant": "heavy"}, {}), ({}, {"admitted": True})],
)
def test_a_full_queue_has_room_for_the_crowded_out_and_for_a_failover(filler, newcomer):
    harness = Harness(max_num_seqs=1, max_queued_requests=7)
    *_, refused = (harness.add(plan_of(text(2, number)), **filler) for number in range(9))
    assert isinstance(harness.error(refused), Overloaded)
    harness.add(plan_of(text(2)), **newcomer)
    harness.finish(besides=[refused])


def test_the_room_past_a_full_queue_is_bounded_too():
    harness = Harness(max_num_seqs=1, max_queued_requests=1)
    *_, refused = (harness.add(plan_of(text(2)), admitted=True) for _ in range(5))
    assert isinstance(harness.error(refused), Overloaded)
    harness.finish(besides=[refused])


def test_max_wait_does_not_end_a_request_that_is_queued_behind_working_ones():
    harness = Harness(max_num_seqs=1, max_wait=5)
    for number in range(4):
        harness.add(plan_of(text(2, number)), max_tokens=9)
    with_image = harness.add(plan_of(text(1, 9), unit("image")))
    while not harness.of(Ended, with_image):
        harness.step()
        harness.deliver()
        harness.now += 1
    assert harness.now > 30
    harness.finish()


def test_a_slow_encoder_keeps_both_its_request_and_those_behind_it_but_a_stuck_one_does_not():
    harness = Harness(window_bytes=10, max_wait=5)
    holder, behind = (harness.add(plan_of(unit(name), text(1))) for name in "ab")
    stream = harness.add(plan_of(text(2)), max_tokens=60)
    for harness.now in range(20):
        harness.engine.mark_queued(holder)
        harness.step()
    assert not harness.of(Ended)
    for harness.now in range(20, 25):
        harness.step()
    assert [type(harness.error(request)) for request in (holder, behind)] == [Unavailable] * 2
    assert not harness.of(Ended, stream)
    harness.finish(besides=[holder, behind])


def test_a_request_that_was_set_aside_for_the_window_is_left_a_slot():
    harness = Harness(max_num_seqs=2, window_bytes=10)
    wide = harness.add(plan_of(unit("first"), text(1)), max_tokens=9, n=2, priority=-2)
    aside = harness.add(plan_of(text(3, 1), unit("second")))
    harness.step(), harness.deliver(), harness.step()
    between = [harness.add(plan_of(text(3, number)), priority=-1) for number in (2, 3)]
    harness.step()
    assert harness.waits()[aside] is WaitReason.SEQ_SLOTS
    for request_id in between:
        harness.engine.abort(request_id)
    assert harness.step() == {wide: 1, aside: 3}
    harness.finish(besides=between)
