import os
from contextlib import ExitStack

import pytest

from tests.support import faulty
from tests.support.forked import ForkedServer
from tests.support.server import eventually


@pytest.fixture(scope="package")
def pods(tiny, tmp_path_factory):
    """An encoder and a decode pod, each with a fault file of its own."""
    folder = tmp_path_factory.mktemp("faults")
    with ExitStack() as stack:
        pods = {}
        for role, flags in {"encoder": [], "decode": ["--max-model-len=1024"]}.items():
            faulty.set_fault(folder / role, "")
            options = {"patch": faulty.patch, "env": os.environ | {"FAULT": str(folder / role)}}
            pods[role] = stack.enter_context(
                ForkedServer(role, tiny("qwen2_vl"), *flags, **options)
            )
            pods[role].fault = folder / role
        yield {role: pod.wait_until_ready() for role, pod in pods.items()}


@pytest.fixture(scope="package")
def new_gateway(tiny, pods):
    def start(*flags, **options):
        links = [f"--{role}={pod.address}" for role, pod in pods.items()]
        gateway = ForkedServer("gateway", tiny("qwen2_vl"), *links, *flags, **options)
        return gateway.wait_until_ready()

    return start


@pytest.fixture(scope="package")
def shared_gateway(new_gateway):
    with new_gateway("--max-live-frame-bytes=1MiB") as gateway:
        yield gateway


@pytest.fixture
def set_fault(pods):
    yield lambda role, name: faulty.set_fault(pods[role].fault, name)
    for pod in pods.values():
        faulty.set_fault(pod.fault, "")


@pytest.fixture
def gateway(shared_gateway, pods):
    """Each test must leave nothing held in any service, and no traceback in the log."""
    yield shared_gateway
    eventually(lambda: not shared_gateway.metrics()["tectum_live_sessions"])
    for service in (shared_gateway, *pods.values()):
        service.wait_until_nothing_is_held()
    assert "Traceback" not in shared_gateway.log
