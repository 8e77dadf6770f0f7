"""Beside running streams, a prefill's chunks are sized by how long they take."""

import pytest

from tests.decode.engine.harness import Harness, plan_of, text

ROOMY = {"max_model_len": 4096, "max_num_batched_tokens": 512, "num_blocks": 4096}


class TimedHarness(Harness):
    """A step takes a fixed time, as if to read the weights, and more for each row."""

    def __init__(self, fixed_seconds=0.01, prefill_step_seconds=0.1):
        super().__init__(**ROOMY, prefill_step_seconds=prefill_step_seconds)
        self.seconds_per_row = 0.001
        execute = self.runner.execute_model

        def timed(inputs, continuations):
            rows = len(continuations.places) + sum(len(each.token_ids) for each in inputs)
            self.now += fixed_seconds + rows * self.seconds_per_row
            return execute(inputs, continuations)

        self.runner.execute_model = timed

    def start_stream(self):
        self.add(plan_of(text(100)), max_tokens=200)
        self.seconds_of_steps(3)

    def seconds_of_steps(self, count):
        seconds = []
        for _ in range(count):
            began = self.now
            self.step()
            seconds.append(self.now - began)
        return seconds


def test_steps_keep_to_their_time_also_when_the_machine_slows_down_and_recovers():
    harness = TimedHarness()
    harness.start_stream()
    harness.add(plan_of(text(2000, first=1)))
    assert harness.seconds_of_steps(4) == pytest.approx([0.1] * 4, rel=0.05)
    harness.seconds_per_row *= 3
    _, *later = harness.seconds_of_steps(5)
    assert later == pytest.approx([0.1] * 4, rel=0.1)
    harness.seconds_per_row /= 3
    recovering = harness.seconds_of_steps(6)
    assert max(recovering) == recovering[-1] == pytest.approx(0.1, rel=0.05)
    harness.finish()


def test_steps_may_be_twice_as_long_while_more_prompts_wait_than_streams_run():
    harness = TimedHarness()
    harness.start_stream()
    for first in (1, 2):
        harness.add(plan_of(text(900, first)))
    assert harness.seconds_of_steps(3)[-1] == pytest.approx(0.2, rel=0.05)


def test_a_slow_model_still_gives_a_prefill_two_thirds_of_the_time():
    harness = TimedHarness(fixed_seconds=0.1)
    harness.start_stream()
    harness.add(plan_of(text(3000, first=1)))
    assert harness.seconds_of_steps(8)[-1] == pytest.approx(3 * 0.101, rel=0.05)
    harness.finish()


def test_a_long_prefill_leaves_a_part_of_the_smallest_step_to_a_later_prompt():
    harness = TimedHarness(fixed_seconds=0)
    harness.seconds_per_row = 0.05
    harness.start_stream()
    long, short = harness.add(plan_of(text(200, first=1))), harness.add(plan_of(text(8, first=2)))
    assert harness.step() == {0: 1, long: 12, short: 4}
    harness.finish()


def test_with_no_stream_a_prefill_takes_the_whole_budget():
    harness = TimedHarness()
    harness.add(plan_of(text(2000)))
    assert [harness.step(), harness.step()] == [{0: 512}] * 2


def test_zero_seconds_is_no_limit():
    harness = TimedHarness(prefill_step_seconds=0)
    harness.start_stream()
    prompt = harness.add(plan_of(text(2000, first=1)))
    assert harness.step() == {0: 1, prompt: 511}
