"""Requests that could end or freeze a service. `make stress` sends them all at their full size."""

import contextlib
import os
import threading

import grpc
import httpx
import pytest

from tectum.v1.inference_pb2 import GenerateRequest
from tests.stress import clients, inputs
from tests.stress.clients import CHAT, COMPLETIONS, measuring_growth, post
from tests.stress.fuzzing import fuzzed
from tests.support import tiny_families
from tests.support.media import image_part, user
from tests.support.server import TECTUM, Server, eventually, serving, suspended, together

SETTINGS = {
    "TECTUM_GATEWAY_MEMORY_BYTES": "4GiB",
    "TECTUM_MAX_UNIT_SECONDS": "0.01",
    "TECTUM_MAX_GRAMMAR_SECONDS": "0.3",
    "TECTUM_CLIENT_TIMEOUT": "5",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return inputs.long_context_model(tmp_path_factory.mktemp("long-context"))


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--max-queued-requests=344", env=os.environ | SETTINGS) as server:
        yield server


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    """A server whose vocabulary is large enough that sampling, not the gateway, sets the pace."""
    folder = tmp_path_factory.mktemp("wordy")
    with serving(tiny_families.qwen2_5_vl(folder, vocab_size=16_384)) as server:
        yield server


@pytest.fixture(autouse=True)
def others_are_still_served(server):
    yield
    # The queue stays full until the gateway has noticed that the test's clients have left.
    server.wait_until_nothing_is_held()
    assert post(server, inputs.small_image()).status_code == 200


@pytest.fixture
def gateway(server):
    return server.children()["gateway"]


def refusal(response, status=400):
    assert response.status_code == status, response.text[:500]
    return response.json()["error"]["message"]


def workers_of(gateway):
    return [worker for zygote in gateway.children() for worker in zygote.children()]


def test_a_schema_that_overflows_the_compilers_stack_never_reaches_decode(server):
    assert "compiling the schema" in refusal(post(server, inputs.recursive_schema()))


def test_slow_schemas_are_stopped_and_hold_up_no_other_schema(server):
    bodies = [inputs.wide_schema(5000), inputs.wide_schema(5000), inputs.wide_schema(20)]
    *slow, usual = together([lambda body=body: post(server, body) for body in bodies])
    for response in slow:
        assert "0.3 s of processor time (--max-grammar-seconds)" in refusal(response)
    assert usual.status_code == 200


def test_a_huge_png_is_decoded_outside_the_gateway(server, gateway):
    body = inputs.chat(user(image_part(inputs.flat_png(8192))))
    with measuring_growth(gateway) as growth:
        assert post(server, body).status_code == 200
    assert growth[0] < 32  # Its pixels are 256 MiB.


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda: inputs.chat(user(inputs.prose(1_500_000))), r"at least [12]\d{5} tokens"),
        (lambda: inputs.many_messages(140_000), "at least 140000 tokens"),
        (lambda: inputs.large_tool_arguments(4 * 10**6), "--max-model-len"),
    ],
    ids=["prompt", "messages", "tool arguments"],
)
def test_a_long_text_is_refused_outside_the_gateway(server, gateway, body, cause):
    with measuring_growth(gateway) as growth, pytest.raises(ValueError, match=cause):
        raise ValueError(refusal(post(server, body())))
    assert growth[0] < 32


def test_many_tokens_are_detokenized_outside_the_gateway(server, gateway):
    with measuring_growth(gateway) as growth:
        text = post(server, {"tokens": [70] * 10**6}, "/detokenize").json()["prompt"]
    assert text == post(server, {"tokens": [70]}, "/detokenize").json()["prompt"] * 10**6
    assert growth[0] < 32


def test_a_large_body_is_held_twice_at_most(server, gateway):
    with measuring_growth(gateway) as growth:
        assert "not an image" in refusal(post(server, inputs.large_body(64 * 2**20)))
    assert growth[0] < 2 * 64


def test_an_echo_with_logprobs_is_built_while_it_is_sent(server, gateway):
    with measuring_growth(gateway) as growth:
        response = post(server, inputs.echo_with_logprobs(3000), COMPLETIONS)
    first, *others = (
        choice["logprobs"]["top_logprobs"][:-1] for choice in response.json()["choices"]
    )
    assert others == [first] * 15
    assert len(response.content) > 16 * 2**20 > growth[0] * 2**20


def test_an_answer_that_could_never_be_held_is_refused_at_once(server):
    body = inputs.chat(n=200, max_tokens=4000, logprobs=True, top_logprobs=20)
    assert "stream it, or ask for less" in refusal(post(server, body))


def test_a_wide_beam_search_with_many_stop_tokens_takes_little_memory(wordy):
    assert post(wordy, inputs.chat(n=128)).status_code == 200
    with measuring_growth(wordy.children()["decode"]) as growth:
        assert len(post(wordy, inputs.wide_beam_search(4)).json()["choices"]) == 128
    assert growth[0] < 64


