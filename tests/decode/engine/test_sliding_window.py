"""Sliding windows, and spans that attend both ways, on the simulator's model."""

import pytest

from tectum.decode.engine.events import Need
from tectum.decode.engine.wait_reasons import WaitReason
from tests.decode.engine.harness import Harness, plan_of, text, unit

SLIDING = {"sliding_window": 9, "sliding_blocks": 3, "max_model_len": 400}


def run(harness, plan, **options):
    request_id = harness.add(plan, **options)
    harness.finish()
    return request_id


def test_a_long_prompt_needs_a_window_and_a_chunk_and_is_refused_with_one_block_less():
    needed = 50 + 3 * (3 + 2)
    sizes = {"max_num_batched_tokens": 8, **SLIDING}
    run(Harness(num_blocks=needed, **sizes), plan_of(text(197)))
    harness = Harness(num_blocks=needed - 1, **sizes)
    refusal = harness.error(harness.add(plan_of(text(197))))
    assert f"can need {needed} KV blocks" in str(refusal)


def test_a_prefix_is_reused_only_if_the_window_before_its_end_is_still_cached():
    harness = Harness(num_blocks=90, max_num_batched_tokens=8, **SLIDING)
    run(harness, plan_of(text(200)))
    assert harness.cached_tokens(run(harness, plan_of(text(194), text(5, 1)))) == 192
    assert harness.cached_tokens(run(harness, plan_of(text(101), text(60, 2)))) < 100
    # That prompt has shown where prompts part, so the window there has been kept for the next.
    assert harness.cached_tokens(run(harness, plan_of(text(101), text(5, 3)))) == 100


def test_the_windows_that_a_long_prompt_passes_do_not_push_other_prefixes_out():
    harness = Harness(num_blocks=150, max_num_batched_tokens=8, **SLIDING)
    run(harness, plan_of(text(12), text(60, 1), branch_points=(12,)))
    run(harness, plan_of(text(200, 2)))
    assert harness.pool.evictions > 0
    assert harness.cached_tokens(run(harness, plan_of(text(12), text(3, 3)))) == 12


@pytest.mark.parametrize("groups", [{}, SLIDING], ids=["full", "sliding"])
def test_a_hit_ends_at_an_images_edge_and_then_asks_for_no_embedding(groups):
    harness = Harness(bidirectional_spans=True, num_blocks=200, **groups)
    image = unit("image", rows=15)
    run(harness, plan_of(text(6), image, text(9, 1)))
    other_question = run(harness, plan_of(text(6), image, text(9, 2)))
    assert (harness.cached_tokens(other_question), harness.of(Need, other_question)) == (21, [])
    # Its last row must be computed, and so the whole image must.
    assert harness.cached_tokens(run(harness, plan_of(text(6), image))) == 4


def test_one_image_in_a_step_may_overrun_its_tokens_and_decodes_still_get_theirs():
    harness = Harness(bidirectional_spans=True, max_num_batched_tokens=6)
    decoding = harness.add(plan_of(text(2)), max_tokens=30, priority=1)
    harness.step()
    first, second = (harness.add(plan_of(text(2, n), unit(n, rows=20), text(1))) for n in (1, 2))
    harness.step()
    harness.deliver()
    assert harness.step() == {first: 20, decoding: 1}
    assert harness.waits() == {second: WaitReason.TOKEN_BUDGET}
    assert harness.step() == {first: 1, second: 20, decoding: 1}
    harness.finish()
