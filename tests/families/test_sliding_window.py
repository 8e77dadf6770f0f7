"""Gemma far past its window: what it holds, what it answers, and what the cache keeps."""

import pytest
import torch

from tectum.protocol.sampling import Sampling
from tectum_kernels import KEY_ALIGNMENT
from tectum_kernels.cpu import CpuBackend
from tests.support.media import image_part, picture, user, video_part
from tests.support.offline import Job, Offline
from tests.support.reference import TOLERANCE, Reference
from tests.support.tiny_gemmas import WINDOW
from tests.support.two_pods import (
    ask_after,
    assert_same_bits_after_a_failover,
    serving_two_pods,
    shared_length,
)


@pytest.fixture(scope="module")
def reference(tiny):
    return Reference(tiny("gemma4_e2b"))


@pytest.fixture(scope="module")
def offline(reference):
    return Offline(reference.ours, CpuBackend(torch.float32))


def test_at_sixteen_windows_the_sliding_layers_hold_one_window_and_a_block(offline):
    engine, held = offline.start(context=17 * WINDOW, tokens=64).engine, []

    def step(run=engine.step):
        run()
        for sequence in (s for request in engine.requests for s in request.sequences):
            sliding = engine.kv.pool.in_use - len(sequence.block_table)
            held.append((sequence.num_computed_tokens, sliding))

    engine.step = step
    offline.run([Job(Sampling(2 * WINDOW), text_tokens=15 * WINDOW)])
    limits = engine.config.limits
    assert held[-1][0] > 16 * WINDOW
    assert max(b for _, b in held) == (limits.blocks_for(WINDOW) + 1) * limits.sliding_blocks


def test_a_window_that_moves_past_the_start_of_its_table_changes_no_bit(offline, reference):
    job = Job(Sampling(3 * WINDOW, seed=1, top_logprobs=0), text_tokens=KEY_ALIGNMENT)
    sizes = {"context": 2 * KEY_ALIGNMENT, "blocks": KEY_ALIGNMENT // 8}
    (tokens,) = offline.start(**sizes, tokens=100).run([job])
    # With blocks of 48 rows, the table's start first moves at three times this length.
    assert offline.start(**sizes, block_size=48, eager=True).run([job]) == [tokens]

    answer = [chosen.token.id for chosen in tokens]
    token_ids = torch.tensor([[*offline.plan(job).token_ids.tolist(), *answer[:-1]]])
    with torch.no_grad():
        logprobs = reference.model()(token_ids).logits[0, -len(answer) :].log_softmax(1)
    expected = logprobs[range(len(answer)), answer].tolist()
    assert [chosen.token.logprob for chosen in tokens] == pytest.approx(expected, abs=TOLERANCE)


@pytest.fixture(scope="module")
def gateway(tiny, tmp_path_factory):
    with serving_two_pods(tiny("gemma4"), tmp_path_factory.mktemp("fault") / "fault") as gateway:
        yield gateway


@pytest.mark.slow
def test_the_bits_are_the_same_after_a_failover(gateway):
    assert_same_bits_after_a_failover(gateway)


@pytest.mark.slow
@pytest.mark.parametrize(
    "media",
    [image_part(picture(1, (160, 96))), video_part([picture(seed, (96, 64)) for seed in range(3)])],
    ids=["image", "video"],
)
def test_a_second_question_prefills_nothing_of_the_media(gateway, media):
    questions = ("Who is it? " * WINDOW, "1 + 1")
    first, second = ask_after(gateway, *([user(media, text)] for text in questions))
    assert second.cached_tokens >= shared_length(first, second) - 1  # That is <image|>.
