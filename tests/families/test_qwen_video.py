"""Qwen2.5-VL from an AWQ checkpoint: its options, and the long video that hung another server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tectum import Client, SamplingParams, Video
from tectum.models.loading.checkpoint import Checkpoint
from tectum.models.registry import RegisteredModel
from tectum.runtime.settings import Settings
from tests.support.fine_tunes import awq
from tests.support.forked import serving_forked
from tests.support.media import clip, image_part, picture, user, video_part
from tests.support.prompts import prompt_for
from tests.support.reference import Case, Reference, greedy
from tests.support.server import eventually

WINDOW_BYTES = 256 * 2**10
SCENES = [picture(seed, (112, 84)) for seed in range(8)]


@pytest.fixture(scope="module")
def checkpoints(tiny, tmp_path_factory):
    return awq(tiny("qwen2_5_vl"), tmp_path_factory.mktemp("awq"))


@pytest.fixture(scope="module")
def server(checkpoints):
    limits = ["--max-model-len", "32768", "--max-num-batched-tokens", "8192", "--dtype", "float32"]
    media = [
        "--allowed-local-media-path",
        checkpoints[0].parent,
        "--limit-mm-per-prompt",
        '{"video": 1}',
    ]
    bounds = [f"--embedding-window-bytes={WINDOW_BYTES}", "--encoder-cache-bytes=1MiB"]
    with serving_forked(
        checkpoints[0], "--quantization", "awq", *limits, *media, *bounds
    ) as server:
        yield server


def test_awq_equals_its_dequantized_weights(server, checkpoints):
    reference, case = Reference(checkpoints[1]), Case((SCENES, "and", picture(0)), fps=2)
    greedy(reference.model(), reference.inputs(case), 16).assert_matches(
        case.ask(server, max_tokens=16)
    )


def test_a_22000_token_video_in_a_system_message_is_answered_while_text_flows(server, checkpoints):
    file = checkpoints[0].parent / "long video.mp4"
    file.write_bytes(
        clip([picture(seed, (224, 224)) for seed in range(348)], rate=1, frames_per_scene=1)
    )
    video = {"type": "video_url", "video_url": {"url": file.as_uri()}}
    messages = [{"role": "system", "content": [video]}, user("What happens?")]
    end = json.loads((checkpoints[0] / "tokenizer.json").read_text())["added_tokens"][2]["id"]

    endless = SamplingParams(max_tokens=None, ignore_eos=True)
    with Client(server.address) as client, ThreadPoolExecutor(1) as threads:
        text = client.stream_chat([user("Tell a long story.")], endless)
        next(text)
        # With no max_tokens, a random model needs this push to stop.
        answer = threads.submit(server.post, *messages, logit_bias={end: 100}, min_tokens=4)
        eventually(lambda: next(text) and server.metrics()["tectum_embedding_window_bytes"])
        with server.counting() as rise:
            while not answer.done():
                assert not next(text).finish_reason
        text.close()

    usage, metrics = answer.result().json()["usage"], server.metrics()
    assert usage["prompt_tokens"] > 348 * 64 > 22_000
    assert (usage["completion_tokens"], usage["prompt_tokens_details"]["video_frames"]) == (
        5,
        [696],
    )
    assert rise["tectum_step_requests_sum"] > rise["tectum_step_requests_count"]
    assert metrics["tectum_embedding_window_peak_bytes"] <= WINDOW_BYTES
    assert metrics["tectum_encoder_cache_peak_bytes"] <= 2**20
    server.wait_until_nothing_is_held()


def test_more_videos_than_the_limit_are_refused(server):
    refusal = server.post(user(video_part(SCENES), video_part(SCENES)))
    assert refusal.status_code == 400
    assert "2 videos, over the limit of 1 (--limit-mm-per-prompt)" in refusal.text


@pytest.mark.parametrize("fps", [0.7, 5])
def test_the_rate_of_bare_frames_sets_their_time_positions(server, checkpoints, fps):
    reference, case = Reference(checkpoints[1]), Case((SCENES, "What happens?"), fps=fps)
    sampling = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0)
    with Client(server.address) as client:
        output = client.chat(
            [{"role": "user", "content": [Video(SCENES, fps), case.parts[1]]}], sampling
        )
    greedy(reference.model(), reference.inputs(case), 8).assert_matches_output(output)


@pytest.mark.parametrize(
    ("server_wide", "own", "image_rows", "frames"),
    [
        ({}, {}, 12, 16),
        ({"mm_processor_kwargs": {"max_pixels": 6 * 28**2, "fps": 1}}, {}, 4, 8),
        ({"mm_processor_kwargs": {"fps": 1}}, {"min_pixels": 48 * 28**2, "fps": 4}, 48, 32),
        ({"media_io_kwargs": {"video": {"num_frames": 5}}}, {}, 12, 4),
        ({}, {"fps": 100}, 12, 400),
        ({"media_io_kwargs": {"video": {"num_frames": -1}}}, {"fps": 100}, 12, 800),
    ],
)
def test_pixels_and_frames_are_set_by_the_server_and_by_the_request(
    checkpoints, server_wide, own, image_rows, frames
):
    message, model = (
        user(image_part(SCENES[0]), video_part(SCENES)),
        RegisteredModel(Checkpoint(checkpoints[0])),
    )
    prompt = prompt_for(model, message, settings=Settings(**server_wide), mm_processor_kwargs=own)
    assert (prompt.plan.spans[0].unit.rows, prompt.video_frames) == (image_rows, [frames])
