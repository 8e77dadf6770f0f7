"""Budgets, order and the embedding window."""

from tectum.decode.engine.events import Ended, Need, Settled
from tectum.decode.engine.wait_reasons import WaitReason
from tests.decode.engine.harness import Harness, plan_of, text, unit


def test_a_prompt_is_cut_into_chunks_even_inside_a_unit():
    harness = Harness(max_num_batched_tokens=5)
    harness.add(plan_of(text(2), unit("tile", rows=9), text(1)))
    assert harness.step() == {0: 2}
    harness.deliver()
    assert [harness.step() for _ in range(3)] == [{0: 5}, {0: 5}, {0: 1}]
    harness.finish()


def test_decodes_go_ahead_of_a_half_done_prefill_even_an_earlier_one():
    harness = Harness(max_num_batched_tokens=8)
    decoding = [harness.add(plan_of(text(2, number)), max_tokens=9) for number in range(3)]
    harness.step()
    long = harness.add(plan_of(text(30, 5)), priority=-1)
    for _ in range(3):
        assert harness.step() == {long: 5} | dict.fromkeys(decoding, 1)
    harness.finish()


def test_the_token_budget_holds():
    harness = Harness(max_num_batched_tokens=10)
    for number in range(4):
        harness.add(plan_of(text(6, number)))
    assert harness.step() == {0: 6, 1: 4}
    assert harness.waits() == {2: WaitReason.TOKEN_BUDGET, 3: WaitReason.TOKEN_BUDGET}
    harness.finish()


def test_the_sequence_budget_counts_forks():
    harness = Harness(max_num_seqs=3)
    harness.add(plan_of(text(2)), n=3)
    harness.add(plan_of(text(2, 1)))
    harness.step()
    assert harness.step() == {0: 2, 1: 1}
    harness.finish()


def test_the_adapter_budget_does_not_count_the_base_model():
    harness = Harness(max_loras=2)
    for adapter in ("a", "", "b", "a", "c"):
        harness.add(plan_of(text(2), adapter=adapter))
    assert (list(harness.step()), harness.waits()) == ([0, 1, 2, 3], {4: WaitReason.LORA_SLOTS})
    harness.finish()


def test_an_urgent_request_goes_first_but_a_stream_of_them_starves_nobody():
    harness = Harness(max_num_seqs=1)
    large = harness.add(plan_of(text(60)), max_tokens=1)
    for second in range(10):
        harness.now = second
        urgent = harness.add(plan_of(text(1, 1)), max_tokens=1, priority=-1)
        assert list(harness.step()) == [urgent]
    harness.now = 10.5
    harness.add(plan_of(text(1, 1)), max_tokens=1, priority=-1)
    assert list(harness.step()) == [large]
    harness.finish()


def test_waiting_for_the_encoder_or_the_window_holds_back_no_text():
    harness = Harness(max_num_seqs=1, window_bytes=20)
    for number in range(4):
        harness.add(plan_of(unit(number), text(1)))
    plain = harness.add(plan_of(text(3)))
    assert harness.step() == {plain: 3}
    assert [*harness.waits().values()] == [WaitReason.ENCODER] * 2 + [
        WaitReason.EMBEDDING_WINDOW
    ] * 2
    harness.finish()


def test_an_earlier_request_revokes_window_room_and_the_late_reply_is_dropped():
    harness = Harness(window_bytes=10)
    later = harness.add(plan_of(unit("later"), text(1)))
    harness.step()
    (revoked,) = harness.of(Need, later)
    earlier = harness.add(plan_of(unit("earlier"), text(1)), priority=-1)
    harness.step()
    assert harness.of(Settled) == [Settled(later, revoked.ticket)]
    harness.engine.deliver(revoked.ticket, b"stale")
    assert harness.step() == {}
    assert harness.waits() == {earlier: WaitReason.ENCODER, later: WaitReason.EMBEDDING_WINDOW}
    harness.finish()


def test_an_unanswered_need_is_repeated_with_its_ticket():
    harness = Harness()
    harness.add(plan_of(unit("tile")))
    harness.step()
    harness.now = harness.engine.wake_at()
    harness.step()
    first, second = harness.of(Need)
    assert first == second
    harness.finish()
    assert harness.engine.wake_at() is None


def test_a_22272_token_video_streams_under_a_budget_of_8192():
    harness = Harness(
        max_model_len=32768,
        max_num_batched_tokens=8192,
        block_size=16,
        num_blocks=2048,
        window_bytes=12 * 768,
    )
    frames = [unit(number, rows=768, nbytes=768) for number in range(22272 // 768)]
    video = harness.add(plan_of(text(5), *frames, text(5)))
    stream = harness.add(plan_of(text(3, 1)), max_tokens=50)
    sizes = []
    while not harness.of(Ended, video):
        assert stream in harness.step()
        sizes.append(harness.last.tokens)
        harness.deliver()
    assert max(sizes) == 8192
    assert harness.engine.window.peak == 12 * 768
    harness.finish()
