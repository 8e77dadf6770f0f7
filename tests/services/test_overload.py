"""A full queue and a long wait both end in a status, with the reason."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tectum.v1.inference_pb2 import GenerateRequest
from tests.support.forked import serving_forked
from tests.support.media import image_part, picture, user
from tests.support.server import eventually, suspended

QUESTION = user(image_part(picture(0)))


@pytest.fixture(scope="module")
def server(tiny_vlm):
    flags = [
        "--max-num-seqs=1",
        "--max-queued-requests=1",
        "--max-queued-bytes=1MiB",
        "--max-wait=8",
    ]
    with serving_forked(tiny_vlm, *flags) as server:
        yield server


def test_a_full_queue_refuses_and_those_in_it_time_out_naming_their_reason(server):
    with suspended(server.children()["encoder"]), ThreadPoolExecutor(2) as threads:
        waiting = [threads.submit(server.post, QUESTION, stream=stream) for stream in (False, True)]
        eventually(lambda: server.metrics()["tectum_decode_requests"] == 2)

        refused = server.post(user("Hello"))
        assert refused.status_code == 429
        assert refused.headers["Retry-After"].isdecimal()
        assert "--max-queued-requests" in refused.text
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            next(server.stub.Generate(GenerateRequest(prompt="Hello")))

        for response in (future.result() for future in waiting):
            assert response.status_code == 503
            assert "8 s (--max-wait), waiting on encoder" in response.text
    assert server.metrics()["tectum_request_wait_seconds_total:encoder"] > 8
    assert server.chat(QUESTION).text
    server.wait_until_nothing_is_held()


def test_the_queue_is_bounded_in_bytes_too(server):
    padding = {"user": "x" * 600_000}
    with ThreadPoolExecutor(1) as thread:
        with suspended(server.children()["encoder"]):
            first = thread.submit(server.chat, QUESTION, **padding)
            eventually(lambda: server.metrics()["tectum_decode_requests"] == 1)
            refused = server.post(user("Hello"), **padding)
        assert refused.status_code == 429
        assert "limit of 1048576 (--max-queued-bytes)" in refused.text
        assert first.result().text
    assert server.post(user("Hello"), user="x" * 2**20).status_code == 400
    server.wait_until_nothing_is_held()


def test_a_client_that_stops_reading_holds_up_nobody_and_is_let_go(server):
    # Large chunks, so that the socket's buffers fill long before the answer ends.
    body = {"messages": [user("Hello")], "stream": True, "ignore_eos": True}
    body |= {"logprobs": True, "top_logprobs": 20}
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    with server.counting() as rise:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        eventually(lambda: server.metrics()["tectum_decode_requests"] == 1)
        assert server.chat(user("Hello"), priority=-1).text
        eventually(lambda: server.metrics()["tectum_gateway_requests"] == 0)
        server.wait_until_nothing_is_held()
    connection.close()
    assert rise["tectum_requests_ended_total:UNAVAILABLE"] == 1
    assert rise["tectum_step_tokens_sum"] < 8000
