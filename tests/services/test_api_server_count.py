"""Several gateway processes on one pair of ports."""

import contextlib

import grpc
import httpx
import psutil
import pytest

from tectum.gateway.memory import MemoryBudget
from tectum.runtime.addresses import free_ports
from tectum.runtime.settings import Settings
from tectum.v1.inference_pb2 import GenerateRequest
from tectum.v1.inference_pb2_grpc import InferenceServiceStub
from tests.services.test_lifecycle import all_gone
from tests.support.forked import ForkedServer
from tests.support.server import Server, eventually, suspended

# A connection goes to either process by a hash. So many all go to the same one once in 2**29 runs.
CONNECTIONS = 30


@pytest.fixture(scope="module")
def decode(tiny_llama):
    with ForkedServer("decode", tiny_llama) as pod:
        yield pod.wait_until_ready()


@pytest.fixture(scope="module")
def gateway(tiny_llama, decode):
    flags = [
        "--api-server-count=2",
        "--seed=1",
        "--drain-seconds=200",
        f"--decode={decode.address}",
    ]
    with Server("gateway", tiny_llama, *flags) as server:
        yield server.wait_until_ready()


def processes(server):
    return psutil.Process(server.process.pid).children()


def gateway_rows(gateway):
    return [pod for pod in gateway.status() if pod.role == "gateway"]


@contextlib.contextmanager
def held_streams(gateway, decode):
    """Each has a connection of its own, and cannot end before the block does."""
    with contextlib.ExitStack() as channels:

        def open_stream():
            channel = grpc.insecure_channel(
                gateway.address, [("grpc.use_local_subchannel_pool", 1)]
            )
            request = GenerateRequest(prompt="Hi", sampling={"max_tokens": 3, "ignore_eos": True})
            return InferenceServiceStub(channels.enter_context(channel)).Generate(request)

        with suspended(psutil.Process(decode.process.pid)):
            streams = [open_stream() for _ in range(CONNECTIONS)]
            eventually(lambda: gateway.open_calls() == CONNECTIONS)
            yield
        assert [len(list(stream)) for stream in streams] == [3] * CONNECTIONS


def test_http_is_served_by_all_with_other_seeds_and_counted_by_any(gateway):
    body = {"prompt": "Hi", "max_tokens": 16, "ignore_eos": True, "return_token_ids": True}
    body |= {"temperature": 100}  # Every token is then about as likely, whatever the model.
    limits = httpx.Limits(max_connections=None)
    with httpx.Client(base_url=gateway.url, limits=limits, trust_env=False, timeout=500) as client:
        client.headers["connection"] = "close"
        answers = [client.post("/v1/completions", json=body).json() for _ in range(CONNECTIONS)]
        pages = [client.get("/metrics").text for _ in range(CONNECTIONS)]
    assert len({str(answer["choices"][0]["token_ids"]) for answer in answers}) == CONNECTIONS
    for page in pages:
        assert f'tectum_tokens_total{{kind="completion"}} {16 * CONNECTIONS}.0' in page
        assert f"tectum_request_duration_seconds_count {CONNECTIONS}.0" in page
        assert 'tectum_pods_ready{tier="decode"} 1.0' in page
    for process in processes(gateway):
        ports = {c.laddr.port for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
        assert ports == {gateway.port, gateway.grpc_port}


def test_status_has_a_row_for_each_process_with_its_share_of_the_calls(gateway, decode):
    with held_streams(gateway, decode):
        loads = [row.load for row in gateway_rows(gateway)]
    assert (len(loads), sum(loads), 0 in loads) == (2, CONNECTIONS, False)


def test_a_second_server_does_not_get_a_share_of_the_ports(gateway, tiny_llama):
    for flag, ports in [
        ("--port", (gateway.port, *free_ports(1))),
        ("--grpc-port", (*free_ports(1), gateway.grpc_port)),
    ]:
        with Server("gateway", tiny_llama, "--api-server-count=2", ports=ports) as second:
            assert second.process.wait(120) == 1
            assert f"Address already in use (--host, {flag})" in second.log


def test_sigterm_lets_the_streams_of_every_process_finish(gateway, decode):
    """It ends the gateway, so it comes after the other tests of it."""
    children = processes(gateway)
    with held_streams(gateway, decode):
        gateway.process.terminate()
        eventually(lambda: gateway.log.count("draining, for at most") == 2)
    assert gateway.process.wait(60) == 0
    assert all_gone(children)


def test_the_death_of_one_process_ends_the_gateway(tiny_llama, decode):
    with Server("gateway", tiny_llama, "--api-server-count=2", f"--decode={decode.address}") as pod:
        children = eventually(lambda: len(processes(pod)) == 2 and processes(pod))
        children[1].kill()
        assert pod.process.wait(60) == 1
        assert "exited with status -9; stopping the rest" in pod.log
        assert all_gone(children)


def test_the_processes_divide_the_gateways_memory():
    whole = MemoryBudget.of(Settings(gateway_memory_bytes=2**32))
    assert MemoryBudget.of(Settings(gateway_memory_bytes=2**34, api_server_count=4)) == whole