def test_a_photo_that_the_tower_cannot_finish_in_time_is_scaled_and_the_response_says_so(server):
    body = inputs.photo(1600, 1200, mm_processor_kwargs={"max_pixels": 2**24})
    response = post(server, body)
    usage = response.json()["usage"]
    assert usage["prompt_tokens"] < 57 * 43 // 2
    assert usage["prompt_tokens_details"]["scaled_media"] == [0]
    assert response.headers["tectum-scaled-media"] == "0"
    assert "tectum-scaled-media" not in post(server, inputs.small_image()).headers


def test_a_worker_is_killed_when_its_client_leaves(server, gateway):
    parts = [{"video": {"data": inputs.panning_video(800, (1280, 720))}}]
    call = server.stub.Generate(GenerateRequest(messages=[{"role": "user", "parts": parts}]))
    (worker,) = eventually(lambda: [w for w in workers_of(gateway) if w.nice() > gateway.nice()])
    worker.suspend()
    call.cancel()
    eventually(lambda: not worker.is_running())


def test_a_dead_worker_or_zygote_costs_no_request(server, gateway):
    for process in [*workers_of(gateway), *gateway.children()]:
        process.kill()
    assert post(server, inputs.wide_schema(3)).status_code == 200


def test_a_request_with_every_sequence_does_not_hold_up_a_short_one(wordy):
    wide = clients.whole_request(inputs.chat(n=256, max_tokens=200))
    with wordy.counting() as rise, clients.connections(wordy, 1, wide):
        eventually(lambda: wordy.metrics()["tectum_kv_blocks_in_use"] > 256)
        assert post(wordy, inputs.chat()).status_code == 200
    assert rise["tectum_step_tokens_sum"] < 256 * 100


def test_each_prompt_of_a_call_counts_and_some_of_the_queue_is_left_for_others(server):
    batch = inputs.many_prompts(6000)  # The first must not finish before the last has come.
    with clients.connections(server, 2, clients.whole_request(batch, COMPLETIONS)):
        eventually(lambda: server.metrics()["tectum_decode_requests"] == 512)
        assert "513 requests are live" in refusal(post(server, batch, COMPLETIONS), 429)
        assert post(server, inputs.chat()).status_code == 200


def test_slow_uploads_hold_no_place_and_are_ended(server):
    with clients.connections(server, 600, clients.upload_opening()) as uploads:
        eventually(lambda: server.open_calls() > 300)
        assert post(server, inputs.chat()).status_code == 200
        for upload in uploads:
            upload.settimeout(60)
            assert b" 503 " in upload.recv(4096)


def test_a_connection_that_never_finishes_its_headers_is_closed(server):
    with clients.connections(server, 2) as (silent, unfinished):
        unfinished.sendall(b"POST /v1/completions HTTP/1.1\r\nhost")
        for connection in (silent, unfinished):
            connection.settimeout(60)
            with contextlib.suppress(ConnectionResetError):
                assert connection.recv(1) == b""


def test_with_few_descriptors_idle_clients_make_room_and_an_image_is_served(server, model):
    pods = [f"--{pod.role}={pod.address}" for pod in server.status()[1:]]
    program = clients.with_few_descriptors(TECTUM)
    with Server("gateway", model, *pods, program=program) as narrow:
        narrow.wait_until_ready()
        with clients.connections(narrow, 1100, clients.upload_opening()):
            body = inputs.photo(64, 48)
            assert httpx.post(narrow.url + CHAT, json=body, timeout=120, trust_env=False).is_success


def test_a_full_queue_refuses_a_grpc_call_before_reading_its_message(server):
    def never_sent():
        has_ended.wait(120)
        yield from ()

    has_ended = threading.Event()
    one = clients.whole_request(inputs.chat(max_tokens=30_000))
    with clients.connections(server, 600, one):
        eventually(lambda: server.metrics()["tectum_decode_requests"] == 600)
        call = server.channel.stream_stream("/tectum.v1.InferenceService/Generate")(
            never_sent(), timeout=60
        )
        assert clients.codes_of([call]) == {"RESOURCE_EXHAUSTED": 1}
    has_ended.set()


def test_headers_are_bounded(server):
    assert server.http.get("/v1/models", headers={"cookie": "a" * 30_000}).status_code == 200
    with clients.connections(server, 1, b"GET / HTTP/1.1\r\ncookie: " + b"a" * 70_000) as (client,):
        client.settimeout(60)
        assert client.recv(4096).startswith(b"HTTP/1.1 431")


def test_a_burst_of_grpc_calls_is_answered_or_refused_and_never_cancelled(server, gateway):
    assert server.status()
    with suspended(gateway):
        calls = clients.start_burst(server, 3000)
    codes = clients.codes_of(calls)
    assert codes.keys() <= {"OK", "RESOURCE_EXHAUSTED"}
    assert codes["OK"] >= 600
    refused = [call for call in calls if call.code() is grpc.StatusCode.RESOURCE_EXHAUSTED]
    assert all("retry-after" in dict(call.trailing_metadata()) for call in refused)


def test_fuzzed_schemas_bodies_and_media_are_answered_or_refused(server):
    for seed in range(120):
        path, body = fuzzed(seed)
        response = post(server, body, path)
        assert response.status_code in (200, 400, 404), (seed, response.text)
    assert "Traceback" not in server.log
