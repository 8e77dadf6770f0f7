"""A new video's first units are encoded while a worker is held in the middle of decoding it."""

import base64
import contextlib
import http.client
import json
import os
import secrets
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import held_video
from tests.support.forked import ForkedServer
from tests.support.media import clip, encode, image_part, picture, user, video_part
from tests.support.released import install
from tests.support.server import Server, eventually, suspended

HITS, MISSES = "tectum_encoder_units_total:hit", "tectum_encoder_units_total:miss"
BACKLOG = "tectum_gateway_encoder_backlog_seconds"
UNIT_BYTES = 384
CACHED_UNITS = 64
EARLY_UNITS = CACHED_UNITS // 8  # Fewer than the gateway has heard of when the worker is held.
SCENES = [picture(seed) for seed in range(24)]
QUESTION = user(video_part(SCENES), "What happens?")


class Services(contextlib.ExitStack):
    def __init__(self, model, folder):
        super().__init__()
        self._model, self._hold = model, folder / "hold"
        self.encoder = self.start_encoder()
        self.decode = self.enter_context(ForkedServer("decode", model, "--max-num-seqs=2"))
        self.gateway = self.start_gateway(self.encoder)

    def start_encoder(self):
        cache = f"--encoder-cache-bytes={CACHED_UNITS * UNIT_BYTES}"
        encoder = ForkedServer("encoder", self._model, cache, patch=held_video.patch)
        return self.enter_context(encoder)

    def start_gateway(self, *encoders, flags=()):
        pods = [
            *(f"--encoder={pod.address}" for pod in encoders),
            f"--decode={self.decode.address}",
        ]
        env = os.environ | {"HOLD": str(self._hold)}
        gateway = ForkedServer(
            "gateway", self._model, *pods, *flags, env=env, patch=held_video.patch
        )
        self.enter_context(gateway).wait_until_ready()
        eventually(lambda: {pod.state for pod in gateway.status()} == {"ready"})
        return gateway

    @contextlib.contextmanager
    def holding(self):
        self._hold.with_suffix(".reached").unlink(missing_ok=True)
        self._hold.touch()
        try:
            yield
        finally:
            self._hold.unlink()

    @contextlib.contextmanager
    def held_in(self, call, *arguments, **options):
        """Yields the call's future once its worker is held, and lets the worker go on after."""
        with ThreadPoolExecutor(1) as thread, self.holding():
            future = thread.submit(call, *arguments, **options)
            self.wait_until_held()
            yield future

    def wait_until_held(self):
        eventually(self._hold.with_suffix(".reached").exists)

    def misses(self):
        return self.encoder.metrics()[MISSES]

    def wait_for_early_units(self, misses_before):
        eventually(lambda: self.misses() >= misses_before + EARLY_UNITS, 25)
        self.encoder.wait_until_nothing_is_held()

    def wait_until_nothing_is_held(self):
        for service in (self.gateway, self.encoder, self.decode):
            service.wait_until_nothing_is_held()
        eventually(lambda: not self.encoder.metrics()["tectum_encoder_queued_units"], 25)
        assert self.gateway.metrics()[BACKLOG] == 0


@pytest.fixture(scope="module")
def started(tiny_vlm, tmp_path_factory):
    with Services(tiny_vlm, tmp_path_factory.mktemp("early")) as services:
        yield services


@pytest.fixture
def services(started):
    yield started
    started.wait_until_nothing_is_held()


@pytest.fixture(scope="module")
def expected(started):
    """Counting its tokens decodes the video, which is then not new and so is not encoded early."""
    request = {"messages": [QUESTION], "cache_salt": "counted"}
    with started.encoder.counting() as rise:
        assert started.gateway.http.post("/tokenize", json=request).status_code == 200
    assert rise[MISSES] == rise[HITS] == 0
    return started.gateway.chat(QUESTION, cache_salt="counted")


def frames_part(files):
    frames = ",".join(base64.b64encode(file).decode() for file in files)
    return {"type": "video_url", "video_url": {"url": f"data:video/jpeg;base64,{frames}"}}


def test_the_first_units_are_encoded_before_the_last_frame_is_decoded(services, expected):
    before = services.misses()
    with services.encoder.counting() as rise:
        with services.held_in(services.gateway.chat, QUESTION) as future:
            services.wait_for_early_units(before)  # And no lease is held meanwhile.
            assert services.misses() == before + EARLY_UNITS
            assert services.decode.metrics()["tectum_decode_requests"] == 0
        answer = future.result()
    assert (rise[MISSES], rise[HITS]) == (len(SCENES), 0)
    assert answer.choices == expected.choices
    assert answer.body["usage"] == expected.body["usage"]


def test_decode_waits_for_the_early_units_that_are_under_way(services, expected):
    with services.encoder.counting() as rise, ThreadPoolExecutor(1) as thread:
        with suspended(psutil.Process(services.encoder.process.pid)):
            future = thread.submit(services.gateway.chat, QUESTION)
            eventually(lambda: services.decode.metrics()["tectum_embedding_window_bytes"])
        assert future.result().choices == expected.choices
    assert (rise[MISSES], rise[HITS]) == (len(SCENES), 0)


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_no_encoder_is_asked_for_frames_whose_prefix_decode_has(services, format):
    salt = secrets.token_hex()
    services.gateway.chat(QUESTION, cache_salt=salt)
    again = user(video_part(clip(SCENES, format=format)), "What happens?")
    with services.encoder.counting() as rise:
        assert services.gateway.chat(again, user("And then?"), cache_salt=salt).cached_tokens
    assert rise[MISSES] == rise[HITS] == 0


