"""Who may open a session, how many, for how long, and what an operator sees of them."""

import base64
import secrets
import signal
import subprocess
from contextlib import ExitStack

import grpc
import pytest
from websockets.exceptions import ConnectionClosedError, InvalidStatus

from tectum.v1 import inference_pb2 as api
from tests.support.forked import serving_forked
from tests.support.live import connected, jpeg, started
from tests.support.server import TECTUM, eventually

PAGE = "https://app.example.com"
KEYS = ["one/+?=", "two"]


def with_key(key=KEYS[0], **options):
    return {"additional_headers": {"authorization": f"Bearer {key}"}, **options}


def last_error(session):
    error = session.receive()
    assert error["final"]
    with pytest.raises(ConnectionClosedError):
        session.receive()
    return error["error"]


@pytest.fixture(scope="module")
def guarded(new_gateway):
    flags = [f"--allowed-origins={PAGE}", "--root-path=/llm", "--max-live-sessions=9"]
    with new_gateway(*flags, *(f"--api-key={key}" for key in KEYS)) as gateway:
        yield gateway


def test_a_session_needs_a_key_in_a_header_or_a_subprotocol(guarded):
    def offering(key):
        encoded = base64.urlsafe_b64encode(key.encode()).decode().rstrip("=")
        return {"subprotocols": ["tectum", f"tectum-key.{encoded}"]}

    for options in ({}, with_key("wrong"), offering("wrong")):
        with pytest.raises(InvalidStatus, match="401"), connected(guarded, **options):
            pass
    with started(guarded, offering(KEYS[0]) | {"path": "/llm/v1/live"}) as session:
        assert session.socket.subprotocol == "tectum"
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        next(guarded.stub.Watch(iter([api.WatchRequest(start={})])))


def test_the_page_needs_no_key_and_the_status_does(guarded):
    statuses = [guarded.status_of(path) for path in ("/", "/llm/", "/page/main.js", "/status")]
    assert statuses == [200, 200, 200, 401]


def test_only_the_gateways_own_page_and_allowed_ones_may_open_a_session(guarded):
    for origin in (PAGE, guarded.url):
        with started(guarded, with_key(origin=origin)):
            pass
    for origin in (f"{PAGE}.example.org", "http://127.0.0.1:1", "null"):
        with pytest.raises(InvalidStatus) as refusal, connected(guarded, **with_key(origin=origin)):
            pass
        assert refusal.value.response.status_code == 403
        assert b"(--allowed-origins)" in refusal.value.response.body


def test_sessions_are_bounded_and_one_key_cannot_take_them_all(guarded):
    eventually(lambda: not guarded.metrics()["tectum_live_sessions"])
    with ExitStack() as stack:
        for key, count in zip(KEYS, (8, 1), strict=True):
            for _ in range(count):
                stack.enter_context(started(guarded, with_key(key)))
            with connected(guarded, **with_key(key)) as refused:
                error = last_error(refused)
            assert error["code"] == 429
            assert "the limit is 9" in error["message"]
            assert "(--max-live-sessions)" in error["message"]


def test_a_silent_client_is_ended_but_not_while_it_waits_for_an_answer(new_gateway, set_fault):
    with new_gateway("--live-idle-timeout=1", "--client-timeout=2", "--disable-page") as gateway:
        assert gateway.status_of("/") == gateway.status_of("/page/main.js") == 404
        with connected(gateway) as unstarted, started(gateway) as session:
            set_fault("decode", "wedge")
            session.send("ask", id="q", text="Well?", max_tokens=1)
            assert "(--client-timeout)" in last_error(unstarted)["message"]
            set_fault("decode", "")
            assert session.receive("answer")["type"] == "answer"
            assert "(--live-idle-timeout)" in last_error(session)["message"]


def test_a_window_of_large_files_hops_before_it_is_too_large_for_a_request(new_gateway):
    padded = [jpeg(seed) + bytes(300_000) for seed in range(6)]
    with new_gateway("--max-request-bytes=1MiB") as gateway, started(gateway) as session:
        assert [session.show(file)["window_start"] for file in padded] == [0, 0, 0, 1, 2, 3]


def test_a_draining_gateway_answers_the_open_question_and_then_says_why_it_ends(
    new_gateway, set_fault
):
    with new_gateway() as gateway, started(gateway) as session:
        session.show(jpeg(0))
        set_fault("decode", "wedge")
        session.send("ask", id="q", text="Well?", max_tokens=1)
        eventually(gateway.open_calls)
        gateway.process.send_signal(signal.SIGTERM)
        eventually(lambda: gateway.status_of("/readyz") == 503)
        with connected(gateway) as late:
            assert "shutting down" in last_error(late)["message"]
        set_fault("decode", "")
        assert session.receive("answer")["frames"] == [0]
        assert "shutting down" in last_error(session)["message"]
        assert gateway.process.wait(25) == 0  # Before --drain-seconds.


def test_a_model_without_images_refuses_the_start(tiny_llama):
    with serving_forked(tiny_llama) as server, connected(server) as session:
        session.send("start")
        assert "this model takes only text" in session.receive()["error"]["message"]


def test_a_request_that_was_not_upgraded_is_told_so(gateway):
    assert "Upgrade header" in gateway.http.get("/v1/live").json()["error"]["message"]


def test_status_and_metrics_show_a_session_which_is_no_waiting_request(gateway):
    secret = secrets.token_hex()
    with gateway.counting() as rise, started(gateway, system=secret) as session:
        for file in (jpeg(0), jpeg(0), jpeg(1), b"broken"):
            session.show(file)
        session.send("ask", id="q", text=secret, every=1000, max_tokens=1)
        session.receive("answer")
        metrics = gateway.metrics()
        assert (metrics["tectum_live_sessions"], metrics["tectum_gateway_requests"]) == (1, 0)
        assert metrics["tectum_gateway_request_bytes"] > len(jpeg(0)) + len(jpeg(1))
        (row,) = gateway.status()[0].sessions
        assert (row.frames, row.frames_kept, row.frames_in_window, row.questions) == (4, 2, 2, 1)
        command = [TECTUM, "status", f"--grpc-port={gateway.grpc_port}"]
        shown = subprocess.check_output(command, text=True)
        assert session.start["session_id"][:8] in shown
        eventually(lambda: row.session_id in gateway.http.get("/status").text)
        assert secret not in shown + gateway.http.get("/status").text + gateway.log
    outcomes = [rise[f"tectum_live_frames_total:{name}"] for name in ("kept", "still", "refused")]
    assert outcomes == [2, 1, 1]
    assert rise["tectum_live_frame_delay_seconds_count"] == 2
    assert rise["tectum_time_to_first_token_seconds_count"] == 1
    assert rise["tectum_requests_ended_total:OK"] == 1
