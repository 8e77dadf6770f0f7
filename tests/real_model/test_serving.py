"""On the default model: caches, limits and batches never change an answer.

A tile takes seconds on a slow core, so each case has as few as will do, and a larger one is slow.
"""

from functools import partial

import pytest
from PIL import Image
from skimage import data

from tectum.runtime.settings import DEFAULT_MODEL
from tests.support.forked import serving_forked
from tests.support.media import image_part, picture, user, video_part
from tests.support.server import together

HITS, MISSES = "tectum_encoder_units_total:hit", "tectum_encoder_units_total:miss"
THREE_TILES = {"mm_processor_kwargs": {"size": {"longest_edge": 1024}}}
ONE_TILE = {"mm_processor_kwargs": {"do_image_splitting": False}}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def wide_photo(seed):
    return image_part(picture(seed, (800, 400)))


def scenes(first, count):
    return [picture(seed, (160, 90)) for seed in range(first, first + count)]


def test_it_says_what_is_in_a_photo_and_then_stops(server):
    question = user(image_part(Image.fromarray(data.chelsea())), "What animal is this?")
    answer = server.chat(question, ignore_eos=False, max_tokens=100, **ONE_TILE)
    assert "cat" in answer.text.lower()
    assert answer.choices[0]["finish_reason"] == "stop"


def test_a_photo_sent_again_behind_different_text_computes_no_unit(server):
    ask = partial(server.chat, **ONE_TILE)
    ask(user("First.", wide_photo(1)), cache_salt="again")
    with server.counting() as same_salt:
        cached = ask(user("Now other words.", wide_photo(1)), cache_salt="again")
    with server.counting() as other_salt:
        computed = ask(user("Now other words.", wide_photo(1)))
    assert (same_salt[MISSES], same_salt[HITS], other_salt[MISSES]) == (0, 1, 1)
    assert cached.choices == computed.choices


@pytest.mark.parametrize(("seconds", "moved"), [(2, 1), slow(5, 2)])
def test_a_clip_that_has_moved_on_computes_only_its_new_frames(server, seconds, moved):
    salt = f"slide {seconds}"
    server.chat(user(video_part(scenes(100, seconds))), cache_salt=salt)
    with server.counting() as rise:
        server.chat(user(video_part(scenes(100 + moved, seconds))), cache_salt=salt)
    assert (rise[MISSES], rise[HITS]) == (moved, seconds - moved)


@pytest.mark.parametrize(("tiles", "options"), [(1, ONE_TILE), slow(3, THREE_TILES)])
def test_sixteen_concurrent_requests_compute_a_new_photo_once(server, tiles, options):
    ask = partial(server.chat, cache_salt=f"crowd {tiles}", max_tokens=2, **options)
    questions = [user(f"Question {number}.", wide_photo(2)) for number in range(16)]
    with server.counting() as rise:
        together([partial(ask, question) for question in questions])
    assert (rise[MISSES], rise[HITS]) == (tiles, 15 * tiles)


def test_a_follow_up_prefills_only_its_new_tokens_and_contacts_no_encoder(server):
    ask = partial(server.chat, cache_salt="follow-up", **ONE_TILE)
    question = user(wide_photo(3), "Describe it.")
    first = ask(question, max_tokens=24)
    turns = [question, {"role": "assistant", "content": first.text.strip()}, user("Which colours?")]
    with server.counting() as rise:
        second = ask(*turns, max_tokens=1)
    earlier = first.prompt_token_ids + first.token_ids
    assert second.prompt_token_ids[: len(earlier)] == earlier
    new_tokens = len(second.prompt_token_ids) - len(earlier)
    assert new_tokens <= rise["tectum_step_tokens_sum"] <= new_tokens + 16
    assert second.cached_tokens == len(second.prompt_token_ids) - rise["tectum_step_tokens_sum"]
    assert (rise[MISSES], rise[HITS]) == (0, 0)
    assert second.choices == ask(*turns, max_tokens=1, cache_salt="cold").choices


@pytest.mark.parametrize(
    ("seconds", "window", "cache_bytes"), [(3, 160 * 2**10, 160 * 2**10), slow(64, 2**18, 2**20)]
)
def test_a_clip_streams_through_tight_limits_to_the_same_logprobs(
    server, seconds, window, cache_bytes
):
    """A frame's embedding takes 72 KiB."""
    question = user(video_part(scenes(200, seconds)), "What happens?")
    expected = server.chat(question)
    flags = ["--max-num-batched-tokens=256", f"--embedding-window-bytes={window}"]
    with serving_forked(DEFAULT_MODEL, *flags, f"--encoder-cache-bytes={cache_bytes}") as tight:
        assert tight.chat(question).choices == expected.choices
        tight.chat(user("A long text fills a step. " * 50))
        tight.wait_until_nothing_is_held()
        metrics = tight.metrics()
    assert metrics[MISSES] == seconds
    assert metrics["tectum_step_peak_tokens"] == 256
    assert 0 < metrics["tectum_embedding_window_peak_bytes"] <= window
    assert 0 < metrics["tectum_encoder_cache_peak_bytes"] <= cache_bytes


def mixed_requests(count, **options):
    """Text of many lengths, images and clips, some greedy and some sampled."""
    requests = []
    for number in range(count):
        media = {1: [wide_photo(10 + number)], 3: [video_part(scenes(number, 1 + number // 8))]}
        words = f"Story {number}. " + "Tell me more about it. " * (number * 7 % 23)
        sampling = {"temperature": number % 3 * 0.5, "seed": number, "top_p": 0.95}
        requests.append((user(*media.get(number % 8, []), words), ONE_TILE | sampling | options))
    return requests


def answers(server, requests, *, at_once):
    calls = [partial(server.chat, message, **options) for message, options in requests]
    results = server.at_once(calls) if at_once else [call() for call in calls]
    return [answer.choices for answer in results]


@pytest.mark.parametrize("count", [8, slow(16)])
def test_mixed_requests_give_the_same_bits_together_as_alone(server, count):
    requests = mixed_requests(count, max_tokens=16)
    with server.counting() as apart:
        alone = answers(server, requests, at_once=False)
    with server.counting() as shared:
        assert answers(server, requests, at_once=True) == alone
    assert apart["tectum_step_requests_sum"] == apart["tectum_step_requests_count"]
    assert shared["tectum_step_requests_sum"] > 1.5 * shared["tectum_step_requests_count"]
    assert shared["tectum_step_tokens_sum"] == apart["tectum_step_tokens_sum"]


@pytest.fixture(scope="module", params=[6, slow(10)])
def sampled(request, server):
    requests = mixed_requests(request.param, max_tokens=80, temperature=0.9)
    requests[2][1]["n"] = 2
    return requests, answers(server, requests, at_once=False)


@pytest.mark.parametrize(("mode", "swap_space"), [("swap", 1), ("recompute", 0)])
def test_preempted_requests_give_the_same_logprobs_as_alone(sampled, mode, swap_space):
    requests, alone = sampled
    flags = ["--max-model-len=384", "--kv-cache-memory-bytes=9MiB", f"--swap-space={swap_space}"]
    with serving_forked(DEFAULT_MODEL, *flags) as small:
        assert answers(small, requests, at_once=True) == alone
        small.wait_until_nothing_is_held()
        metrics = small.metrics()
    preempted = {m for m in ("swap", "recompute") if metrics[f"tectum_preemptions_total:{m}"]}
    assert preempted == {mode}
    assert metrics["tectum_kv_blocks_in_use"] == 0