def test_only_the_frames_that_are_used_are_encoded(services):
    still = user(video_part([scene for scene in SCENES[:12] for _ in range(2)]))
    sampling = {"video": {"min_change": 0.01}}
    with services.encoder.counting() as rise:
        services.gateway.chat(still, media_io_kwargs=sampling)
        services.gateway.chat(QUESTION, media_io_kwargs={"video": {"num_frames": 6}})
    assert (rise[MISSES], rise[HITS]) == (12 + 6, 0)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_tokens": 10**6, "mm_processor_kwargs": {"fps": 1}}, "--max-model-len"),
        ({"n": 3}, "--max-num-seqs"),
        ({"min_tokens": 10**6}, "min_tokens"),
    ],
)
def test_what_cannot_finish_is_refused_before_its_video_is_decoded(services, options, cause):
    with services.holding(), services.encoder.counting() as rise:
        refusal = services.gateway.post(QUESTION, cache_salt=secrets.token_hex(), **options)
    assert refusal.status_code == 400
    assert cause in refusal.text
    assert rise[MISSES] == 0


def test_a_video_that_turns_out_damaged_leaves_its_room_to_the_next(services):
    damaged = user(frames_part([*(encode(scene, "JPEG") for scene in SCENES), b"junk"]))
    for _ in range(2):
        before = services.misses()
        salt = secrets.token_hex()
        with services.held_in(services.gateway.post, damaged, cache_salt=salt) as future:
            services.wait_for_early_units(before)
        assert future.result().status_code == 400
        assert services.misses() == before + EARLY_UNITS


def test_early_work_stops_when_the_client_leaves(services):
    gateway = services.gateway
    body = json.dumps({"messages": [QUESTION], "cache_salt": secrets.token_hex()})
    connection = http.client.HTTPConnection("127.0.0.1", gateway.port)
    with services.encoder.counting() as rise:
        with services.holding(), suspended(psutil.Process(services.encoder.process.pid)):
            connection.request("POST", "/v1/chat/completions", body)
            eventually(lambda: gateway.metrics()[BACKLOG], 25)
            connection.close()
            eventually(lambda: gateway.open_calls() == 0)
            assert gateway.metrics()[BACKLOG] == 0
        gateway.chat(user(image_part(SCENES[0])), priority=1)  # It queues behind whatever is left.
    assert rise[MISSES] == 13  # The image's tiles.


def test_an_early_unit_that_was_evicted_is_encoded_again(services, expected):
    before = services.misses()
    with services.held_in(services.gateway.chat, QUESTION) as future:
        services.wait_for_early_units(before)
        with services.encoder.counting() as others:
            while services.misses() < before + EARLY_UNITS + CACHED_UNITS:
                services.gateway.chat(user(image_part(SCENES[0])))
    assert future.result().choices == expected.choices
    assert services.misses() == before + EARLY_UNITS + others[MISSES] + len(SCENES)


def test_an_encoder_that_is_lost_with_early_units_costs_the_request_nothing(services, expected):
    doomed = services.start_encoder()
    gateway = services.start_gateway(doomed, services.encoder)
    with (
        suspended(psutil.Process(doomed.process.pid)),
        services.held_in(gateway.chat, QUESTION) as future,
    ):
        doomed.process.kill()
    assert future.result().choices == expected.choices
    gateway.wait_until_nothing_is_held()


def test_a_request_is_not_refused_for_its_own_early_units(services, expected):
    gateway = services.start_gateway(services.encoder, flags=["--max-encoder-backlog=1"])
    with ThreadPoolExecutor(1) as thread, suspended(psutil.Process(services.encoder.process.pid)):
        future = thread.submit(gateway.chat, QUESTION)
        eventually(lambda: future.done() or services.decode.metrics()["tectum_decode_requests"])
        refusal = gateway.post(QUESTION, cache_salt=secrets.token_hex())
    assert refusal.status_code == 429
    assert future.result().choices == expected.choices


def test_nothing_is_encoded_early_for_a_request_that_would_queue(services, expected):
    gateway = services.gateway
    decode, encoder = (
        psutil.Process(pod.process.pid) for pod in (services.decode, services.encoder)
    )
    with (
        ThreadPoolExecutor(3) as threads,
        suspended(decode),
        suspended(encoder),
        services.holding(),
    ):
        texts = [threads.submit(gateway.chat, user("Hello")) for _ in range(2)]
        eventually(lambda: gateway.open_calls() == 2)
        future = threads.submit(gateway.chat, QUESTION)
        services.wait_until_held()
        assert gateway.metrics()[BACKLOG] == 0
    assert all(text.result().text for text in texts)
    assert future.result().choices == expected.choices


@pytest.mark.slow
def test_an_encoder_of_the_last_release_encodes_early_too(services, tiny_vlm, expected):
    old = services.enter_context(Server("encoder", tiny_vlm, program=install().tectum))
    gateway = services.start_gateway(old.wait_until_ready())
    with services.held_in(gateway.chat, QUESTION) as future:
        eventually(lambda: old.metrics()[MISSES] == held_video.HELD_AT, 25)
        old.wait_until_nothing_is_held()
    assert future.result().body["usage"] == expected.body["usage"]
    assert (old.metrics()[MISSES], old.metrics()[HITS]) == (len(SCENES), 0)
