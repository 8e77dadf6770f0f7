"""Starting and stopping: `serve` and its children live and die together."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from tectum import Client, RequestError, Unavailable
from tectum.runtime.addresses import free_ports
from tectum.v1.inference_pb2 import GenerateRequest
from tests.support.media import image_part, picture, user
from tests.support.server import Server, eventually, serving, suspended


def all_gone(processes):
    def gone(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return eventually(lambda: all(map(gone, processes)), 30)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -9)]
)
def test_a_signal_to_serve_takes_all_three_down_even_while_they_load(tiny_vlm, number, status):
    with Server("serve", tiny_vlm) as server:
        eventually(lambda: server.status_of("/healthz") == 200)
        children = server.children()
        assert children.keys() == {"gateway", "encoder", "decode"}
        server.process.send_signal(number)
        assert server.process.wait(30) == status
        assert all_gone(children.values())
        assert "Traceback" not in server.log


def test_serve_ends_on_a_signal_that_another_of_its_threads_receives(tiny_llama):
    """Any thread may get a signal that comes while the process is stopped, as after Ctrl-Z."""
    with serving(tiny_llama) as server:
        eventually(lambda: " ready in " in server.log)
        threads = {thread.id for thread in psutil.Process(server.process.pid).threads()}
        os.kill(max(threads - {server.process.pid}), signal.SIGTERM)
        assert server.process.wait(60) == 0


def test_a_childs_death_takes_the_rest_down(tiny_vlm):
    with serving(tiny_vlm, "--dtype=half", "--embedding-window-bytes=100") as server:
        assert "--dtype half runs as bfloat16" in server.log
        assert (
            "--embedding-window-bytes is 100, but this model's units take up to 384" in server.log
        )
        assert server.log.count("back end: cpu (C++") == 2
        refusal = server.post(user(image_part(picture(0)))).json()["error"]["message"]
        assert "384 bytes, over the limit of 100 (--embedding-window-bytes)" in refusal
        assert server.metrics()["tectum_encoder_units_total:miss"] == 0

        children = server.children()
        children["encoder"].kill()
        assert server.process.wait(30) == 1
        assert all_gone(children.values())
        assert "encoder exited with status -9" in server.log


def test_only_the_services_that_compute_load_torch_and_none_loads_torchvision(tiny_server):
    tiny_server.chat(user(image_part(picture(0))))
    for name, child in tiny_server.children().items():
        libraries = " ".join(region.path for region in child.memory_maps())
        assert ("libtorch" in libraries) == (name != "gateway")
        assert "torchvision" not in libraries


def failure_of(model, *flags, **options):
    with Server("serve", model, *flags, **options) as server:
        assert server.process.wait(120) == 1
        assert "Traceback" not in server.log
        return server.log


def test_a_cache_too_small_for_the_context_fails_saying_what_would_fit(tiny_vlm):
    log = failure_of(tiny_vlm, "--kv-cache-memory-bytes=1MiB")
    assert "raise --kv-cache-memory-bytes to 4MiB, or lower --max-model-len to 2048" in log


def test_a_folder_that_is_no_model_fails_with_the_cause(tmp_path):
    assert "has no config.json" in failure_of(tmp_path)


@pytest.mark.parametrize("taken", [0, 1])
def test_a_port_that_is_taken_fails_with_the_flag(tiny_llama, taken):
    ports = free_ports(2)
    with socket.create_server(("127.0.0.1", ports[taken])):
        log = failure_of(tiny_llama, ports=ports)
    assert (
        f"{ports[taken]}: Address already in use (--host, {['--port', '--grpc-port'][taken]})"
        in log
    )


def test_sigterm_makes_it_unready_at_once_and_lets_a_running_stream_finish(tiny_llama):
    with serving(tiny_llama, "--drain-delay=5", "--drain-seconds=200") as server:
        call = server.stub.Generate(
            GenerateRequest(prompt="Hi", sampling={"max_tokens": 4000, "ignore_eos": True})
        )
        next(call)
        with suspended(server.children()["decode"]):
            server.process.terminate()
            eventually(lambda: server.status_of("/readyz") == 503)
            eventually(lambda: server.status_of("/readyz") is None)
        assert list(call)[-1].usage.completion_tokens == 4000
        assert server.process.wait(60) == 0


def test_a_call_that_crosses_the_gateways_last_word_is_sent_again_not_cancelled(tiny_llama):
    """With no other gateway to take it, it then finds that the server has gone."""

    def first_error(client):
        try:
            while True:
                answered.append(client.models())
        except RequestError as error:
            return error

    answered = []
    with (
        serving(tiny_llama) as server,
        Client(server.address) as client,
        ThreadPoolExecutor(32) as threads,
    ):
        errors = threads.map(first_error, [client] * 32)
        eventually(lambda: len(answered) > 64)
        server.process.terminate()
        assert {type(error) for error in errors} == {Unavailable}


def test_a_service_is_healthy_but_unavailable_while_it_loads(tiny_llama, tmp_path):
    os.mkfifo(tmp_path / "template")  # Reading it never ends.
    with Server(
        "gateway",
        tiny_llama,
        f"--decode=127.0.0.1:{free_ports(1)[0]}",
        f"--chat-template={tmp_path / 'template'}",
    ) as server:
        eventually(lambda: server.status_of("/healthz") == 200)
        assert server.status_of("/readyz") == 503
        assert HealthStub(server.channel).Check(HealthCheckRequest()).status == 1
        with pytest.raises(grpc.RpcError, match=r"(?s)UNAVAILABLE.*still loading"):
            next(server.stub.Generate(GenerateRequest(prompt="Hi")))


def test_a_plain_start_logs_no_warning(tiny_server):
    assert "WARNING" not in tiny_server.log.partition(" ready in ")[0]
